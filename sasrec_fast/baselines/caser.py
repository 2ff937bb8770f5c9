"""Caser (Tang and Wang, 2018): convolutions over the last few items, joined with a user embedding."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data import Histories
from ..model.learner import as_ragged
from ..ops.definition.losses import WithGradients
from ..ops.step import Team
from ..spec.packed import Ragged, spread
from ..spec.settings import Settings
from .batching import cheap_dropout, left_padded, rows_of, unseen_items
from .shared_samples import SOFTMAX, SOFTMAX_SETTINGS, SharedSamples, distinct, item_side, user_side
from .stock import ADAM_SETTINGS, AdamBaseline


class Caser(nn.Module):
    """Filters are stored as linear layers over the items that they cover. `max_len` is the paper's L."""

    def __init__(
        self, items: int, users: int, dim: int, max_len: int, horizontal: int, vertical: int
    ) -> None:
        super().__init__()
        self.items = nn.Parameter(torch.randn(items + 1, dim) / dim)
        self.users = nn.Parameter(torch.randn(users, dim) / dim)
        self.output = nn.Parameter(torch.randn(items + 1, 2 * dim) / (2 * dim))
        self.output_bias = nn.Parameter(torch.zeros(items + 1))
        self.horizontal = nn.ModuleList(
            nn.Linear(height * dim, horizontal) for height in range(1, max_len + 1)
        )
        self.vertical = nn.Linear(max_len, vertical)
        self.dense = nn.Linear(vertical * dim + horizontal * max_len, dim)

    def forward(self, ids: Tensor, users: Tensor, dropout: float = 0.0) -> Tensor:
        """Left-padded ids [B, L] and the users' embeddings [B, D] to [B, 2D]."""
        length, dim = ids.shape[1], self.items.shape[1]
        # With examples along the last axis, every window of items is a view, and every filter one product.
        x = rows_of(self.items, ids).flatten(1).T.contiguous()
        vertical = torch.addmm(self.vertical.bias[:, None], self.vertical.weight, x.view(length, -1))
        layers: list[Any] = list(self.horizontal)
        shifted = [
            F.pad(layer.weight, (first * dim, (length - height - first) * dim))
            for height, layer in enumerate(layers, 1)
            for first in range(length - height + 1)
        ]
        responses = (torch.cat(shifted) @ x).view(len(shifted), -1, len(ids))
        strongest = torch.cat([part.amax(0) for part in responses.split(list(range(length, 0, -1)))])
        horizontal = (strongest + torch.cat([layer.bias for layer in layers])[:, None]).relu_()
        features = cheap_dropout(torch.cat([vertical.view(-1, len(ids)), horizontal]), dropout)
        return torch.cat([self.dense(features.T).relu_(), users], 1)


