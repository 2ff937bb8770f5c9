"""The user's own split: files of validation and test events, which follow those in the training file."""

from dataclasses import replace

import numpy as np

from ..errors import InputError
from .dates import TICKS
from .hashing import mixed
from .histories import Histories, offsets_of
from .log import Dropped, Log

OWN_FILES = "from your own files"  # the description of such a split


def joined(train: Log, validation: Log | None, test: Log | None) -> tuple[Log, np.ndarray, np.ndarray]:
    """One log of each user's events, file after file, and where the second and third files start."""
    whole, ends = train, []
    for held in (validation, test):
        ends.append(whole.histories.lengths)
        whole = whole if held is None else _followed(whole, held)
    first, second = (np.pad(lengths, (0, len(whole.users) - len(lengths))) for lengths in ends)
    return whole, first, second


def _followed(log: Log, held: Log) -> Log:
    users, items = log.users.grown(held.users), log.items.grown(held.items)
    rows, report = users.rows(held.users), log.report
    earlier, later = log.histories, held.in_catalogue(items).histories
    if timed := log.has_clock and held.has_clock and bool(report.time_unit) == bool(held.report.time_unit):
        report = max(report, held.report, key=lambda each: TICKS.get(each.time_unit or "", each.time_scale))
        earlier, later = (
            histories.with_columns(time=_in_ticks(own, report.time_unit, report.time_scale))
            for histories, own in ((earlier, log), (later, held))
        )
    starts, lengths = np.zeros((2, len(users), 2), np.int64)
    starts[: len(earlier), 0], lengths[: len(earlier), 0] = earlier.offsets[:-1], earlier.lengths
    before = earlier.spans(starts[rows, 0], lengths[rows, 0])  # beside `later`, user for user
    _refuse_whole_histories(before, later, held.report.source)
    copies = _same_events(before, later) if timed else _too_many_repeats(before, later)
    later = later.where(~copies)
    starts[rows, 1], lengths[rows, 1] = earlier.events + later.offsets[:-1], later.lengths
    names = earlier.columns.keys() & later.columns.keys()
    columns = {name: np.r_[earlier.columns[name], later.columns[name]] for name in names}
    both = Histories(np.r_[earlier.items, later.items], np.array([0, earlier.events + later.events]), columns)
    both = both.spans(starts.ravel(), lengths.ravel())
    dropped = [Dropped("they repeat rows of an earlier file", int(copies.sum()))] * bool(copies.any())
    lines = replace(held.report, dropped=(*held.report.dropped, *dropped)).lines()
    notes = (*log.report.notes, *lines, *(_overlap(before, later, held.report.source) if timed else ()))
    report = replace(log.report, notes=notes, time_unit=report.time_unit, time_scale=report.time_scale)
    report = replace(report, event_types=tuple(sorted({*log.report.event_types, *held.report.event_types})))
    texts = {role: held.descriptions.get(role, {}) | own for role, own in log.descriptions.items()}
    columns = dict(both.columns)
    times = columns.pop("time", None)
    return Log(
        Histories(both.items, offsets_of(lengths.sum(axis=1)), columns),
        users,
        items,
        times,
        report,
        descriptions=texts,
    )


def _in_ticks(log: Log, unit: str | None, scale: int) -> np.ndarray:
    assert log.times is not None
    return log.times * (
        TICKS.get(unit or "", scale) // TICKS.get(log.report.time_unit or "", log.report.time_scale)
    )


def _refuse_whole_histories(before: Histories, later: Histories, source: str) -> None:
    """Some tools write whole histories into the held-out files, whose events would then count twice."""
    both = (before.lengths >= 2) & (later.lengths > 0)
    if both.any() and later.select(both).head(before.lengths[both]) == before.select(both):
        raise InputError(
            f"every history in {source} starts with the user's training events again. "
            "It must hold only the events that come after them"
        )


def _same_events(before: Histories, later: Histories) -> np.ndarray:
    old, new = (mixed(each.pairs()) + each.columns["time"].astype(np.uint64) for each in (before, later))
    return np.isin(new, old)


def _too_many_repeats(before: Histories, later: Histories) -> np.ndarray:
    """With no times, a copied row looks like a repeat. Only far more than in training give it away."""
    repeats = later.among(before)
    both = (before.lengths >= 2) & (later.lengths > 0)
    if not both.any():
        return np.zeros_like(repeats)
    usual = (before.repeats() - before.head(np.maximum(before.lengths - 1, 0)).repeats())[both].mean()
    found = (later.count_where(repeats)[both] / later.lengths[both]).mean()
    chance = 4 * np.sqrt(2 * max(found * (1 - found), usual * (1 - usual), 1 / both.sum()) / both.sum())
    return repeats & (found > 1.25 * usual + chance)


def _overlap(before: Histories, later: Histories, source: str) -> list[str]:
    both = (before.lengths > 0) & (later.lengths > 0)
    ends, starts = (
        before.columns["time"][before.offsets[1:][both] - 1],
        later.columns["time"][later.offsets[:-1][both]],
    )
    early = int((starts < ends).sum())
    return [f"{early:,} users have an event in {source} that is older than their last training event"] * bool(
        early
    )
