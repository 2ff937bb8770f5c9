# mypy: allow-untyped-defs, disable-error-code="assignment"
"""Causal attention on packed sequences, with an online softmax.

Tiles are cut from the run of all tokens, not from each sequence, so short histories share a tile. A tile
visits only the keys from the oldest that one of its queries sees, up to its own end. A query sees at most
`most_keys`, which is the attention span.

Another sequence's keys get a weight of zero, but zero times a NaN is a NaN. So a program whose sums hold one
drops them, and takes its first sequence alone before it tries the rest again. Backward cannot take back what
it has added, so it reads such numbers as zeros. A step needs neither: any NaN ends it.

Folded, keys and values are one tensor, and each query's `mass` is what dropout left of its probabilities.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .copies import lowered, token_sums
from .counters import HEAD_STRIDE, dropout_factor, dropout_rows
from .launch import Drop, Pair, Run, cdiv, op
from .primitives import (
    INFINITY,
    add_part,
    add_weighted,
    dot,
    held,
    held_part,
    held_products,
    load_part,
    lookup,
    only_if,
    owners_of,
    part_columns,
    span,
    store_part,
    token_count,
    zero_parts,
    zeros,
)
from .tiles import ROWS, across, with_room


@triton.jit
def _sequence_bounds(offsets_ptr, sequences, rows, count):
    """Where each token's sequence starts and ends: inside the tokens, whatever the offsets say."""
    owners = owners_of(offsets_ptr, sequences, rows)
    first = tl.minimum(tl.maximum(lookup(offsets_ptr, owners), 0), rows)
    end = tl.minimum(lookup(offsets_ptr + 1, owners), count)
    return tl.where(rows >= 0, first, count), end


@triton.jit
def _oldest_keys(first, queries, most_keys):
    return tl.maximum(first, queries - most_keys + 1)


@triton.jit
def _factor(bits, head, key_index, bias, threshold, scale):
    """Dropout, from which a key that stands for many is exempt."""
    return tl.where(bias > 0, 1.0, dropout_factor(bits, head * HEAD_STRIDE + key_index, threshold, scale))


@triton.jit
def _logits(products, bias, visible, logit_scale):
    return tl.where(visible, products * logit_scale + bias, -INFINITY)


@triton.jit
def _finite(top):
    """What to subtract before exp: a row that has seen no key yet must not give inf - inf."""
    return tl.where(top == -INFINITY, 0.0, top)


@triton.jit
def _harmless(values, isolates):
    """Fit to be multiplied by another sequence's zero. Its own sequence's scores still carry the fault."""
    if isolates:
        wide = values.to(tl.float32)
        values = tl.where(tl.abs(wide) < INFINITY, wide, 0.0).to(values.dtype)
    return values


@triton.jit
def _own_tokens(count_ptr, tokens, TILE: tl.constexpr):
    """Where this program's tokens begin and end, and how many there are in all."""
    begin = tl.program_id(0) * TILE.rows
    count = token_count(count_ptr, tokens)
    return begin, tl.minimum(begin + TILE.rows, count), count


@triton.jit
def _next_part(sums, rows, last, begin, end, stop, isolates, TILE: tl.constexpr):
    """The `rows` (begin..end) whose sums stand, all or none, and which tokens before `stop` to take next."""
    first_end = tl.maximum(tl.min(tl.where(rows >= 0, last, end)), begin + 1)
    faults = begin * 0
    for part in tl.static_range(tl.constexpr(TILE.parts)):
        faults += tl.max((sums[part] != sums[part]).to(tl.int32))
    stand = (first_end >= end) | (faults * isolates == 0)
    return only_if(stand, rows), tl.where(stand, end, begin), tl.where(stand, stop, first_end)


