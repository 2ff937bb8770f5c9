"""From the lists of ids that a caller gives to a model's rows."""

import warnings
from collections.abc import Iterable, Mapping

import numpy as np

from ..data import Ids
from ..data.ids import id_text
from ..errors import InputError
from .source import UnknownItemsWarning

Items = Iterable[object]


def as_list(values: Items, what: str, of: str = "item ids") -> list[object]:
    if type(values) is list:
        return values
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"the {what} must be a list of {of}, not {values!r:.60}")
    return values.tolist() if hasattr(values, "tolist") else list(values)


def known_rows(catalogue: Ids, items: Items, what: str, warn: bool) -> tuple[np.ndarray, list[str]]:
    """The rows of the known items, and the unknown ones."""
    items = as_list(items, what)
    rows = catalogue.rows(items)
    if np.count_nonzero(rows) == len(rows):
        return rows, []
    unknown = list(dict.fromkeys(id_text(items[place]) for place in np.flatnonzero(rows == 0).tolist()))
    if warn:
        shown = ", ".join(map(repr, unknown[:5])) + f" and {len(unknown) - 5:,} more" * (len(unknown) > 5)
        effect = "nothing is denied: " * (what == "deny list" and not rows.any())
        message = f"{effect}unknown items in the {what} were skipped: {shown}"
        warnings.warn(message, UnknownItemsWarning, stacklevel=4)
    return rows[rows > 0], unknown
