"""What recommending gives, and the files that hold many users' lists."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..data import Ids
from ..data.cells import csv_cell
from ..disk.atomic import replacing_file
from ..errors import InputError

_LARGEST = float(np.finfo(np.float32).max)  # JSON has no infinity


class Recommendation(NamedTuple):
    item: str
    score: float


class Recommendations(list[Recommendation]):
    """A list of (item, score), best first. `unknown` has the ids that were skipped, and `titles` any titles.

    `popular` marks the answer to a history with no known item: its scores are shares of events.
    """

    def __init__(
        self,
        found: Iterable[Recommendation] = (),
        unknown: Iterable[str] = (),
        popular: bool = False,
        titles: Mapping[str, str] | None = None,
        unknown_user: bool = False,
        unknown_events: Iterable[str] = (),
    ) -> None:
        super().__init__(found)
        self.unknown = list(unknown)  # the items, in any list that was given, that the model does not know
        self.unknown_user = unknown_user  # a user was named whom the log does not have
        self.unknown_events = list(unknown_events)  # the event types that the model does not know
        self.popular = popular
        self.titles = {item: titles[item] for item, _ in self if item in titles} if titles else {}

    @property
    def items(self) -> list[str]:
        return [item for item, _ in self]

    def to_dict(self) -> dict[str, Any]:
        rows: list[dict[str, Any]] = [
            {"item": item, "score": _LARGEST if score > _LARGEST else score} for item, score in self
        ]
        for row in rows if self.titles else ():
            if row["item"] in self.titles:
                row["title"] = self.titles[row["item"]]
        found = {"items": rows, "unknown": self.unknown, "popular": self.popular}
        if self.unknown_events:
            found["unknown_events"] = self.unknown_events
        return found | {"unknown_user": True} if self.unknown_user else found

    def write(self, path: str | Path) -> None:
        """As `UserLists.write`, with an empty user."""
        scores = np.array([[score for _, score in self]], np.float32)
        block = (slice(0, 1), scores, np.arange(1, len(self) + 1)[None])
        UserLists(
            lambda: [block], Ids([""], first=0), Ids(self.items), self.titles, np.array([self.popular])
        ).write(path)


class Attention(NamedTuple):
    """`weights[block, head, i, j]` is how much `items[i]` attends to `items[j]`."""

    items: list[str]  # what the model saw: the history's last `max_len` known items
    weights: np.ndarray

    def strongest(self, count: int = 5) -> list[tuple[int, float]]:
        """Places in `items` and their weights in the final prediction, as the mean of blocks and heads."""
        if not self.weights.size:
            return []
        mean = self.weights[:, :, -1].mean((0, 1))
        return [(int(place), float(mean[place])) for place in np.argsort(-mean, kind="stable")[:count]]


# A range of users, with their scores and catalogue rows [B, k]. Rows are 0 where a list is shorter than k.
Block = tuple[slice, np.ndarray, np.ndarray]


@dataclass(frozen=True, eq=False)
class UserLists:
    """Iterating gives (user, Recommendations). Nothing is held but the block at hand.

    Columns are user, rank, item and score; then `title` if there are titles, and `popular` if any list is.
    """

    blocks: Callable[[], Iterable[Block]]
    users: Ids
    items: Ids
    titles: Mapping[str, str]
    popular: np.ndarray  # [users]

    def __len__(self) -> int:
        return len(self.users)

    def __iter__(self) -> Iterator[tuple[str, Recommendations]]:
        for users, scores, rows in self.blocks():
            distinct, index = np.unique(rows[rows > 0], return_inverse=True)
            names = map(self.items.texts(distinct).__getitem__, index.tolist())
            entries = map(Recommendation, names, scores[rows > 0].tolist())
            sizes, popular = np.count_nonzero(rows, axis=1).tolist(), self.popular[users].tolist()
            for user, size, is_popular in zip(self._names(users), sizes, popular, strict=True):
                yield user, Recommendations(islice(entries, size), (), is_popular, self.titles)

    def to_arrow(self) -> Any:
        """One pyarrow Table, which has `.to_pandas()` and goes into `polars.from_arrow`."""
        import pyarrow as pa

        return pa.concat_tables(self._tables())

    def write(self, path: str | Path) -> None:
        """Parquet if the name ends in .parquet, and otherwise CSV."""
        parquet = is_parquet(path)
        with replacing_file(path) as draft:
            if parquet:
                self._write_parquet(draft)
            else:
                with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                    file.writelines(self.csv())

    def csv(self, clean: Callable[[str], str] = str) -> Iterator[str]:
        """The text in pieces. `clean` is applied to every id and title."""
        header = self._header()
        yield ",".join(header) + "\n"
        for users, owners, ranks, names, index, scores in self._entries():
            user_cells, items = (
                [csv_cell(clean(text)) for text in texts] for texts in (self._names(users), names)
            )
            titles = [
                f",{csv_cell(clean(self.titles.get(name, '')))}" if self.titles else "" for name in names
            ]
            marks = [f",{str(flag).lower()}" * ("popular" in header) for flag in self.popular[users].tolist()]
            entries = zip(*(column.tolist() for column in (owners, ranks, index, scores)), strict=True)
            yield "".join(
                f"{user_cells[u]},{rank},{items[i]},{score:.7g}{titles[i]}{marks[u]}\n"
                for u, rank, i, score in entries
            )

    def _header(self) -> list[str]:
        optional = {"title": self.titles, "popular": self.popular.any()}
        return ["user", "rank", "item", "score", *(name for name, wanted in optional.items() if wanted)]

    def _names(self, users: slice) -> list[str]:
        return self.users.texts(np.arange(users.start, users.stop))

    def _entries(self) -> Iterator[tuple[slice, np.ndarray, np.ndarray, list[str], np.ndarray, np.ndarray]]:
        """For each block, the entries as columns. Users and items are indices into the block's own."""
        for users, scores, rows in self.blocks():
            owners, places = np.nonzero(rows)
            distinct, index = np.unique(rows[owners, places], return_inverse=True)
            yield users, owners, places + 1, self.items.texts(distinct), index, scores[owners, places]

    def _tables(self) -> Iterator[Any]:
        import pyarrow as pa

        header = self._header()
        for users, owners, ranks, names, index, scores in self._entries():
            columns = {
                "user": pa.array(self._names(users), pa.string()).take(owners),
                "rank": ranks.astype(np.int32),
                "item": pa.array(names, pa.string()).take(index),
                "score": scores,
                "title": pa.array([self.titles.get(name) for name in names], pa.string()).take(index),
                "popular": self.popular[users][owners],
            }
            yield pa.table({name: columns[name] for name in header})

    def _write_parquet(self, path: Path) -> None:
        import pyarrow.parquet

        tables = self._tables()
        first = next(tables)
        with pyarrow.parquet.ParquetWriter(path, first.schema) as writer:
            for table in chain([first], tables):
                writer.write_table(table)


def is_parquet(path: str | Path) -> bool:
    """Otherwise CSV. A name that promises any other format is refused."""
    suffix = Path(path).suffix.lower()
    if suffix in (".gz", ".zip", ".json", ".jsonl", ".xlsx", ".tsv"):
        raise InputError(f"tables are written as .csv or .parquet, not as {suffix}")
    return suffix in (".parquet", ".pq")
