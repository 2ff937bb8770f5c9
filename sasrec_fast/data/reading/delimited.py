"""Text in columns: CSV and its relatives, and one user a line."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ...errors import InputError
from .. import dates
from ..options import ReadOptions
from .columns import is_moment, roles_named
from .files import Text
from .source import SAMPLE_ROWS, Chunk, Ledger, Source
from .values import MISSING

# In order of preference: a file with semicolons may well have decimal commas, but not the reverse.
_DELIMITERS = {"\t": "tabs", "::": "'::'", ";": "semicolons", ",": "commas", "|": "bars", "\x01": "Ctrl-A"}
_OF_FORMAT = {"tsv": "\t", "inter": "\t", "dat": "::", "spaces": " "}
_SPELT = {"\\t": "\t", "tab": "\t", "space": " "}
_UNIT = "\x1f"  # stands in for a delimiter of several characters, which neither parser takes
_DECORATION = re.compile(r"\s*(```.*|sep=.|#.*)?\s*$")
_BETWEEN_ITEMS = r"[\s,;\[\]\"]+"
_TITLE_ROWS = 50
_SEQUENCES = "one user a line"


@dataclass(frozen=True)
class _Dialect:
    delimiter: str

    @property
    def character(self) -> str:
        return self.delimiter if len(self.delimiter.encode()) == 1 else _UNIT

    @property
    def quoted(self) -> bool:
        return self.character != _UNIT

    def prepare(self, block: bytes) -> bytes:
        """The block with one `character` between each two cells."""
        if self.delimiter != " ":
            return block if self.quoted else block.replace(self.delimiter.encode(), _UNIT.encode())
        if block.startswith(b" ") or any(odd in block for odd in (b"\t", b"  ", b" \n", b"\n ")):
            return re.sub(rb"[ \t]+", b" ", block).replace(b" \n", b"\n").replace(b"\n ", b"\n").lstrip(b" ")
        return block

    def records(self, lines: list[str]) -> Iterator[tuple[int, list[str] | None]]:
        """The index of each record's first line, and its cells: None if a quote is not closed properly."""
        start = 0
        while start < len(lines):
            base = start
            reader = self._reader((lines[index] + "\n" for index in range(base, len(lines))), strict=True)
            try:
                for cells in reader:
                    yield start, cells
                    start = base + reader.line_num
            except csv.Error:
                yield start, self._loosely(lines[start])
                start += 1

    def _loosely(self, line: str) -> list[str] | None:
        if self.delimiter == "\t":  # many such files never quote, and have cells that start with one
            return line.split("\t")
        try:
            cells = next(self._reader(iter([line + "\n"]), strict=False))
        except csv.Error:
            return None
        return None if "\n" in cells[-1] else cells

    def _reader(self, lines: Iterator[str], strict: bool) -> "csv._reader":
        quoting = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        return csv.reader(
            lines, delimiter=self.character, quoting=quoting, skipinitialspace=True, strict=strict
        )

    def rows(self, lines: list[str]) -> list[tuple[int, list[str]]]:
        """The whole, non-blank records among the first lines."""
        lines = self.prepare("\n".join(lines).encode()).decode().split("\n")
        rows = ((start, [cell.strip() for cell in cells or ()]) for start, cells in self.records(lines))
        return [(start, cells) for start, cells in rows if any(cells)]


def _usual_width(rows: list[tuple[int, list[str]]]) -> tuple[int, float]:
    """The commonest number of cells, and the share of rows that have it."""
    counts = Counter(len(cells) for _, cells in rows)
    width = max(counts, key=lambda width: (counts[width], width), default=0)
    return width, counts[width] / max(len(rows), 1)


