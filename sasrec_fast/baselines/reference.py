"""Trains `ReferenceSASRec` as SASRec is usually trained: every history padded to `max_len`."""

import numpy as np
import torch
from torch import Tensor

from ..data import Histories
from ..model.learner import as_ragged
from ..model.reference import ReferenceSASRec
from ..spec.packed import Ragged, spread
from ..spec.settings import NETWORK_SETTINGS, Settings
from .batching import left_padded
from .stock import ADAM_SETTINGS, LOSS_SETTINGS, WindowBaseline


class ReferenceLearner(WindowBaseline):
    reads = (*NETWORK_SETTINGS, *LOSS_SETTINGS, *ADAM_SETTINGS, "windows")
    network_class = ReferenceSASRec
    network: ReferenceSASRec

    def __init__(self, settings: Settings, items: int, users: int) -> None:
        super().__init__(settings, items, users)
        self.network = self.network_class(settings.config(items)).to(self.device)

    def states(self, inputs: Ragged) -> tuple[Tensor, Tensor, Tensor]:
        width = self.settings.max_len
        rows, index = spread(inputs.lengths)
        cells = (rows + 1) * width - inputs.lengths[rows] + index
        hidden = self.network(left_padded(inputs, width)).flatten(0, 1).index_select(0, cells)
        return hidden, rows, inputs.starts[rows] + index

    def output_table(self) -> Tensor:
        return self.network.item_table.scored

    def encode(self, histories: Histories, users: np.ndarray) -> Tensor:
        padded = left_padded(as_ragged(histories), self.settings.max_len)
        return self.network.user_vectors(padded)

    def blocks(self, histories: Histories) -> list[tuple[int, int]]:
        # Attention maps of about 4 MB stay in cache, and out of the allocator's slow path for large blocks.
        size = max(1, min(256, 2**20 // (self.settings.heads * self.settings.max_len**2)))
        return [(start, start + size) for start in range(0, len(histories), size)]

    @torch.no_grad()
    def item_vectors(self) -> Tensor:
        return self.network.item_vectors().detach()
