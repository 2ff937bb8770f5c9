"""Parses text in columns, once the layout is known."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from .files import Text
from .quotes import quoting
from .source import Chunk, Ledger

_UNIT = "\x1f"  # stands in for a delimiter of several characters, which neither parser takes
DECORATION = re.compile(r"\s*(```.*|sep=.|#.*)?\s*$")


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    single_quotes: bool = False

    @classmethod
    def of(cls, delimiter: str, lines: list[str]) -> "Dialect":
        """Single quotes count if nearly every line has them, or if they keep rows to one width."""
        usual, single = cls(delimiter), cls(delimiter, single_quotes=True)
        lines = [line for line in lines if not DECORATION.match(line)]
        having = sum(map(quoting(delimiter).has_single, lines)) if usual.quoted else 0
        if not having:
            return usual
        widths = [len({len(cells) for _, cells in dialect.rows(lines)}) for dialect in (usual, single)]
        return single if having >= 0.9 * (len(lines) - 1) or widths[1] < widths[0] else usual

    @property
    def character(self) -> str:
        return self.delimiter if len(self.delimiter.encode()) == 1 else _UNIT

    @property
    def quoted(self) -> bool:
        return self.character != _UNIT

    def prepare(self, block: bytes) -> bytes:
        """The block with one `character` between each two cells, and the usual quotes."""
        if not self.quoted:
            return block.replace(self.delimiter.encode(), _UNIT.encode())
        if self.delimiter == " " and (
            block.startswith(b" ") or any(odd in block for odd in (b"\t", b"  ", b" \n", b"\n "))
        ):
            block = re.sub(rb"[ \t]+", b" ", block).replace(b" \n", b"\n").replace(b"\n ", b"\n").lstrip(b" ")
        return quoting(self.delimiter).rewritten(block, self.single_quotes)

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
            return [quoting("\t").as_written(cell)[0] for cell in line.split("\t")]
        try:
            cells = next(self._reader(iter([line + "\n"]), strict=False))
        except csv.Error:
            return None
        return None if "\n" in cells[-1] else quoting(self.character).as_written(line)

    def _reader(self, lines: Iterator[str], strict: bool) -> Any:
        quote = '"' if self.quoted else None
        return csv.reader(
            lines, delimiter=self.character, quotechar=quote, skipinitialspace=True, strict=strict
        )

    def rows(self, lines: list[str]) -> list[tuple[int, list[str]]]:
        """The whole, non-blank records among the first lines."""
        lines = self.prepare("\n".join(lines).encode()).decode().split("\n")
        rows = ((start, [cell.strip() for cell in cells or ()]) for start, cells in self.records(lines))
        return [(start, cells) for start, cells in rows if any(cells)]


def body(text: Text, skip: int) -> Iterator[tuple[int, bytes]]:
    """The blocks after the first `skip` lines."""
    for line, block in text.blocks():
        if line <= skip:
            pieces = block.split(b"\n", skip - line + 1)
            line, block = line + len(pieces) - 1, pieces[-1]
        if block:
            yield line, block


@dataclass(frozen=True)
class Rows:
    text: Text
    dialect: Dialect
    skip: int  # lines before the first row
    needed: int  # cells in a row
    usual: int  # more than `needed` where rows end in a delimiter
    ledger: Ledger

    @property
    def place(self) -> str:
        return f"{self.text.part.name}, line"

    def chunks(self, columns: dict[str, int]) -> Iterator[Chunk]:
        """Arrow parses blocks in which each line is a good row. Python's csv does the rest."""
        held: list[str] = []  # lines of a quoted cell that runs on into the next block
        line = 0
        for first, block in body(self.text, self.skip):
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

    def _quickly(self, block: bytes, line: int, columns: dict[str, int]) -> Chunk | None:
        dialect, names = self.dialect, [str(index) for index in range(self.usual)]
        quotes = dialect.quoted and b'"' in block
        if quotes and not quoting(dialect.character).is_plain(block):  # stray, or open at the block's end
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
                    include_columns=sorted({*(names[index] for index in columns.values()), *spare}),
                    check_utf8=False,
                ),
            )
        except pa.ArrowInvalid:
            return None
        if any(pc.max(pc.binary_length(table[name])).as_py() for name in spare):
            return None
        if quotes and len(table) != block.count(b"\n"):
            return None
        arrays = {role: table[names[index]].combine_chunks() for role, index in columns.items()}
        if quotes and any(
            pc.any(pc.match_substring_regex(array, '^ +"')).as_py() for array in arrays.values()
        ):
            return None  # Arrow takes a quote after a space as text
        return Chunk(arrays, self.place, range(line, line + len(table)))

    def _carefully(
        self, lines: list[str], line: int, columns: dict[str, int], last: bool
    ) -> tuple[Chunk, int]:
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
                rows.append(cells)
                numbers.append(line + start)
        arrays = {
            role: pa.array([row[index] for row in rows], pa.string()) for role, index in columns.items()
        }
        return Chunk(arrays, self.place, numbers), used

    def _runs_on(self, lines: list[str], start: int) -> bool:
        """Whether the record that starts here is still inside quotes when the lines end."""
        quotes = 0
        for text in lines[start:] if lines[start].count('"') % 2 else ():
            quotes += text.count('"')
            if quotes % 2 == 0:
                return False
        return quotes > 0

    def _problem(self, cells: list[str] | None, columns: dict[str, int]) -> str | None:
        if cells is None:
            return "a quote is not closed"
        if len(cells) < self.needed or any(map(str.strip, cells[self.needed :])):
            return (
                f"{len(cells)} {'column' if len(cells) == 1 else 'columns'} where the table has {self.needed}"
            )
        # A title may hold anything. An id swallowed rows if each of its lines would be a whole row.
        if any("\n" in cells[index] for role, index in columns.items() if role not in ("title", "category")):
            lines = self.dialect.character.join(cells).split("\n")
            if all(line.count(self.dialect.character) + 1 >= self.needed for line in lines if line):
                return "a stray quote joins this line to the next"
        return None
