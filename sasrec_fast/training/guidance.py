"""Item features in training. They act on the item table between steps, so any back end's step serves."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..data import Histories
from ..features.rows import RowMap, start_rows
from ..model.learner import Learner
from ..model.parameters import SASRecParameters
from .cold import hold_back

# The share of features in a rare item's first row. With _FIRST_EVENTS events it is half as large.
_FIRST_SHARE, _FIRST_EVENTS = 0.7, 32
# In an epoch at a mean rate r, a rare item's row keeps exp(-_PULL * r) of its distance from what its
# features foretell. With _OWN_EVENTS events, an item feels half of that pull.
_PULL, _OWN_EVENTS = 1100.0, 8
_MOST_PULLS, _EVENTS_A_PULL = 8, 6  # in an epoch; and for each item, which bounds their cost


class Guidance:
    """`counts` are each item's events in all that the model learns from, and `train` is this run's part."""

    def __init__(
        self, learner: Learner, vectors: Tensor, counts: np.ndarray, train: Histories, inherited: int
    ) -> None:
        self.inherited = inherited  # how many rows have trained values already
        self.learner, self.counts, self.vectors = learner, counts, vectors.to(learner.device)
        self.map = RowMap(self.vectors, torch.from_numpy(counts > 0).to(learner.device))
        # Only the events at hand can pull a row back, so an item that has none here stays where it is.
        present = np.minimum(1, train.item_counts(learner.items) / np.maximum(counts, 1))
        self.strengths = (
            torch.from_numpy(_PULL * present / (1 + counts / _OWN_EVENTS)).float().to(learner.device)
        )
        self.pulls = min(_MOST_PULLS, max(1, train.events // (_EVENTS_A_PULL * learner.items)))

    def start(self) -> None:
        if not self.inherited:
            shares = torch.from_numpy(_FIRST_SHARE / (1 + self.counts / _FIRST_EVENTS)).to(self.strengths)
            for table in item_tables(self.learner):
                start_rows(table, self.vectors, shares, self.learner.settings.seed)
        elif self.inherited <= self.learner.items:
            old = torch.arange(len(self.vectors), device=self.vectors.device) < self.inherited
            self._place(RowMap(self.vectors, self.map.known & old), ~old)

    def next_pull(self, done: int, steps: int) -> int:
        """After how many of an epoch's steps."""
        return min(steps, (done // self._gap(steps) + 1) * self._gap(steps))

    def pull(self, rates: Sequence[float], done: int) -> None:
        """For the steps since the last pull. `rates` are the whole epoch's."""
        since = (done - 1) // self._gap(len(rates)) * self._gap(len(rates))
        shares = -torch.expm1(-self.strengths * (math.fsum(rates[since:done]) / len(rates)))
        for table in item_tables(self.learner):
            self.map.pull(table, shares)

    def place_cold(self) -> None:
        """Items with no events were only ever negatives. Their features now give them rows."""
        self._place(self.map, torch.from_numpy(self.counts == 0).to(self.vectors.device))

    def hold_back_cold(self) -> None:
        described = self.vectors.any(1).cpu().numpy()
        hold_back(self.learner, np.flatnonzero(described & (self.counts == 0)), self.counts)

    def _gap(self, steps: int) -> int:
        return -(-steps // self.pulls)

    def _place(self, row_map: RowMap, chosen: Tensor) -> None:
        chosen = chosen & self.vectors.any(1)
        for table in item_tables(self.learner) if row_map.known.any() else ():
            table[chosen] = row_map.rows_for(table, self.vectors[chosen])


def item_tables(learner: Learner) -> list[Tensor]:
    assert isinstance(learner.network, SASRecParameters)
    return [table.detach() for table in learner.network.item_table.trained()]
