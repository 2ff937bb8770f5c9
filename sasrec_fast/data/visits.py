"""A visit is all of a user's events at one time stamp, such as an invoice's lines. They have no order."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..spec.columns import GAP, TYPE
from .hashing import id_hashes, mixed
from .histories import Histories, blocks_of, offsets_of, starts_of_runs
from .log import Log, Report
from .types import AIMED

# The column that is true for an event in the same visit as the one before it. Without it, none is.
TIED = "tied"


def in_visits(log: Log, reorder: bool = True) -> Log:
    """Marks the visits, and orders each by a hash of its ids, so that the file's order counts for nothing."""
    if log.times is None:
        return log
    tied = ~starts_of_runs(log.times)
    tied[log.histories.offsets[:-1][log.histories.lengths > 0]] = False
    if not tied.any() or _second_column_settles(tied, log.report):
        return log
    histories = log.histories.with_columns(tied=tied)
    if reorder:
        users, items = id_hashes(log.users), id_hashes(log.items)
        histories = _sorted_within(histories, lambda owners, rows: mixed(mixed(users[owners]) ^ items[rows]))
    return replace(log, histories=histories, stored_train=None)


def _second_column_settles(tied: np.ndarray, report: Report) -> bool:
    """Whether most ties have a true order, as from a position beside a date. A log keeps only the date."""
    two_columns = ", then " in report.columns.get("time", "")
    return two_columns and (report.tied_share or 0) < (tied | np.roll(tied, -1)).mean() / 2


def reshuffled(histories: Histories, random: np.random.Generator) -> Histories:
    """With each visit's events in a new order."""
    if TIED not in histories.columns:
        return histories
    return _sorted_within(histories, lambda _, rows: random.integers(2**64, size=len(rows), dtype=np.uint64))


def _sorted_within(histories: Histories, keys: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Histories:
    """Each visit sorted by `keys(users, items)`, which gives uint64, and then by type."""
    moved = {name: column.copy() for name, column in histories.columns.items() if name not in (TIED, GAP)}
    items = histories.items.copy()
    for first, last in blocks_of(histories.offsets):
        block, start = histories.select(slice(first, last)), histories.offsets[first]
        starts = visit_starts(block)
        shared = np.flatnonzero(~starts | np.r_[~starts[1:], False])
        low = keys(block.owners()[shared] + first, block.items[shared]) >> np.uint64(32)
        key = starts[shared].cumsum(dtype=np.uint64) << np.uint64(32) | low
        order = shared[np.lexsort((block.columns[TYPE][shared], key)) if TYPE in moved else np.argsort(key)]
        for column in (items, *moved.values()):
            column[start + shared] = column[start + order]
    return replace(histories, items=items).with_columns(**moved)


def visit_starts(histories: Histories) -> np.ndarray:
    """True for each visit's first event."""
    if TIED not in histories.columns:
        return np.ones(histories.events, bool)
    starts = ~histories.columns[TIED]
    starts[histories.offsets[:-1][histories.lengths > 0]] = True
    return starts


def visits_between(
    histories: Histories, starts: np.ndarray, ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The user, place and size of each visit with a target that begins from `starts` and before `ends`."""
    lengths = np.maximum(ends - starts, 0)
    offsets, users = offsets_of(lengths), np.repeat(np.arange(len(histories)), lengths)
    places = np.arange(offsets[-1]) + (starts - offsets[:-1])[users]
    if TIED in histories.columns:
        first = np.flatnonzero(~histories.columns[TIED][histories.offsets[users] + places])
    else:
        first = np.arange(len(places))
    following = np.minimum(np.r_[first[1:], len(places)], offsets[users[first] + 1])
    if AIMED in histories.columns:
        before = offsets_of(histories.columns[AIMED][histories.offsets[users] + places])
        first, following = (part[before[following] > before[first]] for part in (first, following))
    return users[first], places[first], following - first


def last_visit_before(histories: Histories, ends: np.ndarray) -> np.ndarray:
    """The place of each user's last visit with a target that begins before `ends`, or 0."""
    firsts = np.flatnonzero(visit_starts(histories))
    if AIMED in histories.columns:
        firsts = firsts[np.logical_or.reduceat(histories.columns[AIMED], firsts)]
    return last_before(histories, firsts, ends)


def last_before(histories: Histories, events: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The place of each user's last among these sorted events that comes before `ends`, or 0."""
    found = np.r_[0, events][np.searchsorted(events, histories.offsets[:-1] + ends)]
    return np.maximum(found - histories.offsets[:-1], 0)


def one_for_each(users: np.ndarray) -> np.ndarray:
    """The index of one entry of each user in a sorted array, drawn evenly and the same every time."""
    first = np.flatnonzero(starts_of_runs(users))
    return first + np.random.default_rng(0).integers(np.diff(np.r_[first, len(users)]))
