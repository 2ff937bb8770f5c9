"""Sums of a trained model's attention weights over many histories."""

from collections.abc import Iterator

import numpy as np
import torch

from ..data import Histories
from ..model.attention import attention_maps
from ..model.learner import as_ragged
from ..model.network import SASRec
from ..spec.packed import pack

_CELLS_AT_ONCE = 1 << 21


def each_map(network: SASRec, histories: Histories) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each history's last items [n] and its weights [blocks, n, n], as means over heads. Any order."""
    config = network.config
    histories = histories.tail(config.max_len)
    order = np.argsort(-histories.lengths, kind="stable")[: np.count_nonzero(histories.lengths)]
    while len(order):
        size = max(1, _CELLS_AT_ONCE // (config.heads * int(histories.lengths[order[0]]) ** 2))
        block, order = histories.select(order[:size]), order[size:]
        packed = pack(as_ragged(block), config)
        maps = attention_maps(network, packed).mean(2).numpy()
        for row, (items, end) in enumerate(zip(block, packed.offsets.diff().tolist(), strict=True)):
            real = slice(end - len(items), end)  # after the token for attended padding, if there is one
            yield items, maps[:, row, real, real]


def uniform(length: int) -> np.ndarray:
    """[1, n, n]: every position attends equally to itself and to all before it."""
    return (np.tri(length) / np.arange(1, length + 1)[:, None])[None]


class Recency:
    """Where attention goes, by position. Index -1 is the newest item."""

    def __init__(self, blocks: int, corner: int) -> None:
        self._sums, self._counts = np.zeros((blocks, corner, corner)), np.zeros((corner, corner))
        self._reaches: list[np.ndarray] = []

    def add(self, weights: np.ndarray) -> None:
        size = min(weights.shape[1], len(self._counts))
        self._sums[:, -size:, -size:] += weights[:, -size:, -size:]
        self._counts[-size:, -size:] += np.tri(size)
        back = weights[:, -1, ::-1].astype(np.float64)
        back = back / np.maximum(back.sum(1, keepdims=True), 1e-30)
        half = 1 + (back.cumsum(1) < 0.5 - 1e-6).sum(1)
        self._reaches.append(
            np.stack([back @ np.arange(back.shape[1]), half, back[:, 0], back[:, :5].sum(1)], 1)
        )

    def corner(self) -> np.ndarray:
        """[blocks, corner, corner]: each cell's mean over the histories that have it, or NaN."""
        return self._sums / np.where(self._counts > 0, self._counts, np.nan)

    def reach(self) -> np.ndarray:
        """[blocks, 4]: means over histories, for the newest position.

        How many steps back it looks, how many of the newest items hold half of its attention, and the shares
        of the newest 1 and 5.
        """
        return np.mean(self._reaches, 0)


class Affinity:
    """Attention between groups of items, as a multiple of uniform attention. `group_of[item]` is -1 for none.

    An item's attention to its own event is left out, as it would favour its own group.
    """

    def __init__(self, group_of: np.ndarray, groups: int, distances: int = 1) -> None:
        self._group_of = np.where(group_of < 0, groups, group_of)
        self._shape = (groups + 1, groups + 1, distances)
        self._sums, self._counts = np.zeros(self._shape), np.zeros(self._shape)

    def add(self, items: np.ndarray, weights: np.ndarray) -> None:
        queries, keys = torch.tril_indices(len(items), len(items), -1).numpy()
        groups, distance = self._group_of[items], np.minimum(queries - keys, self._shape[2] - 1)
        cells = np.ravel_multi_index((groups[queries], groups[keys], distance), self._shape)
        np.add.at(self._sums.reshape(-1), cells, weights.mean(0)[queries, keys] * (queries + 1.0))
        np.add.at(self._counts.reshape(-1), cells, 1.0)

    def pairs(self) -> np.ndarray:
        return self._counts.sum(2)[:-1, :-1]

    def over_uniform(self) -> np.ndarray:
        return _quotient(self._sums.sum(2), self._counts.sum(2))[:-1, :-1]

    def over_recency(self) -> np.ndarray:
        """Over what any two items as far apart get. Like items come in runs, so recency favours them."""
        usual = np.nan_to_num(_quotient(self._sums.sum((0, 1)), self._counts.sum((0, 1))))
        return _quotient(self._sums.sum(2), self._counts @ usual)[:-1, :-1]


def _quotient(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return top / np.where(bottom > 0, bottom, np.nan)
