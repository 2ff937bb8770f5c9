"""What a log's rows say beside who, what and when: each event's type, and each item's description."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError
from ..ids import Ids
from ..storage import Storage
from ..types import type_code, type_name
from .source import Chunk
from .values import MISSING, as_text, is_missing, respelt

DESCRIBING = ("title", "category")
_MOST_TYPES = 1000
# Of an item's further rows, the share that must repeat its text. A review's title differs in every row.
_AGREEMENT = 0.7


class Types:
    def __init__(self, column: str, storage: Storage) -> None:
        self.column, self.codes = column, storage.spool()
        self.names: set[str] = set()

    def add(self, chunk: Chunk) -> None:
        if "event" not in chunk.columns:
            self.codes.append(np.zeros(len(chunk.numbers), np.uint32))
            return
        coded = chunk.columns["event"].dictionary_encode()
        names = ["" if text in MISSING else type_name(text) for text in coded.dictionary.to_pylist()]
        self.names.update(filter(None, names))
        if len(self.names) > _MOST_TYPES:
            raise InputError(
                f"the column {self.column!r} has over {_MOST_TYPES:,} values, so it holds no event types. "
                "Name another with --event-col, or give --event-col none"
            )
        self.codes.append(np.array([*map(type_code, names)], np.uint32)[coded.indices.to_numpy()])


class Descriptions:
    """Counts each item's texts in one column, for as long as they look like the item's own."""

    def __init__(self) -> None:
        self.tables: list[pa.Table] = []
        self.abandoned = False

    def add(self, items: pa.Array, texts: pa.Array) -> None:
        if pa.types.is_nested(items.type) or self.abandoned:
            return
        try:
            texts = pc.binary_join(texts, "|") if pa.types.is_nested(texts.type) else texts
            table = pa.table({"item": as_text(items, "item"), "text": as_text(texts, "text")})
        except (pa.ArrowException, InputError):  # nobody asked for this column, so it stops nothing
            return
        table = table.filter(~is_missing(table["text"].combine_chunks()))
        self.tables.append(_summed(table.append_column("rows", pa.repeat(1, len(table)))))
        if sum(map(len, self.tables[1:])) > len(self.tables[0]):
            self.tables = [_summed(pa.concat_tables(self.tables))]
            if self._disagree():
                self.tables, self.abandoned = [], True

    def by_item(self, items: Ids) -> dict[str, str]:
        """Each one's commonest."""
        self.tables = [_summed(pa.concat_tables(self.tables))] if self.tables else []
        if not self.tables or self._disagree():
            return {}
        table = self.tables[0].sort_by([("rows", "ascending"), ("text", "descending")])
        ids = respelt(table["item"].combine_chunks()).to_pylist()
        return items.keyed(dict(zip(ids, table["text"].to_pylist(), strict=True)))

    def _disagree(self) -> bool:
        each = (
            self.tables[0].group_by("item", use_threads=False).aggregate([("rows", "max"), ("rows", "sum")])
        )
        alike, further = (int((each[name].to_numpy() - 1).sum()) for name in ("rows_max", "rows_sum"))
        return alike < _AGREEMENT * further


def _summed(table: pa.Table) -> pa.Table:
    sums = table.group_by(["item", "text"], use_threads=False).aggregate([("rows", "sum")])
    return pa.table({"item": sums["item"], "text": sums["text"], "rows": sums["rows_sum"]})