class CaserLearner(AdamBaseline):
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_len": 5,
        "dropout": 0.5,
        "negatives": 3,
        "batch_size": 512,
        "beta2": 0.999,
        "weight_decay": 1e-6,
        "epochs": 50,
        "patience": 5,
        "targets": 3,
        "horizontal_filters": 16,
        "vertical_filters": 4,
        "padded_starts": False,
        "sample_power": 0.5,
    }
    reads = ("dim", "max_len", "dropout", "negatives", *ADAM_SETTINGS)
    softmax_reads = SOFTMAX_SETTINGS
    knows_users = True
    network: Caser

    def __init__(self, settings: Settings, items: int, users: int) -> None:
        super().__init__(settings, items, users)
        self.targets, self.negatives = self.own_count("targets"), settings.objective().negatives
        filters = self.own_count("horizontal_filters"), self.own_count("vertical_filters")
        self.network = Caser(items, users, settings.dim, settings.max_len, *filters).to(self.device)

    def make_optimizer(self) -> torch.optim.Optimizer:
        """The authors' weight decay is an L2 penalty on every parameter."""
        settings = self.settings
        betas = (settings.beta1, settings.beta2)
        parameters = self.network.parameters()
        return torch.optim.Adam(
            parameters, settings.lr, betas, settings.adam_eps, settings.weight_decay, fused=True
        )

    def begin(self, train: Histories, team: Team | None = None) -> None:
        """Every run of L + T events is an example. A shorter history is one example, padded on the left.

        With `padded_starts`, so is every start of a history, which makes each event a target.
        """
        super().begin(train, team)
        settings, own = self.settings, {**self.defaults, **self.settings.own}
        if settings.loss == SOFTMAX:
            targets = settings.batch_size * self.targets
            self.samples = SharedSamples(settings, train, self.items, own["sample_power"], targets)
        values, starts, ends = self.histories
        width, lengths = settings.max_len + self.targets, self.histories.lengths
        shortest = 1 + self.targets if own["padded_starts"] else width
        self.owners, back = spread((lengths - shortest + 1).clamp(min=1) * (lengths >= 2))
        self.windows = left_padded(Ragged(values, starts[self.owners], ends[self.owners] - back), width).int()

    def plan_epoch(self, random: np.random.Generator) -> int:
        if self.settings.loss == SOFTMAX:
            negatives = self.windows[:, :0]
        elif self.settings.unseen_negatives:
            negatives = unseen_items(self.seen, self.owners, self.negatives, self.items)
        else:
            negatives = torch.randint(self.items, (len(self.owners), self.negatives), device=self.device) + 1
        order = torch.as_tensor(random.permutation(len(self.owners)), device=self.device)
        columns = [self.owners[:, None].int(), self.windows, negatives.int()]
        self.examples = torch.cat(columns, 1).index_select(0, order)
        return -(-len(order) // self.settings.batch_size)

    def step_loss(self, index: int) -> Tensor:
        network, size, length = self.network, self.settings.batch_size, self.settings.max_len
        batch = self.examples[index * size : (index + 1) * size].long()
        users, inputs, candidates = batch[:, 0], batch[:, 1 : 1 + length], batch[:, 1 + length :]
        vectors = network(inputs, rows_of(network.users, users), self.settings.dropout)
        if self.settings.loss == SOFTMAX:
            return self._softmax_loss(vectors, candidates, users)
        scores = (rows_of(network.output, candidates) * vectors[:, None]).sum(2)
        scores = scores + rows_of(network.output_bias, candidates)
        # The mean over targets plus the mean over negatives. Padding is neither.
        labels = (torch.arange(candidates.shape[1], device=self.device) < self.targets).float()
        weights = (candidates != 0) * (labels / self.targets + (1 - labels) / self.negatives) / len(batch)
        return F.binary_cross_entropy_with_logits(scores, labels.expand_as(scores), weights, reduction="sum")

    def _softmax_loss(self, vectors: Tensor, targets: Tensor, users: Tensor) -> Tensor:
        network, settings = self.network, self.settings
        rows, columns = distinct(torch.cat([targets.flatten(), self.samples.draw()]), self.items)
        table = torch.cat([rows_of(network.output, rows), rows_of(network.output_bias, rows)[:, None]], 1)
        user, candidates = user_side(vectors, settings), item_side(table, settings)
        with torch.no_grad():
            columns = columns[: targets.numel()].view_as(targets)
            loss, slopes = self.samples.softmax((user @ candidates.T).float(), rows, columns, users)
            gradients = [slopes @ candidates, slopes.T @ user]
        return WithGradients.apply(loss, gradients, user, candidates)

    def encode(self, histories: Histories, users: np.ndarray) -> Tensor:
        """A user whom the model does not know gets the mean embedding."""
        table, rows = self.network.users, torch.tensor(users, device=self.device).long()
        known = (rows >= 0) & (rows < len(table))
        embeddings = table.new_empty(len(rows), table.shape[1])
        embeddings[known] = table[rows[known]]
        if not known.all():
            embeddings[~known] = table.sum(0) / max(1, len(table))
        ids = left_padded(as_ragged(histories), self.settings.max_len).to(self.device)
        return user_side(self.network(ids, embeddings), self.settings)

    def item_vectors(self) -> Tensor:
        table = torch.cat([self.network.output, self.network.output_bias[:, None]], 1)
        return item_side(table.detach(), self.settings)
