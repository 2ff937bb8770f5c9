# mypy: allow-untyped-defs
"""Causal attention on packed sequences, with an online softmax.

Tiles are cut from the run of all tokens, not from each sequence, so short histories share a tile. A tile
visits only the keys from the start of its first sequence up to its own end.

Another sequence's keys get a weight of zero, but zero times a NaN is a NaN. So a program whose sums hold one
drops them, and takes its first sequence alone before it tries the rest again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .counters import HEAD_STRIDE, dropout_factor, dropout_rows
from .launch import Drop, Run, cdiv, kernel, op
from .primitives import (
    INFINITY,
    dot,
    load_part,
    lookup,
    only_if,
    owners_of,
    row_products,
    span,
    store_part,
    token_count,
    zeros,
)


@triton.jit
def _sequence_bounds(offsets_ptr, sequences, rows, count):
    """Where each token's sequence starts and ends: inside the tokens, whatever the offsets say."""
    owners = owners_of(offsets_ptr, sequences, rows)
    first = tl.minimum(tl.maximum(lookup(offsets_ptr, owners), 0), rows)
    end = tl.minimum(lookup(offsets_ptr + 1, owners), count)
    return tl.where(rows >= 0, first, count), end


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
def _row_dots(a_ptr, b_ptr, rows, width, head_width, TILE: tl.constexpr):
    """Each row of a times the same row of b.

    By the arithmetic of the products that it is subtracted from, so that a lone key's terms cancel exactly.
    """
    products = row_products(a_ptr, rows, b_ptr, rows, width, head_width, TILE)
    return tl.sum(tl.where(rows[:, None] == rows[None, :], products, 0.0), 1)


@triton.jit
def _own_tokens(count_ptr, tokens, TILE: tl.constexpr):
    """Where this program's tokens begin and end, and how many there are in all."""
    begin = tl.program_id(0) * TILE.rows
    count = token_count(count_ptr, tokens)
    return begin, tl.minimum(begin + TILE.rows, count), count


@triton.jit
def _next_part(sums, rows, last, begin, end, stop):
    """The `rows` (begin..end) whose sums stand, all or none, and which tokens before `stop` to take next."""
    first_end = tl.maximum(tl.min(tl.where(rows >= 0, last, end)), begin + 1)
    stand = (first_end >= end) | (tl.max((sums != sums).to(tl.int32)) == 0)
    return only_if(stand, rows), tl.where(stand, end, begin), tl.where(stand, stop, first_end)


@kernel
def attention_kernel(
    count_ptr, tokens, q_ptr, k_ptr, v_ptr, out_ptr, lse_ptr,
    key_ptr, row_ids_ptr, offsets_ptr, bias_ptr, sequences, has_bias, width, head_width, logit_scale,
    site, threshold, scale, TILE: tl.constexpr,
):  # fmt: skip
    begin, stop, count = _own_tokens(count_ptr, tokens, TILE)
    head = tl.program_id(1)
    shift = head * head_width
    columns = tl.program_id(2) * TILE.columns + tl.arange(0, TILE.columns)
    end = stop
    while begin < stop:
        rows = span(begin, end, TILE.rows)
        first, last = _sequence_bounds(offsets_ptr, sequences, rows, count)
        bits = dropout_rows(key_ptr, row_ids_ptr, rows, site, threshold)
        top = tl.full((TILE.rows,), -INFINITY, tl.float32)
        weight = tl.full((TILE.rows,), 0.0, tl.float32)
        total = zeros(TILE)
        for start in range(tl.min(first), end, TILE.rows):
            keys = span(start, end, TILE.rows)
            bias = lookup(bias_ptr, only_if(has_bias != 0, keys))[None, :]
            visible = (keys[None, :] >= first[:, None]) & (keys[None, :] <= rows[:, None])
            products = row_products(q_ptr + shift, rows, k_ptr + shift, keys, width, head_width, TILE)
            logits = _logits(products, bias, visible, logit_scale)
            new_top = tl.maximum(top, tl.max(logits, 1))
            fade = tl.exp(top - _finite(new_top))
            probs = tl.exp(logits - _finite(new_top)[:, None])
            top = new_top
            weight = weight * fade + tl.sum(probs, 1)
            if threshold > 0:
                probs *= _factor(bits[:, None], head, keys[None, :] - first[:, None], bias, threshold, scale)
            v = load_part(v_ptr + shift, keys, width, columns, head_width)
            total = dot(probs.to(v.dtype), v, total * fade[:, None], TILE)
        done, begin, end = _next_part(total, rows, last, begin, end, stop)
        store_part(out_ptr + shift, done, width, columns, head_width, total / weight[:, None])
        places = done.to(tl.int64) * tl.num_programs(1) + head
        tl.store(lse_ptr + places, top + tl.log(weight), mask=(done >= 0) & (tl.program_id(2) == 0))


