"""Padding, negatives, lookups and dropout for a whole batch at a time."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..spec.packed import Ragged, spread
from ..spec.settings import Settings


def left_padded(rows: Ragged, width: int) -> Tensor:
    """int64 [B, width]: the last `width` values of each row, after zeros."""
    index = rows.ends[:, None] + torch.arange(-width, 0, device=rows.ends.device)
    if not rows.values.shape[0]:
        return torch.zeros_like(index)
    return rows.values[index.clamp(min=0)].long() * (index >= rows.starts[:, None])


def last_states(
    network: Callable[[Ragged], tuple[Tensor, Tensor, Tensor]], histories: Ragged, settings: Settings
) -> Tensor:
    """[B, D] from each history's last `max_len` events, or zeros. `network` is as `WindowBaseline.states`."""
    result = torch.zeros(histories.size, settings.dim, dtype=torch.float32, device=histories.values.device)
    filled = histories.lengths.nonzero()[:, 0]
    if filled.shape[0]:
        values, starts, ends = histories.take(filled)
        states, rows, events = network(Ragged(values, starts.maximum(ends - settings.max_len), ends))
        last = (events == ends[rows] - 1).nonzero()[:, 0]
        result[filled[rows[last]]] = states[last]
    return result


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


def cheap_dropout(x: Tensor, rate: float) -> Tensor:
    """Dropout from four 16-bit numbers a draw: on a CPU, F.dropout spends most of its time drawing."""
    if not rate or x.device.type != "cpu" or torch.compiler.is_compiling():
        return F.dropout(x, rate)
    words = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    draws = words.view(torch.int16)[: x.numel()].view(x.shape)
    # 0 or 1 by arithmetic, which is vectorised where a comparison and a cast from bool are not.
    cut = min(round(rate * 2**16), 2**16 - 2) - 2**15
    kept = draws.clamp_(cut - 1, cut).sub_(cut - 1) if cut > -(2**15) else torch.ones_like(draws)
    return x * kept.to(x.dtype).mul_(1 / (1 - rate))
