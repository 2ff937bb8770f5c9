"""Recommends the items with the most training events."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from ..data import Histories
from ..ops.step import Team
from ..spec.settings import Settings
from .stock import Baseline


class PopularityLearner(Baseline):
    defaults: ClassVar[Mapping[str, Any]] = {"epochs": 1, "refit_share": 0.0}

    def __init__(self, settings: Settings, items: int, users: int) -> None:
        super().__init__(settings, items, users)
        self.network = nn.Module()
        self.network.register_buffer("counts", torch.zeros(items + 1, 1, device=self.device))

    def begin(self, train: Histories, team: Team | None = None) -> None:
        super().begin(train, team)
        self.item_vectors().copy_(torch.as_tensor(train.item_counts(self.items))[:, None])

    def plan_epoch(self, random: np.random.Generator) -> int:
        return 0

    def run_steps(self, start: int, rates: Sequence[float], step: int) -> list[float]:
        return []

    def encode(self, histories: Histories, users: np.ndarray) -> Tensor:
        return torch.ones(len(histories), 1, dtype=torch.float32, device=self.device)

    def item_vectors(self) -> Tensor:
        return self.network.get_buffer("counts")
