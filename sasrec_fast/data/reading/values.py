"""Cells as text and as numbers, whatever type their column came in."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError
from ..ids import GUEST, PADDING, as_read, id_text

# What programs write for "no value". The words may also be names: of a country, a band or a bread.
MARKS = frozenset(("", "\\N", "#N/A", "<NA>", "(null)"))
WORDS = frozenset(("NA", "N/A", "n/a", "NULL", "null", "None", "NaN", "nan", "NaT", "undefined"))
MISSING = MARKS | WORDS
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


def flags(array: pa.Array) -> np.ndarray:
    """A column of booleans in NumPy, with null as False."""
    return (array.fill_null(False) if array.null_count else array).to_numpy(zero_copy_only=False)


def as_text(column: pa.Array, name: str) -> pa.Array:
    """Trimmed strings, with "" for null. A whole number has no ".0"."""
    if pa.types.is_dictionary(column.type):
        return as_text(column.dictionary, name).take(column.indices).fill_null("")
    if isinstance(column.type, pa.BaseExtensionType):
        column = pa.array(
            [None if value is None else str(value) for value in column.to_pylist()], pa.string()
        )
    if pa.types.is_floating(column.type):
        column = _float_text(column.to_numpy(zero_copy_only=False), name)
    if pa.types.is_decimal(column.type):
        column = _decimal_text(column)
    try:
        column = column.cast(pa.string())
    except pa.ArrowInvalid:  # bytes that are not text, such as a packed UUID
        column = pa.array([value and value.hex() for value in column.to_pylist()], pa.string())
    except pa.ArrowNotImplementedError as error:
        raise InputError(f"the column {name!r} holds {column.type}, not single values") from error
    column = pc.utf8_trim(column, PADDING)
    return column.fill_null("") if column.null_count else column


def _float_text(values: np.ndarray, name: str) -> pa.Array:
    present = np.isfinite(values)
    if (np.abs(values[present]) > 2.0 ** (np.finfo(values.dtype).nmant + 1)).any():
        raise InputError(
            f"the column {name!r} holds {values.dtype} numbers too large to be exact, so ids may have "
            "merged. Load it as text or as integers"
        )
    whole = np.where(present, values, 0).astype(np.int64)
    text = pa.array(whole, mask=~present).cast(pa.string())
    fractions = present & (whole != values)
    return pc.if_else(fractions, pa.array(values).cast(pa.string()), text) if fractions.any() else text


def _decimal_text(numbers: pa.Array) -> pa.Array:
    text = numbers.cast(pa.string())
    if (powers := flags(pc.match_substring(text, "E"))).any():  # Arrow writes a zero as 0E-9
        plain = pa.array(map(id_text, numbers.filter(powers).to_pylist()), pa.string())
        text = pc.replace_with_mask(text, pa.array(powers), plain)
    return pc.replace_substring_regex(text, r"\.0+$", "")


def respelt(ids: pa.Array) -> pa.Array:
    """Trimmed ids in their one spelling. The same array, if none can have another."""
    decimal = flags(pc.match_substring(ids, ".0")) | flags(pc.match_substring(ids, ",0"))
    odd = (decimal | ~flags(pc.string_is_ascii(ids))) & ~flags(pc.starts_with(ids, GUEST))
    if not odd.any():
        return ids
    spellings = pa.array(map(as_read, ids.filter(odd).to_pylist()), ids.type)
    return pc.replace_with_mask(ids, pa.array(odd), spellings)


def is_missing(text: pa.Array, spellings: frozenset[str] = MISSING) -> np.ndarray:
    return flags(pc.is_in(text, pa.array(sorted(spellings))))


def is_negative(text: pa.Array) -> np.ndarray:
    """Such as -2, and as accounts write it: (2) or 2-."""
    return flags(pc.match_substring_regex(text, r"^[-\x{2212}(] ?[0.,]*[1-9]|[1-9][0.,]*-$"))


def as_numbers(text: pa.Array) -> np.ndarray:
    """float64, with NaN for whatever is not a number. A comma is a decimal mark."""
    text = pc.replace_substring(text, ",", ".")
    numbers = pc.if_else(pc.match_substring_regex(text, _NUMBER), text, None)
    return numbers.cast(pa.float64()).to_numpy(zero_copy_only=False)
