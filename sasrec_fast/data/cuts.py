"""Splits at the same two times for every user."""

from datetime import UTC, datetime, timedelta

import numpy as np

from ..errors import InputError
from . import dates
from .log import Log
from .options import SplitOptions
from .splits import Split, split_at


def split_by_time(
    log: Log, options: SplitOptions, date_order: str = "auto", learnt: np.ndarray | int = 0
) -> Split:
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
            at_share(times, 0.9)
            if early is None
            else max(early, at_share(times, (1 + (times < early).mean()) / 2))
        )
    if early is None:
        early = min(late, at_share(times, (times < late).mean() * 8 / 9))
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
    split = split_at(log, counts, options.targets or "last", description, learnt)
    if not sizes[0] or not (len(split.test) or np.any(learnt)):
        problem = (
            "nobody in the test period has an earlier event" if sizes[0] and sizes[2] else "a period is empty"
        )
        span = f"{show_time(log, int(times.min()))} to {show_time(log, int(times.max()))}"
        raise InputError(f"cannot split {description}; {problem}. The log runs from {span}")
    return split


def at_share(times: np.ndarray, share: float) -> int:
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
            return at_share(log.times, share)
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
