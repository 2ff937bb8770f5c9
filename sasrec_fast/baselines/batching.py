"""Padding and negatives for a whole batch at a time."""

import torch
from torch import Tensor

from ..packed import Ragged, spread


def left_padded(rows: Ragged, width: int) -> Tensor:
    """int64 [B, width]: the last `width` values of each row, after zeros."""
    index = rows.ends[:, None] + torch.arange(-width, 0, device=rows.ends.device)
    if not rows.values.shape[0]:
        return torch.zeros_like(index)
    return rows.values[index.clamp(min=0)].long() * (index >= rows.starts[:, None])


def unseen_items(seen: Ragged, owners: Tensor, count: int, items: int) -> Tensor:
    """int64 [N, count], uniform over the items outside each owner's row of `seen` (sorted, distinct).

    It picks the r-th unseen item, so nothing is retried. An owner who has seen every item gets 0.
    """
    unseen = items - seen.lengths
    choices = unseen[owners, None]
    # Single precision would leave gaps in a large catalogue.
    dtype = torch.float32 if items < 2**16 else torch.float64
    wanted = torch.rand(owners.shape[0], count, dtype=dtype, device=owners.device).mul_(choices).long()
    rows, members = seen.entries()
    if wanted.numel() > seen.size * items // 2:  # a list of all the choices is cheaper than a search a draw
        free = torch.ones(seen.size, items + 1, dtype=torch.bool, device=owners.device)
        free[rows, members] = False
        free[:, 0] = unseen == 0
        sizes = unseen.clamp(min=1)
        return free.nonzero()[:, 1].take(wanted.add_((sizes.cumsum(0) - sizes)[owners, None]))
    unseen_below = rows << 32 | members - 1 - spread(seen.lengths)[1]
    passed = torch.bucketize(owners[:, None] << 32 | wanted, unseen_below, right=True)
    passed -= (seen.lengths.cumsum(0) - seen.lengths)[owners, None]
    return (wanted + 1 + passed) * (choices > 0)


def rows_of(table: Tensor, ids: Tensor) -> Tensor:
    """table[ids]. On a CPU its gradient takes a fraction of the time of nn.Embedding's."""
    return table.index_select(0, ids.flatten()).view(*ids.shape, *table.shape[1:])
