"""Opens each part in its format, and takes the parts' rows to a Log."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa

from ...errors import InputError
from ..log import Log, Report
from ..options import ReadOptions
from ..storage import Storage
from .columns import find_roles, named_column, simplified
from .events import Events
from .files import Part, Text, find_encoding, find_parts
from .layout import open_delimited
from .source import Ledger, Reread, Source
from .tables import open_json, open_parquet, open_table

Result = TypeVar("Result")
Consumer = Callable[[Iterator[Source], Ledger, list[str] | None], Result]


def read_events(data: Any, options: ReadOptions, storage: Storage) -> Log:
    def consume(sources: Iterator[Source], ledger: Ledger, date_orders: list[str] | None) -> Log:
        first = next(sources)
        roles = find_roles(first, options, ledger)
        events, parts = Events(first, roles, options, ledger, storage, date_orders), 0
        for source in chain([first], sources):
            parts += 1
            for chunk in source.chunks(_same_columns(first, source, roles.indices())):
                events.add(chunk)
        name, layout = (
            (str(data), f"{parts} parts, {first.format}") if parts > 1 else (first.name, first.format)
        )
        return events.log(Report(name, layout, roles.describe(first)))

    log = with_sources(data, options, consume)
    pa.default_memory_pool().release_unused()
    return log


def with_sources(data: Any, options: ReadOptions, consume: Consumer[Result]) -> Result:
    """Calls `consume` on the parts of `data`, and anew if a late row changes how to read them."""
    with ExitStack() as stack:
        found = Ledger()
        try:
            parts = find_parts(data, stack, found) if isinstance(data, Path) else None
        except OSError as error:
            raise InputError(f"cannot read {data}: {error.strerror or error}") from error
        windows_text: set[str] = set()
        date_orders = None
        while True:  # ends, since each round rules out an encoding or an order of day and month
            ledger = Ledger(options.skip_bad_rows, found.notes)
            try:
                sources = (
                    iter([open_table(data)]) if parts is None else _open(parts, options, ledger, windows_text)
                )
                return consume(sources, ledger, date_orders)
            except Reread as again:
                windows_text.add(again.not_utf8)
                date_orders = again.date_orders or date_orders


def _open(
    parts: list[Part], options: ReadOptions, ledger: Ledger, windows_text: set[str]
) -> Iterator[Source]:
    first = None
    for part in parts:
        if options.format == "parquet" or (options.format == "auto" and part.head(4) == b"PAR1"):
            yield (first := open_parquet(part))
            continue
        encoding = "cp1252" if part.name in windows_text else find_encoding(part, options.encoding)
        text = Text(part, encoding, guessed=options.encoding is None)
        lines = text.first_lines()
        start = next(
            (line.strip() for line in lines if line.strip() and not line.startswith(("```", "//"))), ""
        )
        if not start:
            ledger.note(f"{part.name} is empty")
            continue
        if part.name in windows_text:
            ledger.note("text that is not UTF-8 is read as Windows-1252 or Latin-1 (--encoding changes that)")
        if start.startswith(("<!", "<?xml", "<html", "version https://git-lfs")):
            raise InputError(
                f"{part.name} is a web page, XML or a Git LFS pointer, not a log: {start[:60]!r}"
            )
        if options.format == "jsonl" or (
            options.format == "auto" and re.match(r"\{\s*([\"'}]|$)|\[\s*([{\]]|$)", start)
        ):
            source = open_json(text, lines, ledger)
        else:
            source = open_delimited(text, lines, options, ledger, first)
        first = first or source
        yield source
    if first is None:
        raise InputError(
            f"{parts[0].name} is empty" if len(parts) == 1 else f"all {len(parts)} files are empty"
        )


def _same_columns(first: Source, part: Source, indices: list[int]) -> list[int]:
    """Where a later part has the columns that were chosen in the first."""
    if part.names == first.names:
        return indices
    present = {simplified(name) for name in part.names}
    if not first.has_header or any(simplified(first.names[index]) not in present for index in indices):
        raise InputError(
            f"{first.name} and {part.name} are not parts of one log: their columns differ.\n"
            f"  {', '.join(first.names)}\n  {', '.join(part.names)}\n  give the one file that you mean"
        )
    return [named_column(part, first.names[index], "its parts") or 0 for index in indices]