@triton.jit
def attention_kernel(
    count_ptr, tokens, q_ptr, k_ptr, v_ptr, out_ptr, lse_ptr, mass_ptr,
    key_ptr, row_ids_ptr, offsets_ptr, bias_ptr, sequences, has_bias, folded, isolates, width, head_width,
    logit_scale, most_keys, site, threshold, scale, TILE: tl.constexpr,
):  # fmt: skip
    begin, stop, count = _own_tokens(count_ptr, tokens, TILE)
    head = tl.program_id(1)
    shift = head * head_width
    v_ptr = k_ptr if folded else v_ptr  # so that the compiler sees one load
    end = stop
    while begin < stop:
        rows = span(begin, end, TILE.rows)
        first, last = _sequence_bounds(offsets_ptr, sequences, rows, count)
        bits = dropout_rows(key_ptr, row_ids_ptr, rows, site, threshold)
        q = held(q_ptr + shift, rows, width, head_width, TILE)
        top = tl.full((TILE.rows,), -INFINITY, tl.float32)
        weight = tl.full((TILE.rows,), 0.0, tl.float32)
        mass = tl.full((TILE.rows,), 0.0, tl.float32)
        total = zero_parts(TILE)
        oldest = _oldest_keys(first, rows, most_keys)
        for start in range(tl.min(oldest), end, TILE.others):
            keys = span(start, end, TILE.others)
            bias = lookup(bias_ptr, only_if(has_bias != 0, keys))[None, :]
            visible = (keys[None, :] >= oldest[:, None]) & (keys[None, :] <= rows[:, None])
            products = held_products(q, rows, k_ptr + shift, keys, width, head_width, TILE)
            logits = _logits(products, bias, visible, logit_scale)
            new_top = tl.maximum(top, tl.max(logits, 1))
            fade = tl.exp(top - _finite(new_top))
            probs = tl.exp(logits - _finite(new_top)[:, None])
            top = new_top
            weight = weight * fade + tl.sum(probs, 1)
            if threshold > 0:
                probs *= _factor(bits[:, None], head, keys[None, :] - first[:, None], bias, threshold, scale)
            if folded:
                mass = mass * fade + tl.sum(probs, 1)
            total = add_weighted(total, fade[:, None], probs, v_ptr + shift, keys, width, head_width, TILE)
        done, begin, end = _next_part(total, rows, last, begin, end, stop, isolates, TILE)
        for part in tl.static_range(tl.constexpr(TILE.parts)):
            out = total[part] / weight[:, None]
            store_part(out_ptr + shift, done, width, part_columns(part, TILE), head_width, out)
        tl.store(
            lse_ptr + done.to(tl.int64) * tl.num_programs(1) + head, top + tl.log(weight), mask=done >= 0
        )
        tl.store(mass_ptr + done, mass / weight, mask=(done >= 0) & (folded != 0))