@kernel
def attention_backward_kernel(
    count_ptr, tokens, q_ptr, k_ptr, v_ptr, out_ptr, lse_ptr, dy_ptr, dq_ptr, dk_ptr, dv_ptr,
    key_ptr, row_ids_ptr, offsets_ptr, bias_ptr, sequences, has_bias, width, head_width, logit_scale,
    site, threshold, scale, TILE: tl.constexpr,
):  # fmt: skip
    """Half of the programs take their tokens as queries, half as keys, so that none needs atomics.

    Probabilities are recomputed from the log-sum-exp. The keys' half works on transposed tiles from the
    start, as transposing a product's result has been miscompiled.
    """
    begin, stop, count = _own_tokens(count_ptr, tokens, TILE)
    head, heads = tl.program_id(1), tl.num_programs(1)
    shift = head * head_width
    q_ptr, k_ptr, v_ptr = q_ptr + shift, k_ptr + shift, v_ptr + shift
    out_ptr, dy_ptr, lse_ptr = out_ptr + shift, dy_ptr + shift, lse_ptr + head
    columns = tl.program_id(2) // 2 * TILE.columns + tl.arange(0, TILE.columns)
    end = stop
    while begin < stop:
        own = span(begin, end, TILE.rows)
        first, last = _sequence_bounds(offsets_ptr, sequences, own, count)
        if tl.program_id(2) % 2 == 0:
            bits = dropout_rows(key_ptr, row_ids_ptr, own, site, threshold)
            lse = lookup(lse_ptr, own.to(tl.int64) * heads)
            expected = _row_dots(dy_ptr, out_ptr, own, width, head_width, TILE)
            dq = zeros(TILE)
            for start in range(tl.min(first), end, TILE.rows):
                keys = span(start, end, TILE.rows)
                bias = lookup(bias_ptr, only_if(has_bias != 0, keys))[None, :]
                visible = (keys[None, :] >= first[:, None]) & (keys[None, :] <= own[:, None])
                products = row_products(q_ptr, own, k_ptr, keys, width, head_width, TILE)
                probs = tl.exp(_logits(products, bias, visible, logit_scale) - lse[:, None])
                d_probs = row_products(dy_ptr, own, v_ptr, keys, width, head_width, TILE)
                if threshold > 0:
                    index = keys[None, :] - first[:, None]
                    d_probs *= _factor(bits[:, None], head, index, bias, threshold, scale)
                k = load_part(k_ptr, keys, width, columns, head_width)
                dq = dot((probs * (d_probs - expected[:, None])).to(k.dtype), k, dq, TILE)
            done, begin, end = _next_part(dq, own, last, begin, end, stop)
            store_part(dq_ptr + shift, done, width, columns, head_width, dq * logit_scale)
        else:
            own_bias = lookup(bias_ptr, only_if(has_bias != 0, own))[:, None]
            dk = zeros(TILE)
            dv = zeros(TILE)
            reach = tl.max(last)
            for start in range(begin, reach, TILE.rows):
                queries = span(start, reach, TILE.rows)
                lse = lookup(lse_ptr, queries.to(tl.int64) * heads)
                expected = _row_dots(dy_ptr, out_ptr, queries, width, head_width, TILE)
                visible = (own[:, None] >= 0) & (queries[None, :] >= own[:, None])
                visible &= queries[None, :] < last[:, None]
                products = row_products(k_ptr, own, q_ptr, queries, width, head_width, TILE)
                probs = tl.exp(_logits(products, own_bias, visible, logit_scale) - lse[None, :])
                factor = tl.full((TILE.rows, TILE.rows), 1.0, tl.float32)
                if threshold > 0:
                    bits = dropout_rows(key_ptr, row_ids_ptr, queries, site, threshold)
                    factor = _factor(bits[None, :], head, (own - first)[:, None], own_bias, threshold, scale)
                dy = load_part(dy_ptr, queries, width, columns, head_width)
                dv = dot((probs * factor).to(dy.dtype), dy, dv, TILE)
                d_probs = row_products(v_ptr, own, dy_ptr, queries, width, head_width, TILE) * factor
                q = load_part(q_ptr, queries, width, columns, head_width)
                dk = dot((probs * (d_probs - expected[None, :])).to(q.dtype), q, dk, TILE)
            done, begin, end = _next_part(dk + dv, own, last, begin, end, stop)
            store_part(dk_ptr + shift, done, width, columns, head_width, dk * logit_scale)
            store_part(dv_ptr + shift, done, width, columns, head_width, dv)


