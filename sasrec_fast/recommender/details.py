"""The times and types that a request may give beside its history."""

import math
import warnings
from collections.abc import Mapping
from datetime import date

import numpy as np

from ..data import dates
from ..data.gaps import gap_steps
from ..data.types import type_code, type_name
from ..errors import InputError
from ..spec.columns import GAP, TYPE
from ..spec.settings import Settings
from .lookups import Items, as_list

Columns = Mapping[str, np.ndarray]
NO_COLUMNS: Columns = {}


def request_columns(
    settings: Settings, known: np.ndarray, times: Items | None, events: Items | None, warn: bool, since: float
) -> tuple[Columns, list[str]]:
    """For the `known` ones among a history's items, with the event types that the model lacks.

    What the model does not read is only checked. `since` is the time of the event before the history, or NaN.
    """
    columns, strange = {}, []
    if times is not None:
        moments = np.array([*map(_seconds, _one_each(times, "times", len(known)))])
        if (np.diff(moments[~np.isnan(moments)]) < 0).any():
            raise InputError("the times must not fall: give the history oldest first")
        columns[GAP] = gap_steps(np.append(since, moments))[1:]
    if events is not None:
        names = ["" if _is_blank(n) else type_name(n) for n in _one_each(events, "events", len(known))]
        strange = sorted(set(names) - {"", *settings.event_types}) if settings.event_types else []
        if warn and strange:
            known_types = ", ".join(settings.event_types)
            warnings.warn(f"the model knows no event type {min(strange)!r}, only {known_types}", stacklevel=4)
        columns[TYPE] = np.array([*map(type_code, names)], np.uint32)
    read = {name: columns[name][known] for name, _ in settings.columns() if name in columns}
    return {name: column for name, column in read.items() if column.any()}, strange  # all unknown is as none


def joined_columns(parts: list[tuple[int, Columns]]) -> Columns:
    """Of stretches of so many events, end to end. Where one lacks a column, that is unknown."""
    names = {name for _, columns in parts for name in columns}
    return {
        name: np.concatenate([columns.get(name, np.zeros(count, np.uint8)) for count, columns in parts])
        for name in names
    }


def _one_each(values: Items, what: str, count: int) -> list[object]:
    if len(listed := as_list(values, what, "values")) != count:
        raise InputError(f"the history has {count:,} items, but there are {len(listed):,} {what}")
    return listed


def _is_blank(value: object) -> bool:
    """As Python, NumPy and pandas leave a cell empty."""
    return value is None or str(value) in ("nan", "NaT", "<NA>")


def _seconds(time: object) -> float:
    """As `Log.moments` gives them. NaN is unknown."""
    if isinstance(time, np.generic):
        time = time.item()
    if isinstance(time, date):
        time = time.isoformat()
    if _is_blank(time):
        return math.nan
    if isinstance(time, str) and (number := dates.number(time)):
        time = number[0] + number[1] / dates.NANOS
    if isinstance(time, str) and len(time) < 80 and len(readings := set(dates.moments(time).values())) == 1:
        return readings.pop() / dates.NANOS
    if not isinstance(time, int | float) or isinstance(time, bool) or not abs(time) < 2**63:
        raise InputError(
            f"{time!r:.60} is not a time. Give seconds since 1970, or such as 2024-01-31T09:30:00Z"
        )
    low, high = dates.EPOCH_SECONDS
    return float(time) / next(
        (ticks for ticks in dates.TICKS.values() if low <= float(time) / ticks <= high), 1
    )
