"""What the baselines share: their checks, and a training loop around one of PyTorch's optimizers."""

import math
import warnings
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from ..data import Histories
from ..data.windows import epoch_windows
from ..errors import InputError
from ..model.learner import Learner, as_ragged
from ..ops.step import Team
from ..spec.packed import Ragged
from ..spec.settings import NETWORK_SETTINGS, Settings
from .losses import StockLoss
from .shared_samples import SOFTMAX

LOSS_SETTINGS = ("loss", "negatives", "sampling", "sharing", "temperature", "calibration")
ADAM_SETTINGS = ("beta1", "beta2", "adam_eps", "weight_decay", "clip", "precision")
_OPTIONAL_SETTINGS = (*NETWORK_SETTINGS, *LOSS_SETTINGS, *ADAM_SETTINGS, "lazy_adam", "muon", "windows")


class Baseline(Learner):
    # Which of the settings that a model may lack this one reads.
    reads: ClassVar[tuple[str, ...]] = ()
    softmax_reads: ClassVar[tuple[str, ...]] = ()  # besides those, with a sampled softmax for its own loss

    def __init__(self, settings: Settings, items: int, users: int) -> None:
        super().__init__(settings, items, users)
        reads = self.reads + self.softmax_reads * (settings.loss == SOFTMAX)
        changed = [
            name
            for name in _OPTIONAL_SETTINGS
            if name not in reads
            and getattr(settings, name) != self.defaults.get(name, getattr(Settings, name))
        ]
        if "loss" in changed:
            raise InputError(
                f"{settings.model} has no {settings.loss} loss: leave the loss out, or use sasrec"
            )
        if changed:
            warnings.warn(f"{settings.model} ignores {', '.join(changed)}", stacklevel=2)

    def begin(self, train: Histories, team: Team | None = None) -> None:
        if team is not None and team.size > 1:
            raise InputError(f"{self.settings.model} trains in one process: run it without torchrun")
        train.check(self.items)

    def own_count(self, name: str, least: int = 1) -> int:
        value = self.settings.own.get(name, self.defaults[name])
        if value < least:
            raise InputError(f"{name} must be at least {least}, not {value}")
        return int(value)

    def optimizer_state(self) -> dict[str, Tensor]:
        return {}

    def load_optimizer_state(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.optimizer_state().items():
            if name not in state or state[name].shape != tensor.shape:
                raise InputError(f"the stored optimizer's {name} does not fit this model")
            tensor.copy_(state[name])


class AdamBaseline(Baseline):
    """Autograd and PyTorch's fused Adam."""

    precisions: ClassVar[tuple[str, ...]] = ("fp32", "bf16")

    @abstractmethod
    def step_loss(self, index: int) -> Tensor:
        """The loss of the planned epoch's step `index`."""

    def make_optimizer(self) -> torch.optim.Optimizer:
        """As for SASRec: decoupled weight decay, on matrices and tables alone."""
        settings, parameters = self.settings, list(self.network.parameters())
        groups = [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
        ]
        betas = (settings.beta1, settings.beta2)
        return torch.optim.AdamW(groups, settings.lr, betas, settings.adam_eps, fused=True)

    def begin(self, train: Histories, team: Team | None = None) -> None:
        super().begin(train, team)
        if (precision := self.settings.precision) not in self.precisions:
            raise InputError(
                f"{self.settings.model} trains in {' or '.join(self.precisions)}, not {precision}"
            )
        self.histories = as_ragged(train).to(self.device)
        self.seen = as_ragged(train.distinct()).to(self.device)
        self.optimizer = self.make_optimizer()
        for parameter in self.network.parameters():  # made now, so that a stored state has somewhere to go
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state[parameter] = {"step": torch.zeros((), device=self.device), **moments}

    def run_steps(self, start: int, rates: Sequence[float], step: int) -> list[float]:
        losses: list[float] = []
        for index, rate in enumerate(rates, start):
            with torch.autocast(self.device.type, torch.bfloat16, self.settings.precision == "bf16"):
                loss = self.step_loss(index)
            losses.append(loss.item())
            if not math.isfinite(losses[-1]):
                return [*losses[:-1], math.nan]
            loss.backward()
            if self.settings.clip:
                torch.nn.utils.clip_grad_norm_(self.network.parameters(), self.settings.clip, foreach=True)
            for group in self.optimizer.param_groups:
                group["lr"] = rate
            self.optimizer.step()
            self.optimizer.zero_grad()
        return losses

    def end(self) -> None:
        vars(self).pop("optimizer", None)

    def optimizer_state(self) -> dict[str, Tensor]:
        return {
            f"{name}.{part}": tensor
            for name, parameter in self.network.named_parameters()
            for part, tensor in self.optimizer.state[parameter].items()
        }


class WindowBaseline(AdamBaseline):
    """Trains on the windows, batches and losses that SASRec does, so that only the network differs."""

    loss_tile: ClassVar[int | None] = 512

    @abstractmethod
    def states(self, inputs: Ragged) -> tuple[Tensor, Tensor, Tensor]:
        """Each input event's state [T, D], its row of `inputs` and its index in `inputs.values`."""

    @abstractmethod
    def output_table(self) -> Tensor: ...

    def begin(self, train: Histories, team: Team | None = None) -> None:
        super().begin(train, team)
        self.train = train
        cosine = "scores" in self.reads and self.settings.scores == "cosine"
        self.loss = StockLoss(
            self.settings.objective(), self.items, self.histories.values, cosine, self.loss_tile
        )

    def plan_epoch(self, random: np.random.Generator) -> int:
        windows = epoch_windows(self.train, self.settings.max_len, self.settings.windows, random)
        self.owners, starts, ends = (torch.as_tensor(part, device=self.device) for part in windows)
        self.inputs = Ragged(self.histories.values, starts, ends - 1)
        return -(-self.inputs.size // self.settings.batch_size)

    def step_loss(self, index: int) -> Tensor:
        batch = slice(index * self.settings.batch_size, (index + 1) * self.settings.batch_size)
        hidden, rows, events = self.states(self.inputs.take(batch))
        targets = self.histories.values[events + 1].long()
        return self.loss(hidden, self.output_table(), targets, rows, self.seen.take(self.owners[batch]))
