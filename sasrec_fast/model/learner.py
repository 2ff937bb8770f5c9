"""What a model offers, so that all models share one trainer, evaluation, model folder and command line."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ..data import Histories
from ..ops.backend import Backend
from ..ops.choice import choose
from ..ops.step import Team
from ..signals.scores import Signals
from ..spec.packed import Ragged
from ..spec.settings import Settings

_SIGNALS, _WARM = "signals:", "items:warm"


class Processes(Team, Protocol):
    """A team that also shares evaluation. Rank 0 writes and prints."""

    def join(self, part: np.ndarray) -> np.ndarray:
        """Every rank's flat array, end to end in rank order. Lengths may differ, and may be 0."""


class Learner(ABC):
    """A model with its way of training. An item's score is `user vector . item vector`, plus any signals.

    The trainer seeds torch before it makes a learner and before each epoch. It calls `begin` once, then for
    each epoch `plan_epoch`, and `run_steps` on consecutive pieces. It sets `network.train()` and `.eval()`,
    and copies stored weights into `network` in place.
    """

    # A baseline's own paper's settings. A key that `Settings` lacks becomes one of `settings.own`.
    defaults: ClassVar[Mapping[str, Any]] = {}
    # Whether `encode` reads `users`. If so, the model folder keeps the users' ids.
    knows_users: ClassVar[bool] = False
    # Whether weights, optimizer and step number are the whole state in the middle of an epoch.
    resumes_within_epoch: ClassVar[bool] = False

    # Its state_dict is the stored model. A table's rows for new items are added at its end.
    network: nn.Module
    signals: Signals | None = None
    warm: np.ndarray | None = None  # [items + 1] bool: which items had training events, where that is known

    def __init__(self, settings: Settings, items: int, users: int) -> None:
        """Subclasses make `network`, on `self.device`. Items are rows 1..items, users 0..users - 1."""
        self.settings, self.items, self.users = settings, items, users
        self.device = torch.device(settings.device)

    @property
    def backend(self) -> Backend:
        """What ranks the catalogue."""
        return choose(self.settings.backend, torch.empty(0, dtype=torch.float32, device=self.device))

    def whole_state(self) -> dict[str, Tensor]:
        """The network's, with all else under prefixes."""
        signals = self.signals.state() if self.signals else {}
        warm = {} if self.warm is None else {_WARM: torch.from_numpy(self.warm)}
        return self.network.state_dict() | {_SIGNALS + name: part for name, part in signals.items()} | warm

    def load_whole_state(self, state: Mapping[str, Tensor]) -> None:
        weights, signals = parted(state)
        self.network.load_state_dict(weights)
        self.signals = Signals.from_state(signals, self.items, self.device) if signals else None
        self.warm = state[_WARM].numpy().astype(bool) if _WARM in state else None

    @abstractmethod
    def begin(self, train: Histories, team: Team | None = None) -> None:
        """Takes one history for each user, some of them too short to learn from, and makes the optimizer."""

    @abstractmethod
    def plan_epoch(self, random: np.random.Generator) -> int:
        """Orders the next epoch's examples, and says how many steps they make."""

    @abstractmethod
    def run_steps(self, start: int, rates: Sequence[float], step: int) -> list[float]:
        """One step for each rate, from the epoch's step `start`, which is the run's step `step`.

        Gives each step's loss. A step that is not finite changes nothing, and ends the list as NaN.
        """

    @abstractmethod
    def optimizer_state(self) -> dict[str, Tensor]: ...

    @abstractmethod
    def load_optimizer_state(self, state: dict[str, Tensor]) -> None:
        """Called after `begin`, when a run resumes. The tensors map the checkpoint: copy, never keep them."""

    def end(self) -> None:  # noqa: B027
        """Frees what `begin` made."""

    @abstractmethod
    def encode(self, histories: Histories, users: np.ndarray) -> Tensor:
        """[B, D] for one block. Histories are uncut and may be empty; an unknown user is -1."""

    @abstractmethod
    def item_vectors(self) -> Tensor:
        """[items + 1, D], float32."""

    def blocks(self, histories: Histories) -> Iterable[tuple[int, int]]:
        """Ranges of histories that are encoded together."""
        return ((start, start + 256) for start in range(0, len(histories), 256))

    @torch.no_grad()
    def user_vectors(self, histories: Histories, users: np.ndarray | None = None) -> Tensor:
        """[B, D] for any number of histories, in bounded memory."""
        if not len(histories):
            return self.item_vectors()[:0]
        users = np.full(len(histories), -1) if users is None else users
        blocks = [slice(*block) for block in self.blocks(histories)]
        return torch.cat([self.encode(histories.select(block), users[block]) for block in blocks])


def parted(state: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """A learner's `whole_state` as the network's and the signals'."""
    signals = {name.removeprefix(_SIGNALS): part for name, part in state.items() if name.startswith(_SIGNALS)}
    return {name: part for name, part in state.items() if not name.startswith((_SIGNALS, _WARM))}, signals


def as_ragged(histories: Histories) -> Ragged:
    """Shares the histories' memory, which nothing may write to."""
    if histories.items.flags.writeable and histories.offsets.flags.writeable:
        return Ragged.from_offsets(histories.items, histories.offsets)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return Ragged.from_offsets(histories.items, histories.offsets)
