# mypy: allow-untyped-defs
"""Scores of each token against its own items: alone, or with the loss and its gradients in one pass.

Tiles are [tokens, ids, features]. Gathered rows stay in registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Run, cdiv, kernel, op, sums_for, typed_like
from .loss_terms import (
    SOFTMAX,
    Examples,
    Loss,
    correction,
    first_anchor,
    inverse_length,
    negative_terms,
    seen_arguments,
    target_terms,
)
from .primitives import (
    INFINITY,
    add,
    cells,
    in_table,
    is_member,
    load,
    lookup,
    only_if,
    own_rows,
    owners_of,
    set_bounds,
    store,
)
from .tiles import gather_tile


@triton.jit
def _ids(ids_ptr, rows, start, per_token, table_rows, TILE: tl.constexpr):
    pointers, inside = cells(ids_ptr, rows, per_token, start + tl.arange(0, TILE.depth), per_token)
    return in_table(tl.load(pointers, mask=inside, other=-1), table_rows)


@triton.jit
def _table_cells(table_ptr, ids, table_width, TILE: tl.constexpr):
    columns = tl.arange(0, TILE.columns)[None, None, :]
    pointers = table_ptr + ids.to(tl.int64)[:, :, None] * table_width + columns
    return pointers, (ids >= 0)[:, :, None] & (columns < table_width)


@triton.jit
def _gather(table_ptr, ids, table_width, TILE: tl.constexpr):
    pointers, inside = _table_cells(table_ptr, ids, table_width, TILE)
    return tl.load(pointers, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _scatter(d_table_ptr, ids, table_width, values, TILE: tl.constexpr):
    pointers, inside = _table_cells(d_table_ptr, ids, table_width, TILE)
    tl.atomic_add(pointers, values, mask=inside, sem="relaxed")


@kernel
def scores_kernel(
    count_ptr, tokens, hidden_ptr, table_ptr, ids_ptr, scores_ptr, per_token, table_rows, width,
    TILE: tl.constexpr,
):  # fmt: skip
    rows, _ = own_rows(count_ptr, tokens, TILE)
    hidden = load(hidden_ptr, rows, tl.arange(0, TILE.columns), width)[:, None, :]
    for start in range(0, per_token, TILE.depth):
        items = _gather(table_ptr, _ids(ids_ptr, rows, start, per_token, table_rows, TILE), width, TILE)
        store(scores_ptr, rows, start + tl.arange(0, TILE.depth), per_token, tl.sum(items * hidden, 2))


@kernel
def scores_backward_kernel(
    count_ptr, tokens, hidden_ptr, table_ptr, ids_ptr, d_scores_ptr, d_hidden_ptr, d_table_ptr,
    per_token, table_rows, width, TILE: tl.constexpr,
):  # fmt: skip
    rows, _ = own_rows(count_ptr, tokens, TILE)
    hidden = load(hidden_ptr, rows, tl.arange(0, TILE.columns), width)[:, None, :]
    d_hidden = tl.full((TILE.rows, TILE.depth, TILE.columns), 0.0, tl.float32)
    for start in range(0, per_token, TILE.depth):
        ids = _ids(ids_ptr, rows, start, per_token, table_rows, TILE)
        slopes = load(d_scores_ptr, rows, start + tl.arange(0, TILE.depth), per_token)[:, :, None]
        d_hidden += slopes * _gather(table_ptr, ids, width, TILE)
        _scatter(d_table_ptr, ids, width, slopes * hidden, TILE)
    store(d_hidden_ptr, rows, tl.arange(0, TILE.columns), width, tl.sum(d_hidden, 1))


@triton.jit
def _negatives(
    ids_ptr, rows, start, per_token, table_rows, targets, seen_ptr, seen_start, seen_length, longest,
    TILE: tl.constexpr,
):  # fmt: skip
    """The next negatives, with -1 for those that do not count."""
    ids = _ids(ids_ptr, rows, start, per_token, table_rows, TILE)
    seen = is_member(seen_ptr, seen_start[:, None], seen_length[:, None], longest, ids)
    return only_if((ids > 0) & (ids != targets[:, None]) & ~seen, ids)


@triton.jit
def _unit_rows(table_ptr, ids, table_width, cosine, TILE: tl.constexpr):
    """The rows, of length 1 for cosine scores, and what they were multiplied by."""
    items = _gather(table_ptr, ids, table_width, TILE)
    inverse = tl.full((TILE.rows, TILE.depth), 1.0, tl.float32)
    if cosine:
        inverse = inverse_length(tl.sum(items * items, 2), cosine)
    return items * inverse[:, :, None], inverse


@kernel
def gathered_loss_kernel(
    count_ptr, tokens, hidden_ptr, table_ptr, targets_ptr, ids_ptr, offsets_ptr, log_q_ptr,
    seen_ptr, seen_starts_ptr, seen_ends_ptr, has_seen, loss_ptr, d_hidden_ptr, d_table_ptr,
    sequences, has_log_q, per_token, table_rows, table_width, width, kind, beta, share, sharpness, cosine,
    TILE: tl.constexpr,
):  # fmt: skip
    rows, idle = own_rows(count_ptr, tokens, TILE)
    if idle:
        return
    columns = tl.arange(0, TILE.columns)
    targets = in_table(lookup(targets_ptr, rows), table_rows)
    targets = only_if(targets > 0, targets)
    taught = only_if(targets > 0, rows)
    owners = only_if(has_seen != 0, owners_of(offsets_ptr, sequences * has_seen, taught))
    seen_start, seen_length, longest = set_bounds(seen_starts_ptr, seen_ends_ptr, owners)

    hidden = load(hidden_ptr, taught, columns, width)
    hidden_inverse = inverse_length(tl.sum(hidden * hidden, 1), cosine)[:, None]
    hidden *= hidden_inverse
    target = load(table_ptr, targets, columns, table_width)
    target_inverse = inverse_length(tl.sum(target * target, 1), cosine)[:, None]
    target *= target_inverse
    match = tl.sum(hidden * target, 1)
    positive = match * sharpness - correction(log_q_ptr, has_log_q, targets)
    anchor = first_anchor(kind, positive)

    if kind == SOFTMAX:
        weight = tl.full((TILE.rows,), 1.0, tl.float32)
        for start in range(0, per_token, TILE.depth):
            ids = _negatives(
                ids_ptr, taught, start, per_token, table_rows, targets,
                seen_ptr, seen_start, seen_length, longest, TILE,
            )  # fmt: skip
            items, _ = _unit_rows(table_ptr, ids, table_width, cosine, TILE)
            scores = tl.sum(items * hidden[:, None, :], 2) * sharpness - correction(log_q_ptr, has_log_q, ids)
            scores = tl.where(ids > 0, scores, -INFINITY)
            top = tl.maximum(anchor, tl.max(scores, 1))
            weight = weight * tl.exp(anchor - top) + tl.sum(tl.exp(scores - top[:, None]), 1)
            anchor = top
        anchor += tl.log(weight)

    losses = tl.full((TILE.rows, TILE.depth), 0.0, tl.float32)
    slopes = tl.full((TILE.rows, TILE.depth), 0.0, tl.float32)
    pulls = tl.full((TILE.rows, TILE.depth, TILE.columns), 0.0, tl.float32)
    for start in range(0, per_token, TILE.depth):
        ids = _negatives(
            ids_ptr, taught, start, per_token, table_rows, targets,
            seen_ptr, seen_start, seen_length, longest, TILE,
        )  # fmt: skip
        items, inverse = _unit_rows(table_ptr, ids, table_width, cosine, TILE)
        matches = tl.sum(items * hidden[:, None, :], 2)
        scores = matches * sharpness - correction(log_q_ptr, has_log_q, ids)
        loss, slope = negative_terms(kind, scores, ids > 0, anchor[:, None], share)
        losses += loss
        slopes += slope
        pulls += slope[:, :, None] * items
        across = hidden[:, None, :] - (matches * cosine)[:, :, None] * items
        _scatter(d_table_ptr, ids, table_width, (slope * sharpness * inverse)[:, :, None] * across, TILE)

    target_loss, target_slope = target_terms(kind, positive, anchor, tl.sum(slopes, 1), beta)
    target_slope = tl.where(targets > 0, target_slope, 0.0)[:, None]
    d_target = (hidden - (match * cosine)[:, None] * target) * (target_slope * sharpness * target_inverse)
    add(d_table_ptr, targets, columns, table_width, d_target)
    pull = (tl.sum(pulls, 1) + target_slope * target) * sharpness
    d_hidden = (pull - (tl.sum(pull * hidden, 1) * cosine)[:, None] * hidden) * hidden_inverse
    store(d_hidden_ptr, rows, columns, width, d_hidden)
    total = tl.sum(tl.where(targets > 0, target_loss + tl.sum(losses, 1), 0.0))
    tl.atomic_add(loss_ptr, total, sem="relaxed")


def _launch(run: Run, function: object, per_token: int, *arguments: object) -> None:
    tile = gather_tile(run.dim, per_token)
    run.launch(function, (cdiv(run.tokens, tile.rows),), *run.extent, *arguments, TILE=tile)


def gathered_loss(
    run: Run, hidden: Tensor, table: Tensor, examples: Examples, loss: Loss, total: Tensor, d_table: Tensor
) -> Tensor:
    d_hidden = run.like(hidden)
    _launch(
        run, gathered_loss_kernel, loss.negatives, hidden, table, examples.targets, examples.negatives,
        examples.offsets, run.optional(examples.log_q), *seen_arguments(run, examples.seen),
        total, d_hidden, d_table, len(examples.offsets) - 1, int(examples.log_q is not None), loss.negatives,
        *table.shape, hidden.shape[1], *loss.arguments,
    )  # fmt: skip
    return d_hidden


@op
def sampled_scores_forward(hidden, table, ids):
    run, per_token = Run(hidden, *hidden.shape), ids.shape[1]
    scores = run.like(ids)
    _launch(run, scores_kernel, per_token, hidden, table, ids, scores, per_token, *table.shape)
    return [scores]


@op
def sampled_scores_backward(upstream, saved, hidden, table, ids):
    run, per_token = Run(hidden, *hidden.shape), ids.shape[1]
    d_hidden, sums = torch.empty_like(hidden), sums_for(table)
    arguments = (hidden, table, ids, upstream[0], d_hidden, sums[0], per_token, *table.shape)
    _launch(run, scores_backward_kernel, per_token, *arguments)
    return [d_hidden, *typed_like(sums, table)]
