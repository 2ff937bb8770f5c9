"""Gathers the usable rows of a log's parts, then sorts them into histories, a block at a time."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError
from .. import dates
from ..histories import Histories, blocks_of, offsets_of, starts_of_runs
from ..ids import GUEST
from ..log import Log, Report
from ..options import ReadOptions
from ..storage import Spool, Storage
from . import compact
from .coder import Coder
from .columns import TIMES, Roles, are_numbers
from .source import Chunk, Ledger, Source
from .times import CLOCK, DATE, NUMBER, TimeColumn
from .values import MARKS, MISSING, WORDS, as_numbers, as_text, flags, is_missing, is_negative, respelt

LONGEST_ID = 4096


def _in_unit(whole: np.ndarray, unit: str) -> np.ndarray:
    low, high = (bound * dates.TICKS[unit] for bound in dates.EPOCH_SECONDS)
    return (whole >= low) & (whole <= high)


class _Moments:
    """Stored times, and the one integer scale that keeps all their digits."""

    def __init__(self, storage: Storage) -> None:
        self.whole, self.billionths = storage.spool(), storage.spool()
        self.scale, self.lowest, self.highest = 1, 2**63, -(2**63)
        self.units: list[str] = []
        self.in_unit = dict.fromkeys(dates.TICKS, 0)
        self.of_width = dict.fromkeys(compact.WIDTHS, 0)
        self.width = 0  # that compact dates are brought to, if they have several

    def append(self, whole: np.ndarray, billionths: np.ndarray) -> None:
        self.whole.append(whole)
        self.billionths.append(billionths if billionths.any() else billionths[:0])
        while billionths.any() and (billionths % (dates.NANOS // self.scale)).any():
            self.scale *= 1000
        self.lowest, self.highest = min(self.lowest, int(whole.min())), max(self.highest, int(whole.max()))
        for unit in dates.TICKS:
            self.in_unit[unit] += int(np.count_nonzero(_in_unit(whole, unit)))
        for width in compact.WIDTHS:
            self.of_width[width] += int(np.count_nonzero(compact.of_width(whole, width)))

    def settle_widths(self, events: int, name: str, ledger: Ledger) -> None:
        """For a column of numbers, some of which may be dates such as 20240202."""
        widths = [width for width, count in self.of_width.items() if count]
        most = 0.9 * events  # a few stray zeros hide nothing
        if sum(self.of_width.values()) >= most and len(widths) > 1:
            self.width, self.in_unit = widths[-1], dict.fromkeys(dates.TICKS, 0)
            self.highest = max(self.highest, 2100 * 10 ** (self.width - 4))
            digits = " and ".join(map(str, widths))
            ledger.note(f"times are dates of {digits} digits, and the shorter were filled up with zeros")
            return
        # Ten digits may be an hour or a count of seconds, so they are no evidence.
        written, counted = sum(self.of_width.values()) - self.of_width[10], sum(self.in_unit.values())
        if written and counted and written + counted >= most:
            raise InputError(
                f"the column {name!r} mixes dates such as 20240131 with counts since 1970, which do not sort "
                "together.\n  write them all in one way, or take the order of rows with --time-col none"
            )

    def settle(self, events: int, are_dates: bool, ledger: Ledger) -> str | None:
        """Fixes the scale, and gives the unit if the times count from 1970."""
        while max(-self.lowest, self.highest + 1) * self.scale >= 2**63 and self.scale > 1:
            self.scale //= 1000
        units = ["s"] if are_dates else [unit for unit, count in self.in_unit.items() if count]
        self.units = units if are_dates or sum(self.in_unit.values()) == events else []
        if len(self.units) > 1:
            self.scale = min(self.scale, dates.NANOS // dates.TICKS[units[-1]])
            ledger.note(f"times are in {' and '.join(units)} since 1970, and were brought to one unit")
        elif (
            len(units) == 1 and self.in_unit[units[0]] > events / 2
        ):  # a few stray zeros do not hide the unit
            self.units = units
        ticks = dates.TICKS[self.units[-1]] * self.scale if self.units else 0
        return next((unit for unit in dates.TICKS if dates.TICKS[unit] == ticks), None)

    def __iter__(self) -> Iterator[np.ndarray]:
        for whole, billionths in zip(self.whole, self.billionths, strict=True):
            whole = compact.widened(whole, self.width) if self.width else whole
            values = whole * self.scale + (
                billionths // (dates.NANOS // self.scale) if len(billionths) else 0
            )
            for unit in self.units[:-1]:
                values[_in_unit(whole, unit)] *= dates.TICKS[self.units[-1]] // dates.TICKS[unit]
            yield values


def _spellings_of_missing(literal: bool | None, items: list[str]) -> dict[str, frozenset[str]]:
    """A user called NA would gather strangers' events. An item may be called so, unless all are numbers."""
    if literal:
        return dict.fromkeys(("user", "item"), frozenset([""]))
    return {"user": MISSING, "item": MISSING if literal is False or are_numbers(items) else MARKS}


