"""SASRec as a learner: epochs go to the back end's stepper, with no Python between steps."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..data import Histories
from ..data.histories import blocks_of, offsets_of
from ..data.visits import TIED, reshuffled
from ..data.windows import epoch_windows
from ..ops.step import Plan, StepSettings, Team
from ..spec.packed import Ragged
from ..spec.settings import Settings
from .learner import Learner, as_ragged
from .network import SASRec

# How many numbers one activation of a block of histories holds.
_BLOCK_ELEMENTS = {"cpu": 1 << 20, "other": 1 << 24}


class SASRecLearner(Learner):
    resumes_within_epoch = True
    network: SASRec

    def __init__(self, settings: Settings, items: int, users: int, network: SASRec | None = None) -> None:
        super().__init__(settings, items, users)
        self.network = (network or SASRec(settings.config(items), settings.backend)).to(self.device)

    def begin(self, train: Histories, team: Team | None = None) -> None:
        settings = self.settings
        train.check(self.items)
        self._train, self._events = train, as_ragged(train).values
        self._seen = as_ragged(train.distinct() if settings.unseen_negatives else train.head(0))
        step_settings = StepSettings(
            objective=settings.objective(),
            adam=settings.adam(),
            seed=settings.seed,
            precision=settings.precision,
            team=team,
        )
        network = self.network
        self.stepper = self.backend.stepper(network.weights(), network.config, step_settings, self._events)

    def plan_epoch(self, random: np.random.Generator) -> int:
        windows = epoch_windows(self._train, self.settings.max_len, self.settings.windows, random)
        users, starts, ends = map(torch.from_numpy, windows)
        events = (
            as_ragged(reshuffled(self._train, random)).values if TIED in self._train.columns else self._events
        )
        self._windows, self._windows_seen = Ragged(events, starts, ends), self._seen.take(users)
        return -(-len(users) // self.settings.batch_size)

    def run_steps(self, start: int, rates: Sequence[float], step: int) -> list[float]:
        size = self.settings.batch_size
        piece = slice(start * size, (start + len(rates)) * size)
        return self.stepper.run(
            Plan(self._windows.take(piece), self._windows_seen.take(piece), size, step, rates)
        )

    def optimizer_state(self) -> dict[str, Tensor]:
        return self.stepper.adam.state_dict()

    def load_optimizer_state(self, state: dict[str, Tensor]) -> None:
        self.stepper.adam.load_state_dict(state)

    def end(self) -> None:
        for name in ("stepper", "_train", "_events", "_seen", "_windows", "_windows_seen"):
            vars(self).pop(name, None)

    def blocks(self, histories: Histories) -> Iterable[tuple[int, int]]:
        config = self.network.config
        lengths = np.minimum(histories.lengths, config.max_len) + 1
        sizes = lengths * max(config.dim, config.hidden_dim)
        if self.backend.name == "torch":  # which pads attention to the longest history
            sizes = sizes + config.heads * int(lengths.max()) ** 2 // 4
        return blocks_of(offsets_of(sizes), _BLOCK_ELEMENTS.get(self.device.type, _BLOCK_ELEMENTS["other"]))

    def encode(self, histories: Histories, users: np.ndarray) -> Tensor:
        packed = self.backend.pack(as_ragged(histories).to(self.device), self.network.config)
        return self.network.user_vectors(packed)

    def item_vectors(self) -> Tensor:
        return self.network.item_vectors().detach()
