"""One JSON list as the lines of JSON Lines, in memory that does not grow with the file."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ...errors import InputError
from ..text import decoded
from . import files

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)  # only where a value ends is wanted
_AFTER_VALUE = re.compile(r"\s*([,\]])\s*")


@dataclass(frozen=True)
class JsonList(files.Text):
    unit: str = "object"

    def blocks(self, skip: int = 0, size: int | None = None) -> Iterator[tuple[int, bytes]]:
        number, closed = 1, False
        with self.part.open() as stream, decoded(stream, self.part.name, self.encoding) as text:
            while text.read(1) not in ("[", ""):
                pass
            rest = ""
            while not closed:
                more = text.read(max(size or files.BLOCK_BYTES, len(rest)))
                rest = (rest + more).lstrip()
                if number == 1 and rest.startswith("]"):
                    raise InputError(f"{self.part.name} has no rows")
                values, rest, problem = _whole_values(rest)
                if values:
                    yield number, "\n".join([*values, ""]).encode()
                number, closed = number + len(values), problem is None
                # A value that is only cut off by the block's end is whole after more text.
                if not closed and (not more or len(rest) > files.LONGEST_LINE):
                    raise InputError(
                        f"{self.place} {number}: cut off or not valid JSON ({problem}): {rest[:80]!r}\n"
                        "  mend it, or export it again"
                    )
            if after := (rest + text.read(files.SAMPLE_BYTES)).strip(" \t\n\x1a"):
                raise InputError(
                    f"{self.part.name} goes on after its JSON list: {after[:80]!r}\n"
                    "  give each list a file of its own, in one folder"
                )


def _whole_values(text: str) -> tuple[list[str], str, str | None]:
    """The values that `text` starts with, each on one line; the rest; and why, unless the list ended."""
    values: list[str] = []
    start = 0
    try:
        while after := _AFTER_VALUE.match(text, end := _DECODER.raw_decode(text, start)[1]):
            values.append(text[start:end].replace("\n", ""))
            start = after.end()
            if after[1] == "]":
                return values, text[start:], None
    except (ValueError, RecursionError) as error:
        return values, text[start:], getattr(error, "msg", "nested too deeply")
    return values, text[start:], "Expecting ',' or ']'"
