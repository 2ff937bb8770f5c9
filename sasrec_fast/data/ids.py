"""The user's own ids, which are text, and the rows that stand for them."""

import re
import unicodedata
from array import array
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from itertools import pairwise, repeat
from numbers import Integral, Real
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np

from ..errors import InputError
from .histories import gather_runs, offsets_of

# Up to here ids are looked up in a dict, the quickest way for one short history. It costs about
# 130 bytes an id, against 12 for the sorted hashes that larger catalogues use.
_DICT_LIMIT = 200_000
_BLOCK = 1 << 16
PADDING = " \t\n\r\0\xa0\u3000\u200b"  # trimmed from both ends of an id
GUEST = " guest "  # starts a guest's id. No id that is read starts with a space, so none can be the same
_FLOAT = re.compile(r"(?!\d{1,3}[.,]000$)(-?[0-9]+)[.,]0+")  # 17.000 may be seventeen thousand

Value = TypeVar("Value")


def id_text(value: object) -> str:
    """An id as text. The numbers 7 and 7.0 are both "7"; text is left alone, so "007" stays "007"."""
    if isinstance(value, str):
        return value
    if type(value) is int:  # several times quicker than asking Integral
        return str(value)
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            return value.decode()
        return value.hex()
    if isinstance(value, Decimal):
        return re.sub(r"\.0+$", "", f"{value:f}")
    if isinstance(value, Integral) or (isinstance(value, Real) and float(value).is_integer()):
        return str(int(value))  # type: ignore[call-overload]
    return str(value)


def as_read(text: str) -> str:
    """An id's one spelling: trimmed, with accents composed (macOS splits them), and 17850.0 as 17850."""
    return _whole(unicodedata.normalize("NFC", text.strip(PADDING)))


def _whole(text: str) -> str:
    number = _FLOAT.fullmatch(text)
    return number[1] if number else text


