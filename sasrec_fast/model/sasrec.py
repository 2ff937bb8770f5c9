"""SASRec as a learner: epochs go to the back end's stepper, with no Python between steps."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..data import Histories
from ..data.histories import blocks_of, offsets_of
from ..data.types import type_rows
from ..data.visits import reshuffled
from ..data.windows import epoch_windows
from ..ops.backend import Backend
from ..ops.choice import choose
from ..ops.step import Plan, Stepper, StepSettings, Team
from ..spec.columns import ASIDE, TYPE
from ..spec.packed import Ragged
from ..spec.settings import Settings
from .learner import Learner, as_ragged
from .network import SASRec

# How many numbers one activation of a block of histories holds.
_BLOCK_ELEMENTS = {"cpu": 1 << 20, "other": 1 << 24}
_UNKNOWN_SHARE = 0.2


class SASRecLearner(Learner):
    resumes_within_epoch = True
    network: SASRec

    def __init__(self, settings: Settings, items: int, users: int, network: SASRec | None = None) -> None:
        super().__init__(settings, items, users)
        self.network = (network or SASRec(settings.config(items), settings.backend)).to(self.device)
        self._specs = self.network.config, settings.objective(), settings.adam()

    @property
    def backend(self) -> Backend:
        return choose(self.settings.backend, self.network.item_table.inputs, *self._specs)

    def begin(self, train: Histories, team: Team | None = None) -> None:
        settings = self.settings
        train.check(self.items)
        self._train, self._events = train, (as_ragged(train).values, self._columns_of(train))
        self._seen = as_ragged(train.distinct() if settings.unseen_negatives else train.head(0))
        step_settings = StepSettings(
            objective=settings.objective(),
            adam=settings.adam(),
            seed=settings.seed,
            precision=settings.precision,
            team=team,
        )
        self.stepper = self.make_stepper(step_settings, self._events[0])

    def make_stepper(self, settings: StepSettings, events: Tensor) -> Stepper:
        return self.backend.stepper(self.network.weights(), self.network.config, settings, events)

    def plan_epoch(self, random: np.random.Generator) -> int:
        windows = epoch_windows(self._train, self.settings.max_len, self.settings.windows, random)
        users, starts, ends = map(torch.from_numpy, windows)
        events, columns = self._events
        if (shuffled := reshuffled(self._train, random)) is not self._train:
            events, columns = as_ragged(shuffled).values, self._columns_of(shuffled)
        columns = _partly_unknown(columns, self._train, random)
        self._epoch = Ragged(events, starts, ends), self._seen.take(users), columns
        return -(-len(users) // self.settings.batch_size)

    def run_steps(self, start: int, rates: Sequence[float], step: int) -> list[float]:
        size = self.settings.batch_size
        piece = slice(start * size, (start + len(rates)) * size)
        windows, seen, columns = self._epoch
        return self.stepper.run(Plan(windows.take(piece), seen.take(piece), size, step, rates, columns))

    def optimizer_state(self) -> dict[str, Tensor]:
        return self.stepper.adam.state_dict()

    def load_optimizer_state(self, state: dict[str, Tensor]) -> None:
        self.stepper.adam.load_state_dict(state)

    def end(self) -> None:
        for name in ("stepper", "_train", "_events", "_seen", "_epoch"):
            vars(self).pop(name, None)

    def blocks(self, histories: Histories) -> Iterable[tuple[int, int]]:
        config = self.network.config
        lengths = np.minimum(histories.lengths, config.max_len) + 1
        sizes = lengths * max(config.dim, config.hidden_dim)
        if self.backend.name == "torch":  # which pads attention to the longest history
            sizes = sizes + config.heads * int(lengths.max()) ** 2 // 4
        return blocks_of(offsets_of(sizes), _BLOCK_ELEMENTS.get(self.device.type, _BLOCK_ELEMENTS["other"]))

    def encode(self, histories: Histories, users: np.ndarray) -> Tensor:
        events = as_ragged(histories).to(self.device)
        packed = self.backend.pack_events(events, self._columns_of(histories), self.network.config)
        return self.network.user_vectors(packed)

    def item_vectors(self) -> Tensor:
        return self.network.item_vectors().detach()

    def _columns_of(self, histories: Histories) -> dict[str, Tensor]:
        """Those that the network reads. One that the histories lack is all 0, which stands for not known."""
        unknown = np.broadcast_to(np.int32(0), histories.events)
        given = {name: histories.columns.get(name, unknown) for name, _ in self.network.config.columns}
        if types := self.settings.event_types:
            given[TYPE] = type_rows(given[TYPE], types)
        if aim := self.settings.aim:
            given[ASIDE] = np.roll(~np.isin(given[TYPE], [0, 1 + types.index(aim)]), -1)
            given[ASIDE][histories.offsets[1:][histories.lengths > 0] - 1] = False
        return {name: torch.tensor(ids, dtype=torch.int32, device=self.device) for name, ids in given.items()}


def _partly_unknown(
    columns: dict[str, Tensor], train: Histories, random: np.random.Generator
) -> dict[str, Tensor]:
    """Some users go without each column, so that the model also learns to answer a request that lacks it."""
    columns = dict(columns)
    for name in (name for name in columns if name != ASIDE):
        known = np.repeat(random.random(len(train)) >= _UNKNOWN_SHARE, train.lengths)
        columns[name] = columns[name] * torch.from_numpy(known).to(columns[name].device)
    return columns
