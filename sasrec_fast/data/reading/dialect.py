"""Splits lines into cells.

Python's csv takes one way of quoting for a whole file, and alters `"Weird" Al`, `="007"` and `"C:\\dir\\"`.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

DECORATION = re.compile(r"\s*(```.*|sep=.|#.*)?\s*$")
_UNIT = "\x1f"  # stands in for a delimiter of several characters, which Arrow does not take
_QUOTED = (
    r'="(?P<formula>(?:[^"\n]|"")*+)"',  # Excel's ="007"
    r'"=""(?P<quoted_formula>(?:[^"\n]|"""")*+)"""',
    r'"(?P<escaped>[^"\\\n]*+(?:\\[^"\n][^"\\\n]*+)*+\\"(?:[^"\\\n]|\\.)*+)"',  # "12\" pizza"
    r'"(?P<usual>(?:[^"]++|"")*+)"',
)
_SINGLE = r"'(?P<single>(?>''|\\[\\']|.){0,4096}?)'"


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    single_quotes: bool = False

    @classmethod
    def of(cls, delimiter: str, lines: list[str]) -> "Dialect":
        """Single quotes count if nearly every line has them, or if they keep rows to one width."""
        usual, single = cls(delimiter), cls(delimiter, single_quotes=True)
        lines = [line for line in lines if not DECORATION.match(line)]
        cells = (single._cell.finditer(line + "\n") for line in lines if "'" in line)
        having = sum(any(cell.lastgroup == "single" for cell in row) for row in cells)
        if not having:
            return usual
        widths = [len({len(cells) for _, cells in dialect.rows(lines)}) for dialect in (usual, single)]
        return single if having >= 0.9 * (len(lines) - 1) or widths[1] < widths[0] else usual

    @property
    def character(self) -> str:
        return self.delimiter if len(self.delimiter.encode()) == 1 else _UNIT

    @property
    def quotes(self) -> str:
        return "" if self.character == _UNIT else "\"'" if self.single_quotes else '"'

    def prepare(self, block: bytes) -> bytes:
        """The block with one `character` between each two cells."""
        if self.delimiter == " " and _is_unevenly_spaced(block):
            return re.sub(rb"[ \t]+", b" ", block).replace(b" \n", b"\n").replace(b"\n ", b"\n").lstrip(b" ")
        return block.replace(self.delimiter.encode(), _UNIT.encode()) if self.character == _UNIT else block

    def records(self, block: str) -> Iterator[tuple[int, list[str] | None]]:
        """The index of each record's first line, and its cells: None if a quote is not closed."""
        line = start = 0
        cells: list[str] = []
        character = self.character
        for cell in self._cell.finditer(block):
            form = cell.lastgroup or ""
            cells += cell[form].split(character) if form == "plain" else [_unquoted(cell[form], form)]
            if block[cell.end() - 1] == "\n":
                yield line, None if form == "unclosed" else cells
                line, start, cells = line + block.count("\n", start, cell.end()), cell.end(), []

    def rows(self, lines: list[str]) -> list[tuple[int, list[str]]]:
        """The whole, non-blank records among the first lines."""
        records = self.records(self.prepare("\n".join([*lines, ""]).encode()).decode())
        rows = ((start, [cell.strip() for cell in cells or ()]) for start, cells in records)
        return [(start, cells) for start, cells in rows if any(cells)]

    def for_arrow(self, block: bytes) -> dict[str, str | bool] | None:
        """The options, if any, under which Arrow gives the same cells."""
        if not any(quote.encode() in block for quote in self.quotes):
            return {"quote_char": False}
        escaped, mark = b'\\"' in block, rf"\x{ord(self.character):02x}"
        inside, ends = (r'[^"\n\\]|\\"', rf"{mark}\n\\") if escaped else (r'[^"]|""', rf"{mark}\n")
        cell = rf'"(?:{inside})*" *|[^"{ends}]*| *=?[^ ="{ends}][^{ends}]*'
        plain = pc.match_substring_regex(
            pa.scalar(block, pa.large_binary()), rf"\A(?:(?:{cell})[{mark}\n])*\z"
        )
        if self.single_quotes or b'"=""' in block or not plain.as_py():
            return None
        return {"escape_char": escaped and "\\"}

    @cached_property
    def _cell(self) -> re.Pattern[str]:
        """One cell, or a run of cells without quotes, and the delimiter or line end after it."""
        mark, pad = rf"\x{ord(self.character):02x}", "" if self.delimiter == " " else " *"
        forms = [rf"(?P<plain>[^{self.quotes}\n]*)"]
        forms += [f"{pad}{form}{pad}" for form in (*_QUOTED, *[_SINGLE] * self.single_quotes)]
        if self.delimiter != "\t":  # many files with tabs never quote, and have cells that start with one
            forms.append(rf'{pad}"(?P<unclosed>(?:[^"\n]|"")*+)(?=\n)')
        forms.append(rf"(?P<stray>[^{mark}\n]*)")
        return re.compile(rf"(?:{'|'.join(forms)})[{mark}\n]")


def _is_unevenly_spaced(block: bytes) -> bool:
    """NumPy finds pairs of bytes many times faster than `in` does, where spaces are common."""
    data = np.frombuffer(block, np.uint8)
    spaces = data == ord(" ")
    gaps = spaces | (data == ord("\n"))
    doubled = (spaces[1:] & gaps[:-1]).any() or (gaps[1:] & spaces[:-1]).any()
    return bool(doubled) or block.startswith(b" ") or b"\t" in block


def _unquoted(text: str, form: str) -> str:
    if form in ("escaped", "single"):
        doubled = "|''" if form == "single" else ""
        return re.sub(r"""\\["'\\]""" + doubled, lambda found: found[0][1:], text)
    return text if form == "stray" else text.replace('""""' if form == "quoted_formula" else '""', '"')