@triton.jit
def attention_backward_kernel(
    count_ptr, tokens, q_ptr, k_ptr, v_ptr, out_ptr, lse_ptr, mass_ptr, dy_ptr, d_mass_ptr, dq_ptr, dk_ptr,
    dv_ptr, key_ptr, row_ids_ptr, offsets_ptr, bias_ptr, sequences, has_bias, folded, isolates, width,
    head_width, logit_scale, most_keys, site, threshold, scale, TILE: tl.constexpr,
):  # fmt: skip
    """One pass over a tile's keys, whose gradients are added in float32. Folded, all of them go to `dv`."""
    begin, end, count = _own_tokens(count_ptr, tokens, TILE)
    if begin >= end:
        return
    head = tl.program_id(1)
    shift = head * head_width
    v_ptr = k_ptr if folded else v_ptr
    rows = span(begin, end, TILE.rows)
    first, _ = _sequence_bounds(offsets_ptr, sequences, rows, count)
    oldest = _oldest_keys(first, rows, most_keys)
    bits = dropout_rows(key_ptr, row_ids_ptr, rows, site, threshold)
    lse = lookup(lse_ptr + head, rows.to(tl.int64) * tl.num_programs(1))[:, None]
    q = held(q_ptr + shift, rows, width, head_width, TILE)
    dy = held(dy_ptr + shift, rows, width, head_width, TILE)
    d_mass = lookup(d_mass_ptr, only_if(folded != 0, rows))
    expected = d_mass * lookup(mass_ptr, only_if(folded != 0, rows))
    for part in tl.static_range(tl.constexpr(TILE.parts)):
        out = load_part(out_ptr + shift, rows, width, part_columns(part, TILE), head_width).to(tl.float32)
        expected += tl.sum(out * held_part(dy, rows, width, head_width, part, TILE).to(tl.float32), 1)
    # A lone key's logit has no gradient, though its two terms would cancel only to rounding.
    rivalled = tl.where(oldest < rows, 1.0, 0.0)[:, None]
    dq = zero_parts(TILE)
    for start in range(tl.min(oldest), end, TILE.others):
        keys = span(start, end, TILE.others)
        bias = lookup(bias_ptr, only_if(has_bias != 0, keys))[None, :]
        visible = (keys[None, :] >= oldest[:, None]) & (keys[None, :] <= rows[:, None])
        # Recomputed from the log-sum-exp: cheaper than reading a stored matrix back.
        products = held_products(q, rows, k_ptr + shift, keys, width, head_width, TILE)
        probs = tl.exp(products * logit_scale + bias - lse)
        kept = probs
        if threshold > 0:
            kept *= _factor(bits[:, None], head, keys[None, :] - first[:, None], bias, threshold, scale)
        d_kept = held_products(dy, rows, v_ptr + shift, keys, width, head_width, TILE) + d_mass[:, None]
        d_logits = tl.where(visible, (kept * d_kept - probs * expected[:, None]) * rivalled, 0.0)
        d_logits = d_logits.to(q_ptr.dtype.element_ty)
        weights = tl.where(visible, kept, 0.0).to(q_ptr.dtype.element_ty)
        summed = ()
        for part in tl.static_range(tl.constexpr(TILE.parts)):
            columns = part_columns(part, TILE)
            k = _harmless(load_part(k_ptr + shift, keys, width, columns, head_width), isolates)
            summed += (dot(d_logits, k, dq[part], TILE),)
            queries = _harmless(held_part(q, rows, width, head_width, part, TILE), isolates)
            nothing = tl.full((TILE.others, TILE.columns), 0.0, tl.float32)
            dk = dot(tl.trans(d_logits), queries, nothing, TILE) * logit_scale
            if folded == 0:
                add_part(dk_ptr + shift, keys, width, columns, head_width, dk)
            upstream = _harmless(held_part(dy, rows, width, head_width, part, TILE), isolates)
            dv = dot(tl.trans(weights), upstream, tl.where(folded != 0, dk, nothing), TILE)
            add_part(dv_ptr + shift, keys, width, columns, head_width, dv)
        dq = summed
    for part in tl.static_range(tl.constexpr(TILE.parts)):
        store_part(dq_ptr + shift, rows, width, part_columns(part, TILE), head_width, dq[part] * logit_scale)


@triton.jit
def last_query_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, offsets_ptr, bias_ptr, has_bias, tokens, width, head_width, logit_scale,
    most_keys, TILE: tl.constexpr,
):  # fmt: skip
    sequence = tl.program_id(0) + tl.arange(0, 1)
    shift = tl.program_id(1) * head_width
    columns = tl.program_id(2) * TILE.columns + tl.arange(0, TILE.columns)
    begin = tl.maximum(tl.load(offsets_ptr + tl.program_id(0)), 0)
    end = tl.minimum(tl.load(offsets_ptr + tl.program_id(0) + 1), tokens)
    begin = tl.maximum(begin, tl.maximum(end, 0) - most_keys)
    top = tl.full((), -INFINITY, tl.float32)
    weight = tl.full((), 0.0, tl.float32)
    total = zeros(TILE)
    for start in range(begin, end, TILE.rows):
        keys = span(start, end, TILE.rows)
        products = zeros(TILE)
        for column in range(0, head_width, TILE.columns):
            terms = column + tl.arange(0, TILE.columns)
            q = load_part(q_ptr + shift, sequence, width, terms, head_width).to(tl.float32)
            products += q * load_part(k_ptr + shift, keys, width, terms, head_width).to(tl.float32)
        bias = lookup(bias_ptr, only_if(has_bias != 0, keys))
        logits = _logits(tl.sum(products, 1), bias, keys >= 0, logit_scale)
        new_top = tl.maximum(top, tl.max(logits))
        fade = tl.exp(top - _finite(new_top))
        probs = tl.exp(logits - _finite(new_top))
        top = new_top
        weight = weight * fade + tl.sum(probs)
        v = load_part(v_ptr + shift, keys, width, columns, head_width).to(tl.float32)
        total = total * fade + probs[:, None] * v
    out = tl.sum(total, 0)[None, :] / tl.where(begin < end, weight, 1.0)
    store_part(out_ptr + shift, sequence, width, columns, head_width, out)


