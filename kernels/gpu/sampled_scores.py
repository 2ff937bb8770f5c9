# mypy: allow-untyped-defs
"""Scores of each token against its own items: alone, or with the loss and its gradients in one pass.

A row of a tile is a lane: one token with every `depth`-th of its ids. Gathered rows stay in registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Run, cdiv, op, sums_for, typed_like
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
    in_table,
    is_member,
    load,
    lookup,
    only_if,
    own_rows,
    owners_of,
    set_bounds,
    store,
    token_count,
)
from .tiles import gather_tile


@triton.jit
def _lanes(count_ptr, tokens, TILE: tl.constexpr):
    """Each lane's token and its place among that token's lanes; then the tile's tokens, once each."""
    rows, busy = own_rows(tl.program_id(0), count_ptr, tokens, TILE)
    lanes = tl.arange(0, TILE.rows * TILE.depth)
    lane_rows = tl.program_id(0) * TILE.rows + lanes // TILE.depth
    return only_if(lane_rows < token_count(count_ptr, tokens), lane_rows), lanes % TILE.depth, rows, busy


@triton.jit
def _entries(lane_rows, places, per_token):
    """Into a [T, K] matrix."""
    return only_if((lane_rows >= 0) & (places < per_token), lane_rows.to(tl.int64) * per_token + places)


@triton.jit
def _ids(ids_ptr, entries, table_rows):
    return only_if(entries >= 0, in_table(lookup(ids_ptr, entries), table_rows))


@triton.jit
def _sum_by_token(values, TILE: tl.constexpr):
    if TILE.depth > 1:
        values = tl.sum(tl.reshape(values, (TILE.rows, TILE.depth, TILE.columns)), 1)
    return values


@triton.jit
def _over_token(values, LARGEST: tl.constexpr, TILE: tl.constexpr):
    """Gives each lane the sum, or the largest, of its token's lanes' values."""
    if TILE.depth > 1:
        grouped = tl.reshape(values, (TILE.rows, TILE.depth))
        combined = tl.max(grouped, 1) if LARGEST else tl.sum(grouped, 1)
        values = tl.reshape(tl.broadcast_to(combined[:, None], grouped.shape), values.shape)
    return values


@triton.jit
def scores_kernel(
    count_ptr, tokens, hidden_ptr, table_ptr, ids_ptr, scores_ptr, per_token, table_rows, width,
    TILE: tl.constexpr,
):  # fmt: skip
    lane_rows, places, _rows, _busy = _lanes(count_ptr, tokens, TILE)
    columns = tl.arange(0, TILE.columns)
    hidden = load(hidden_ptr, lane_rows, columns, width)
    for start in range(0, per_token, TILE.depth):
        entries = _entries(lane_rows, start + places, per_token)
        scores = tl.sum(load(table_ptr, _ids(ids_ptr, entries, table_rows), columns, width) * hidden, 1)
        tl.store(scores_ptr + entries, scores.to(scores_ptr.dtype.element_ty), mask=entries >= 0)


@triton.jit
def scores_backward_kernel(
    count_ptr, tokens, hidden_ptr, table_ptr, ids_ptr, d_scores_ptr, d_hidden_ptr, d_table_ptr,
    per_token, table_rows, width, TILE: tl.constexpr,
):  # fmt: skip
    lane_rows, places, rows, _busy = _lanes(count_ptr, tokens, TILE)
    columns = tl.arange(0, TILE.columns)
    hidden = load(hidden_ptr, lane_rows, columns, width)
    d_hidden = tl.zeros_like(hidden)
    for start in range(0, per_token, TILE.depth):
        entries = _entries(lane_rows, start + places, per_token)
        ids = _ids(ids_ptr, entries, table_rows)
        slopes = tl.load(d_scores_ptr + entries, mask=entries >= 0, other=0.0).to(tl.float32)[:, None]
        d_hidden += slopes * load(table_ptr, ids, columns, width)
        add(d_table_ptr, ids, columns, width, slopes * hidden)
    store(d_hidden_ptr, rows, columns, width, _sum_by_token(d_hidden, TILE))


@triton.jit
def _negatives(ids_ptr, entries, table_rows, targets, seen_ptr, seen_start, seen_length, longest):
    """-1 for those that do not count."""
    ids = _ids(ids_ptr, entries, table_rows)
    seen = is_member(seen_ptr, seen_start, seen_length, longest, ids)
    return only_if((ids > 0) & (ids != targets) & ~seen, ids)


