"""The definition of top-k and rank, in plain PyTorch, a tile of users at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...spec.packed import Ragged, spread

# The rank of a target that could never be recommended.
MISS = 2**31 - 1
_TILE_ELEMENTS = 1 << 22


class Extras(NamedTuple):
    """What is added to the dot products: a bias for each item, and each user's bonuses for a few items."""

    bias: Tensor  # [V + 1]
    items: Ragged
    bonuses: Tensor  # beside `items.values`

    def take(self, users: slice | Tensor) -> "Extras":
        return self._replace(items=self.items.take(users))

    def add_to(self, logits: Tensor) -> None:
        users, within = spread(self.items.lengths)
        entries = self.items.starts[users] + within
        cells = users, self.items.values[entries].long()
        logits.add_(self.bias).index_put_(cells, self.bonuses[entries].to(logits.dtype), accumulate=True)


@torch.no_grad()
def top_k(
    users: Tensor,
    table: Tensor,
    k: int,
    exclude: Ragged | None = None,
    allowed: Tensor | None = None,
    extras: Extras | None = None,
) -> tuple[Tensor, Tensor]:
    """Scores and int32 items [B, k], best first, ties by lower item. Where too few remain: -inf and item 0.

    `exclude` has a row for each user, in any order and with any repeats. `allowed` is bool [V + 1]. Item 0,
    and any item whose score is NaN, is never returned.
    """
    scores = users.new_full((users.shape[0], k), -torch.inf)
    items = torch.zeros_like(scores, dtype=torch.int32)
    kept = min(k, table.shape[0])
    for tile, logits in _scored_tiles(users, table, exclude, extras):
        logits.masked_fill_(logits.isnan() if allowed is None else logits.isnan() | ~allowed, -torch.inf)
        # topk alone would break ties at the cut as it pleases.
        cut = logits.topk(kept).values[:, -1:]
        above, tied = logits > cut, logits == cut
        chosen = above | tied & (tied.cumsum(1) <= kept - above.sum(1, keepdim=True))
        columns = chosen.nonzero()[:, 1].view(logits.shape[0], kept)
        best, order = logits.gather(1, columns).sort(descending=True, stable=True)
        scores[tile, :kept] = best
        items[tile, :kept] = (columns.gather(1, order) * (best > -torch.inf)).int()
    return scores, items


@torch.no_grad()
def rank(
    users: Tensor, table: Tensor, targets: Tensor, exclude: Ragged | None = None, extras: Extras | None = None
) -> Tensor:
    """int32 [B]: how many other items, not excluded, score at least as high as the target. 0 is best.

    A target that is 0, excluded or scored NaN has rank `MISS`.
    """
    ranks = torch.empty_like(targets, dtype=torch.int32)
    for tile, logits in _scored_tiles(users, table, exclude, extras):
        own = logits.gather(1, targets[tile, None].long())
        ranks[tile] = torch.where(own[:, 0] > -torch.inf, (logits >= own).sum(1) - 1, MISS)
    return ranks


def _scored_tiles(
    users: Tensor, table: Tensor, exclude: Ragged | None, extras: Extras | None
) -> Iterator[tuple[slice, Tensor]]:
    size = max(1, _TILE_ELEMENTS // table.shape[0])
    for start in range(0, users.shape[0], size):
        tile = slice(start, start + size)
        logits = users[tile] @ table.T
        if extras is not None:
            extras.take(tile).add_to(logits)
        logits[:, 0] = -torch.inf
        if exclude is not None:
            logits[exclude.take(tile).entries()] = -torch.inf
        yield tile, logits
