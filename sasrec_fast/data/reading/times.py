"""A column of times, read exactly: numbers in any unit, and dates in any usual spelling."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError
from .. import dates
from ..options import ReadOptions
from .source import Chunk, Ledger
from .values import as_text, flags, is_missing

UNREADABLE, NUMBER, DATE, CLOCK, ABSENT = range(5)
_KIND_NAMES = {NUMBER: "numbers", DATE: "dates", CLOCK: "times of day"}
# Dates are seconds since 1970, and clocks seconds since midnight. Where the order of day and month is still
# open, a date's `day` is its number in `TimeColumn.open_days`, and its midnight is added later.
_TIME = np.dtype([("kind", np.int8), ("whole", np.int64), ("billionths", np.int32), ("day", np.int32)])
Time = tuple[int, int, int, int]
_NO_TIME = (UNREADABLE, 0, 0, 0)


def _times(kind: int, whole: np.ndarray, billionths: Any = 0) -> np.ndarray:
    times = np.zeros(len(whole), _TIME)
    times["kind"], times["whole"], times["billionths"] = kind, whole, billionths
    return times


class TimeColumn:
    """Reads one column chunk by chunk, and learns on the way whether days or months come first."""

    def __init__(self, role: str, name: str, options: ReadOptions, ledger: Ledger) -> None:
        self.role, self.name, self.ledger = role, name, ledger
        self.pattern = options.time_format if role == "time" else None
        self.kind: int | None = None
        self.orders = [order for order in dates.ORDERS if options.date_order in ("auto", order)]  # still left
        self.open_days: dict[tuple[str, str], int] = {}

    def parsed(self, chunk: Chunk) -> Chunk:
        """The rows that have a time, with this column as records of `_TIME`. The others are reported."""
        column = chunk.columns[self.role]
        times = self._typed(column)
        times = self._text(as_text(column, self.name)) if times is None else times
        kinds = times["kind"].copy()
        if self.kind is None:
            counts = np.bincount(kinds, minlength=5)[[NUMBER, DATE, CLOCK]]
            self.kind = NUMBER + int(counts.argmax()) if counts.any() else None
        absent = kinds == ABSENT
        if (bad := ~absent & (kinds != self.kind)).any():
            value = str(column[int(bad.argmax())].as_py())[:80]
            problem = f"cannot read {value!r} as a time in the column {self.name!r}"
            if self.kind:
                problem += f", whose other values are {_KIND_NAMES[self.kind]}"
            if self.kind == DATE and len(self.orders) == 1:
                problem += f" in the order {_spelt(self.orders[0])}"
            where = chunk.where(int(bad.argmax()))
            self.ledger.broken(where, problem, int(bad.sum()), "mend it, give --time-format")
        return self.ledger.without(
            chunk.with_columns({self.role: times}).without(bad), absent[~bad], "no time"
        )

    def open_midnights(self, source: str) -> np.ndarray:
        """By `day`. Refuses to guess where the whole column has left day and month open."""
        starts = [0]
        for before, after in self.open_days:
            readings = {dates.midnights(before, after)[order] for order in self.orders}
            if len(readings) > 1:
                choices = " or ".join(f"--date-order {order}" for order in self.orders)
                raise InputError(
                    f"{source}: the date {before.strip()!r} in the column {self.name!r} is ambiguous, and no "
                    f"other date shows which part is the day and which the month.\n  say which with {choices}"
                )
            starts += readings
        if self.open_days or len(self.orders) == 1:
            self.ledger.note(f"dates are read as {_spelt(self.orders[0])}")
        return np.array(starts, np.int64)

    def _typed(self, column: pa.Array) -> np.ndarray | None:
        kind = column.type
        if self.pattern and not pa.types.is_temporal(kind):
            return None
        if pa.types.is_date(kind):
            return self._typed(column.cast(pa.timestamp("ms")))
        if pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
            ticks = dates.TICKS[kind.unit]
            whole, rest = np.divmod(column.cast(pa.int64()).fill_null(0).to_numpy(), ticks)
            times = _times(
                DATE if pa.types.is_timestamp(kind) else NUMBER, whole, rest * (dates.NANOS // ticks)
            )
        elif pa.types.is_signed_integer(kind):
            times = _times(NUMBER, column.fill_null(0).to_numpy())
        elif pa.types.is_floating(kind):
            values = column.to_numpy(zero_copy_only=False).astype(np.float64)
            if kind != pa.float64() and (np.abs(values) > 2**24).any():
                self.ledger.note(f"the column {self.name!r} is {kind}, too coarse to tell close times apart")
            usable = np.abs(values) < 2.0**63
            whole, rest = np.divmod(np.where(usable, values, 0), 1)
            times = _times(NUMBER, whole, np.minimum(np.rint(rest * dates.NANOS), dates.NANOS - 1))
            times["kind"][~usable] = UNREADABLE
        else:
            return None
        times["kind"][flags(column.is_null(nan_is_null=True))] = ABSENT
        return times

    def _text(self, text: pa.Array) -> np.ndarray:
        if not self.pattern and (times := self._uniform(text)) is not None:
            return times
        present = ~is_missing(text)
        if not present.all():
            times = _times(ABSENT, np.zeros(len(text)))
            times[present] = self._text(text.filter(present))
            return times
        return _each_distinct(text, self._by_pattern) if self.pattern else self._mixed(text)

    def _uniform(self, text: pa.Array) -> np.ndarray | None:
        """The spellings that Arrow converts at once: integers, decimals and ISO 8601."""
        digits = flags(pc.ascii_is_decimal(text)).all()
        if not digits and not pc.min(pc.binary_length(text)).as_py():
            return None
        kinds = [pa.int64()] if digits else [pa.timestamp("ns"), pa.timestamp("ns", "UTC")]
        # Nanoseconds hold only these years, and older releases of Arrow wrap the others round in silence.
        fits = digits or all("1678" <= (end.as_py() or "") < "2262" for end in pc.min_max(text).values())
        for kind in kinds if fits else ():
            with suppress(pa.ArrowInvalid):
                text[:1].cast(kind)  # Arrow goes on after a failure, slowly, so one value is tried first
                return self._typed(text.cast(kind))
        parts = pc.extract_regex(text, r"^(?P<whole>\d{1,18})(?:\.(?P<fraction>\d*))?$")
        if parts.null_count:
            return None
        return _times(NUMBER, parts.field(0).cast(pa.int64()).to_numpy(), _billionths(parts.field(1)))

    def _mixed(self, text: pa.Array) -> np.ndarray:
        """Dates and clocks are parsed apart, since each has few distinct values."""
        parts = pc.extract_regex(text, dates.AROUND_CLOCK)
        timed, times = flags(parts.is_valid()), np.zeros(len(text), _TIME)
        times[~timed] = _each_distinct(text.filter(~timed), self._without_clock)
        before, clock, fraction, half, after = parts.filter(timed).flatten()
        days = _each_distinct(pc.binary_join_element_wise(before, after, "\n"), self._around_clock)
        clocks = _each_distinct(pc.binary_join_element_wise(clock, half, ""), _clock)
        days["kind"][clocks["kind"] == UNREADABLE] = UNREADABLE
        days["whole"] += clocks["whole"]
        days["billionths"] = _billionths(fraction)
        times[timed] = days
        return times

    def _without_clock(self, text: str) -> Time:
        if number := dates.number(text):
            return NUMBER, *number, 0
        if compact := re.fullmatch(r"(\d{8})[T_ -](\d\d)(\d\d)(\d\d)(.*)", text):
            moment = dates.moments("{} {}:{}:{}{}".format(*compact.groups())).get("ymd")
            return _NO_TIME if moment is None else (DATE, *divmod(moment, dates.NANOS), 0)
        return self._date(text, "")

    def _around_clock(self, text: str) -> Time:
        return (CLOCK, 0, 0, 0) if text == "\n" else self._date(*text.split("\n"))

    def _date(self, before: str, after: str) -> Time:
        starts = dates.midnights(before, after)
        if not (left := [order for order in self.orders if order in starts]):
            return _NO_TIME
        self.orders = left
        if len({starts[order] for order in left}) == 1:
            return DATE, starts[left[0]], 0, 0
        return DATE, 0, 0, self.open_days.setdefault((before, after), len(self.open_days) + 1)

    def _by_pattern(self, text: str) -> Time:
        try:
            moment = datetime.strptime(text, self.pattern or "")
        except (ValueError, re.error):
            return _NO_TIME
        whole = moment.replace(microsecond=0, tzinfo=moment.tzinfo or UTC).timestamp()
        return DATE, int(whole), moment.microsecond * 1000, 0


def _spelt(order: str) -> str:
    return ", ".join({"d": "day", "m": "month", "y": "year"}[letter] for letter in order)


@lru_cache(1 << 18)
def _clock(text: str) -> Time:
    seconds = dates.clock_seconds(text)
    return _NO_TIME if seconds is None else (CLOCK, seconds, 0, 0)


def _billionths(digits: pa.Array) -> np.ndarray:
    return pc.ascii_rpad(pc.utf8_slice_codeunits(digits, 0, 9), 9, "0").cast(pa.int32()).to_numpy()


def _each_distinct(text: pa.Array, parse: Callable[[str], Time]) -> np.ndarray:
    coded = text.dictionary_encode()
    return np.array([parse(value) for value in coded.dictionary.to_pylist()], _TIME).take(coded.indices)