def open_delimited(
    text: Text, lines: list[str], options: ReadOptions, ledger: Ledger, like: Source | None
) -> Source:
    """Works out the layout from the first lines. `like` is an earlier part, whose header this one may lack."""
    name = text.part.name
    dialect = _Dialect(_find_delimiter(lines[:300], options))
    rows = dialect.rows(lines[:SAMPLE_ROWS])
    rows = rows[_skip_decoration(rows, lines, options) :]
    header = _find_header(rows, options)
    if options.format == "sequences" or (
        options.format == "auto" and header is None and _one_user_a_line(lines, like)
    ):
        skip = 0 if not rows else rows[0][0] + bool(options.header or roles_named(rows[0][1], options) > 1)
        return _sequences(text, skip, ledger)
    if not rows:
        raise InputError(f"{name} has no rows")
    first = rows[header or 0][0]
    if above := sum(bool(line.strip()) for line in lines[:first]):
        ledger.note(
            f"skipped {above} {'line' if above == 1 else 'lines'} above the table, which starts at line {first + 1}"
        )
    if header is None:
        body, width = rows, _usual_width(rows)[0]
        while width > 2 and not any(len(cells) >= width and cells[width - 1] for _, cells in rows):
            width -= 1
        inherits = like is not None and like.has_header and len(like.names) == width
        names = like.names if like and inherits else [str(number + 1) for number in range(width)]
    else:
        names, body, inherits = rows[header][1], rows[header + 1 :], False
        first += 1 + sum(cell.count("\n") for cell in names)
        while not names[-1]:
            names.pop()
    if len(names) < 2:
        raise InputError(
            f"{name} has one column, but needs at least two. Line {rows[0][0] + 1} is {lines[rows[0][0]][:80]!r}\n"
            "  say what separates the columns with --delimiter"
        )
    whole = [cells for _, cells in body if len(cells) >= len(names)]
    table = _Table(text, dialect, first, len(names), max(_usual_width(body)[0], len(names)), ledger)
    layout = f"separated by {_DELIMITERS.get(dialect.delimiter, 'spaces' if dialect.delimiter == ' ' else repr(dialect.delimiter))}"
    has_header = header is not None or inherits
    sample = [[cells[index] for cells in whole] for index in range(len(names))]
    return Source(
        name,
        layout + ("" if has_header else ", no header"),
        names,
        sample,
        table.chunks,
        has_header,
        dialect.delimiter,
    )


def _find_delimiter(lines: list[str], options: ReadOptions) -> str:
    if options.delimiter is not None:
        if not options.delimiter or set(options.delimiter) & set('"\r\n'):
            raise InputError(f"{options.delimiter!r} cannot be a delimiter")
        return _SPELT.get(options.delimiter, options.delimiter)
    if options.format in _OF_FORMAT:
        return _OF_FORMAT[options.format]
    if told := re.fullmatch(r'"?sep=([^"])"?', lines[0]):
        return told[1]
    scores = {}
    for delimiter in (*_DELIMITERS, " "):
        if any(delimiter in line for line in lines):
            rows = _Dialect(delimiter).rows(lines)
            several = [row for row in rows if len(row[1]) > 1]
            width, share = _usual_width(several)
            names = (cells for _, cells in several[:_TITLE_ROWS] if delimiter != " " or len(cells) == width)
            named = any(roles_named(cells, options) > 1 for cells in names)
            if named or len(several) >= len(rows) / 2:
                scores[delimiter] = (
                    named,
                    delimiter != " ",
                    round(share * len(several) / max(len(rows), 1), 1),
                )
    return max(scores, key=scores.__getitem__, default=",")


def _skip_decoration(rows: list[tuple[int, list[str]]], lines: list[str], options: ReadOptions) -> int:
    """How many rows at the top are comments or a title. A header may start with "#", and so may an id."""
    width = _usual_width(rows)[0]
    for index, (start, cells) in enumerate(rows[:_TITLE_ROWS]):
        comment = _DECORATION.match(lines[start]) and (
            len(cells) != width or lines[start].startswith(("# ", "sep="))
        )
        title = (
            sum(map(bool, cells)) == 1 < width
            and start + 1 < len(lines)
            and not lines[start + 1].strip(" ,;\t")
        )
        if roles_named(cells, options) > 1 or not (comment or title):
            return index
    return min(len(rows), _TITLE_ROWS)


