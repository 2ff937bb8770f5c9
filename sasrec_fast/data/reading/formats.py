"""Opens each part of DATA in its format."""

import os
import re
from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...errors import InputError
from ..options import ReadOptions
from .delta import open_delta
from .files import Part, Text, find_parts
from .json_list import JsonList
from .lakes import DELTA_LOG
from .layout import open_delimited
from .records import open_json
from .source import Ledger, Source
from .tables import open_parquet, open_table
from .workbooks import Check, open_workbook


def open_sources(
    data: Any, options: ReadOptions, ledger: Ledger, check: Check
) -> Generator[Source, None, None]:
    """At least one. Each must be read before the next is asked for."""
    if not isinstance(data, Path):
        yield open_table(data)
        return
    if os.path.isdir(data / DELTA_LOG):
        yield open_delta(data)
        return
    with ExitStack() as stack:
        try:
            parts = find_parts(data, stack, ledger)
        except OSError as error:
            raise InputError(f"cannot read {data}: {error.strerror or error}") from error
        first = None
        for part in parts:
            for source in _sources(part, options, ledger, first, check):
                first = first or source
                yield replace(source, partition=part.partition)
    if first is None:
        raise InputError(f"{data} is empty" if len(parts) == 1 else f"all {len(parts)} files are empty")


def _sources(
    part: Part, options: ReadOptions, ledger: Ledger, like: Source | None, check: Check
) -> list[Source]:
    if options.format == "parquet" or (options.format == "auto" and part.head(4) == b"PAR1"):
        return [open_parquet(part)]
    if part.is_workbook():
        return open_workbook(part, options, ledger, like, check)
    text = Text(part, options.encoding)
    opening = text.opening()
    if options.format in ("auto", "jsonl") and re.match(r"\s*\[\s*[{\]]", opening):
        text = JsonList(part, options.encoding)
        return [open_json(text, text.first_lines(), ledger)]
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
