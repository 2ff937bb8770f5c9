"""Gathers the events of a log's parts, then sorts them into histories, a block at a time."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from ...errors import InputError
from ...spec.columns import TYPE
from ..histories import Histories, blocks_of, offsets_of, starts_of_runs
from ..ids import Ids
from ..log import Log, Report
from ..options import ReadOptions
from ..storage import Storage
from .attributes import DESCRIBING, Descriptions, Types
from .coder import Coder
from .formats import open_sources
from .prefixes import Prefixes
from .roles import describe, find_roles, same_roles
from .rows import IDS, Sieve
from .scale import Moments
from .source import Chunk, Ledger, Roles
from .time_roles import TIMES
from .times import CLOCK, DATE, TimeColumn
from .values import WORDS, is_missing

Filling = tuple[Iterator[np.ndarray], type]  # a column's blocks, and their type


def read_events(data: Any, options: ReadOptions, storage: Storage, trained: Ids | None) -> Log:
    ledger = Ledger(options.skip_bad_rows)
    sources = open_sources(data, options, ledger, lambda sheet: find_roles(sheet, options, Ledger()))
    with closing(sources):
        first = next(sources)
        roles = find_roles(first, options, ledger)
        events, prefixes, parts = Events(roles, options, ledger, storage), Prefixes(trained), 0
        for source in chain([first], sources):
            parts += 1
            for chunk in source.chunks(same_roles(first, source, roles)):
                events.add(prefixes.unfolded(events.without_descriptions(chunk)).spread())
    name, layout = (str(data), f"{parts} parts, {first.format}") if parts > 1 else (first.name, first.format)
    log = events.log(Report(name, layout, describe(first, roles)))
    pa.default_memory_pool().release_unused()
    return log


class Events:
    def __init__(self, roles: Roles, options: ReadOptions, ledger: Ledger, storage: Storage) -> None:
        self.roles, self.options, self.ledger, self.storage = roles, options, ledger, storage
        self.sieve = Sieve(roles, options, ledger)
        self.coders = {role: Coder(f"{role} id", storage) for role in IDS}
        self.moments = {
            role: Moments(TimeColumn(role, roles[role].name, options, ledger), storage)
            for role in TIMES
            if role in roles
        }
        self.types = Types(roles["event"].name, storage) if "event" in roles else None
        self.descriptions = {role: Descriptions() for role in DESCRIBING if role in roles}
        self.count = 0

    def without_descriptions(self, chunk: Chunk) -> Chunk:
        for role in self.descriptions.keys() & chunk.columns.keys():
            self.descriptions[role].add(chunk.columns["item"], chunk.columns.pop(role))
        return chunk

    def add(self, chunk: Chunk) -> None:
        chunk = self.sieve.events(chunk)
        for moments in self.moments.values():
            chunk = moments.column.parsed(chunk)
        if not len(chunk.numbers):
            return
        if [moments.column.kind for moments in self.moments.values()] == [DATE, CLOCK]:
            days, clocks = (chunk.columns[role] for role in TIMES)
            days["whole"] += clocks["whole"]
            days["billionths"] = clocks["billionths"]
            del chunk.columns[TIMES[1]]
        for role in chunk.columns.keys() & {*IDS, *TIMES}:
            (self.coders if role in IDS else self.moments)[role].add(chunk.columns[role])
        if self.types:
            self.types.add(chunk)
        self.count += len(chunk.numbers)

    def log(self, report: Report) -> Log:
        if words := ", ".join(map(repr, sorted(self.sieve.missing_words))):
            self.ledger.note(f"as an id, {words} means that there is none (--literal-ids changes that)")
        report = replace(report, dropped=tuple(self.ledger.dropped.values()))
        if not self.count:
            lines = report.lines()[1:]
            if "no time" in self.ledger.dropped:
                lines.append("name another with --time-col, or take the order of rows with --time-col none")
            raise InputError("\n  ".join([f"{report.source} has no {'usable ' * bool(lines)}rows", *lines]))
        times = [moments for moments in self.moments.values() if moments.count]
        for moments in times:
            moments.settle(report.source, self.ledger)
        users, user_rows = self.coders["user"].finish(0, self.ledger)
        items, item_rows = self.coders["item"].finish(1, self.ledger)
        columns: list[Filling] = [((item_rows[codes] for codes in self.coders["item"].codes), np.int32)]
        columns += [(iter(self.types.codes), np.uint32)] if self.types else []
        columns += [(iter(moments), np.int64) for moments in times]
        offsets, filled = self._by_user(self.coders["user"].codes, user_rows, len(users), columns)
        carried, keys = filled[: len(filled) - len(times)], filled[len(filled) - len(times) :]
        if keys:
            tied = _sort_by_time(carried, keys, offsets, self.options.shuffle_ties) / self.count
            report = replace(report, time_unit=times[0].unit, time_scale=times[0].scale, tied_share=tied)
        if self.types:
            report = replace(report, event_types=tuple(sorted(self.types.names)))
        histories = Histories(carried[0], offsets, {TYPE: carried[1]} if self.types else {})
        texts = {role: found for role, each in self.descriptions.items() if (found := each.by_item(items))}
        log = Log(histories, users, items, keys[0] if keys else None, descriptions=texts)
        return replace(log, report=replace(report, notes=(*self.ledger.notes, *self._notes(log))))

    def _notes(self, log: Log) -> Iterator[str]:
        if log.times is None and self.options.shuffle_ties is not None:
            yield "there is no time column, so there are no ties to shuffle"
        if len(log.users) == self.count > 2:
            yield "no user comes twice: check --user-col, or if a row is a history, give --format sequences"
        items = self.coders["item"].known
        if self.options.literal_ids is None and (words := items.filter(is_missing(items, WORDS)).to_pylist()):
            yield f"{', '.join(map(repr, words))} is taken as an item (--no-literal-ids changes that)"
        if guests := np.count_nonzero(log.guests):
            yield (
                f"rows with no user make {guests:,} guests' histories, one for each "
                f"{self.roles['guest'].name} (--guest-col changes that)"
            )

    def _by_user(
        self, codes: Iterable[np.ndarray], rows: np.ndarray, users: int, columns: list[Filling]
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """A counting sort: offsets, and the columns with each user's events together, in their order."""
        lengths = np.zeros(users, np.int64)
        for block in codes:
            np.add.at(lengths, rows[block], 1)
        outputs = [self.storage.array(self.count, kind) for _, kind in columns]
        free = offsets_of(lengths)
        for block in codes:
            keys = rows[block].astype(np.int64) << 32 | np.arange(len(block))
            keys.sort()
            owners, order = keys >> 32, keys & 0xFFFFFFFF
            starts = np.flatnonzero(starts_of_runs(owners))
            counts = np.diff(starts, append=len(block))
            places = np.repeat(free[owners[starts]] - starts, counts) + np.arange(len(block))
            free[owners[starts]] += counts
            for output, (column, _) in zip(outputs, columns, strict=True):
                output[places] = next(column)[order]
        return offsets_of(lengths), outputs


def _sort_by_time(
    carried: list[np.ndarray], keys: list[np.ndarray], offsets: np.ndarray, seed: int | None
) -> int:
    """Sorts each history in place, stably. Returns how many events share their time with a neighbour."""
    random, tied = np.random.default_rng(seed or 0), 0
    for first, last in blocks_of(offsets):
        events = slice(offsets[first], offsets[last])
        owners = np.repeat(np.arange(last - first, dtype=np.int32), np.diff(offsets[first : last + 1]))
        same_user, times = owners[1:] == owners[:-1], [key[events] for key in keys]
        if seed is not None or len(keys) > 1 or (same_user & (times[0][1:] < times[0][:-1])).any():
            shuffle = [] if seed is None else [random.random(len(owners))]
            order = np.lexsort([*shuffle, *reversed(times), owners])
            for column in (*carried, *keys):
                column[events] = column[events][order]
        same = np.logical_and.reduce([same_user, *(time[1:] == time[:-1] for time in times)])
        tied += int(np.count_nonzero(np.r_[False, same] | np.r_[same, False]))
    return tied
