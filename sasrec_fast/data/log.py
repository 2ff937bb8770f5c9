"""An event log, once read: histories in the user's own ids, and how they came about."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from .histories import BLOCK_EVENTS, Histories, offsets_of
from .ids import Ids


@dataclass(frozen=True)
class Dropped:
    """Rows left out for one reason."""

    reason: str
    rows: int
    first: str = ""  # where the first of them is, such as "line 7"


@dataclass(frozen=True)
class Counts:
    """The size of the log after one step of reading or filtering."""

    step: str
    events: int
    users: int
    items: int


@dataclass(frozen=True)
class Report:
    """What was understood of the source, and what was left out."""

    source: str = ""
    format: str = ""
    columns: dict[str, str] = field(default_factory=dict)  # "user", "item", "time", ...: the column's name
    time_unit: str | None = None  # of Log.times: "s", "ms", "us" or "ns" since 1970; None for a bare order
    dropped: tuple[Dropped, ...] = ()
    steps: tuple[Counts, ...] = ()
    notes: tuple[str, ...] = ()
    generated: bool = False

    def lines(self) -> list[str]:
        """For a person to read. They hold the user's text, so print them without markup."""
        columns = ", ".join(f"{role} = {name}" for role, name in self.columns.items())
        lines = [f"{self.source}: {self.format}" + (f"; {columns}" if columns else ""), *self.notes]
        for drop in self.dropped:
            first = f" (the first: {drop.first})" if drop.first else ""
            lines.append(f"dropped {drop.rows:,} {'row' if drop.rows == 1 else 'rows'}: {drop.reason}{first}")
        if len(self.steps) > 1:
            lines += [
                f"{s.step}: {s.events:,} events, {s.users:,} users, {s.items:,} items" for s in self.steps
            ]
        return lines


@dataclass(frozen=True, eq=False)
class Log:
    """History `u` belongs to `users.texts([u])[0]`, and its values are rows of `items`.

    Users and items are numbered by their ids (shorter first, then by bytes), never by their places in the file.
    """

    histories: Histories
    users: Ids
    items: Ids
    times: np.ndarray | None = None  # [events] int64, beside histories.items
    report: Report = field(default_factory=Report)
    unknown_events: int = 0  # the 0s that in_catalogue left in the histories
    unknown_items: int = 0

    def counts(self, step: str) -> Counts:
        return Counts(step, self.histories.events, len(self.users), len(self.items))

    @cached_property
    def fingerprint(self) -> str:
        """The same for the same ids and histories, however they were stored."""
        digest = hashlib.sha256()
        for array in (
            *(self.users.offsets, self.users.utf8, self.items.offsets, self.items.utf8),
            *(self.histories.offsets, self.histories.items),
        ):
            digest.update(len(array).to_bytes(8, "little"))
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:32]

    def in_catalogue(self, items: Ids) -> "Log":
        """The same events in the rows of another catalogue, such as a stored model's.

        An item that it lacks becomes 0 and keeps its place, so that splitting picks the same targets.
        Splits leave those 0s out of every input; `histories.known()` does so for other uses.
        """
        if items == self.items:
            return self
        rows = np.concatenate([np.zeros(1, np.int32), items.rows(self.items)])
        moved = look_up(rows, self.histories.items)
        return replace(
            self,
            histories=Histories(moved, self.histories.offsets),
            items=items,
            unknown_events=len(moved) - int(np.count_nonzero(moved)),
            unknown_items=self.unknown_items + len(self.items) - int(np.count_nonzero(rows)),
        )

    def where(self, keep: np.ndarray) -> "Log":
        """The events that a mask picks, without the users and items left with none."""
        kept = self.histories.where(keep)
        users = np.flatnonzero(kept.lengths)
        used = kept.item_counts(len(self.items)) > 0
        used[0] = False
        return replace(
            self,
            histories=Histories(
                look_up(np.cumsum(used, dtype=np.int32), kept.items), offsets_of(kept.lengths[users])
            ),
            users=self.users.take(users),
            items=self.items.take(np.flatnonzero(used)),
            times=None if self.times is None else self.times[keep],
        )


def look_up(table: np.ndarray, index: np.ndarray) -> np.ndarray:
    """`table[index]`, without NumPy's 8-byte copy of the whole index."""
    values = np.empty(len(index), table.dtype)
    for start in range(0, len(index), BLOCK_EVENTS):
        values[start : start + BLOCK_EVENTS] = table[index[start : start + BLOCK_EVENTS]]
    return values
