"""Excel and OpenDocument workbooks. A sheet is written out as CSV, and then read as any text is."""

import csv
import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import python_calamine as calamine

from ...errors import InputError, check_choice
from ..options import ReadOptions
from .files import Part, Text
from .layout import open_delimited
from .source import Ledger, Source

Check = Callable[[Source], object]  # refuses a sheet that lacks the wanted columns


def open_workbook(
    part: Part, options: ReadOptions, ledger: Ledger, like: Source | None, check: Check
) -> list[Source]:
    """The sheets that were asked for, or else the only one that fits."""
    given = part.sheet or options.sheet
    texts = _as_texts(part, None if given is None else str(given))
    options = replace(options, delimiter=",")
    if given is None and len(texts) > 1:
        fitting = {name: text for name, text in texts.items() if _fits(text, options, check)}
        if len(fitting) != 1:
            raise InputError(
                f"{part.name} has several sheets that may be meant: {', '.join(fitting or texts)}\n"
                f"  choose with --sheet NAME (A,B reads two), or give {part.name}/NAME as the file"
            )
        ledger.note(f"of the {len(texts)} sheets in {part.name}, only {next(iter(fitting))} is read")
        texts = fitting
    sources = (open_delimited(text, text.first_lines(), options, ledger, like) for text in texts.values())
    return [replace(source, format="a sheet" + ", no header" * (not source.has_header)) for source in sources]


def _fits(text: Text, options: ReadOptions, check: Check) -> bool:
    with suppress(InputError):
        source = open_delimited(text, text.first_lines(), options, Ledger(), None)
        return source.has_header and bool(check(source))
    return False


def _as_texts(part: Part, given: str | None) -> dict[str, Text]:
    """The given sheets, or all that are visible, unless they are empty."""
    try:
        with part.open() as stream:
            book = calamine.load_workbook(io.BytesIO(stream.read()))
        sheets = {name: _as_csv(book, name) for name in _names(book, given)}
    except calamine.PasswordError as error:
        raise InputError(f"{part.name} needs a password. Save a copy without one") from error
    except calamine.CalamineError as error:
        raise InputError(f"{part.name} is damaged, or is not a workbook: {error}") from error
    return {
        name: Text(Part(f"{part.name}/{name}", partial(io.BytesIO, content), part.partition))
        for name, content in sheets.items()
        if content
    }


def _names(book: calamine.CalamineWorkbook, given: str | None) -> list[str]:
    if given is None:
        return [s.name for s in book.sheets_metadata if s.visible == calamine.SheetVisibleEnum.Visible]
    known = book.sheet_names
    numbered = {str(number): name for number, name in enumerate(known, 1) if str(number) not in known}
    names = [given] if given in known else [name.strip() for name in given.split(",")]
    names = [numbered.get(name, name) for name in names]
    for name in names:
        check_choice("sheet", name, known)
    return names


def _as_csv(book: calamine.CalamineWorkbook, name: str) -> bytes:
    try:
        sheet = book.get_sheet_by_name(name, load_merged_cells=True)
        merged = sheet.merged_cell_ranges
    except calamine.MergedCellsNotSupported:  # in OpenDocument
        sheet, merged = book.get_sheet_by_name(name, load_merged_cells=False), []
    if sheet.start is None:
        return b""
    rows, (above, beside) = sheet.to_python(), sheet.start
    for (top, left), (bottom, _) in merged:  # a cell that is merged down a column stands for each of its rows
        if top >= above and 0 <= left - beside < sheet.width:
            for row in rows[top - above + 1 : bottom - above + 1]:
                row[left - beside] = rows[top - above][left - beside]
    text = io.StringIO()
    text.write("\n" * above)  # so that a line has its row's number
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows(map(_cell, row) for row in rows)
    return text.getvalue().encode()


def _cell(value: object) -> object:
    """A sheet's numbers are floats of 15 digits. Longer ones are written as Excel shows them, rounded."""
    if isinstance(value, float) and value.is_integer():
        return int(value) if abs(value) < 1e15 else f"{value:.15E}"
    return value