@triton.jit
def _unit_rows(ptr, rows, columns, width, cosine):
    """The rows, of length 1 for cosine scores, and what they were multiplied by."""
    values = load(ptr, rows, columns, width)
    inverse = inverse_length(tl.sum(values * values, 1), cosine)
    return values * inverse[:, None], inverse


@triton.jit
def gathered_loss_kernel(
    count_ptr, tokens, hidden_ptr, table_ptr, targets_ptr, ids_ptr, offsets_ptr, log_q_ptr,
    seen_ptr, seen_starts_ptr, seen_ends_ptr, has_seen, loss_ptr, d_hidden_ptr, d_table_ptr,
    sequences, has_log_q, per_token, table_rows, table_width, width, kind, beta, share, sharpness, cosine,
    TILE: tl.constexpr,
):  # fmt: skip
    lane_rows, places, rows, busy = _lanes(count_ptr, tokens, TILE)
    if not busy:
        return
    columns = tl.arange(0, TILE.columns)
    targets = in_table(lookup(targets_ptr, lane_rows), table_rows)
    targets = only_if(targets > 0, targets)
    taught = only_if(targets > 0, lane_rows)
    owners = only_if(has_seen != 0, taught)
    if has_seen:  # Triton 3.6 fails on a search that it can tell is empty
        owners = owners_of(offsets_ptr, sequences, taught)
    seen_start, seen_length, longest = set_bounds(seen_starts_ptr, seen_ends_ptr, owners)

    hidden, hidden_inverse = _unit_rows(hidden_ptr, taught, columns, width, cosine)
    target, target_inverse = _unit_rows(table_ptr, targets, columns, table_width, cosine)
    match = tl.sum(hidden * target, 1)
    positive = match * sharpness - correction(log_q_ptr, has_log_q, targets)
    anchor = first_anchor(kind, positive)

    if kind == SOFTMAX:
        weight = tl.where(places == 0, 1.0, 0.0)  # the target's own
        for start in range(0, per_token, TILE.depth):
            entries = _entries(taught, start + places, per_token)
            ids = _negatives(
                ids_ptr, entries, table_rows, targets, seen_ptr, seen_start, seen_length, longest
            )
            items, inverse = _unit_rows(table_ptr, ids, columns, table_width, cosine)
            scores = tl.sum(items * hidden, 1) * sharpness - correction(log_q_ptr, has_log_q, ids)
            scores = tl.where(ids > 0, scores, -INFINITY)
            top = tl.maximum(anchor, scores)
            weight = weight * tl.exp(anchor - top) + tl.exp(scores - top)
            anchor = top
        highest = _over_token(anchor, True, TILE)
        anchor = highest + tl.log(_over_token(weight * tl.exp(anchor - highest), False, TILE))

    losses = tl.zeros_like(positive)
    slopes = tl.zeros_like(positive)
    pull = tl.zeros_like(hidden)
    for start in range(0, per_token, TILE.depth):
        entries = _entries(taught, start + places, per_token)
        ids = _negatives(ids_ptr, entries, table_rows, targets, seen_ptr, seen_start, seen_length, longest)
        items, inverse = _unit_rows(table_ptr, ids, columns, table_width, cosine)
        matches = tl.sum(items * hidden, 1)
        scores = matches * sharpness - correction(log_q_ptr, has_log_q, ids)
        loss, slope = negative_terms(kind, scores, ids > 0, anchor, share)
        losses += loss
        slopes += slope
        pull += slope[:, None] * items
        across = hidden - (matches * cosine)[:, None] * items
        add(d_table_ptr, ids, columns, table_width, (slope * sharpness * inverse)[:, None] * across)

    # A token's first lane does the target's part.
    leads = (targets > 0) & (places == 0)
    target_loss, target_slope = target_terms(kind, positive, anchor, _over_token(slopes, False, TILE), beta)
    target_slope = tl.where(leads, target_slope, 0.0)
    d_target = (hidden - (match * cosine)[:, None] * target) * (target_slope * sharpness * target_inverse)[
        :, None
    ]
    add(d_table_ptr, only_if(leads, targets), columns, table_width, d_target)
    pull += target_slope[:, None] * target
    pull -= (tl.sum(pull * hidden, 1) * cosine)[:, None] * hidden
    store(
        d_hidden_ptr, rows, columns, width, _sum_by_token(pull * (hidden_inverse * sharpness)[:, None], TILE)
    )
    tl.atomic_add(loss_ptr, tl.sum(tl.where(leads, target_loss, 0.0) + losses), sem="relaxed")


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
        total, d_hidden, d_table, len(examples.offsets) - 1, examples.log_q is not None, loss.negatives,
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