class Ids:
    """Distinct texts in consecutive rows, held as one UTF-8 buffer.

    Item rows start at 1, after padding. User rows start at 0 (`first=0`), so they index `Histories`.
    A text that is not here has row `first - 1`.
    """

    def __init__(self, texts: Iterable[object] = (), first: int = 1) -> None:
        names = [id_text(text) for text in texts]
        if len(set(names)) < len(names):
            twice = next(a for a, b in pairwise(sorted(names)) if a == b)
            raise InputError(f"the id {twice!r} is listed twice")
        encoded = [name.encode(errors="surrogatepass") for name in names]
        self.utf8 = np.frombuffer(b"".join(encoded), np.uint8)
        self.offsets = offsets_of(np.fromiter(map(len, encoded), np.int64, len(encoded)))
        self.first = first

    @classmethod
    def from_buffers(cls, utf8: np.ndarray, offsets: np.ndarray, first: int = 1) -> "Ids":
        """Around the `utf8` and `offsets` of texts known to be distinct, without copying them."""
        ids = cls(first=first)
        ids.utf8, ids.offsets = np.asarray(utf8), np.asarray(offsets, np.int64)
        return ids

    @classmethod
    def numbered(cls, count: int, prefix: str = "", first: int = 1) -> "Ids":
        """The ids "1" to `count`, each after `prefix`."""
        return cls((f"{prefix}{number}" for number in range(1, count + 1)), first)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), _BLOCK):
            yield from self._decode(np.arange(start, min(start + _BLOCK, len(self))))

    def __contains__(self, text: object) -> bool:
        return bool(self.rows([text])[0] >= self.first)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Ids)
            and self.first == other.first
            and np.array_equal(self.offsets, other.offsets)
            and np.array_equal(self.utf8, other.utf8)
        )

    def __repr__(self) -> str:
        return f"Ids({len(self):,} from row {self.first})"

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process hashes text differently, so the look-up tables stay behind.
        return Ids.from_buffers, (self.utf8, self.offsets, self.first)

    def tolist(self) -> list[str]:
        """Every id in row order; `Ids(that)` gives this back."""
        return list(self)

    def texts(self, rows: Any) -> list[str]:
        """The ids in these rows."""
        if type(rows) is list and "_dict" in vars(self):  # spares a short list the arrays
            with suppress(KeyError, TypeError):
                return [*map(self._texts.__getitem__, rows)]
        index = np.asarray(rows, np.int64).ravel() - self.first
        if len(index) and (index.min() < 0 or index.max() >= len(self)):
            raise InputError(f"a row is outside {self.first} to {self.first + len(self) - 1}")
        return self._decode(index)

    def rows(self, texts: Iterable[object]) -> np.ndarray:
        """The row of each id, or `first - 1` where it is unknown. 17850 and 17850.0 find each other. int32"""
        if type(texts) is list and len(texts) > 1 and len(self) <= _DICT_LIMIT:
            try:  # a request's ids are usually all known, and then this is three times as quick
                return np.frombuffer(array("i", itemgetter(*texts)(self._dict)), np.int32)
            except (KeyError, TypeError):
                pass
        names = [text if type(text) is str else id_text(text) for text in texts]
        rows = self._search(names)
        unknown = (rows < self.first).nonzero()[0].tolist()
        if not unknown:
            return rows
        # The texts of other Ids are spelt as they were read, and distinct: two must not meet in one row.
        distinct = isinstance(texts, Ids)
        spellings = [(_whole if distinct else as_read)(names[place]) for place in unknown]
        taken = set(rows.tolist()) if distinct else set()
        for place, spelling, row in zip(unknown, spellings, self._search(spellings).tolist(), strict=True):
            row = row if row >= self.first else self._floats.get(spelling, row)
            if row not in taken:
                rows[place] = row
            if distinct:
                taken.add(row)
        return rows

    def keyed(self, values: Mapping[Any, Value]) -> dict[str, Value]:
        """The values whose keys are known here, under the spelling that they have here."""
        rows = self.rows(values)
        known = (value for value, row in zip(values.values(), rows, strict=True) if row >= self.first)
        return dict(zip(self.texts(rows[rows >= self.first]), known, strict=True))

    def take(self, rows: np.ndarray) -> "Ids":
        """The ids in these distinct rows, numbered afresh."""
        index = np.asarray(rows, np.int64) - self.first
        starts = self.offsets[index]
        return Ids.from_buffers(*gather_runs(self.utf8, starts, self.offsets[index + 1] - starts), self.first)

    def grown(self, other: "Ids") -> "Ids":
        """These ids in the same rows, then those of `other` that are new."""
        new = other.take(np.flatnonzero(self.rows(other) < self.first) + other.first)
        offsets = np.concatenate([self.offsets, new.offsets[1:] + self.offsets[-1]])
        return Ids.from_buffers(np.concatenate([self.utf8, new.utf8]), offsets, self.first)

    def _decode(self, index: np.ndarray) -> list[str]:
        data = self.utf8.data
        bounds = zip(self.offsets[index].tolist(), self.offsets[index + 1].tolist(), strict=True)
        return [str(data[start:end], "utf-8", "surrogatepass") for start, end in bounds]

    def _search(self, names: list[str]) -> np.ndarray:
        unknown = self.first - 1
        if len(self) <= _DICT_LIMIT:
            return np.fromiter(map(self._dict.get, names, repeat(unknown)), np.int32, len(names))
        hashes, order = self._hashes
        wanted = np.fromiter(map(hash, names), np.int64, len(names))
        rows = np.full(len(names), unknown, np.int32)
        pending, slots = np.arange(len(names)), np.searchsorted(hashes, wanted)
        while len(pending):  # goes round again only past a text with the same hash
            same_hash = (slots < len(self)) & (hashes.take(slots, mode="clip") == wanted[pending])
            pending, slots = pending[same_hash], slots[same_hash]
            pairs = zip(pending.tolist(), self._decode(order[slots]), strict=True)
            found = np.fromiter((names[place] == text for place, text in pairs), bool, len(pending))
            rows[pending[found]] = order[slots[found]] + self.first
            pending, slots = pending[~found], slots[~found] + 1
        return rows

    @cached_property
    def _dict(self) -> dict[str, int]:
        return {text: row for row, text in enumerate(self, self.first)}

    @cached_property
    def _texts(self) -> dict[int, str]:
        return {row: text for text, row in self._dict.items()}

    @cached_property
    def _floats(self) -> dict[str, int]:
        """The rows of ids that are held as 17850.0, as some stored models and prepared logs have them."""
        marks = np.flatnonzero(np.isin(self.utf8[:-1], list(b".,")) & (self.utf8[1:] == ord("0")))
        index = np.searchsorted(self.offsets, marks, side="right") - 1
        return dict(zip(map(_whole, self._decode(index)), (index + self.first).tolist(), strict=True))

    @cached_property
    def _hashes(self) -> tuple[np.ndarray, np.ndarray]:
        hashes = np.fromiter(map(hash, self), np.int64, len(self))
        order = np.argsort(hashes).astype(np.int32)
        return hashes[order], order
