"""Keeps a column's times, and brings them to one integer scale that sorts rightly and loses no digit."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from ...errors import InputError
from ..dates import EPOCH_SECONDS, NANOS, TICKS
from ..storage import Storage
from .source import Ledger
from .times import DATE, TimeColumn

# A number's form is the unit in which it counts from 1970, or the digits in which it spells a date.
Form = str | int
_WIDTHS = (6, 8, 10, 12, 14, 17)  # from a month, 202402, to a millisecond
_FORMS: tuple[Form, ...] = (*TICKS, *_WIDTHS)
_FIELDS = ((6, 1, 12), (8, 1, 31), (10, 0, 24), (12, 0, 59), (14, 0, 60))  # where each ends, and its range


def _has_form(values: np.ndarray, form: Form) -> np.ndarray:
    if isinstance(form, str):
        return (values >= EPOCH_SECONDS[0] * TICKS[form]) & (values <= EPOCH_SECONDS[1] * TICKS[form])
    found = (values >= 1900 * 10 ** (form - 4)) & (values < 2100 * 10 ** (form - 4))
    for end, low, high in _FIELDS:
        if end <= form and found.any():
            field = values // 10 ** (form - end) % 100
            found &= (field >= low) & (field <= high)
    return found


class Moments:
    """After `settle`, iterating gives blocks of int64: the column's numbers times `scale`."""

    def __init__(self, column: TimeColumn, storage: Storage) -> None:
        self.column, self.count, self.scale, self.largest = column, 0, 1, 0
        self.spools = {name: storage.spool() for name in ("whole", "billionths", "day")}
        self.forms: Counter[Form] = Counter()
        self.factors: dict[Form, int] = {}  # which bring coarser forms to the finest
        self.unit: str | None = None  # if the times count from 1970

    def add(self, times: np.ndarray) -> None:
        whole, billionths, day = (times[name].copy() for name in self.spools)
        self.spools["whole"].append(whole)
        for name, values in (("billionths", billionths), ("day", day)):  # mostly all 0, which one stands for
            self.spools[name].append(values if values.any() else values[:1])
        while billionths.any() and (billionths % (NANOS // self.scale)).any():
            self.scale *= 1000
        self.count += len(whole)
        self.largest = max(self.largest, -int(whole.min()), int(whole.max()) + 1)
        for form in () if self.column.kind == DATE else _FORMS:
            self.forms[form] += int(np.count_nonzero(_has_form(whole, form)))

    def settle(self, source: str, ledger: Ledger) -> None:
        self.midnights = self.column.open_midnights(source)
        self.largest += int(np.abs(self.midnights).max())
        ticks = TICKS["s"] if self.column.kind == DATE else self._settle_forms(ledger)
        while self.largest * self.scale >= 2**63 and self.scale > 1:
            self.scale //= 1000
        self.unit = next((unit for unit in TICKS if TICKS[unit] == ticks * self.scale), None)

    def _settle_forms(self, ledger: Ledger) -> int:
        """Gives the ticks in a second, or 0 if the numbers do not count from 1970."""
        units, widths = [u for u in TICKS if self.forms[u]], [w for w in _WIDTHS if self.forms[w]]
        counted, written = (sum(self.forms[form] for form in forms) for forms in (units, widths))
        most = 0.9 * self.count  # a few stray zeros hide nothing
        if written >= most and len(widths) > 1:  # 20240202 is later than 20240201030000, though it is smaller
            self.factors = {width: 10 ** (widths[-1] - width) for width in widths[:-1]}
            self.largest = max(self.largest, 2100 * 10 ** (widths[-1] - 4))
            digits = " and ".join(map(str, widths))
            ledger.note(f"times are dates of {digits} digits, and the shorter were filled up with zeros")
            return 0
        written -= self.forms[10]  # ten digits may be an hour or a count of seconds, so they are no evidence
        if written and counted and written + counted >= most:
            raise InputError(
                f"the column {self.column.name!r} mixes dates such as 20240131 with counts since 1970.\n"
                "  write them all in one way, or take the order of rows with --time-col none"
            )
        if len(units) > 1 and counted == self.count:
            self.factors = {unit: TICKS[units[-1]] // TICKS[unit] for unit in units[:-1]}
            self.scale = min(self.scale, NANOS // TICKS[units[-1]])
            ledger.note(f"times are in {' and '.join(units)} since 1970, and were brought to one unit")
        return TICKS[units[-1]] if self.factors or (len(units) == 1 and counted > self.count / 2) else 0

    def __iter__(self) -> Iterator[np.ndarray]:
        for whole, billionths, day in zip(*self.spools.values(), strict=True):
            values = (whole + self.midnights[day]) * self.scale + billionths // (NANOS // self.scale)
            for form, factor in self.factors.items():
                values[_has_form(whole, form)] *= factor
            yield values
