"""What every format gives the reader, and the account of rows that are left out."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError
from ..log import Dropped

SAMPLE_ROWS = 5000


class Reread(Exception):
    """A late row showed that the earlier ones were read in the wrong order of day and month."""

    def __init__(self, date_orders: list[str]) -> None:
        self.date_orders = date_orders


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
    """Some rows of the wanted columns, by their roles."""

    columns: dict[str, pa.Array]
    place: str  # such as "events.csv, line"
    numbers: range | np.ndarray | list[int]

    def where(self, row: int) -> str:
        return f"{self.place} {self.numbers[row]}"

    def spread(self) -> "Chunk":
        """A row that holds a list of items becomes one row for each. An empty list gives a row with none."""
        lists = {role: column for role, column in self.columns.items() if is_list(column.type)}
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
        return Chunk(columns, self.place, np.asarray(self.numbers)[owners])


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


@dataclass(frozen=True)
class Source:
    """A file or table whose layout is known."""

    name: str
    format: str
    names: list[str]  # "1", "2", ... where there is no header
    sample: list[list[str]]  # the first values of each column, as text
    chunks: Callable[[dict[str, int]], Iterator[Chunk]] = field(repr=False)  # from each role's column
    has_header: bool = True
    delimiter: str = ""
    from_folders: tuple[int, ...] = ()  # the columns that stand only in the names of folders

    def with_constants(self, values: dict[str, str]) -> "Source":
        """With a column for each of a partition's values that it lacks."""
        values = {name: value for name, value in values.items() if name not in self.names}
        own, names = len(self.names), [*self.names, *values]

        def chunks(wanted: dict[str, int]) -> Iterator[Chunk]:
            constants = {role: values[names[index]] for role, index in wanted.items() if index >= own}
            for chunk in self.chunks({role: index for role, index in wanted.items() if index < own}):
                added = {role: pa.repeat(value, len(chunk.numbers)) for role, value in constants.items()}
                yield replace(chunk, columns=chunk.columns | added)

        sample = self.sample + [[value] * len(self.sample[0]) for value in values.values()]
        added = tuple(range(own, len(names)))
        return replace(self, names=names, sample=sample, chunks=chunks, from_folders=added)
