"""Other ways to quote a cell, rewritten in the usual one: double quotes, which are doubled inside."""

import re
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc

_USUAL = rb'"(?:[^"\n]|"")*+"'
_FORMULA = rb'="(?P<formula>(?:[^"\n]|"")*+)"|"=""(?P<quoted_formula>(?:[^"\n]|"""")*+)"""'
_ESCAPED = rb'"(?P<escaped>[^"\\\n]*+(?:\\[^"\n][^"\\\n]*+)*+\\"(?:[^"\\\n]|\\.)*+)"'
_SINGLE = rb"'(?P<single>(?>''|\\[\\']|.){0,4096}?)'"


class Quoting:
    """For one delimiter, which is one byte."""

    def __init__(self, delimiter: str) -> None:
        mark = rb"\x%02x" % ord(delimiter)
        pad = b"" if delimiter == " " else b" *"

        def cells(*forms: bytes) -> re.Pattern[bytes]:
            start, end = rb"(?<![^%b\n])" % mark, rb"(?=%b(?:%b|$))" % (pad, mark)
            return re.compile(rb"(?m)%b%b(?:%b)%b" % (start, pad, b"|".join((*forms, _USUAL)), end))

        self._cells = {
            (single, escaped): cells(_FORMULA, *[_SINGLE] * single, *[_ESCAPED] * escaped)
            for single in (False, True)
            for escaped in (False, True)
        }
        usual = rb'(?:%b%b%b|[^"%b]*+)' % (pad, _USUAL, pad, mark)
        self._usual_line = re.compile(rb"%b(?:%b%b)*+" % (usual, mark, usual))
        self._one_cell = re.compile(
            (rb'%b(?:"((?:[^"]|"")*+)"%b|([^%b]*+))(%b|$)' % (pad, pad, mark, mark)).decode()
        )
        plain = rb'(?:"(?:[^"]|"")*"%b|[^"%b\n][^%b\n]*|)' % (pad, mark, mark)
        self._plain_block = (rb"\A(?:%b[%b\n])*\z" % (plain, mark)).decode()

    def rewritten(self, block: bytes, single: bool) -> bytes:
        r"""With Excel's ="007", "12\" pizza" and, if `single`, 'tea' quoted in the usual way."""
        if not single and (b'"' not in block or not (b'\\"' in block or b'="' in block)):
            return block
        lines = block.split(b"\n")
        for index, line in enumerate(lines):
            # "C:\dir\" is sound as it stands, and its backslash escapes nothing.
            escaped = b'\\"' in line and not self._usual_line.fullmatch(line)
            if single or escaped or b'="' in line:
                lines[index] = self._cells[single, escaped].sub(_as_usual, line)
        return b"\n".join(lines)

    def has_single(self, line: str) -> bool:
        """Whether a whole cell is in single quotes."""
        cells = self._cells[True, False].finditer(line.encode()) if "'" in line else ()
        return any(cell.lastgroup == "single" for cell in cells)

    def is_plain(self, block: bytes) -> bool:
        """Whether every cell that opens with a quote ends with it. Arrow would drop the quotes of others."""
        return pc.match_substring_regex(pa.scalar(block, pa.large_binary()), self._plain_block).as_py()

    def as_written(self, line: str) -> list[str]:
        """The cells of a line with stray quotes. One such as `"Weird" Al` keeps its own."""
        cells = []
        for cell in self._one_cell.finditer(line):
            cells.append(cell[2] if cell[1] is None else cell[1].replace('""', '"'))
            if not cell[3]:
                break
        return cells


quoting = lru_cache(Quoting)


def _as_usual(cell: re.Match[bytes]) -> bytes:
    if cell.lastgroup is None:
        return cell[0]
    text = cell[cell.lastgroup]
    if cell.lastgroup == "quoted_formula":
        text = text.replace(b'""', b'"')
    elif cell.lastgroup != "formula":
        doubled = rb"|'(')" if cell.lastgroup == "single" else b""
        text = re.sub(rb"""\\(["'\\])""" + doubled, lambda found: found[0][1:], text).replace(b'"', b'""')
    return b'"%b"' % text
