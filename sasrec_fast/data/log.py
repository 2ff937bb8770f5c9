"""An event log, once read: histories in the user's own ids, and how they came about."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from .dates import TICKS
from .histories import BLOCK_EVENTS, Histories, offsets_of
from .ids import GUEST, Ids
from .storage import IN_MEMORY, Storage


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
    time_scale: int = 1  # Log.times is the source's numbers times this, which keeps their decimals
    tied_share: float | None = None  # of events as read, that share their time with another of the user's
    dropped: tuple[Dropped, ...] = ()
    steps: tuple[Counts, ...] = ()
    notes: tuple[str, ...] = ()
    generated: bool = False
    event_types: tuple[str, ...] = ()  # the names of all that were read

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

    Users and items are numbered by their ids (shorter first, then by bytes), never by the order of rows.
    """

    histories: Histories
    users: Ids
    items: Ids
    times: np.ndarray | None = None  # [events] int64, beside histories.items
    report: Report = field(default_factory=Report)
    unknown_events: int = 0  # the 0s that in_catalogue left in the histories
    unknown_items: int = 0
    stored_train: Histories | None = None  # leave one out's training events, where a prepared log maps them
    descriptions: Mapping[str, dict[str, str]] = field(
        default_factory=dict
    )  # "title", "category": by item id
    target_event: str = ""  # where only events of that type are scored

    def counts(self, step: str) -> Counts:
        return Counts(step, self.histories.events, len(self.users), len(self.items))

    @property
    def guests(self) -> np.ndarray:
        """Which users are one order or session of somebody unknown, and so no customer. [users] bool"""
        starts = np.append(self.users.utf8, np.uint8(0))[self.users.offsets[:-1]]
        return starts == ord(GUEST[0])

    def without_guests(self) -> "Log":
        """With the same catalogue."""
        guests = self.guests
        if not guests.any():
            return self
        users, histories = self.users.take(np.flatnonzero(~guests)), self.histories.select(~guests)
        times = None if self.times is None else self.times[np.repeat(~guests, self.histories.lengths)]
        return replace(self, histories=histories, users=users, times=times, stored_train=None)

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

    @cached_property
    def has_clock(self) -> bool:
        """Whether times compare between users. Places in a history, which start again for each, do not."""
        if self.times is None or self.report.time_unit is not None:
            return self.times is not None
        firsts = self.times[self.histories.offsets[:-1][self.histories.lengths > 0]]
        if len(firsts) < 2 or firsts.min() > self.report.time_scale:  # places start at 0 or 1
            return True
        return bool((firsts != firsts.min()).mean() > 0.1)

    def moments(self, events: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The events' times as float64: seconds for dates, whatever their unit, or the log's numbers."""
        assert self.times is not None
        ticks = TICKS[self.report.time_unit] if self.report.time_unit else self.report.time_scale
        whole, rest = np.divmod(self.times[events], ticks)
        return whole + rest / ticks

    def in_catalogue(self, items: Ids) -> "Log":
        """The same events in the rows of another catalogue, such as a stored model's.

        An item that it lacks becomes 0 and keeps its place, so that splitting picks the same targets.
        Splits leave those 0s out of every input; `histories.known()` does so for other uses.
        """
        if items == self.items:
            return self
        rows = np.concatenate([np.zeros(1, np.int32), items.rows(self.items)])
        moved = _renumber(self.histories.items, rows, out=np.empty(self.histories.events, np.int32))
        return replace(
            self,
            histories=replace(self.histories, items=moved),
            items=items,
            stored_train=None,
            unknown_events=len(moved) - int(np.count_nonzero(moved)),
            unknown_items=self.unknown_items + len(self.items) - int(np.count_nonzero(rows)),
        )

    def where(self, keep: np.ndarray, storage: Storage = IN_MEMORY) -> "Log":
        """The events that a mask picks, without the users and items left with none."""
        lengths = self.histories.count_where(keep)
        users = np.flatnonzero(lengths)
        columns = {name: _picked(column, keep, storage) for name, column in self.histories.columns.items()}
        kept = Histories(_picked(self.histories.items, keep, storage), offsets_of(lengths[users]), columns)
        used = kept.item_counts(len(self.items)) > 0
        used[0] = False
        _renumber(kept.items, np.cumsum(used, dtype=np.int32), out=kept.items)
        return replace(
            self,
            histories=kept,
            users=self.users.take(users),
            items=self.items.take(np.flatnonzero(used)),
            times=None if self.times is None else _picked(self.times, keep, storage),
            stored_train=None,
        )


def _picked(values: np.ndarray, keep: np.ndarray, storage: Storage) -> np.ndarray:
    picked, filled = storage.array(int(np.count_nonzero(keep)), values.dtype), 0
    for start in range(0, len(values), BLOCK_EVENTS):
        block = values[start : start + BLOCK_EVENTS][keep[start : start + BLOCK_EVENTS]]
        picked[filled : filled + len(block)] = block
        filled += len(block)
    return picked


def _renumber(items: np.ndarray, rows: np.ndarray, out: np.ndarray) -> np.ndarray:
    for start in range(0, len(items), BLOCK_EVENTS):
        out[start : start + BLOCK_EVENTS] = rows[items[start : start + BLOCK_EVENTS]]
    return out
