"""Top-k in a model's rows, for a model whose weights no longer change."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from ..data import Histories
from ..data.histories import blocks_of, offsets_of
from ..model.learner import as_ragged
from ..model.sasrec import SASRecLearner
from ..ops.backend import Searcher
from ..spec.packed import Ragged
from .model import Model

_BLOCK_ENTRIES = 1 << 19  # input events and results

Found = tuple[list[float], list[int]]


class Search:
    """Safe to use from several threads. `allowed` is None, or bool [items + 1] on the model's device."""

    def __init__(self, model: Model) -> None:
        self.model, self.learner = model, model.learner
        self.learner.network.eval()
        self.backend, self.device = self.learner.backend, self.learner.device
        self.table = self.learner.item_vectors().detach()
        self.searcher: Searcher | None = None
        if isinstance(self.learner, SASRecLearner):
            network = self.learner.network
            self.searcher = self.backend.searcher(network.weights(), network.config, self.table)
        self._weights = [each for each in self.learner.network.parameters() if len(each) == len(self.table)]
        self._stamp = self._read_stamp()

    def is_stale(self) -> bool:
        """Whether an item table has changed since the copies here were made, as far as torch keeps count."""
        return self._stamp != self._read_stamp()

    def _read_stamp(self) -> list[tuple[int, int]]:
        return [(table.data_ptr(), 0 if table.is_inference() else table._version) for table in self._weights]

    def one(self, history: list[int], k: int, exclude: list[int], allowed: Tensor | None) -> Found:
        if self.searcher is not None:
            return self.searcher(history, k, exclude, allowed)
        user = self.learner.user_vectors(Histories.from_lists([history]))
        return self._nearest(user, self.table, k, exclude, allowed)

    def many(
        self, histories: Histories, users: np.ndarray, k: int, exclude_seen: bool, allowed: Tensor | None
    ) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Each block's range, scores and rows. Empty histories get the popular items."""
        for start, end in blocks_of(offsets_of(histories.lengths + k + 32), _BLOCK_ENTRIES):
            block = histories.select(slice(start, end))
            vectors = self.learner.user_vectors(block, users[start:end])
            exclude = as_ragged(block).to(self.device) if exclude_seen else None
            found = self.backend.top_k(vectors, self.table, k, exclude, allowed)
            scores, rows = (part.cpu().numpy() for part in found)
            if (empty := block.lengths == 0).any():
                shares, popular = self.popular(k, [], allowed)
                rows[empty] = 0
                scores[empty, : len(shares)], rows[empty, : len(shares)] = shares, popular
            yield slice(start, end), scores, rows

    def popular(self, k: int, exclude: list[int], allowed: Tensor | None) -> Found:
        """Scores are shares of the training events."""
        order, shares = self._by_popularity
        if allowed is not None:
            order = order[allowed.cpu().numpy()[order]]
        order = order[: k + len(exclude)]
        order = order[~np.isin(order, exclude)][:k]
        return shares[order].tolist(), order.tolist()

    def similar(self, row: int, k: int, exclude: list[int], allowed: Tensor | None) -> Found:
        return self._nearest(self._directions[row, None], self._directions, k, [row, *exclude], allowed)

    def _nearest(
        self, user: Tensor, table: Tensor, k: int, exclude: list[int], allowed: Tensor | None
    ) -> Found:
        scores, rows = self.backend.top_k(
            user, table, k, Ragged.from_lists([exclude]).to(self.device), allowed
        )
        found = int(rows.count_nonzero())
        return scores[0, :found].tolist(), rows[0, :found].tolist()

    @cached_property
    def _by_popularity(self) -> tuple[np.ndarray, np.ndarray]:
        counts = self.model.counts
        order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        return order, counts / max(1, counts.sum())

    @cached_property
    def _directions(self) -> Tensor:
        return F.normalize(self.table)
