"""Users' bytes as text. No encoding is guessed: a wrong guess garbles ids, and can merge two of them."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from ..errors import InputError

_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",  # starts as UTF-16's does, so it comes first
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_REMEDY = "save it as UTF-8, or name its encoding with --encoding, such as cp1252 or utf-16-le"


@contextmanager
def decoded(stream: Any, name: str, encoding: str | None = None) -> Iterator[IO[str]]:
    """In the encoding of its byte-order mark, else the given one, else UTF-8. Every line ends in "\\n"."""
    buffered = io.BufferedReader(stream)
    head = buffered.peek()
    encoding = next((codec for mark, codec in _MARKS.items() if head.startswith(mark)), encoding)
    # UTF-16 with no mark, and many a file that is no text, would pass for UTF-8.
    if not encoding and len(re.findall(rb"[\0\x02-\x08\x0e-\x19]", head)) > len(head) / 4:
        raise InputError(f"{name} is not text, or is not in UTF-8.\n  {_REMEDY}")
    try:
        text = io.TextIOWrapper(buffered, encoding or "utf-8")
    except (LookupError, ValueError) as error:
        raise InputError(f"unknown text encoding {encoding!r}") from error
    try:
        with text:
            yield text
    except UnicodeError as error:
        start = getattr(error, "start", 0)
        near = getattr(error, "object", b"")[max(start - 30, 0) : start + 10]
        raise InputError(
            f"{name} is cut off, or is not {text.encoding} text: see {near!r}\n  {_REMEDY}"
        ) from error
