"""Top-k in a model's rows, for a model whose weights no longer change."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data import Histories
from ..data.histories import blocks_of, offsets_of
from ..model.learner import as_ragged
from ..model.sasrec import SASRecLearner
from ..ops.backend import Searcher
from ..ops.definition.ranking import Extras
from ..spec.packed import Ragged
from .details import NO_COLUMNS, Columns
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
        self.signals = signals = self.learner.signals
        self.searcher: Searcher | None = None
        if isinstance(self.learner, SASRecLearner) and not self.learner.settings.block:
            network = self.learner.network
            self.searcher = self.backend.searcher(
                network.weights(), network.config, self.table, signals.mix if signals else None
            )
        self._weights = [
            each for each in self.learner.network.parameters() if each.shape[:1] == self.table.shape[:1]
        ]
        self._stamp = self._read_stamp()

    def is_stale(self) -> bool:
        """Whether an item table has changed since the copies here were made, as far as torch keeps count."""
        return self._stamp != self._read_stamp()

    def _read_stamp(self) -> list[tuple[int, int]]:
        return [(table.data_ptr(), 0 if table.is_inference() else table._version) for table in self._weights]

    def few(
        self,
        histories: list[np.ndarray],
        users: list[int],
        k: int,
        exclude: list[np.ndarray],
        allowed: Tensor | None,
        columns: Columns = NO_COLUMNS,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Scores and rows [B, k] for histories that are not empty. Rows are 0 where a list is shorter."""
        if self.searcher is not None and not columns:  # it takes items alone
            return self.searcher.many(histories, k, exclude, allowed)
        together, excluded = (
            Histories.from_lists(histories).with_columns(**columns),
            Histories.from_lists(exclude),
        )
        _, scores, rows = zip(*self.many(together, np.array(users), k, excluded, allowed), strict=True)
        return np.concatenate(scores), np.concatenate(rows)

    def parts(
        self, history: list[int], rows: list[int], user: int = -1, columns: Columns = NO_COLUMNS
    ) -> dict[str, list[float]]:
        """What these items' scores are sums of. It takes no pass over the catalogue."""
        if not history:
            return {"popularity": self._by_popularity[1][rows].tolist()}
        histories = Histories.from_lists([history]).with_columns(**columns)
        candidates = torch.tensor([rows], dtype=torch.int32, device=self.device)
        parts = {
            "network": self.learner.user_vectors(histories, np.array([user])) @ self.table[candidates[0]].T
        }
        if self.signals:
            parts |= self.signals.parts(
                self.backend, as_ragged(histories).to(self.device), candidates
            )._asdict()
        return {name: part[0].tolist() for name, part in parts.items()}

    def many(
        self,
        histories: Histories,
        users: np.ndarray,
        k: int,
        excluded: Histories | None,
        allowed: Tensor | None,
    ) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Each block's range, scores and rows. Empty histories get the popular items."""
        for start, end in blocks_of(
            offsets_of(histories.lengths + k + (256 if self.signals else 32)), _BLOCK_ENTRIES
        ):
            block = histories.select(slice(start, end))
            vectors = self.learner.user_vectors(block, users[start:end])
            exclude = (
                None if excluded is None else as_ragged(excluded.select(slice(start, end))).to(self.device)
            )
            found = self.backend.top_k(vectors, self.table, k, exclude, allowed, self._extras(block))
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
        """Features make cold items' rows much alike. They get one place in five, and any left over."""
        asked = self._directions[row, None], self._directions, k, [row, *exclude]
        if self._is_cold is None:
            return self._nearest(*asked, allowed)
        masks = (mask if allowed is None else mask & allowed for mask in (~self._is_cold, self._is_cold))
        warm, cold = (list(zip(*self._nearest(*asked, mask), strict=True)) for mask in masks)
        best = sorted(warm + cold[: max(-(-k // 5), k - len(warm))], key=lambda pair: -pair[0])[:k]
        return [score for score, _ in best], [item for _, item in best]

    def _extras(self, histories: Histories) -> Extras | None:
        signals = self.signals
        return signals.extras(self.backend, as_ragged(histories).to(self.device)) if signals else None

    def _nearest(
        self, user: Tensor, table: Tensor, k: int, exclude: list[int], allowed: Tensor | None
    ) -> Found:
        excluded = Ragged.from_lists([exclude]).to(self.device)
        scores, rows = self.backend.top_k(user, table, k, excluded, allowed)
        found = int(rows.count_nonzero())
        return scores[0, :found].tolist(), rows[0, :found].tolist()

    @cached_property
    def _by_popularity(self) -> tuple[np.ndarray, np.ndarray]:
        counts = self.model.counts
        order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        return order, counts / max(1, counts.sum())

    @cached_property
    def _is_cold(self) -> Tensor | None:
        if not (self.signals and len(self.signals.cold.rows)):
            return None
        return torch.isin(torch.arange(len(self.table)), self.signals.cold.rows).to(self.device)

    @cached_property
    def _directions(self) -> Tensor:
        return F.normalize(self.table)
