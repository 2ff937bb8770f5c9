"""First weights from counted transitions, which a network would spend its first epochs on finding."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..model.learner import Processes
from ..model.parameters import SASRecParameters
from ..signals.counts import Counts
from ..signals.popularity import EVENTS
from ..signals.transitions import EARLIER, LATER

# Chosen on validation data: docs/presets.md has the reasons.
_ROW_LENGTH = 0.3
_BRANCH_SCALE, _POSITION_SCALE = 0.1, 0.3  # so that the last item's row reaches the scores
_QUERY_SCALE, _MEAN_SHARE = 0.2, 0.25
_ROUNDS = 2  # of subspace iteration; more would blur each item's own neighbours
_POPULARITY_SCALE, _POPULARITY_LEANING = 0.15, 0.5
_SHARED_ROWS = 4096  # in one exchange between processes


@torch.no_grad()
def start_from_transitions(
    network: SASRecParameters, counts: Counts, seed: int, team: Processes | None
) -> None:
    """Items with the same neighbours get like rows. One with none keeps its random row."""
    rows = factorised(counts, network.config.dim, seed)
    if network.final_norm is not None:
        _lean_to_popular(rows, network.final_norm, counts)
    if team is not None:  # rank 0's, as other machines may round otherwise
        for part in rows.split(_SHARED_ROWS):
            joined = team.join(part.numpy().ravel()[: part.numel() * (team.rank == 0)])
            part.copy_(torch.from_numpy(joined).view_as(part))
    rows = rows.mul_(_ROW_LENGTH).to(network.device)
    for table in network.item_table.trained():
        torch.where(rows.any(1, keepdim=True), rows, table.detach(), out=table.detach())
    for block in network.blocks:
        _quieten(block)
    if network.blocks:
        _attend_evenly(network.blocks[0])
    if network.positions is not None:
        network.positions.weight.mul_(_POSITION_SCALE)


def _quieten(block: Any) -> None:
    _attention_exit(block).mul_(_BRANCH_SCALE)
    block.down.weight.mul_(_BRANCH_SCALE)


def _attend_evenly(block: Any) -> None:
    """Its attention starts by adding about the mean of the history's rows to the last item's."""
    queries, keys, values = block.qkv.weight.chunk(3)
    queries.mul_(_QUERY_SCALE), keys.mul_(_QUERY_SCALE)
    nn.init.eye_(values)
    nn.init.eye_(_attention_exit(block)).mul_(_MEAN_SHARE)


def _attention_exit(block: Any) -> Tensor:
    """The last matrix on the way from attention to the residual."""
    return block.qkv.weight.chunk(3)[2] if block.out is None else block.out.weight


def _lean_to_popular(rows: Tensor, final_norm: nn.LayerNorm, counts: Counts) -> None:
    """The rows' first column becomes log popularity, and every state starts with the same liking for it."""
    popularity = torch.from_numpy(np.log1p(counts.popularity[:, EVENTS]))
    mean = popularity.sum() / popularity.count_nonzero().clamp(min=1)
    rows[:, 0] = _POPULARITY_SCALE * (popularity - mean) * rows.any(1)
    F.normalize(rows, out=rows)
    final_norm.weight[0], final_norm.bias[0] = 0, _POPULARITY_LEANING * rows.shape[1] ** 0.5


def factorised(counts: Counts, dim: int, seed: int) -> Tensor:
    """[items + 1, dim]: the leading factors of the items' affinities, each row of length 1 or 0."""
    offsets, followers = (
        torch.from_numpy(counts.followers.offsets),
        torch.from_numpy(counts.followers.items[:-1]),
    )
    weights = torch.from_numpy(_affinities(counts))
    rows = torch.randn(len(offsets) - 1, dim, generator=torch.Generator().manual_seed(seed))
    rows *= torch.from_numpy(
        counts.popularity[:, EVENTS, None] + 3
    ).sqrt()  # more room for what is asked most
    for left in reversed(range(_ROUNDS)):
        rows = F.embedding_bag(followers, rows, offsets[:-1].int(), mode="sum", per_sample_weights=weights)
        rows = _levelled(rows, 1.0 if left else 0.5)
    return F.normalize(rows, out=rows)


def _affinities(counts: Counts) -> np.ndarray:
    """For each follower, how often it comes near its item, over the root of both their totals."""
    offsets, followers, strengths = counts.followers
    sources, targets = (
        np.repeat(np.arange(len(offsets) - 1, dtype=np.int32), np.diff(offsets)),
        followers[:-1],
    )
    near = sum(np.expm1(strengths[:-1, side], dtype=np.float32) for side in (LATER, EARLIER))
    totals = np.sqrt(sum(np.bincount(ends, near, len(offsets) - 1) for ends in (sources, targets)))
    return (near / (totals[sources] * totals[targets])).astype(np.float32)


def _levelled(rows: Tensor, share: float) -> Tensor:
    """Takes that share out of each singular value's logarithm. Unlike an SVD's, no sign hangs on rounding."""
    values, vectors = torch.linalg.eigh((rows.T @ rows).double())
    factors = (values.clamp(min=0) + 1e-5 * values[-1] + 1e-30) ** (-share / 2)
    return rows @ (vectors * factors @ vectors.T).float()
