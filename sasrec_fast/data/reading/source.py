"""What every format gives the reader, and the account of rows that are left out."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError
from ..log import Dropped
from .values import MISSING

SAMPLE_ROWS = 5000


@lru_cache(4096)
def simplified(name: str) -> str:
    """ "User ID", "userId" and RecBole's "user_id:token" are all "userid"."""
    name = re.sub(r":(token|float)(_seq)?$|\s*[(\[].*[)\]]$", "", name.strip()[:200].lower())
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


@dataclass(frozen=True, eq=False)
class Column:
    index: int
    name: str  # "1", "2", ... where there is no header
    sample: list[str]  # the first values, as text
    constant: str | None = None  # of a column that stands only in a folder's name

    @cached_property
    def present(self) -> list[str]:
        return [value for value in self.sample if value not in MISSING]

    def is_called(self, pattern: str) -> bool:
        return bool(re.fullmatch(pattern, simplified(self.name)))

    def mostly(self, test: Callable[[str], object]) -> bool:
        values = self.present[:200]
        return bool(values) and sum(bool(test(value)) for value in values) >= 0.6 * len(values)


Roles = dict[str, Column]  # by "user", "item", "time" and so on


@dataclass(frozen=True)
class Chunk:
    """Some rows of the wanted columns, by their roles."""

    columns: dict[str, pa.Array]
    place: str  # such as "events.csv, line"
    numbers: range | np.ndarray

    def where(self, row: int) -> str:
        return f"{self.place} {self.numbers[row]}"

    def with_columns(self, columns: Mapping[str, pa.Array]) -> "Chunk":
        return replace(self, columns={**self.columns, **columns})

    def take(self, rows: np.ndarray) -> "Chunk":
        columns = {role: column.take(rows) for role, column in self.columns.items()}
        return Chunk(columns, self.place, self._numbers(rows))

    def _numbers(self, rows: np.ndarray) -> np.ndarray:
        return self.numbers.start + rows if isinstance(self.numbers, range) else self.numbers[rows]

    def without(self, rows: np.ndarray) -> "Chunk":
        return self.take(np.flatnonzero(~rows)) if rows.any() else self

    def spread(self) -> "Chunk":
        """A row that holds a list of items becomes one row for each. An empty list gives a row with none."""
        listed = pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray
        lists = {role: column for role, column in self.columns.items() if isinstance(column, listed)}
        if "item" not in lists:
            return self
        lengths = pc.list_value_length(lists["item"]).fill_null(0).to_numpy()
        for other in lists.values():
            if (uneven := pc.list_value_length(other).fill_null(0).to_numpy() != lengths).any():
                raise InputError(f"{self.where(int(uneven.argmax()))}: its lists differ in length")
        owners = np.repeat(np.arange(len(lengths)), np.maximum(lengths, 1))
        filled = lengths[owners] > 0
        places = pa.array(np.cumsum(filled) - 1, mask=~filled)
        columns = {
            role: column.flatten().take(places) if role in lists else column.take(owners)
            for role, column in self.columns.items()
        }
        return Chunk(columns, self.place, self._numbers(owners))


@dataclass(frozen=True)
class Source:
    """A file or table whose layout is known."""

    name: str
    format: str
    names: list[str]
    samples: list[list[str]]
    read: Callable[[Roles], Iterator[Chunk]]
    has_header: bool = True
    partition: Mapping[str, str] = field(default_factory=dict)  # the values in its folders' names

    @cached_property
    def columns(self) -> list[Column]:
        columns = [Column(index, name, self.samples[index]) for index, name in enumerate(self.names)]
        for name, value in self.partition.items():
            if name not in self.names:
                columns.append(Column(len(columns), name, [value] * len(self.samples[0]), value))
        return columns

    def chunks(self, roles: Roles) -> Iterator[Chunk]:
        own = {role: column for role, column in roles.items() if column.constant is None}
        for chunk in self.read(own):
            added = {role: pa.repeat(roles[role].constant, len(chunk.numbers)) for role in roles.keys() - own}
            yield chunk.with_columns(added)


def listing(columns: Iterable[Column]) -> str:
    return ", ".join(column.name[:60] for column in columns)


@dataclass
class Ledger:
    """Counts what is dropped and keeps notes, for the report."""

    skip_bad_rows: bool = False
    dropped: dict[str, Dropped] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def drop(self, reason: str, rows: int, first: str) -> None:
        before = self.dropped.get(reason, Dropped(reason, 0, first))
        self.dropped[reason] = Dropped(reason, before.rows + rows, before.first)

    def without(self, chunk: Chunk, rows: np.ndarray, reason: str) -> Chunk:
        """Drops and counts the rows that a mask picks."""
        if rows.any():
            self.drop(reason, int(rows.sum()), chunk.where(int(rows.argmax())))
        return chunk.without(rows)

    def broken(self, where: str, problem: str, rows: int = 1, remedy: str = "mend it") -> None:
        if not self.skip_bad_rows:
            raise InputError(f"{where}: {problem}\n  {remedy}, or drop such rows with --skip-bad-rows")
        self.drop("broken", rows, f"{where}: {problem}")
