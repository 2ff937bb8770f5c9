"""Parses text in columns, once the layout is known."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from .dialect import Dialect
from .files import Text
from .source import Chunk, Ledger, Roles

_LONGEST_CELL = 5000  # lines


@dataclass(frozen=True)
class Rows:
    text: Text
    dialect: Dialect
    skip: int  # lines before the first row
    needed: int  # cells in a row
    usual: int  # more than `needed` where rows end in a delimiter
    ledger: Ledger

    def chunks(self, roles: Roles) -> Iterator[Chunk]:
        """Arrow parses the blocks of good rows, and the dialect the rest."""
        held, first = b"", 0  # a record whose quoted cell runs on into the next block
        for line, block in self.text.blocks(self.skip):
            carried = held.count(b"\n")
            block, first = held + self.dialect.prepare(block), line - carried
            more = carried < _LONGEST_CELL
            chunk, held = self._quickly(block, first, roles) or self._carefully(block, first, roles, more)
            yield chunk
        if held:
            yield self._carefully(held, first + block.count(b"\n") - held.count(b"\n"), roles, more=False)[0]

    def _quickly(self, block: bytes, line: int, roles: Roles) -> tuple[Chunk, bytes] | None:
        """The rows, and the text that is held back."""
        table, held = self._table(block, roles), b""
        numbers: range | np.ndarray = range(line, line + len(table or ()))
        if table is None or (b'"' in block and len(table) != block.count(b"\n")):  # line breaks in cells
            data = np.frombuffer(block, np.uint8)
            breaks, quotes = np.flatnonzero(data == ord("\n")), np.flatnonzero(data == ord('"'))
            ends = np.flatnonzero(np.searchsorted(quotes, breaks) % 2 == 0)
            if table is None and len(ends) and 1 < len(breaks) - ends[-1] < _LONGEST_CELL:
                cut = breaks[ends[-1]] + 1
                table, held = self._table(block[:cut], roles), block[cut:]
            before = data[quotes[::2] - 1]  # an inch mark opens no cell, and would spoil the count
            paired = np.isin(before, list(b'\n"' + self.dialect.character.encode())).all()
            if table is None or len(table) != len(ends) or not paired:
                return None
            ids = (table[str(index)] for index in _ids(roles))
            if any(pc.any(pc.match_substring(column, "\n")).as_py() for column in ids):
                return None
            numbers = line + np.r_[0, ends[:-1] + 1]
        arrays = {role: table[str(column.index)].combine_chunks() for role, column in roles.items()}
        return Chunk(arrays, self.text.place, numbers), held

    def _table(self, block: bytes, roles: Roles) -> pa.Table | None:
        if (quoting := self.dialect.for_arrow(block)) is None:
            return None
        names = [str(index) for index in range(self.usual)]
        spare = names[self.needed :]
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(block),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(block) + 1),
                pyarrow.csv.ParseOptions(
                    delimiter=self.dialect.character, ignore_empty_lines=False, **quoting
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()),
                    include_columns=sorted({*(names[column.index] for column in roles.values()), *spare}),
                    check_utf8=False,
                ),
            )
        except pa.ArrowInvalid:
            return None
        return None if any(pc.max(pc.binary_length(table[name])).as_py() for name in spare) else table

    def _carefully(self, block: bytes, line: int, roles: Roles, more: bool) -> tuple[Chunk, bytes]:
        # One more quote closes a cell that is open at the end, and otherwise is a record of its own.
        *records, (used, _) = self.dialect.records(block.decode() + ('"\n' if more else "\n"))
        lines, ids, rows = block.decode().split("\n"), _ids(roles), {}
        for start, cells in records:
            problem = self._problem(cells, ids) if cells else "a quote is not closed"
            if cells and not problem:
                rows[line + start] = cells
            elif cells is None or (any(map(str.strip, cells)) and not lines[start].startswith("```")):
                self.ledger.broken(f"{self.text.place} {line + start}", f"{problem}: {lines[start][:80]!r}")
        arrays = {
            role: pa.array([row[column.index] for row in rows.values()], pa.string())
            for role, column in roles.items()
        }
        return Chunk(arrays, self.text.place, np.fromiter(rows, np.int64)), "\n".join(lines[used:]).encode()

    def _problem(self, cells: list[str], ids: list[int]) -> str | None:
        if len(cells) < self.needed or any(map(str.strip, cells[self.needed :])):
            return f"{len(cells)} column{'s' * (len(cells) != 1)} where the table has {self.needed}"
        if any("\n" in cells[index] for index in ids):  # it swallowed rows if each line would be a whole row
            lines = self.dialect.character.join(cells).split("\n")
            if all(line.count(self.dialect.character) + 1 >= self.needed for line in lines if line):
                return "a stray quote joins this line to the next"
        return None


def _ids(roles: Roles) -> list[int]:
    """The columns in which a line break is suspect. A title may hold anything."""
    return [column.index for role, column in roles.items() if role not in ("title", "category")]
