"""An evaluation in the user's own ids: for each case, and for kinds of items and histories."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..data import HeldOut, Log
from ..data.cells import csv_cell
from ..disk.atomic import replacing_file
from ..evaluation.metrics import METRICS, Evaluation
from ..ops.definition.ranking import MISS
from .recommendations import is_parquet

HEAD_SHARE = 0.2  # of the items


@dataclass(frozen=True, eq=False, kw_only=True)
class Breakdown(Evaluation):
    """The `Evaluation` that `Recommender.evaluate` gives. Its protocols are `full` and `sampled`."""

    log: Log
    held_out: HeldOut

    @classmethod
    def of(cls, evaluation: Evaluation, log: Log, held_out: HeldOut) -> "Breakdown":
        return cls(**_fields(evaluation), log=log, held_out=held_out)

    def where(self, chosen: np.ndarray) -> Evaluation:
        return Evaluation(**_fields(self)).where(chosen)

    def groups(self) -> dict[str, Evaluation]:
        """Targets in the `head` of the catalogue and in its `tail`, and `short` and `long` histories."""
        head, long = self._in_head[self.answers.items], self._is_long[self.answers.owners()]
        chosen = {"head": head, "tail": ~head, "short": ~long, "long": long}
        return {name: self.where(answers) for name, answers in chosen.items()}

    def to_arrow(self, ks: Sequence[int] = (10,)) -> Any:
        """A row for each case. Of a visit's several targets, it names the one that ranks best."""
        import pyarrow as pa

        order = np.lexsort((next(iter(self.answer_ranks.values())), self.answers.owners()))
        targets = self.answers.items[order[self.answers.offsets[:-1]]]
        columns = {
            "user": pa.array(self.log.users.texts(self.case_users), pa.string()),
            "history": self.held_out.places,
            "targets": self.answers.lengths,
            "item": pa.array(self.log.items.texts(np.maximum(targets, 1)), pa.string(), mask=targets == 0),
            "head": self._in_head[targets],
        }
        names = [f"{metric}@{k}" for k in ks for metric in METRICS]
        for protocol, ranks in self.ranks.items():
            columns[f"{protocol}_rank"] = pa.array(ranks.astype(np.int64) + 1, mask=ranks == MISS)
            columns |= {f"{protocol}_{name}": self.values(protocol, name) for name in names}
        return pa.table(columns)

    def write(self, path: str | Path, ks: Sequence[int] = (10,)) -> None:
        """`to_arrow`, as Parquet if the name ends in .parquet, and otherwise as CSV."""
        import pyarrow.parquet

        table, parquet = self.to_arrow(ks), is_parquet(path)
        with replacing_file(path) as draft:
            if parquet:
                pyarrow.parquet.write_table(table, draft)
                return
            rows = [table.column_names, *zip(*table.to_pydict().values(), strict=True)]
            with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                file.writelines(",".join(map(_cell, row)) + "\n" for row in rows)

    @cached_property
    def _in_head(self) -> np.ndarray:
        """By row. The targets themselves do not count, and items that tie at the border are in the tail."""
        items = len(self.log.items)
        counts = self.log.histories.item_counts(items) - self.answers.item_counts(items)
        counts[0] = 0
        present = np.sort(counts[counts > 0])[::-1]
        return counts > (present[int(HEAD_SHARE * len(present))] if len(present) else 0)

    @cached_property
    def _is_long(self) -> np.ndarray:
        return self.held_out.places > np.median(self.held_out.places)


def _fields(evaluation: Evaluation) -> dict[str, Any]:
    return {field.name: getattr(evaluation, field.name) for field in fields(Evaluation)}


def _cell(value: Any) -> str:
    return "" if value is None else csv_cell(value) if isinstance(value, str) else str(value).lower()