def _find_header(rows: list[tuple[int, list[str]]], options: ReadOptions) -> int | None:
    if options.header is False or not rows:
        return None
    width = _usual_width(rows)[0]

    def is_value(cell: str) -> bool:
        return bool(dates.number(cell) or is_moment(cell))

    worded = [index for index, (_, cells) in enumerate(rows[:_TITLE_ROWS]) if not any(map(is_value, cells))]
    named = {index: roles_named(rows[index][1], options) for index in worded}
    best = max(named, key=lambda index: (min(named[index], 2), len(rows[index][1]) == width), default=None)
    if best is not None and named[best] > 1:
        return best
    # No usual names. The first full row is a header if it alone has no numbers, or if it has one usual name.
    first = next(
        (i for i, (_, cells) in enumerate(rows) if len(cells) == width and sum(map(bool, cells)) > 1), 0
    )
    if options.header or roles_named(rows[first][1], options) > 1:
        return first
    if first not in named:
        return None
    below = [cells for _, cells in rows[first + 1 : first + 200] if len(cells) == width]
    for column, cell in enumerate(rows[first][1] if len(rows[first][1]) == width else ()):
        values = [cells[column] for cells in below if cells[column] not in MISSING]
        if cell not in MISSING and values and all(map(is_value, values)):
            return first
    recurs = any(cell == other for cells in below for cell, other in zip(rows[first][1], cells, strict=False))
    return first if named[first] and not recurs else None


def _one_user_a_line(lines: list[str], like: Source | None) -> bool:
    """No user comes twice, no column is a time, and the lines vary too much to be a table with a broken row."""
    if like is not None:
        return like.format == _SEQUENCES
    lines = [line for line in lines[:1000] if not _DECORATION.match(line)]
    rows = [re.split(_BETWEEN_ITEMS, line.strip(' \t,;]"')) for line in lines]
    if not rows or len({cells[0] for cells in rows}) < len(rows):
        return False
    widths = {len(cells) for cells in rows}
    bare = not any(re.search("[,;|]|::", line) for line in lines)
    if len(widths) < 3 and not (bare and min(widths) >= 3 and max(widths) >= 6 - len(widths)):
        return False
    if sum(len(cells) <= 8 and any(map(is_moment, cells[2:])) for cells in rows[:50]) >= len(rows[:50]) / 2:
        return False
    for delimiter in _DELIMITERS:  # a table whose cells hold spaces or commas
        table = _Dialect(delimiter).rows(lines[:300])
        width, share = _usual_width(table)
        listed = width == 2 and all(re.fullmatch(r"[\d ,\[\]]+", cells[-1]) for _, cells in table)
        divided = any(re.search("[ ,;]", cell) for _, cells in table for cell in cells)
        if width > 1 and share >= 0.9 and divided and not listed:
            return False
    return True


def _body(text: Text, skip: int) -> Iterator[tuple[int, bytes]]:
    """The blocks after the first `skip` lines."""
    for line, block in text.blocks():
        if line <= skip:
            pieces = block.split(b"\n", skip - line + 1)
            line, block = line + len(pieces) - 1, pieces[-1]
        if block:
            yield line, block


def _sequences(text: Text, skip: int, ledger: Ledger) -> Source:
    def chunks(columns: list[int]) -> Iterator[Chunk]:
        place = f"{text.part.name}, line"
        for line, block in _body(text, skip):
            lines = pc.utf8_trim(pa.array(block.decode().split("\n")[:-1]), ' \t,;[]"')
            plain = not re.search(rb'[,;\["]', block)
            words = (
                pc.utf8_split_whitespace(lines) if plain else pc.split_pattern_regex(lines, _BETWEEN_ITEMS)
            )
            users = pc.utf8_rtrim(pc.list_element(words, 0), ":")
            items = pc.list_slice(words, 1)
            owners = pc.list_parent_indices(items).to_numpy()
            for row in np.flatnonzero(np.bincount(owners, minlength=len(lines)) == 0).tolist():
                if not _DECORATION.match(users[row].as_py()):
                    ledger.drop("no item", 1, f"{place} {line + row}")
            both = [users.take(owners), items.flatten()]
            yield Chunk([both[index] for index in columns], place, owners + line)

    return Source(text.part.name, _SEQUENCES, ["user", "item"], [[], []], chunks)


