"""Splits that the user chooses: one cut in time for everyone, or their own files."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np

from ..errors import InputError
from . import dates
from .histories import Histories, gather_runs, offsets_of
from .log import Log
from .options import SplitOptions
from .splits import Split, split_at

OWN_FILES = "from your own files"  # the description of such a split


def split_by_time(log: Log, options: SplitOptions, date_order: str = "auto") -> Split:
    """Training is everything before `validation_from`; an event exactly at a cut belongs after it."""
    times = log.times
    if times is None:
        raise InputError(
            f"{log.report.source} has no time column, which a split by time needs. Name one with --time-col"
        )
    early = _cut(log, options.validation_from, "--validation-from", date_order)
    late = _cut(log, options.test_from, "--test-from", date_order)
    if late is None:
        late = (
            _at_share(times, 0.9)
            if early is None
            else max(early, _at_share(times, (1 + (times < early).mean()) / 2))
        )
    if early is None:
        early = min(late, _at_share(times, (times < late).mean() * 8 / 9))
    if early > late:
        raise InputError(
            f"validation starts at {show_time(log, early)}, after the test at {show_time(log, late)}"
        )
    counts = [log.histories.count_where(times < cut) for cut in (early, late)]
    sizes = np.diff([0, counts[0].sum(), counts[1].sum(), len(times)])
    description = (
        f"by time: {sizes[0]:,} training events, {sizes[1]:,} for validation from {show_time(log, early)}, "
        f"{sizes[2]:,} for the test from {show_time(log, late)}"
    )
    split = split_at(log, counts[0], counts[1], options.targets, description)
    if not sizes[0] or not len(split.test):
        problem = (
            "nobody in the test period has an earlier event" if sizes[0] and sizes[2] else "a period is empty"
        )
        span = f"{show_time(log, int(times.min()))} to {show_time(log, int(times.max()))}"
        raise InputError(f"cannot split {description}; {problem}. The log runs from {span}")
    return split


def _at_share(times: np.ndarray, share: float) -> int:
    place = min(round(share * len(times)), len(times) - 1)
    return int(np.partition(times, place)[place])


def _cut(log: Log, given: object, flag: str, date_order: str) -> int | None:
    if given is None:
        return None
    assert log.times is not None
    text = str(given).strip()
    number = dates.number(text.removesuffix("%"))
    if number is not None:
        share = (number[0] + number[1] / dates.NANOS) / (100 if text.endswith("%") else 1)
        if 0 < share < 1:
            return _at_share(log.times, share)
        if text.endswith("%"):
            raise InputError(f"{flag} {text}: a share lies between 0% and 100%")
        return -(-(number[0] * dates.NANOS + number[1]) * log.report.time_scale // dates.NANOS)
    readings = {time for order, time in dates.moments(text).items() if date_order in ("auto", order)}
    if len(readings) != 1:
        problem = "is ambiguous" if readings else "is not a time"
        raise InputError(f"{flag} {text!r} {problem}. Give a share such as 80%, or a date such as 2024-01-31")
    if log.report.time_unit is None:
        raise InputError(
            f"{flag} is a date, but the log's times are plain numbers. Give one of those, or a share"
        )
    return -(-readings.pop() * dates.TICKS[log.report.time_unit] // dates.NANOS)


def show_time(log: Log, time: int) -> str:
    """One of `log.times`, for a person to read."""
    if log.report.time_unit is not None:
        seconds = time // dates.TICKS[log.report.time_unit]
        if -6e10 < seconds < 2e11:
            return f"{datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds):%Y-%m-%d %H:%M:%S}"
    return str(time if log.report.time_scale == 1 else time / log.report.time_scale)


def joined(train: Log, validation: Log | None, test: Log | None) -> tuple[Log, np.ndarray, np.ndarray]:
    """One log of each user's events, file after file, and where the second and third files start."""
    logs = {stage: log for stage, log in enumerate((train, validation, test)) if log is not None}
    users, items = train.users, train.items
    for log in list(logs.values())[1:]:
        users, items = users.grown(log.users), items.grown(log.items)
    starts, lengths = np.zeros((2, len(users), 3), np.int64)
    values, before = [], 0
    for stage, log in logs.items():
        rows = users.rows(log.users)
        starts[rows, stage], lengths[rows, stage] = before + log.histories.offsets[:-1], log.histories.lengths
        values.append(log.in_catalogue(items).histories.items)
        before += log.histories.events
    events = np.concatenate(values)
    notes = list(train.report.notes)
    for stage, log in list(logs.items())[1:]:
        _refuse_copies(events, starts[:, [0, stage]], lengths[:, [0, stage]], log)
        notes += log.report.lines() + _overlap(train, log)
    histories = Histories(
        gather_runs(events, starts.ravel(), lengths.ravel())[0], offsets_of(lengths.sum(axis=1))
    )
    whole = Log(histories, users, items, report=replace(train.report, notes=tuple(notes), time_unit=None))
    return whole, lengths[:, 0], lengths[:, :2].sum(axis=1)


def _refuse_copies(events: np.ndarray, starts: np.ndarray, lengths: np.ndarray, held: Log) -> None:
    """Some tools write whole histories into the held-out files, whose events would then count twice."""
    both = (lengths[:, 0] >= 2) & (lengths[:, 1] > 0)
    if both.any() and (lengths[both, 1] >= lengths[both, 0]).all():
        trained, again = (gather_runs(events, starts[both, side], lengths[both, 0])[0] for side in (0, 1))
        if np.array_equal(trained, again):
            raise InputError(
                f"every history in {held.report.source} starts with the user's training events again. "
                "It must hold only the events that come after them"
            )


def _overlap(train: Log, held: Log) -> list[str]:
    same_clock = (
        train.report.time_unit == held.report.time_unit and train.report.time_scale == held.report.time_scale
    )
    if train.times is None or held.times is None or not same_clock:
        return []
    rows = train.users.rows(held.users)
    ends = train.times[train.histories.offsets[rows[rows >= 0] + 1] - 1]
    early = int((held.times[held.histories.offsets[:-1][rows >= 0]] < ends).sum())
    note = (
        f"{early:,} users have an event in {held.report.source} that is older than their last training event"
    )
    return [note] if early else []
