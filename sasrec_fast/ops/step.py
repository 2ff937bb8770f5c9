"""Training steps, from stored histories to updated weights. This one goes op by op, on any back end."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..errors import BackendError
from ..spec.config import AdamSettings, Objective, SASRecConfig
from ..spec.packed import Batch, Ragged
from .definition.adam import Adam, Gradients
from .definition.counters import step_keys
from .definition.network import Network
from .weights import Weights


class Team(Protocol):
    """Processes that share every batch."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def add_up(self, gradients: Gradients) -> Gradients:
        """The sum over all ranks, with the same bits on each."""


@dataclass(frozen=True, kw_only=True)
class StepSettings:
    objective: Objective
    adam: AdamSettings
    seed: int = 0
    precision: str = "fp32"
    team: Team | None = None


class Plan(NamedTuple):
    """Consecutive steps: an epoch, or a piece of one. Step i takes the i-th `batch_size` windows.

    A window is 2 to max_len + 1 training events; all but its last are inputs, all but its first are targets.
    Bounds may stay on the CPU. Pass the same `values` tensors each time, and a device copies them once.
    """

    windows: Ragged
    seen: Ragged  # for each window, the sorted distinct items of its user's training history
    batch_size: int
    first_step: int
    rates: Sequence[float]  # the learning rate of each step
    columns: Mapping[str, Tensor] = {}  # those of the config, as int32 beside `windows.values`


class Share(NamedTuple):
    """One step's windows, and the run of them that this process takes."""

    batch: slice
    own: slice
    target_count: int

    @property
    def first_row(self) -> int:
        return self.own.start - self.batch.start


class Stepper:
    """Trains `weights` in place. `events` is every training event: what popularity is drawn from."""

    def __init__(
        self, backend: Network, weights: Weights, config: SASRecConfig, settings: StepSettings, events: Tensor
    ) -> None:
        if settings.precision not in backend.precisions:
            lacks = f"the {backend.name} back end cannot train in {settings.precision}"
            raise BackendError(f"{lacks}; it has {', '.join(backend.precisions)}")
        self.backend, self.weights, self.config, self.settings = backend, weights, config, settings
        self.objective = settings.objective
        self.device = weights.items.inputs.device
        self.adam: Adam = backend.adam(weights, config, settings.adam)
        self.pool = events.to(self.device) if self.objective.sampling == "popularity" else None
        self.log_q = None
        if self.objective.loss == "sampled-softmax" and self.objective.sampling != "uniform":
            counts = torch.bincount(events, minlength=config.items + 1).clamp(min=1)
            self.log_q = (counts / counts.sum()).log().float().to(self.device)

    def run(self, plan: Plan) -> list[float]:
        """Each step's loss. A step that is not finite changes nothing, and ends the list as NaN."""
        keys = step_keys(self.settings.seed, plan.first_step, len(plan.rates)).to(self.device)
        shares = self.shares(plan)
        plan = tree_map_only(Tensor, lambda part: part.to(self.device), plan)
        return until_nan(self.losses(plan, shares, keys))

    def losses(self, plan: Plan, shares: list[Share], keys: Tensor) -> Iterator[float]:
        """Takes a step for each loss that is asked for."""
        for index, (share, key, rate) in enumerate(zip(shares, keys.split(1), plan.rates, strict=False)):
            gradients = self.gradients(plan, share, key)
            if self.settings.team is not None:
                gradients = self.settings.team.add_up(gradients)
            yield gradients.loss if self.adam.apply(gradients, rate, plan.first_step + index) else math.nan

    def shares(self, plan: Plan) -> list[Share]:
        """Ranks split a batch by token count, at whole windows."""
        team = self.settings.team
        rank, size = (0, 1) if team is None else (team.rank, team.size)
        tokens = (plan.windows.lengths.cpu() - 1).clamp(max=self.config.max_len)
        if bool((tokens < 1).any()):
            raise ValueError("a window must have two events or more")
        before = torch.cat([tokens.new_zeros(1), tokens.cumsum(0)])
        starts = torch.arange(0, plan.windows.size, plan.batch_size)
        ends = (starts + plan.batch_size).clamp(max=plan.windows.size)
        counts = before[ends] - before[starts]
        middles = before[:-1] + (tokens - 1) // 2  # a window goes to the rank in whose part its middle lies
        cuts = [torch.bucketize(before[starts] + counts * part // size, middles) for part in (rank, rank + 1)]
        columns = zip(*(column.tolist() for column in (starts, ends, *cuts, counts)), strict=True)
        return [Share(slice(start, end), slice(low, high), count) for start, end, low, high, count in columns]

    def batch(self, plan: Plan, share: Share, key: Tensor) -> Batch:
        backend, config, objective = self.backend, self.config, self.objective
        values, starts, ends = plan.windows.take(share.own)
        packed = backend.pack_events(Ragged(values, starts, ends - 1), plan.columns, config, share.first_row)
        targets = backend.pack(Ragged(values, starts + 1, ends), config).items
        seen = plan.seen.take(share.own) if objective.exclude_seen else None
        if objective.loss == "softmax":
            return Batch(packed, targets, None, share.target_count, seen)
        pool = self.pool
        if objective.sampling == "in-batch":
            _, starts, ends = plan.windows.take(share.batch)
            pool = Ragged(values, starts + 1, ends).entries()[1].int()
        negatives = backend.negatives(
            packed, config, objective, key, seen=seen, pool=pool, first_row=share.first_row
        )
        still_seen = seen if objective.sharing == "batch" else None
        return Batch(packed, targets, negatives, share.target_count, still_seen, self.log_q)

    def loss(self, batch: Batch, key: Tensor) -> Tensor:
        return Network.loss(self.backend, self.weights, self.config, batch, self.objective, key)

    def gradients(self, plan: Plan, share: Share, key: Tensor) -> Gradients:
        weights, batch = self.weights, self.batch(plan, share, key)
        dense, tables = weights.dense(self.config), weights.items.trained()
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.settings.precision)
        with torch.enable_grad(), torch.autocast(self.device.type, dtype, enabled=dtype is not None):
            loss = self.loss(batch, key)
        found = torch.autograd.grad(loss, tables + dense, materialize_grads=True)
        flat = torch.cat([found[0].new_zeros(0), *(gradient.flatten() for gradient in found[len(tables) :])])
        return Gradients(float(loss.detach()), flat, *weights.items.by_row(found[: len(tables)]))


def until_nan(losses: Iterable[float]) -> list[float]:
    taken = []
    for loss in losses:
        taken.append(loss)
        if math.isnan(loss):
            break
    return taken
