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
        """Arrow parses the blocks in which each line is a good row, and the dialect the rest."""
        held, line = b"", 0  # a record whose quoted cell runs on into the next block
        for first, block in self.text.blocks(self.skip):
            carried = held.count(b"\n")
            block, line, held = held + self.dialect.prepare(block), first - carried, b""
            if chunk := self._quickly(block, line, roles):
                yield chunk
                continue
            chunk, held, line = self._carefully(block.decode(), line, roles, more=carried < _LONGEST_CELL)
            yield chunk
        if held:
            yield self._carefully(held.decode(), line, roles, more=False)[0]

    def _quickly(self, block: bytes, line: int, roles: Roles) -> Chunk | None:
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
        if any(pc.max(pc.binary_length(table[name])).as_py() for name in spare):
            return None
        arrays = {role: table[names[column.index]].combine_chunks() for role, column in roles.items()}
        return Chunk(arrays, self.text.place, np.arange(line, line + len(table)))

    def _carefully(self, block: str, line: int, roles: Roles, more: bool) -> tuple[Chunk, bytes, int]:
        """The rows. If `more` follows, also the text that is held back, and its line."""
        # One more quote closes a cell that is open at the end, and otherwise is a record of its own.
        *records, (used, _) = self.dialect.records(block + ('"\n' if more else "\n"))
        lines = block.split("\n")
        # A title may hold anything. An id swallowed rows if each of its lines would be a whole row.
        ids = [column.index for role, column in roles.items() if role not in ("title", "category")]
        rows = {}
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
        chunk = Chunk(arrays, self.text.place, np.fromiter(rows, np.int64))
        return chunk, "\n".join(lines[used:]).encode(), line + used

    def _problem(self, cells: list[str], ids: list[int]) -> str | None:
        if len(cells) < self.needed or any(map(str.strip, cells[self.needed :])):
            return f"{len(cells)} column{'s' * (len(cells) != 1)} where the table has {self.needed}"
        if any("\n" in cells[index] for index in ids):
            lines = self.dialect.character.join(cells).split("\n")
            if all(line.count(self.dialect.character) + 1 >= self.needed for line in lines if line):
                return "a stray quote joins this line to the next"
        return None