class Attention:
    """q, k and v are [T, width], with their heads side by side from the left.

    `masses` are for a folded head: where each token's mass goes, and where its gradient will be.
    """

    def __init__(
        self,
        run: Run,
        heads: int,
        most_keys: int,
        offsets: Tensor,
        key_bias: Tensor | None,
        drop: Drop,
        masses: Pair | None = None,
        isolates: bool = True,
    ) -> None:
        self.run, self.heads, self.most_keys, self.drop = run, heads, most_keys, drop
        self.folded, (self.mass, self.d_mass) = masses is not None, run.pair(masses)
        flags = (key_bias is not None, self.folded, isolates)
        self.sequences = (offsets, run.optional(key_bias), len(offsets) - 1, *flags)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        run = self.run
        self.tensors = [q, k, v, run.like(q), run.new(run.tokens, self.heads, dtype=torch.float32)]
        self._launch(attention_kernel, self.mass)
        return self.tensors[3]

    def backward(self, dy: Tensor) -> list[Tensor]:
        """The gradients of q, k and v. Folded, the last two are one, in float32."""
        run, dq = self.run, self.run.like(dy)
        sums = [token_sums(run, dy.shape[1]) for _ in range(1 if self.folded else 2)]
        self._launch(attention_backward_kernel, self.mass, dy, self.d_mass, dq, sums[0], sums[-1])
        return [dq, *(sums if self.folded else [lowered(run, each) for each in sums])]

    def _launch(self, kernel: object, *tensors: Tensor) -> None:
        run, width, head_dim = self.run, self.tensors[0].shape[1], self.run.dim // self.heads
        # A single head takes in the zero columns too, which keeps its loads wide.
        head_width = width if self.heads == 1 else head_dim
        tile = across(run.tile("attention", width, head_width), head_width)
        tile = with_room(tile, tile.parts * tile.columns)
        run.launch(
            kernel, (cdiv(run.tokens, tile.rows), self.heads), *run.extent, *self.tensors, *tensors,
            *run.counters, *self.sequences, width, head_width, head_dim**-0.5, self.most_keys, *self.drop,
            TILE=tile,
        )  # fmt: skip


def _layer(q, offsets, key_bias, row_ids, key, *, span, rate, site):
    run = Run(q, len(q), q.shape[1] * q.shape[2], row_ids, key)
    return Attention(run, q.shape[1], span, offsets, key_bias, Drop.at(site, rate))


@op
def attention_forward(q, k, v, *tensors, **options):
    layer = _layer(q, *tensors, **options)
    return [layer.forward(q.flatten(1), k.flatten(1), v.flatten(1)).view(q.shape), layer.tensors[4]]


@op
def attention_backward(upstream, saved, q, k, v, *tensors, **options):
    layer = _layer(q, *tensors, **options)
    layer.tensors = [tensor.flatten(1) for tensor in (q, k, v, *saved)]
    return [gradient.view(q.shape) for gradient in layer.backward(upstream[0].flatten(1))]


@op
def last_query_attention(q, k, v, offsets, key_bias, most_keys):
    sequences, heads, head_dim = q.shape
    run = Run(q, len(k), heads * head_dim)
    out = run.like(q)
    run.launch(
        last_query_kernel, (sequences, heads, cdiv(head_dim, ROWS.columns)), q, k, v, out, offsets,
        run.optional(key_bias), int(key_bias is not None), len(k), run.dim, head_dim, head_dim**-0.5,
        most_keys, TILE=ROWS,
    )  # fmt: skip
    return out
