"""RecBole's rows of prefixes, in which an item stands beside the items before it: 1 | 1 2 | 3."""

import re

import numpy as np
import pyarrow as pa

from ..ids import Ids, as_read, id_text
from .source import Chunk
from .values import MISSING, as_text


class Prefixes:
    """Keeps each user's items so far, so that every event counts once."""

    def __init__(self, trained: Ids | None) -> None:
        self.trained = trained or ()  # users whose prefixes repeat an earlier file
        self.known: dict[str, list[str]] = {}

    def unfolded(self, chunk: Chunk) -> Chunk:
        """Each row's item becomes the list of what the row adds to its user's history."""
        if "history" not in chunk.columns:
            return chunk
        users, items = (as_text(chunk.columns[role], role).to_pylist() for role in ("user", "item"))
        added = list(map(self._added, users, chunk.columns.pop("history").to_pylist(), items))
        chunk = chunk.with_columns({"item": pa.array(added, pa.list_(pa.string()))})
        return chunk.take(np.flatnonzero(list(map(len, added))))

    def _added(self, user: str, cell: object, item: str) -> list[str]:
        if as_read(user) in self.trained:
            return [item]
        if not isinstance(cell, list):
            cell = [] if cell is None or cell in MISSING else re.findall(r"[^\s,;|\[\]'\"]+", id_text(cell))
        before = [as_read(id_text(earlier)) for earlier in cell]
        known, whole = self.known.setdefault(as_read(user), []), [*before, as_read(item)]
        if known[: len(whole)] == whole:  # a longer row came first
            return []
        if before[: len(known)] == known:
            added = whole[len(known) :]
        else:  # a window on a long history, or else another session
            added = whole[-1:] if known[-len(before) :] == before else whole
        known += added
        return added