class Events:
    def __init__(
        self,
        first: Source,
        roles: Roles,
        options: ReadOptions,
        ledger: Ledger,
        storage: Storage,
        orders: list[str] | None,
    ) -> None:
        self.options, self.ledger, self.storage = options, ledger, storage
        self.names = {role: first.names[index] for role, index in roles.items()}
        self.has_header = first.has_header and bool(first.delimiter)
        self.coders = [Coder(role, storage) for role in ("user id", "item id")]
        self.time_columns = [
            TimeColumn(self.names[role], replace(options, time_format=None) if n else options, ledger, orders)
            for n, role in enumerate(TIMES)
            if role in roles
        ]
        self.moments = [_Moments(storage) for _ in self.time_columns]
        self.count = 0
        self.missing = _spellings_of_missing(options.literal_ids, first.sample[roles["item"]])
        self.missing_words: set[str] = set()

    def add(self, chunk: Chunk) -> None:
        ids = [self._users(chunk), self._text(chunk, "item")]
        keep = self._with_ids(chunk, ids)
        if "quantity" in chunk.columns:
            returns = keep & is_negative(self._text(chunk, "quantity"))
            self._drop("a return, with a negative quantity", returns, chunk)
            keep &= ~returns
        times = []
        for reader, role in zip(self.time_columns, TIMES, strict=False):
            values, keep = reader.read(chunk.columns[role], chunk, keep)
            times.append(values)
        if self.options.min_rating is not None:
            keep = self._well_rated(chunk, keep, self.options.min_rating)
        if not keep.any():
            return
        if len(times) == 2 and (self.time_columns[0].kind, self.time_columns[1].kind) == (DATE, CLOCK):
            clock = times.pop()
            times[0].whole += clock.whole
            times[0].billionths = clock.billionths
            del self.moments[1:]
        rows = slice(None) if keep.all() else keep
        for coder, texts in zip(self.coders, ids, strict=True):
            coder.add(texts if keep.all() else texts.filter(keep))
        for moments, values in zip(self.moments, times, strict=True):
            moments.append(values.whole[rows], values.billionths[rows])
        self.count += int(keep.sum())

    def _drop(self, reason: str, rows: np.ndarray, chunk: Chunk) -> None:
        if rows.any():
            self.ledger.drop(reason, int(rows.sum()), chunk.where(int(rows.argmax())))

    def _text(self, chunk: Chunk, role: str) -> pa.Array:
        return as_text(chunk.columns[role], self.names[role])

    def _lacking(self, ids: pa.Array, role: str) -> np.ndarray:
        lacking = is_missing(ids, self.missing[role])
        if lacking.any():
            self.missing_words.update(filter(None, pc.unique(ids.filter(lacking)).to_pylist()))
        return lacking

    def _users(self, chunk: Chunk) -> pa.Array:
        """A guest's order or session stands in for a missing user."""
        users = self._text(chunk, "user")
        if "guest" not in chunk.columns or not (unknown := self._lacking(users, "user")).any():
            return users
        visits = self._text(chunk, "guest")
        guests = unknown & ~is_missing(visits)
        names = pc.binary_join_element_wise(GUEST, respelt(visits.filter(guests)), "")
        return pc.replace_with_mask(users, pa.array(guests), names)

    def _with_ids(self, chunk: Chunk, ids: list[pa.Array]) -> np.ndarray:
        no_user, no_item = map(self._lacking, ids, ("user", "item"))
        blank = no_user & no_item
        for column in chunk.columns.values() if blank.any() else ():
            is_text = pa.types.is_string(column.type)
            blank &= flags(pc.equal(as_text(column, ""), "") if is_text else column.is_null(nan_is_null=True))
        self._drop("no user", no_user & ~blank, chunk)
        self._drop("no item", no_item & ~no_user, chunk)
        keep = ~(no_user | no_item)
        if self.has_header:
            again = flags(pc.equal(ids[0], self.names["user"]))
            if again.any():
                again = again & flags(pc.equal(ids[1], self.names["item"]))
                self._drop("the header again", again, chunk)
                keep &= ~again
        for texts in ids:
            if (long := keep & (pc.binary_length(texts).to_numpy() > LONGEST_ID)).any():
                problem = f"an id is longer than the limit, {LONGEST_ID} bytes"
                self.ledger.broken(chunk.where(int(long.argmax())), problem, int(long.sum()))
                keep &= ~long
        return keep

    def _well_rated(self, chunk: Chunk, keep: np.ndarray, least: float) -> np.ndarray:
        text = self._text(chunk, "rating")
        ratings, absent = as_numbers(text), is_missing(text)
        self._drop("no rating", keep & absent, chunk)
        if (bad := keep & ~absent & np.isnan(ratings)).any():
            problem = f"the rating {text[int(bad.argmax())].as_py()[:80]!r} is not a number"
            self.ledger.broken(chunk.where(int(bad.argmax())), problem, int(bad.sum()))
        self._drop(f"rated below {least:g}", keep & (ratings < least), chunk)
        return keep & (ratings >= least)

    def log(self, report: Report) -> Log:
        ledger = self.ledger
        if words := ", ".join(map(repr, sorted(self.missing_words))):
            ledger.note(f"as an id, {words} means that there is none (--literal-ids changes that)")
        if not self.count:
            lines = replace(report, dropped=tuple(ledger.dropped.values())).lines()[1:]
            if "no time" in ledger.dropped:
                lines.append(
                    "name another column with --time-col, or take the order of rows with --time-col none"
                )
            raise InputError("\n  ".join([f"{report.source} has no {'usable ' * bool(lines)}rows", *lines]))
        for column in self.time_columns:
            column.finish(report.source)
        for moments, column in zip(self.moments, self.time_columns, strict=False):
            if column.kind == NUMBER:
                moments.settle_widths(self.count, column.name, ledger)
        units = [
            moments.settle(self.count, column.kind == DATE, ledger)
            for moments, column in zip(self.moments, self.time_columns, strict=False)
        ]
        (users, user_rows), (items, item_rows) = (
            coder.finish(n, ledger) for n, coder in enumerate(self.coders)
        )
        lengths = np.zeros(len(users), np.int64)
        for codes in self.coders[0].codes:
            np.add.at(lengths, user_rows[codes], 1)
        offsets = offsets_of(lengths)
        columns = [(item_rows[codes] for codes in self.coders[1].codes), *map(iter, self.moments)]
        rows, *keys = self._by_user(self.coders[0].codes, user_rows, offsets, columns)
        tied = _sort_by_time(rows, keys, offsets, self.options.shuffle_ties) if keys else 0
        if not keys and self.options.shuffle_ties is not None:
            ledger.note("there is no time column, so there are no ties to shuffle")
        if len(users) == self.count > 2:
            ledger.note(
                "no user comes twice: check --user-col, or if a row is a history, give --format sequences"
            )
        if self.options.literal_ids is None and (named := sorted(WORDS.intersection(self._items()))):
            ledger.note(f"{', '.join(map(repr, named))} is taken as an item (--no-literal-ids changes that)")
        if guests := np.count_nonzero(Log(Histories(rows, offsets), users, items).guests):
            ledger.note(
                f"rows with no user make {guests:,} guests' histories, one for each {self.names['guest']} "
                "(--guest-col changes that)"
            )
        report = replace(
            report,
            time_unit=units[0] if units else None,
            time_scale=self.moments[0].scale if keys else 1,
            tied_share=tied / self.count if keys else None,
            dropped=tuple(ledger.dropped.values()),
            notes=tuple(ledger.notes),
        )
        return Log(Histories(rows, offsets), users, items, keys[0] if keys else None, report)

    def _items(self) -> list[str]:
        known = self.coders[1].known
        return known.filter(is_missing(known)).to_pylist()

    def _by_user(
        self, codes: Spool, user_rows: np.ndarray, offsets: np.ndarray, columns: list[Iterator[np.ndarray]]
    ) -> list[np.ndarray]:
        """A counting sort: each user's events together, in the file's order."""
        outputs = [self.storage.array(self.count, np.int64 if n else np.int32) for n in range(len(columns))]
        free = offsets[:-1].copy()
        for block in codes:
            keys = user_rows[block].astype(np.int64) << 32 | np.arange(len(block))
            keys.sort()
            owners, order = keys >> 32, keys & 0xFFFFFFFF
            starts = np.flatnonzero(starts_of_runs(owners))
            counts = np.diff(starts, append=len(block))
            places = np.repeat(free[owners[starts]] - starts, counts) + np.arange(len(block))
            free[owners[starts]] += counts
            for output, column in zip(outputs, columns, strict=True):
                output[places] = next(column)[order]
        return outputs


def _sort_by_time(items: np.ndarray, keys: list[np.ndarray], offsets: np.ndarray, seed: int | None) -> int:
    """Sorts each history in place, stably. Returns how many events share their time with a neighbour."""
    random, tied = np.random.default_rng(seed or 0), 0
    for first, last in blocks_of(offsets):
        events = slice(offsets[first], offsets[last])
        owners = np.repeat(np.arange(last - first, dtype=np.int32), np.diff(offsets[first : last + 1]))
        same_user, times = owners[1:] == owners[:-1], [key[events] for key in keys]
        if seed is not None or len(keys) > 1 or (same_user & (times[0][1:] < times[0][:-1])).any():
            shuffle = [] if seed is None else [random.random(len(owners))]
            order = np.lexsort([*shuffle, *reversed(times), owners])
            for column in (items, *keys):
                column[events] = column[events][order]
        same = np.logical_and.reduce([same_user, *(time[1:] == time[:-1] for time in times)])
        tied += int(np.count_nonzero(np.r_[False, same] | np.r_[same, False]))
    return tied
