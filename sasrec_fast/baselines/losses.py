"""Draws and scores for the losses of ops/definition, by the quickest route that stock PyTorch has."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.definition.losses import WithGradients, contains, position_losses, summed_over_tiles
from ..spec.config import Objective
from ..spec.packed import Ragged
from .batching import rows_of, unseen_items

# Gathering one item's row and multiplying costs about as much as this many columns of a matrix product.
_COLUMNS_PER_GATHER = 24


class StockLoss:
    """The mean of `objective` over a batch. `tile` tokens are scored at a time; None is all at once."""

    def __init__(
        self, objective: Objective, items: int, events: Tensor, cosine: bool, tile: int | None
    ) -> None:
        self.objective, self.items, self.events, self.cosine = objective, items, events, cosine
        self.tile = tile if objective.loss == "softmax" or objective.negatives > 8 else None
        self.log_q = None
        if objective.loss == "sampled-softmax" and objective.sampling != "uniform":
            self.log_q = torch.bincount(events, minlength=items + 1).clamp(min=1).float().log()

    def __call__(self, hidden: Tensor, table: Tensor, targets: Tensor, rows: Tensor, seen: Ragged) -> Tensor:
        """`rows` [T] is each token's row of `seen`."""
        return self.given(hidden, table, targets, rows, seen, self.draw(targets, rows, seen))

    def draw(self, targets: Tensor, rows: Tensor, seen: Ragged) -> Tensor | None:
        """[T, K], or [K] for the whole batch. A draw that must not count is 0, unless the batch shares it."""
        objective, device = self.objective, targets.device
        if objective.loss == "softmax":
            return None
        owners = {"position": rows, "sequence": torch.arange(seen.size, device=device)}.get(objective.sharing)
        shape = (objective.negatives,) if owners is None else (owners.shape[0], objective.negatives)
        avoiding = owners if objective.exclude_seen else None
        if objective.sampling != "uniform":
            pool = self.events if objective.sampling == "popularity" else targets
            drawn = pool[torch.randint(pool.shape[0], shape, device=device)].long()
            drawn = drawn if avoiding is None else drawn * ~contains(seen, avoiding[:, None], drawn)
        elif avoiding is not None:
            drawn = unseen_items(seen, avoiding, objective.negatives, self.items)
        else:
            drawn = torch.randint(1, self.items + 1, shape, device=device)
        return drawn.index_select(0, rows) if objective.sharing == "sequence" else drawn

    def given(
        self, hidden: Tensor, table: Tensor, targets: Tensor, rows: Tensor, seen: Ragged, drawn: Tensor | None
    ) -> Tensor:
        """The loss for negatives that are already drawn."""
        if self.cosine:
            hidden, table = F.normalize(hidden, dim=1), F.normalize(table, dim=1)
        if self.objective.temperature != 1:
            hidden = hidden / self.objective.temperature
        barred = self._barred(seen, drawn)
        tokens = hidden.shape[0]

        def part_loss(states: Tensor, table: Tensor, part: slice) -> Tensor:
            bias = None if barred is None else barred.index_select(0, rows[part])
            if drawn is None:
                assert bias is not None
                return _softmax_loss(states, table, targets[part, None], bias, tokens)
            negatives = drawn if drawn.ndim == 1 else drawn[part]
            return self._sampled(states, table, targets[part, None], negatives, bias) / tokens

        if self.tile is None or tokens <= self.tile:
            return part_loss(hidden, table, slice(None))
        return summed_over_tiles(part_loss, hidden, table, self.tile)

    def _barred(self, seen: Ragged, drawn: Tensor | None) -> Tensor | None:
        """Where all share the candidates: -inf for each sequence's seen ones, [B, V + 1] or [B, K]."""
        device = seen.values.device
        if drawn is None:
            barred = torch.zeros(seen.size, self.items + 1, device=device)
            barred[:, 0] = -torch.inf
            if self.objective.exclude_seen:
                barred[seen.entries()] = -torch.inf
            return barred
        if drawn.ndim == 1 and self.objective.exclude_seen:
            known = contains(seen, torch.arange(seen.size, device=device)[:, None], drawn)
            return torch.where(known, -torch.inf, 0.0)
        return None

    def _sampled(
        self, hidden: Tensor, table: Tensor, targets: Tensor, drawn: Tensor, bias: Tensor | None
    ) -> Tensor:
        if drawn.ndim == 1:
            positive = (rows_of(table, targets[:, 0]) * hidden).sum(1, keepdim=True).float()
            negative = (hidden @ rows_of(table, drawn).T).float()
        else:
            ids = torch.cat([targets, drawn], 1)
            if self.items < _COLUMNS_PER_GATHER * drawn.shape[1]:
                scores = (hidden @ table.T).gather(1, ids)
            else:
                scores = (rows_of(table, ids) * hidden[:, None]).sum(2)
            positive, negative = scores.float().split([1, drawn.shape[1]], 1)
        if self.log_q is not None:
            positive, negative = positive - self.log_q[targets], negative - self.log_q[drawn]
        negative = negative if bias is None else negative + bias
        counted = (drawn != targets) & (drawn != 0)
        return position_losses(positive, negative, counted, self.objective, self.items).sum()


def _softmax_loss(hidden: Tensor, table: Tensor, targets: Tensor, bias: Tensor, tokens: int) -> Tensor:
    """Overwrites `bias`. The gradient is written out, which saves autograd's two passes over the logits.

    For 6,000 tokens and 3,416 items on two cores, that takes about 100 ms where F.cross_entropy takes 124 ms.
    """
    with torch.no_grad():
        probs = torch.addmm(bias.scatter_(1, targets, 0), hidden, table.T).softmax(1)
        own = probs.gather(1, targets)
        slopes = probs.scatter_(1, targets, own - 1)
        gradients = [slopes @ table / tokens, slopes.T @ (hidden / tokens)]
    loss = -own.float().clamp(min=torch.finfo(torch.float32).tiny).log().sum() / tokens
    return WithGradients.apply(loss, gradients, hidden, table)
