"""What commands print. Results go to stdout, all else to stderr, and users' text never acts as a control."""

import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

# Controls, marks that turn the direction of text, and surrogates that UTF-8 cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def note(message: str) -> None:
    click.echo("\n".join(map(printable, message.split("\n"))), err=True)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(printable(record.getMessage()))


@contextmanager
def logged_as_notes() -> Iterator[None]:
    """Shows what the package says of its work, such as how a log was read."""
    logger, handler = logging.getLogger("sasrec_fast"), _Notes()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def print_json(result: dict[str, Any]) -> None:
    click.echo(json.dumps(result, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], right: Sequence[int] = ()) -> None:
    """Plain columns that are never cut or wrapped. Those numbered in `right` are aligned right."""
    from rich.cells import cell_len

    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        cells = (gap + line[i] if i in right else line[i] + gap for i, gap in enumerate(gaps))
        click.echo("  ".join(cells).rstrip())
