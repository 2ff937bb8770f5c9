"""The definition of every loss, in plain PyTorch, a tile of tokens at a time."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ...spec.config import Objective
from ...spec.packed import Batch, Ragged, locate

_TILE_ELEMENTS = 1 << 22


def scoring_loss(hidden: Tensor, table: Tensor, batch: Batch, objective: Objective, cosine: bool) -> Tensor:
    """The sum of the positions' losses over `batch.target_count`. Row 0 of the table gets no gradient."""
    tokens, dim = hidden.shape
    sequences = locate(batch.packed.offsets, tokens)[0]
    gathered = batch.negatives is not None and objective.sharing != "batch"
    candidates = table.shape[0] if batch.negatives is None else batch.negatives.shape[1]
    size = max(1, _TILE_ELEMENTS // (candidates * (dim if gathered else 1)))

    def tile_loss(states: Tensor, rows: Tensor, tile: slice) -> Tensor:
        negatives = batch.negatives
        if negatives is None:
            negatives = torch.arange(table.shape[0], device=table.device)[None]
        elif gathered:
            negatives = negatives[tile if objective.sharing == "position" else sequences[tile]]
        targets = batch.targets[tile, None]
        counted = (negatives != 0) & (negatives != targets)
        if batch.seen is not None:
            counted &= ~contains(batch.seen, sequences[tile, None], negatives)
        scores = [_scores(states, rows, ids, cosine) / objective.temperature for ids in (targets, negatives)]
        if batch.log_q is not None and objective.loss == "sampled-softmax":
            scores = [scores[0] - batch.log_q[targets], scores[1] - batch.log_q[negatives]]
        losses = position_losses(scores[0], scores[1], counted, objective, table.shape[0] - 1)
        return (losses * (targets[:, 0] != 0)).sum() / max(1, batch.target_count)

    if tokens <= size or not torch.is_grad_enabled():
        starts = range(0, max(1, tokens), size)
        return torch.stack([tile_loss(hidden[i : i + size], table, slice(i, i + size)) for i in starts]).sum()

    return summed_over_tiles(tile_loss, hidden, table, size)


def summed_over_tiles(
    tile_loss: Callable[[Tensor, Tensor, slice], Tensor], hidden: Tensor, table: Tensor, size: int
) -> Tensor:
    """Each tile of `size` states is differentiated at once, so that its logits need not wait for backward."""
    tiles, rows = (
        [tile.requires_grad_() for tile in hidden.detach().split(size)],
        table.detach().requires_grad_(),
    )
    total = torch.zeros((), dtype=torch.promote_types(hidden.dtype, torch.float32), device=hidden.device)
    for index, tile in enumerate(tiles):
        part = tile_loss(tile, rows, slice(index * size, (index + 1) * size))
        part.backward()
        total += part.detach()
    gradient = torch.cat([tile.grad for tile in tiles if tile.grad is not None])
    return WithGradients.apply(total, [gradient, rows.grad], hidden, table)


class WithGradients(torch.autograd.Function):
    """Ties a scalar to its inputs, when its gradients were worked out together with it."""

    @staticmethod
    def forward(
        ctx: torch.autograd.function.FunctionCtx, value: Tensor, gradients: list, *_: Tensor
    ) -> Tensor:
        ctx.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    def backward(ctx, scale: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[no-untyped-def]
        if not torch.compiler.is_compiling():
            refuse_second_derivative()
        wanted = zip(ctx.saved_tensors, ctx.needs_input_grad[2:], strict=True)
        return None, None, *(gradient * scale if needed else None for gradient, needed in wanted)


def refuse_second_derivative() -> None:
    """For a backward function, in which gradients are on only if they are to be differentiated again."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            'fused kernels and tiled losses have no second derivative: use backend="torch", and a loss of '
            "your own on the model's states"
        )


def contains(sets: Ragged, rows: Tensor, items: Tensor) -> Tensor:
    """Whether each item is in its row of `sets`, whose rows are sorted. `rows` and `items` broadcast."""
    owners, members = sets.entries()
    keys = F.pad(owners << 32 | members, (0, 1), value=2**62)
    wanted = rows.long() << 32 | items.long()
    return keys[torch.bucketize(wanted, keys)] == wanted


def _scores(hidden: Tensor, table: Tensor, ids: Tensor, cosine: bool) -> Tensor:
    rows = F.embedding(ids, table, padding_idx=0)
    if cosine:
        hidden, rows = F.normalize(hidden, dim=-1), F.normalize(rows, dim=-1)
    scores = hidden @ rows[0].T if ids.shape[0] == 1 else (rows @ hidden[..., None])[..., 0]
    return scores.to(torch.promote_types(scores.dtype, torch.float32))


def position_losses(
    positive: Tensor, negative: Tensor, counted: Tensor, objective: Objective, items: int
) -> Tensor:
    negative = negative.masked_fill(~counted, -torch.inf)
    if objective.loss in ("bce", "gbce"):
        return -objective.beta(items) * F.logsigmoid(positive[:, 0]) - F.logsigmoid(-negative).sum(1)
    if objective.loss == "bpr":
        return -F.logsigmoid(positive - negative).mean(1)
    if objective.loss in ("sampled-softmax", "softmax"):
        return -torch.cat([positive, negative], 1).log_softmax(1)[:, 0]
    raise NotImplementedError(f"the loss {objective.loss} has no definition")
