"""The definition of how negatives are drawn, in plain PyTorch."""

import torch
from torch import Tensor

from ...spec.config import Objective, SASRecConfig
from ...spec.packed import Packed, Ragged, locate, spread
from .counters import NEGATIVES_SITE, below, draws
from .losses import contains


def negatives(
    packed: Packed,
    config: SASRecConfig,
    objective: Objective,
    key: Tensor,
    *,
    seen: Ragged | None = None,
    pool: Tensor | None = None,
    first_row: int = 0,
) -> Tensor:
    """int32 [T, K], [B, K] or [1, K]: entries of `pool`, or without one, uniform over the catalogue.

    Unless the whole batch shares them, none is in its sequence's `seen` (sorted, distinct). A uniform draw
    picks among the unseen items directly, so nothing is retried; it is 0 where there are none. A seen item
    drawn from the pool becomes 0.
    """
    device = packed.items.device
    if objective.sharing == "position":
        owners, row_ids = locate(packed.offsets, packed.items.shape[0])[0], packed.row_ids
    elif objective.sharing == "sequence":
        owners = torch.arange(packed.offsets.shape[0] - 1, device=device)
        row_ids = owners + first_row
    else:
        owners = row_ids = torch.zeros(1, dtype=torch.int64, device=device)
        seen = None
    bits = draws(key, NEGATIVES_SITE, row_ids, torch.arange(objective.negatives, device=device))
    if pool is not None:
        items = pool[below(bits, pool.shape[0])]
        return items if seen is None else items * ~contains(seen, owners[:, None], items)
    if seen is None:
        return (below(bits, config.items) + 1).int()

    unseen = (config.items - seen.lengths)[owners, None]
    wanted = below(bits, unseen)
    # A seen item pushes the answer up by one if at most `wanted` unseen items lie below it.
    rows, members = seen.entries()
    unseen_below = rows << 32 | members - 1 - spread(seen.lengths)[1]
    passed = torch.bucketize(owners[:, None] << 32 | wanted, unseen_below, right=True)
    passed -= (seen.lengths.cumsum(0) - seen.lengths)[owners, None]
    return ((wanted + 1 + passed) * (unseen > 0)).int()
