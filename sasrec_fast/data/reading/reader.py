"""Opens each part in its format, and takes the parts' rows to a Log."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa

from ...errors import InputError
from ..ids import Ids
from ..log import Log, Report
from ..options import ReadOptions
from ..storage import Storage
from .columns import Roles, describe, find_roles, named_column, simplified
from .events import Events
from .files import Part, Text, find_parts
from .layout import open_delimited
from .prefixes import Prefixes
from .source import Ledger, Reread, Source
from .tables import open_json, open_parquet, open_table
from .workbooks import Check, open_workbook

Result = TypeVar("Result")
Consumer = Callable[[Iterator[Source], Ledger, list[str] | None], Result]


def read_events(data: Any, options: ReadOptions, storage: Storage, trained: Ids | None) -> Log:
    def consume(sources: Iterator[Source], ledger: Ledger, date_orders: list[str] | None) -> Log:
        first = next(sources)
        roles = find_roles(first, options, ledger)
        events, parts = Events(first, roles, options, ledger, storage, date_orders), 0
        prefixes = Prefixes(trained)
        for source in chain([first], sources):
            parts += 1
            for chunk in source.chunks(_same_columns(first, source, roles)):
                events.add(prefixes.unfolded(chunk).spread())
        name, layout = (
            (str(data), f"{parts} parts, {first.format}") if parts > 1 else (first.name, first.format)
        )
        return events.log(Report(name, layout, describe(first, roles)))

    log = with_sources(data, options, consume, lambda sheet: find_roles(sheet, options, Ledger()))
    pa.default_memory_pool().release_unused()
    return log


def with_sources(data: Any, options: ReadOptions, consume: Consumer[Result], check: Check) -> Result:
    """Calls `consume` on the parts of `data`, and anew if a late row changes how to read them."""
    with ExitStack() as stack:
        found = Ledger()
        try:
            parts = find_parts(data, stack, found) if isinstance(data, Path) else None
        except OSError as error:
            raise InputError(f"cannot read {data}: {error.strerror or error}") from error
        date_orders = None
        while True:  # ends, since each round rules out an order of day and month
            ledger = Ledger(options.skip_bad_rows, found.notes)
            try:
                sources = iter([open_table(data)]) if parts is None else _open(parts, options, ledger, check)
                return consume(sources, ledger, date_orders)
            except Reread as again:
                date_orders = again.date_orders


def _open(parts: list[Part], options: ReadOptions, ledger: Ledger, check: Check) -> Iterator[Source]:
    first = None
    for part in parts:
        for source in _sources(part, options, ledger, first, check):
            first = first or source
            yield source.with_constants(part.partition)
    if first is None:
        raise InputError(
            f"{parts[0].name} is empty" if len(parts) == 1 else f"all {len(parts)} files are empty"
        )


def _sources(
    part: Part, options: ReadOptions, ledger: Ledger, like: Source | None, check: Check
) -> list[Source]:
    if options.format == "parquet" or (options.format == "auto" and part.head(4) == b"PAR1"):
        return [open_parquet(part)]
    if part.is_workbook():
        return open_workbook(part, options, ledger, like, check)
    text = Text(part, options.encoding)
    lines = text.first_lines()
    start = next((line.strip() for line in lines if line.strip() and not line.startswith(("```", "//"))), "")
    if not start:
        ledger.note(f"{part.name} is empty")
        return []
    if start.startswith(("<!", "<?xml", "<html", "version https://git-lfs")):
        raise InputError(f"{part.name} is a web page, XML or a Git LFS pointer, not a log: {start[:60]!r}")
    if options.format == "jsonl" or (
        options.format == "auto" and re.match(r"\{\s*([\"'}]|$)|\[\s*([{\]]|$)", start)
    ):
        return [open_json(text, lines, ledger)]
    return [open_delimited(text, lines, options, ledger, like)]


def _same_columns(first: Source, part: Source, roles: Roles) -> Roles:
    """Where a later part has the columns that were chosen in the first."""
    if part.names == first.names:
        return roles
    present = {simplified(name) for name in part.names}
    absent = {role for role, index in roles.items() if simplified(first.names[index]) not in present}
    if not first.has_header or absent - {"quantity", "guest", "history"}:
        raise InputError(
            f"{first.name} and {part.name} are not parts of one log: their columns differ.\n"
            f"  {', '.join(first.names)}\n  {', '.join(part.names)}\n  give the one file that you mean"
        )
    return {
        role: named_column(part, first.names[index], "its parts") or 0
        for role, index in roles.items()
        if role not in absent
    }
