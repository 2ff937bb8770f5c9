"""Every user's items, oldest first, end to end in one array."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from typing import Any

import numpy as np

from ..errors import InputError

# Work that needs 8-byte temporaries is done this many events at a time.
BLOCK_EVENTS = 1 << 20


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """The [B + 1] boundaries of B runs with these lengths."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def blocks_of(offsets: np.ndarray, size: int | None = None) -> Iterator[tuple[int, int]]:
    """Ranges of whole runs, of about `size` elements each."""
    size = size or BLOCK_EVENTS
    cuts = np.searchsorted(offsets, np.arange(size, offsets[-1], size))
    return pairwise(np.unique(np.r_[0, cuts, len(offsets) - 1]).tolist())


def gather_runs(values: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each `values[start : start + length]` end to end, and their offsets."""
    offsets = offsets_of(lengths)
    gathered = np.empty(offsets[-1], values.dtype)
    for first, last in blocks_of(offsets):
        index = np.repeat(starts[first:last] - offsets[first:last], lengths[first:last])
        index += np.arange(offsets[first], offsets[last])
        gathered[offsets[first] : offsets[last]] = values[index]
    return gathered, offsets


def starts_of_runs(values: np.ndarray) -> np.ndarray:
    """True where a value differs from the one before it."""
    starts = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=starts[1:])
    return starts


@dataclass(frozen=True, eq=False)
class Histories:
    """History `u` is `items[offsets[u] : offsets[u + 1]]`. Items are rows from 1. A history may be empty.

    The arrays may be read-only memory maps, and may be shared between objects: never write to them.
    """

    items: np.ndarray  # [events] int32
    offsets: np.ndarray  # [users + 1] int64
    # More about each event, by name. Whatever picks events picks these too. [events] each
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        items, offsets = np.asarray(self.items), np.ascontiguousarray(self.offsets, np.int64)
        if items.ndim != 1 or (items.size and items.dtype.kind not in "iu"):
            raise InputError(f"histories hold a flat array of item rows, not {items.dtype} {items.shape}")
        if items.size and items.dtype != np.int32 and not 0 <= items.min() <= items.max() < 2**31:
            raise InputError(f"item rows run from {items.min()} to {items.max()}, outside 0 to 2**31 - 1")
        if offsets.ndim != 1 or not len(offsets) or offsets[0] != 0 or offsets[-1] != len(items):
            raise InputError(f"offsets must run from 0 to the number of events, {len(items)}")
        if (offsets[1:] < offsets[:-1]).any():
            raise InputError("offsets must never fall")
        for name, column in self.columns.items():
            if len(column) != len(items):
                raise InputError(f"there are {len(items):,} events, but {len(column):,} values of {name}")
        object.__setattr__(self, "items", np.ascontiguousarray(items, np.int32))
        object.__setattr__(self, "offsets", offsets)

    @classmethod
    def from_lists(cls, histories: Iterable[Sequence[int] | np.ndarray]) -> "Histories":
        histories = list(histories)
        lengths = np.fromiter(map(len, histories), np.int64, len(histories))
        return cls(np.fromiter(chain.from_iterable(histories), np.int64), offsets_of(lengths))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, user: int) -> np.ndarray:
        user = range(len(self))[user]
        return self.items[self.offsets[user] : self.offsets[user + 1]]

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.__getitem__, range(len(self)))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Histories)
            and np.array_equal(self.offsets, other.offsets)
            and np.array_equal(self.items, other.items)
        )

    def with_columns(self, **columns: np.ndarray) -> "Histories":
        return replace(self, columns={**self.columns, **columns})

    def rearranged(self, pick: Any, offsets: np.ndarray) -> "Histories":
        """The events that indices, a mask or a slice pick, as histories with these offsets."""
        columns = {name: column[pick] for name, column in self.columns.items()}
        return Histories(self.items[pick], offsets, columns)

    def tolist(self) -> list[list[int]]:
        return [history.tolist() for history in self]

    @property
    def events(self) -> int:
        return len(self.items)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def owners(self) -> np.ndarray:
        """The user of each event. [events] int32"""
        return np.repeat(np.arange(len(self), dtype=np.int32), self.lengths)

    def pairs(self) -> np.ndarray:
        """Each event's user and item as one number. [events] int64"""
        return self.owners().astype(np.int64) << 32 | self.items

    def among(self, others: "Histories") -> np.ndarray:
        """Whether each event's item is in the same user's history in `others`."""
        known, wanted = np.r_[np.sort(others.pairs()), np.iinfo(np.int64).max], self.pairs()
        return known[np.searchsorted(known, wanted)] == wanted

    def select(self, users: Any) -> "Histories":
        """The users picked by indices, a mask or a slice. A plain slice copies no items."""
        if isinstance(users, slice) and users.step in (None, 1):
            first, last, _ = users.indices(len(self))
            offsets = self.offsets[first : max(first, last) + 1]
            return self.rearranged(slice(offsets[0], offsets[-1]), offsets - offsets[0])
        starts = self.offsets[:-1][users]
        return self.spans(starts, self.offsets[1:][users] - starts)

    def spans(self, starts: np.ndarray, lengths: np.ndarray) -> "Histories":
        """One history for each `items[start : start + length]`."""
        columns = {name: gather_runs(column, starts, lengths)[0] for name, column in self.columns.items()}
        return Histories(*gather_runs(self.items, starts, lengths), columns)

    def head(self, counts: int | np.ndarray) -> "Histories":
        """Each user's oldest `counts` events."""
        return self.spans(self.offsets[:-1], np.minimum(self.lengths, counts))

    def tail(self, counts: int | np.ndarray) -> "Histories":
        """Each user's newest `counts` events."""
        lengths = np.minimum(self.lengths, counts)
        return self.spans(self.offsets[1:] - lengths, lengths)

    def after(self, counts: np.ndarray) -> "Histories":
        """Without each user's oldest `counts` events."""
        return self.tail(np.maximum(self.lengths - counts, 0))

    def count_where(self, chosen: np.ndarray) -> np.ndarray:
        """How many of each user's events a mask over the events picks."""
        counts = np.zeros(len(self), np.int64)
        for first, last in blocks_of(self.offsets):
            bounds = self.offsets[first : last + 1]
            counts[first:last] = np.diff(offsets_of(chosen[bounds[0] : bounds[-1]])[bounds - bounds[0]])
        return counts

    def where(self, keep: np.ndarray) -> "Histories":
        """The events that a mask picks. Users keep their places, even if left empty."""
        return self.rearranged(keep, offsets_of(self.count_where(keep)))

    def known(self) -> "Histories":
        """Without the 0s that stand for items outside the catalogue."""
        return self if self.items.all() else self.where(self.items != 0)

    def distinct(self) -> "Histories":
        """Each user's items, sorted and once each: what negatives avoid and what "seen" means."""
        items, lengths = [self.items[:0]], np.zeros(len(self), np.int64)
        for first, last in blocks_of(self.offsets):
            pairs = self.select(slice(first, last)).pairs()
            pairs.sort()
            pairs = pairs[starts_of_runs(pairs)]
            items.append(pairs.astype(np.int32))
            lengths[first:last] = np.bincount(pairs >> 32, minlength=last - first)
        return Histories(np.concatenate(items), offsets_of(lengths))

    def item_counts(self, catalogue: int) -> np.ndarray:
        """Events for each row of a catalogue of that many items. [catalogue + 1] int64"""
        self.check(catalogue, lowest=0)
        counts = np.zeros(catalogue + 1, np.int64)
        size = max(BLOCK_EVENTS, catalogue)
        for start in range(0, self.events, size):
            counts += np.bincount(self.items[start : start + size], minlength=catalogue + 1)
        return counts

    def repeats(self) -> np.ndarray:
        """How many of each user's events have an item that the user had before."""
        firsts = (self.select(slice(*block)).distinct().lengths for block in blocks_of(self.offsets))
        return self.lengths - np.concatenate([np.zeros(0, np.int64), *firsts])

    def repeat_share(self) -> float:
        return int(self.repeats().sum()) / max(1, self.events)

    def check(self, catalogue: int, lowest: int = 1) -> None:
        """Refuses a row that a table of `catalogue` items lacks."""
        for row in (self.items.min(), self.items.max()) if self.events else ():
            if not lowest <= row <= catalogue:
                raise InputError(f"item row {row} is outside the catalogue's rows, 1 to {catalogue}")