@kernel
def last_query_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, offsets_ptr, bias_ptr, has_bias, tokens, width, head_width, logit_scale,
    TILE: tl.constexpr,
):  # fmt: skip
    sequence = tl.program_id(0) + tl.arange(0, 1)
    shift = tl.program_id(1) * head_width
    columns = tl.program_id(2) * TILE.columns + tl.arange(0, TILE.columns)
    begin = tl.maximum(tl.load(offsets_ptr + tl.program_id(0)), 0)
    end = tl.minimum(tl.load(offsets_ptr + tl.program_id(0) + 1), tokens)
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
    """q, k and v are [T, width], with their heads side by side from the left."""

    def __init__(self, run: Run, heads: int, offsets: Tensor, key_bias: Tensor | None, drop: Drop) -> None:
        self.run, self.heads, self.drop = run, heads, drop
        self.sequences = (offsets, run.optional(key_bias), len(offsets) - 1, int(key_bias is not None))

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        run = self.run
        self.tensors = [q, k, v, run.like(q), run.new(run.tokens, self.heads, dtype=torch.float32)]
        self._launch(attention_kernel, self.tensors, halves=1)
        return self.tensors[3]

    def backward(self, dy: Tensor) -> list[Tensor]:
        gradients = [self.run.like(dy) for _ in "qkv"]
        self._launch(attention_backward_kernel, [*self.tensors, dy, *gradients], halves=2)
        return gradients

    def _launch(self, function: object, tensors: list[Tensor], halves: int) -> None:
        run, width, head_dim = self.run, tensors[0].shape[1], self.run.dim // self.heads
        # A single head takes in the zero columns too, which keeps its loads wide.
        head_width = width if self.heads == 1 else head_dim
        tile = run.tile("pairs", width, head_width)
        run.over_tokens(
            function, tile, *tensors, *run.counters, *self.sequences, width, head_width, head_dim**-0.5,
            *self.drop, grid=(self.heads, halves * cdiv(head_width, tile.columns)),
        )  # fmt: skip


def _layer(q, offsets, key_bias, row_ids, key, *, rate, site):
    run = Run(q, len(q), q.shape[1] * q.shape[2], row_ids, key)
    return Attention(run, q.shape[1], offsets, key_bias, Drop.at(site, rate))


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
def last_query_attention(q, k, v, offsets, key_bias):
    sequences, heads, head_dim = q.shape
    run = Run(q, len(k), heads * head_dim)
    out, tile = run.like(q), run.tile("rows")
    run.launch(
        last_query_kernel, (sequences, heads, cdiv(head_dim, tile.columns)), q, k, v, out, offsets,
        run.optional(key_bias), int(key_bias is not None), len(k), run.dim, head_dim, head_dim**-0.5,
        TILE=tile,
    )  # fmt: skip
    return out
