"""GRU4Rec+ (Hidasi and Karatzoglou, 2018): session-parallel batches, shared samples, BPR-max, Adagrad."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data import Histories
from ..errors import InputError
from ..model.learner import as_ragged
from ..ops.step import Team
from ..spec.packed import spread
from ..spec.settings import Settings
from .batching import cheap_dropout
from .gru import GruBaseline
from .shared_samples import SOFTMAX, SOFTMAX_SETTINGS, SharedSamples, distinct, item_side, user_side

_ADAGRAD_EPS = 1e-6


class Gru4RecLearner(GruBaseline):
    """`negatives` is the number of shared samples. `max_len` only bounds the history read when scoring."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "batch_size": 64,
        "lr": 0.05,
        "dropout": 0.0,
        "loss": "bpr",
        "negatives": 2048,
        "sampling": "popularity",
        "sharing": "batch",
        "unseen_negatives": False,
        "epochs": 10,
        "patience": 2,
        "sample_power": 0.5,
        "score_penalty": 1.0,
        "elu": 0.5,
    }
    reads = ("dim", "max_len", "dropout", "negatives")
    softmax_reads = SOFTMAX_SETTINGS

    def __init__(self, settings: Settings, items: int, users: int) -> None:
        super().__init__(settings, items, users)
        own = {**self.defaults, **settings.own}
        self.power, self.penalty, self.elu = own["sample_power"], own["score_penalty"], own["elu"]
        if not (0 <= self.power <= 1 and 0 <= self.penalty < math.inf and 0 < self.elu < math.inf):
            raise InputError("gru4rec needs sample_power from 0 to 1, score_penalty from 0 and elu above 0")
        settings.objective()  # refuses a bad loss setting before any training

    def begin(self, train: Histories, team: Team | None = None) -> None:
        super().begin(train, team)
        self.histories = as_ragged(train).to(self.device)
        self.samples = SharedSamples(self.settings, train, self.items, self.power, self.settings.batch_size)
        self.squares = {name: torch.zeros_like(tensor) for name, tensor in self.network.named_parameters()}

    def plan_epoch(self, random: np.random.Generator) -> int:
        """Lays the shuffled histories end to end and cuts them into one lane for each row of a batch."""
        users = torch.as_tensor(random.permutation(self.histories.size), device=self.device)
        shuffled = self.histories.take(users)
        owners, index = spread((shuffled.lengths - 1).clamp(min=0))
        events = shuffled.starts[owners] + index
        if not len(events):
            return 0
        lanes = min(self.settings.batch_size, len(events))
        steps = -(-len(events) // lanes)
        order = (
            (torch.arange(lanes * steps, device=self.device) % len(events)).view(lanes, steps).T.contiguous()
        )
        self.pairs = self.histories.values[torch.cat([events[order], events[order] + 1], 1)]
        self.continues, self.owners = (index[order] > 0)[..., None], users[owners[order]]
        self.state = torch.zeros(lanes, self.settings.dim, device=self.device)
        return steps

    def run_steps(self, start: int, rates: Sequence[float], step: int) -> list[float]:
        losses: list[float] = []
        for index, rate in enumerate(rates, start):
            lanes = self.pairs[index], self.continues[index], self.owners[index]
            losses.append(self.step(*lanes, self.samples.draw(), rate))
            if math.isnan(losses[-1]):
                break
        return losses

    def step(self, pairs: Tensor, continues: Tensor, users: Tensor, samples: Tensor, rate: float) -> float:
        """One event in each lane. `pairs` is the lanes' inputs, then their targets."""
        settings, lanes, cell = self.settings, len(continues), list(self.network.gru.parameters())
        table = self.network.items.detach()
        # An item that is drawn several times is scored once.
        rows, columns = distinct(torch.cat([pairs, samples]), self.items)
        counts = torch.bincount(columns[lanes:], minlength=len(rows)).to(table.dtype)
        vectors = table.index_select(0, rows)
        x, scored = (
            vectors.index_select(0, columns[:lanes]).requires_grad_(),
            vectors.detach().requires_grad_(),
        )
        state = torch.gru_cell(cheap_dropout(x[:, :-1], settings.dropout), self.state * continues, *cell)
        user, candidates = user_side(state, settings), item_side(scored, settings)
        with torch.no_grad():
            scores, targets = user @ candidates.T, columns[lanes : 2 * lanes, None]
            if settings.loss == SOFTMAX:
                mere_inputs = counts.clamp(max=1).log()
                mean, slopes = self.samples.softmax(scores.add_(mere_inputs), rows, targets, users)
                loss = mean.item()
            else:
                loss, slopes = bpr_max(scores, targets, counts, self.penalty, self.elu)
            if not math.isfinite(loss):
                return math.nan
            upstream = [slopes @ candidates, slopes.T @ user]

        x_slopes, row_slopes, *cell_slopes = torch.autograd.grad(
            [user, candidates], [x, scored, *cell], upstream
        )
        table_squares, *cell_squares = self.squares.values()
        touched = table_squares.index_select(0, rows)
        _adagrad(vectors, touched, row_slopes.index_add_(0, columns[:lanes], x_slopes), rate)
        table.index_copy_(0, rows, vectors)
        table_squares.index_copy_(0, rows, touched)
        for parameter, squares, slope in zip(cell, cell_squares, cell_slopes, strict=True):
            _adagrad(parameter.detach(), squares, slope, rate)
        self.state = state.detach()
        return loss

    def optimizer_state(self) -> dict[str, Tensor]:
        return self.squares

    def encode(self, histories: Histories, users: np.ndarray) -> Tensor:
        return user_side(super().encode(histories, users)[:, :-1], self.settings)

    def item_vectors(self) -> Tensor:
        return item_side(super().item_vectors(), self.settings)


def bpr_max(
    scores: Tensor, targets: Tensor, counts: Tensor, penalty: float, elu: float
) -> tuple[float, Tensor]:
    """The mean loss and its gradient, in half the passes that autograd takes. Overwrites `scores` [B, N].

    With r = ELU(scores) and s the softmax of the negatives' r, a row's loss is
    -log sum s sigmoid(r_target - r) + penalty sum s r^2. Column j stands for counts[j] candidates, and all
    but one copy of the row's target are its negatives.
    """
    r = F.elu(scores, elu, inplace=True)
    s = (r + counts.log()).scatter_add_(1, targets, (-1 / counts[targets]).log1p_()).softmax(1)
    wins = (r.gather(1, targets) - r).sigmoid_()
    weighted = s * wins
    chance = weighted.sum(1, keepdim=True).add_(1e-24)
    weighted.mul_(wins).div_(chance)
    sr = torch.mul(s, r, out=wins)
    slopes = sr * r
    size = slopes.sum(1, keepdim=True).mul_(penalty)
    slopes.add_(sr, alpha=2).mul_(penalty).addcmul_(s, 1 - size).sub_(weighted)
    slopes.scatter_add_(1, targets, weighted.sum(1, keepdim=True).sub_(1))
    # ELU's slope is r + elu below zero and 1 above. Arithmetic is quicker here than a comparison.
    above = torch.sign(r, out=s).clamp_(min=0)
    slopes.mul_(r.clamp_(max=0).add_(elu).add_(above, alpha=1 - elu)).div_(len(scores))
    return (size - chance.log()).mean().item(), slopes


def _adagrad(values: Tensor, squares: Tensor, slopes: Tensor, rate: float) -> None:
    values.addcdiv_(slopes, squares.addcmul_(slopes, slopes).add(_ADAGRAD_EPS).sqrt_(), value=-rate)