@dataclass(frozen=True)
class _Table:
    text: Text
    dialect: _Dialect
    skip: int  # lines before the first row
    needed: int  # cells in a row
    usual: int  # more than `needed` where rows end in a delimiter
    ledger: Ledger

    @property
    def place(self) -> str:
        return f"{self.text.part.name}, line"

    def chunks(self, columns: list[int]) -> Iterator[Chunk]:
        """Arrow parses the blocks in which each line is one good row; Python's csv, which can say where, the rest."""
        held: list[str] = []  # lines of a quoted cell that runs on into the next block
        line = 0
        for first, block in _body(self.text, self.skip):
            block = self.dialect.prepare(block)
            if not held and (chunk := self._quickly(block, first, columns)):
                yield chunk
                continue
            line, lines = first - len(held), held + block.decode().split("\n")[:-1]
            chunk, used = self._carefully(lines, line, columns, last=False)
            line, held = line + used, lines[used:]
            yield chunk
        if held:
            yield self._carefully(held, line, columns, last=True)[0]

    def _quickly(self, block: bytes, line: int, columns: list[int]) -> Chunk | None:
        dialect, names = self.dialect, [str(index) for index in range(self.usual)]
        quotes = dialect.quoted and b'"' in block
        if quotes and block.count(b'"', block.rfind(b"\n", 0, -1) + 1) % 2:  # may run on into the next block
            return None
        spare = names[self.needed :]
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(block),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(block) + 1),
                pyarrow.csv.ParseOptions(
                    delimiter=dialect.character, quote_char='"' if quotes else False, ignore_empty_lines=False
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()),
                    include_columns=sorted({*(names[index] for index in columns), *spare}),
                    check_utf8=False,
                ),
            )
        except pa.ArrowInvalid:
            return None
        if any(pc.max(pc.binary_length(table[name])).as_py() for name in spare):
            return None
        if quotes and len(table) != block.count(b"\n"):
            return None
        arrays = [table[names[index]].combine_chunks() for index in columns]
        if quotes and any(pc.any(pc.match_substring_regex(array, '^ +"')).as_py() for array in arrays):
            return None  # Arrow takes a quote after a space as text
        return Chunk(arrays, self.place, range(line, line + len(table)))

    def _carefully(self, lines: list[str], line: int, columns: list[int], last: bool) -> tuple[Chunk, int]:
        """The rows, and how many of the lines they used."""
        rows, numbers, used = [], [], len(lines)
        for start, cells in self.dialect.records(lines):
            if '"' in lines[start] and not last and len(lines) - start < 5000 and self._runs_on(lines, start):
                used = start
                break
            if problem := self._problem(cells, columns):
                if cells is None or (any(map(str.strip, cells)) and not lines[start].startswith("```")):
                    self.ledger.broken(f"{self.place} {line + start}", f"{problem}: {lines[start][:80]!r}")
            elif cells:
                rows.append([cells[index] for index in columns])
                numbers.append(line + start)
        arrays = [pa.array([row[index] for row in rows], pa.string()) for index in range(len(columns))]
        return Chunk(arrays, self.place, numbers), used

    def _runs_on(self, lines: list[str], start: int) -> bool:
        """Whether the record that starts here is still inside quotes when the lines end."""
        quotes = 0
        for text in lines[start:] if lines[start].count('"') % 2 else ():
            quotes += text.count('"')
            if quotes % 2 == 0:
                return False
        return quotes > 0

    def _problem(self, cells: list[str] | None, columns: list[int]) -> str | None:
        if cells is None:
            return "a quote is not closed"
        if len(cells) < self.needed or any(map(str.strip, cells[self.needed :])):
            return (
                f"{len(cells)} {'column' if len(cells) == 1 else 'columns'} where the table has {self.needed}"
            )
        if any("\n" in cells[index] and self.dialect.character in cells[index] for index in columns):
            return "a stray quote joins this line to the next"
        return None
