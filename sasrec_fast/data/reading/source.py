"""What every format gives the reader, and the account of rows that are left out."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from ...errors import InputError
from ..log import Dropped

SAMPLE_ROWS = 5000


class Reread(Exception):
    """A late row showed that the earlier ones were read in the wrong encoding or order of day and month."""

    def __init__(self, not_utf8: str = "", date_orders: list[str] | None = None) -> None:
        self.not_utf8, self.date_orders = not_utf8, date_orders


class Ledger:
    """Counts what is dropped and keeps notes, for the report."""

    def __init__(self, skip_bad_rows: bool = False, notes: Iterable[str] = ()) -> None:
        self.skip_bad_rows = skip_bad_rows
        self.dropped: dict[str, Dropped] = {}
        self.notes = list(notes)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def drop(self, reason: str, rows: int, first: str) -> None:
        before = self.dropped.get(reason, Dropped(reason, 0, first))
        self.dropped[reason] = Dropped(reason, before.rows + rows, before.first)

    def broken(self, where: str, problem: str, rows: int = 1, remedy: str = "mend it") -> None:
        if not self.skip_bad_rows:
            raise InputError(f"{where}: {problem}\n  {remedy}, or drop such rows with --skip-bad-rows")
        self.drop("broken", rows, f"{where}: {problem}")


@dataclass(frozen=True)
class Chunk:
    """Some rows of the wanted columns."""

    columns: list[pa.Array]
    place: str  # such as "events.csv, line"
    numbers: range | np.ndarray | list[int]

    def where(self, row: int) -> str:
        return f"{self.place} {self.numbers[row]}"


@dataclass(frozen=True)
class Source:
    """A file or table whose layout is known."""

    name: str
    format: str
    names: list[str]  # "1", "2", ... where there is no header
    sample: list[list[str]]  # the first values of each column, as text
    chunks: Callable[[list[int]], Iterator[Chunk]] = field(repr=False)
    has_header: bool = True
    delimiter: str = ""
