"""A column of times, read exactly: numbers in any unit, and dates in any usual spelling."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError
from .. import dates
from ..options import ReadOptions
from .source import Chunk, Ledger, Reread
from .values import as_text, flags, is_missing

UNREADABLE, NUMBER, DATE, CLOCK, ABSENT = range(5)
_KIND_NAMES = {NUMBER: "numbers", DATE: "dates", CLOCK: "times of day"}


@dataclass
class Times:
    """Dates are seconds since 1970, and clocks seconds since midnight."""

    kinds: np.ndarray
    whole: np.ndarray  # int64
    billionths: np.ndarray  # int32

    @classmethod
    def of(cls, kind: int, whole: np.ndarray, billionths: np.ndarray | None = None) -> "Times":
        billionths = np.zeros(len(whole), np.int32) if billionths is None else billionths.astype(np.int32)
        return cls(np.full(len(whole), kind, np.int8), whole.astype(np.int64), billionths)

    def fill(self, rows: np.ndarray, other: "Times") -> None:
        self.kinds[rows], self.whole[rows], self.billionths[rows] = other.kinds, other.whole, other.billionths


class TimeColumn:
    """Reads one column chunk by chunk, and learns on the way whether days or months come first."""

    def __init__(self, name: str, options: ReadOptions, ledger: Ledger, orders: list[str] | None) -> None:
        self.name, self.pattern, self.ledger = name, options.time_format, ledger
        self.kind: int | None = None
        # The orders that no date has ruled out. Dates are read in the first of them.
        self.orders = orders or (list(dates.ORDERS) if options.date_order == "auto" else [options.date_order])
        self.doubts: dict[frozenset[str], str] = {}  # for two orders, a date that they read differently

    def read(self, column: pa.Array, chunk: Chunk, wanted: np.ndarray) -> tuple[Times, np.ndarray]:
        """The times, and which of the wanted rows have one. The others are reported."""
        times = self._typed(column)
        if times is None:
            column = as_text(column, self.name)
            times = self._text(column if wanted.all() else pc.if_else(wanted, column, ""))
        if self.kind is None:
            counts = np.bincount(times.kinds[wanted], minlength=5)[[NUMBER, DATE, CLOCK]]
            self.kind = NUMBER + int(counts.argmax()) if counts.any() else None
        absent, good = wanted & (times.kinds == ABSENT), wanted & (times.kinds == self.kind)
        if absent.any():
            self.ledger.drop("no time", int(absent.sum()), chunk.where(int(absent.argmax())))
        if len(bad := np.flatnonzero(wanted & ~absent & ~good)):
            others = f", whose other values are {_KIND_NAMES[self.kind]}" if self.kind else ""
            value = str(column[int(bad[0])].as_py())[:80]
            clue = (
                f" in the order {_spelt(self.orders[0])}"
                if len(self.orders) == 1 and self.kind == DATE
                else ""
            )
            problem = f"cannot read {value!r} as a time in the column {self.name!r}{others}{clue}"
            self.ledger.broken(chunk.where(int(bad[0])), problem, len(bad), "mend it, give --time-format")
        return times, good

    def finish(self, source: str) -> None:
        """Refuses to guess where the whole column has left day and month open."""
        doubt = next((text for pair, text in self.doubts.items() if pair <= set(self.orders)), None)
        if doubt:
            choices = " or ".join(f"--date-order {order}" for order in self.orders)
            raise InputError(
                f"{source}: the date {doubt!r} in the column {self.name!r} is ambiguous, and no other "
                f"date shows which part is the day and which the month.\n  say which with {choices}"
            )
        if self.doubts or len(self.orders) == 1:
            self.ledger.note(f"dates are read as {_spelt(self.orders[0])}")

    def _typed(self, column: pa.Array) -> Times | None:
        kind = column.type
        if self.pattern and not pa.types.is_temporal(kind):
            return None
        if pa.types.is_date(kind):
            return self._typed(column.cast(pa.timestamp("ms")))
        if pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
            ticks = dates.TICKS[kind.unit]
            whole, rest = np.divmod(column.cast(pa.int64()).fill_null(0).to_numpy(), ticks)
            times = Times.of(
                DATE if pa.types.is_timestamp(kind) else NUMBER, whole, rest * (dates.NANOS // ticks)
            )
        elif pa.types.is_signed_integer(kind):
            times = Times.of(NUMBER, column.fill_null(0).to_numpy())
        elif pa.types.is_floating(kind):
            values = column.to_numpy(zero_copy_only=False).astype(np.float64)
            if kind != pa.float64() and (np.abs(values) > 2**24).any():
                self.ledger.note(f"the column {self.name!r} is {kind}, too coarse to tell close times apart")
            usable = np.abs(values) < 2.0**63
            whole, rest = np.divmod(np.where(usable, values, 0), 1)
            times = Times.of(NUMBER, whole, np.minimum(np.rint(rest * dates.NANOS), dates.NANOS - 1))
            times.kinds[~usable] = UNREADABLE
        else:
            return None
        times.kinds[flags(column.is_null(nan_is_null=True))] = ABSENT
        return times

    def _text(self, text: pa.Array) -> Times:
        if not self.pattern and (times := self._uniform(text)):
            return times
        times = Times.of(ABSENT, np.zeros(len(text), np.int64))
        rows = np.flatnonzero(~is_missing(text))
        if not len(rows):
            return times
        text = text.take(rows)
        if self.pattern:
            times.fill(rows, _each_distinct(text, self._by_pattern))
        else:
            times.fill(rows, self._uniform(text) or self._mixed(text))
        return times

    def _uniform(self, text: pa.Array) -> Times | None:
        """The spellings that Arrow converts at once: integers, decimals and ISO 8601."""
        if flags(pc.ascii_is_decimal(text)).all():
            return self._cast(text, pa.int64())
        if not pc.min(pc.binary_length(text)).as_py():
            return None
        if times := self._cast(text, pa.timestamp("ns")) or self._cast(text, pa.timestamp("ns", "UTC")):
            return times
        parts = pc.extract_regex(text, r"^(?P<whole>\d{1,18})(?:\.(?P<fraction>\d*))?$")
        if parts.null_count:
            return None
        return Times.of(NUMBER, parts.field(0).cast(pa.int64()).to_numpy(), _billionths(parts.field(1)))

    def _cast(self, text: pa.Array, kind: pa.DataType) -> Times | None:
        try:
            text[:1].cast(kind)  # Arrow goes on after a failure, slowly, so one value is tried first
            return self._typed(text.cast(kind))
        except pa.ArrowInvalid:
            return None

    def _mixed(self, text: pa.Array) -> Times:
        """Dates and clocks are parsed apart, since each has few distinct values."""
        times = Times.of(UNREADABLE, np.zeros(len(text), np.int64))
        parts = pc.extract_regex(text, dates.AROUND_CLOCK)
        timed = flags(parts.is_valid())
        if not timed.all():
            times.fill(np.flatnonzero(~timed), _each_distinct(text.filter(~timed), self._without_clock))
        if timed.any():
            before, clock, fraction, half, after = parts.filter(timed).flatten()
            days = _each_distinct(pc.binary_join_element_wise(before, after, "\n"), self._around_clock)
            clocks = _each_distinct(pc.binary_join_element_wise(clock, half, ""), _clock)
            kinds = np.where(clocks.kinds == UNREADABLE, UNREADABLE, days.kinds)
            times.fill(np.flatnonzero(timed), Times(kinds, days.whole + clocks.whole, _billionths(fraction)))
        return times

    def _without_clock(self, text: str) -> tuple[int, int, int]:
        if number := dates.number(text):
            return NUMBER, *number
        if compact := re.fullmatch(r"(\d{8})[T_ -](\d\d)(\d\d)(\d\d)(.*)", text):
            moment = dates.moments("{} {}:{}:{}{}".format(*compact.groups())).get("ymd")
            return (UNREADABLE, 0, 0) if moment is None else (DATE, *divmod(moment, dates.NANOS))
        return self._date(text, "")

    def _around_clock(self, text: str) -> tuple[int, int, int]:
        return (CLOCK, 0, 0) if text == "\n" else self._date(*text.split("\n"))

    def _date(self, before: str, after: str) -> tuple[int, int, int]:
        starts = dates.midnights(before, after)
        left = [order for order in self.orders if order in starts]
        if not left:
            return UNREADABLE, 0, 0
        if left[0] != self.orders[0] and any(self.orders[0] in pair for pair in self.doubts):
            raise Reread(date_orders=left)
        self.orders = left
        for one, other in ((0, 1), (0, 2), (1, 2)):
            if other < len(left) and starts[left[one]] != starts[left[other]]:
                self.doubts.setdefault(frozenset((left[one], left[other])), before.strip())
        return DATE, starts[left[0]], 0

    def _by_pattern(self, text: str) -> tuple[int, int, int]:
        try:
            moment = datetime.strptime(text, self.pattern or "")
        except (ValueError, re.error):
            return UNREADABLE, 0, 0
        whole = moment.replace(microsecond=0, tzinfo=moment.tzinfo or UTC).timestamp()
        return DATE, int(whole), moment.microsecond * 1000


def _spelt(order: str) -> str:
    return ", ".join({"d": "day", "m": "month", "y": "year"}[letter] for letter in order)


@lru_cache(1 << 18)
def _clock(text: str) -> tuple[int, int, int]:
    seconds = dates.clock_seconds(text)
    return (UNREADABLE, 0, 0) if seconds is None else (CLOCK, seconds, 0)


def _billionths(digits: pa.Array) -> np.ndarray:
    return pc.ascii_rpad(pc.utf8_slice_codeunits(digits, 0, 9), 9, "0").cast(pa.int32()).to_numpy()


def _each_distinct(text: pa.Array, parse: Callable[[str], Any]) -> Times:
    coded = text.dictionary_encode()
    parsed = np.array([parse(value) for value in coded.dictionary.to_pylist()], np.int64)
    return Times(*parsed[coded.indices.to_numpy()].T)
