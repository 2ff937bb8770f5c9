# mypy: allow-untyped-defs
"""Losses whose negatives many tokens share, the whole catalogue included, as tiled matrix products.

The candidates' rows are copied once, or the table's, where it has fewer. One kernel then gives each token its
loss and gradient in a single pass over them, and another recomputes the scores to give each candidate its
gradient. So a score is computed twice at any width, and none is stored. Where each sequence has its own
`group` of candidates, they are laid end to end, and a tile of tokens keeps to one sequence.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Run, cdiv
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
    add_weighted,
    count_up_to,
    has_bit,
    held,
    held_products,
    in_table,
    is_member,
    load,
    lookup,
    only_if,
    owners_of,
    part_columns,
    set_bounds,
    span,
    store,
    token_count,
    zero_parts,
)
from .tiles import PROGRAMS, ROWS, TOKENS_PER_SUM, across, with_room

_WORDS = tl.constexpr(16)  # of 32 bits, that one program fills


@triton.jit
def _paired_dots(a_ptr, a_rows, a_width, b_ptr, b_rows, b_width, TILE: tl.constexpr):
    total = tl.full((TILE.rows, 32), 0.0, tl.float32)  # narrow, to leave registers for the running sums
    for start in range(0, b_width, 32):
        columns = start + tl.arange(0, 32)
        total += load(a_ptr, a_rows, columns, a_width) * load(b_ptr, b_rows, columns, b_width)
    return tl.sum(total, 1)


@triton.jit
def _inverse_lengths(ptr, rows, width, cosine, TILE: tl.constexpr):
    inverse = tl.full((TILE.rows,), 1.0, tl.float32)
    if cosine:
        inverse = inverse_length(_paired_dots(ptr, rows, width, ptr, rows, width, TILE), cosine)
    return inverse


@triton.jit
def _drawn(negatives_ptr, has_negatives, slots, table_rows):
    return in_table(
        tl.where(has_negatives != 0, lookup(negatives_ptr, only_if(has_negatives != 0, slots)), slots),
        table_rows,
    )


@triton.jit
def candidates_kernel(
    program, table_ptr, negatives_ptr, has_negatives, seen_ptr, seen_starts_ptr, seen_ends_ptr, has_seen,
    ids_ptr, inverse_ptr, rows_ptr, bits_ptr, candidates, group, words, table_rows, table_width, width,
    cosine, TILE: tl.constexpr,
):  # fmt: skip
    """The first programs copy the candidates; the others mark which of them each sequence has seen."""
    copiers = tl.cdiv(candidates, TILE.rows)
    if program < copiers:
        slots = span(program * TILE.rows, candidates, TILE.rows)
        ids = _drawn(negatives_ptr, has_negatives, slots, table_rows)
        owners = only_if((has_seen != 0) & (group > 0) & (slots >= 0), slots // tl.maximum(group, 1))
        start, length, longest = set_bounds(seen_starts_ptr, seen_ends_ptr, owners)
        ids = only_if((ids > 0) & ~is_member(seen_ptr, start, length, longest, ids), ids)
        tl.store(ids_ptr + slots, ids, mask=slots >= 0)
        if program * TILE.rows < table_rows:
            copies = only_if(slots < table_rows, slots)
            items = tl.where(candidates > table_rows, copies, ids)
            inverse = _inverse_lengths(table_ptr, items, table_width, cosine, TILE)
            tl.store(inverse_ptr + copies, inverse, mask=copies >= 0)
            for column in range(0, width, TILE.columns):
                columns = column + tl.arange(0, TILE.columns)
                values = load(table_ptr, items, columns, table_width) * inverse[:, None]
                store(rows_ptr, copies, columns, width, values)
    elif words > 0:
        pieces = tl.cdiv(words, _WORDS)
        owner = (program - copiers) // pieces
        word = (program - copiers) % pieces * _WORDS + tl.arange(0, _WORDS)
        bit = tl.arange(0, 32)[None, :]
        places = word[:, None] * 32 + bit
        wanted = _drawn(negatives_ptr, has_negatives, only_if(places < candidates, places), table_rows)
        first = tl.load(seen_starts_ptr + owner)
        size = (tl.load(seen_ends_ptr + owner) - first).to(tl.int32)
        marks = tl.sum(is_member(seen_ptr, first, size, size, wanted).to(tl.int32) << bit, 1)
        tl.store(bits_ptr + owner.to(tl.int64) * words + word, marks, mask=word < words)


@triton.jit
def _counted(slots, ids, targets, owners, group, bits_ptr, words):
    """Which pairs of a token and a candidate count. The two sides broadcast, either way round."""
    counted = (ids > 0) & (targets > 0) & (ids != targets)
    counted &= (group == 0) | ((slots >= owners * group) & (slots < (owners + 1) * group))
    return counted & ~has_bit(bits_ptr, owners, words, slots)


@triton.jit
def _copies(slots, ids, candidates, table_rows):
    """Where the candidates' rows were copied to."""
    return tl.where(candidates > table_rows, only_if(ids > 0, ids), slots)


@triton.jit
def _own_tokens(offsets_ptr, sequences, count, group, TILE: tl.constexpr):
    """Where this program's tokens begin and end, and their first candidate.

    With groups, the tiles of sequence s are numbered from offsets[s] // rows + s, which leaves room for all.
    """
    program = tl.program_id(0)
    begin, end, first_slot = program * TILE.rows, count, program * 0
    if group > 0:
        owner = count_up_to(offsets_ptr, 0, sequences, sequences, begin + TILE.rows - 1, -TILE.rows) - 1
        offset = lookup(offsets_ptr, owner)
        begin = tl.maximum(offset + (program - owner - offset // TILE.rows) * TILE.rows, 0)
        end = tl.minimum(lookup(offsets_ptr + 1, owner), count)
        first_slot = owner * group
    return begin, end, first_slot


@triton.jit
def token_loss_kernel(
    count_ptr, tokens, table_ptr, loss_ptr, d_hidden_ptr,
    hidden_ptr, targets_ptr, offsets_ptr, log_q_ptr, ids_ptr, rows_ptr, bits_ptr,
    owners_ptr, anchors_ptr, hidden_inverse_ptr, d_table_ptr, sequences, has_log_q, candidates, group, words,
    table_rows, table_width, width, kind, beta, share, sharpness, cosine, TILE: tl.constexpr,
):  # fmt: skip
    begin, stop, first_slot = _own_tokens(offsets_ptr, sequences, token_count(count_ptr, tokens), group, TILE)
    if begin >= stop:
        return
    rows = span(begin, stop, TILE.rows)
    targets = in_table(lookup(targets_ptr, rows), table_rows)
    targets = only_if(targets > 0, targets)
    taught = only_if(targets > 0, rows)
    owners = owners_of(offsets_ptr, sequences, taught)
    hidden_inverse = _inverse_lengths(hidden_ptr, taught, width, cosine, TILE)
    target_inverse = _inverse_lengths(table_ptr, targets, table_width, cosine, TILE)
    match = _paired_dots(hidden_ptr, taught, width, table_ptr, targets, table_width, TILE)
    match *= hidden_inverse * target_inverse
    positive = match * sharpness - correction(log_q_ptr, has_log_q, targets)
    anchor = first_anchor(kind, positive)

    losses = tl.full((TILE.rows,), 0.0, tl.float32)
    slopes = tl.full((TILE.rows,), 0.0, tl.float32)
    along = tl.full((TILE.rows,), 0.0, tl.float32)  # the part of `pull` that lies along the state
    pull = zero_parts(TILE)
    states = held(hidden_ptr, taught, width, width, TILE)
    end = tl.where(group > 0, first_slot + group, candidates)
    for start in range(first_slot, end, TILE.others):
        slots = span(start, end, TILE.others)
        ids = lookup(ids_ptr, slots)
        copies = _copies(slots, ids, candidates, table_rows)
        matches = (
            held_products(states, taught, rows_ptr, copies, width, width, TILE) * hidden_inverse[:, None]
        )
        scores = matches * sharpness - correction(log_q_ptr, has_log_q, ids)[None, :]
        counted = _counted(
            slots[None, :], ids[None, :], targets[:, None], owners[:, None], 0, bits_ptr, words
        )
        top = tl.maximum(anchor, tl.max(tl.where(counted & (kind == SOFTMAX), scores, -INFINITY), 1))
        fade = tl.exp(anchor - top)
        anchor = top
        loss, slope = negative_terms(kind, scores, counted, anchor[:, None], share)
        losses += tl.sum(loss, 1)
        slopes = slopes * fade + tl.sum(slope, 1)
        along = along * fade + tl.sum(slope * matches, 1)
        pull = add_weighted(pull, fade[:, None], slope, rows_ptr, copies, width, width, TILE)

    weight = tl.where(kind == SOFTMAX, slopes + tl.exp(positive - anchor), 1.0)
    anchor += tl.log(weight)
    target_loss, target_slope = target_terms(kind, positive, anchor, slopes / weight, beta)
    target_slope = tl.where(targets > 0, target_slope, 0.0)
    for part in tl.static_range(tl.constexpr(TILE.parts)):
        columns = part_columns(part, TILE)
        hidden = load(hidden_ptr, taught, columns, width) * hidden_inverse[:, None]
        target = load(table_ptr, targets, columns, table_width) * target_inverse[:, None]
        d_target = hidden - (match * cosine)[:, None] * target
        add(
            d_table_ptr,
            targets,
            columns,
            table_width,
            d_target * (target_slope * sharpness * target_inverse)[:, None],
        )
        d_hidden = pull[part] / weight[:, None] + target_slope[:, None] * target
        d_hidden -= ((along / weight + target_slope * match) * cosine)[:, None] * hidden
        store(d_hidden_ptr, rows, columns, width, d_hidden * (hidden_inverse * sharpness)[:, None])
    tl.store(owners_ptr + rows, owners, mask=rows >= 0)
    tl.store(anchors_ptr + rows, anchor, mask=rows >= 0)
    tl.store(hidden_inverse_ptr + rows, tl.where(targets > 0, hidden_inverse, 0.0), mask=rows >= 0)
    tl.atomic_add(loss_ptr, tl.sum(tl.where(targets > 0, target_loss + losses, 0.0)), sem="relaxed")


@triton.jit
def candidate_gradient_kernel(
    count_ptr, tokens, inverse_ptr,
    hidden_ptr, targets_ptr, offsets_ptr, log_q_ptr, ids_ptr, rows_ptr, bits_ptr,
    owners_ptr, anchors_ptr, hidden_inverse_ptr, d_table_ptr, sequences, has_log_q, candidates, group, words,
    table_rows, table_width, width, kind, beta, share, sharpness, cosine, TILE: tl.constexpr,
):  # fmt: skip
    first_slot = tl.program_id(0) * TILE.rows
    slots = span(first_slot, candidates, TILE.rows)
    ids = lookup(ids_ptr, slots)
    copies = _copies(slots, ids, candidates, table_rows)
    bias = correction(log_q_ptr, has_log_q, ids)[:, None]
    count = token_count(count_ptr, tokens)
    begin = first_slot * 0
    end = count
    if group > 0:
        begin = tl.maximum(tl.load(offsets_ptr + first_slot // group), 0)
        end = tl.minimum(tl.load(offsets_ptr + tl.max(slots) // group + 1), count)
    along = tl.full((TILE.rows,), 0.0, tl.float32)
    pull = zero_parts(TILE)
    items = held(rows_ptr, copies, width, width, TILE)
    for start in range(begin + tl.program_id(1) * TILE.others, end, tl.num_programs(1) * TILE.others):
        rows = span(start, end, TILE.others)
        targets = in_table(lookup(targets_ptr, rows), table_rows)
        taught = only_if(targets > 0, rows)
        hidden_inverse = lookup(hidden_inverse_ptr, rows)[None, :]
        matches = held_products(items, copies, hidden_ptr, taught, width, width, TILE) * hidden_inverse
        owners = lookup(owners_ptr, rows)[None, :]
        counted = _counted(slots[:, None], ids[:, None], targets[None, :], owners, group, bits_ptr, words)
        anchor = lookup(anchors_ptr, rows)[None, :]
        _, slope = negative_terms(kind, matches * sharpness - bias, counted, anchor, share)
        along += tl.sum(slope * matches, 1)
        pull = add_weighted(pull, 1.0, slope * hidden_inverse, hidden_ptr, taught, width, width, TILE)
    stretch = (lookup(inverse_ptr, copies) * sharpness)[:, None]
    for part in tl.static_range(tl.constexpr(TILE.parts)):
        columns = part_columns(part, TILE)
        d_items = pull[part] - (along * cosine)[:, None] * load(rows_ptr, copies, columns, width)
        add(d_table_ptr, only_if(ids > 0, ids), columns, table_width, d_items * stretch)


def shared_loss(
    run: Run, hidden: Tensor, table: Tensor, examples: Examples, loss: Loss, total: Tensor, d_table: Tensor
) -> Tensor:
    negatives, sequences, width = examples.negatives, len(examples.offsets) - 1, hidden.shape[1]
    candidates = len(table) if negatives is None else negatives.numel()
    # Both are False, not 0, where there are none, so that a step's code can leave them out.
    group = negatives is not None and loss.sharing == "sequence" and loss.negatives
    words = examples.seen is not None and not group and cdiv(candidates, 32)
    copies = min(candidates, len(table))
    ids, bits, owners = (
        run.new(size, dtype=torch.int32) for size in (candidates, sequences * words, run.tokens)
    )
    inverse, anchors, hidden_inverse = (
        run.new(size, dtype=torch.float32) for size in (copies, run.tokens, run.tokens)
    )
    rows, d_hidden = run.new(copies, width), run.like(hidden)
    sizes = (candidates, group, words, *table.shape, width)

    run.beside(
        candidates_kernel, cdiv(candidates, ROWS.rows) + sequences * cdiv(words, _WORDS.value), table,
        run.optional(negatives, torch.int32), negatives is not None, *seen_arguments(run, examples.seen),
        ids, inverse, rows, bits, *sizes, loss.cosine, TILE=ROWS,
    )  # fmt: skip
    shared = (
        hidden, examples.targets, examples.offsets, run.optional(examples.log_q), ids, rows, bits, owners,
        anchors, hidden_inverse, d_table, sequences, examples.log_q is not None, *sizes, *loss.arguments,
    )  # fmt: skip
    tile = across(run.tile("loss", width), width)
    tile = with_room(tile, tile.parts * tile.columns)
    programs = cdiv(run.tokens, tile.rows) + (sequences if group else 0)
    run.launch(token_loss_kernel, (programs,), *run.extent, table, total, d_hidden, *shared, TILE=tile)
    down = cdiv(candidates, tile.rows)
    splits = 1 if group else min(cdiv(PROGRAMS, down), cdiv(4 * run.tokens, TOKENS_PER_SUM))
    run.launch(candidate_gradient_kernel, (down, splits), *run.extent, inverse, *shared, TILE=tile)
    return d_hidden
