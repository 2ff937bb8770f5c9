# mypy: allow-untyped-defs
"""What follows attention: projection, dropout, residual and norm, each optional.

A folded projection also adds the values' bias, times the `mass` of the probabilities that dropout left.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .counters import dropout_rows, dropped
from .launch import Drop, Pair, Run, op, paired, sums_for, typed_like
from .layer_norm import norm_backward_stage, norm_stage
from .linear import Product, add_weight_gradients, linear, linear_backward
from .primitives import add_column_sums, load, lookup, only_if, store, vector


@triton.jit
def attention_out_kernel(
    rows, key_ptr, row_ids_ptr, x_ptr, residual_ptr, weight_ptr, bias_ptr,
    norm_weight_ptr, norm_bias_ptr, mass_ptr, value_bias_ptr, summed_ptr, out_ptr,
    has_residual, width, dim, has_projection, has_norm, folded, eps, site, threshold, scale,
    TILE: tl.constexpr,
):  # fmt: skip
    bits = dropout_rows(key_ptr, row_ids_ptr, rows, site, threshold)
    for start in range(0, width, TILE.columns):
        columns = start + tl.arange(0, TILE.columns)
        if has_projection:
            y = linear(x_ptr, rows, weight_ptr, bias_ptr, start, width, width, TILE)
        else:
            y = load(x_ptr, rows, columns, width)
        if folded:
            y += lookup(mass_ptr, rows)[:, None] * vector(value_bias_ptr, columns, width)
        y = dropped(y, bits, columns, threshold, scale)
        y += load(residual_ptr, only_if(has_residual != 0, rows), columns, width)
        store(summed_ptr, rows, columns, width, y)
    if has_norm:
        tl.debug_barrier()
        norm_stage(summed_ptr, norm_weight_ptr, norm_bias_ptr, out_ptr, rows, width, dim, eps, TILE)


@triton.jit
def attention_out_backward_kernel(
    rows, key_ptr, row_ids_ptr, dy_ptr, summed_ptr, weight_ptr, norm_weight_ptr,
    d_summed_ptr, d_projected_ptr, dx_ptr, d_norm_weight_ptr, d_norm_bias_ptr,
    mass_ptr, value_bias_ptr, d_mass_ptr, d_value_bias_ptr,
    width, dim, has_projection, has_norm, folded, eps, site, threshold, scale, TILE: tl.constexpr,
):  # fmt: skip
    if has_norm:
        norm_backward_stage(
            dy_ptr, summed_ptr, norm_weight_ptr, d_summed_ptr, d_norm_weight_ptr, d_norm_bias_ptr,
            dy_ptr, tl.full((TILE.rows,), -1, tl.int32), rows, width, dim, eps, TILE,
        )  # fmt: skip
        tl.debug_barrier()
    if threshold > 0:
        bits = dropout_rows(key_ptr, row_ids_ptr, rows, site, threshold)
        for start in range(0, width, TILE.columns):
            columns = start + tl.arange(0, TILE.columns)
            d_projected = dropped(load(d_summed_ptr, rows, columns, width), bits, columns, threshold, scale)
            store(d_projected_ptr, rows, columns, width, d_projected)
        tl.debug_barrier()
    if has_projection:
        for start in range(0, width, TILE.columns):
            columns = start + tl.arange(0, TILE.columns)
            dx = linear_backward(d_projected_ptr, rows, weight_ptr, columns, width, width, TILE)
            store(dx_ptr, rows, columns, width, dx)
    if folded:
        mass = lookup(mass_ptr, rows)[:, None]
        d_mass = tl.full((TILE.rows,), 0.0, tl.float32)
        for start in range(0, width, TILE.columns):
            columns = start + tl.arange(0, TILE.columns)
            d_projected = load(d_projected_ptr, rows, columns, width)
            d_mass += tl.sum(d_projected * vector(value_bias_ptr, columns, width), 1)
            add_column_sums(d_value_bias_ptr, columns, width, d_projected * mass)
        tl.store(d_mass_ptr + rows, d_mass, mask=rows >= 0)


class ValueBias(NamedTuple):
    """All float32."""

    mass: Tensor
    bias: Tensor
    d_mass: Tensor
    d_bias: Tensor


class AttentionOut:
    """Where a stage is absent, its output is its input's own buffer."""

    def __init__(
        self,
        run: Run,
        projection: Pair | None,
        norm: Pair | None,
        eps: float,
        drop: Drop,
        folded: ValueBias | None = None,
    ) -> None:
        self.run, self.projection, self.norm, self.drop = run, projection, norm, drop
        self.folded = folded or ValueBias(*[run.optional(None)] * 4)
        self.options = (run.dim, projection is not None, norm is not None, folded is not None, eps, *drop)

    def forward(self, x: Tensor, residual: Tensor | None) -> Tensor:
        run = self.run
        out = run.like(x)
        self.x, self.summed = x, out if self.norm is None else run.like(x)
        run.over_tokens(
            attention_out_kernel, run.tile("linear", x.shape[1]), *run.counters, x,
            run.optional(residual, run.dtype), *run.pair(self.projection), *run.pair(self.norm),
            *self.folded[:2], self.summed, out, residual is not None, x.shape[1], *self.options,
        )  # fmt: skip
        return out

    def backward(
        self, dy: Tensor, d_projection: Pair | None, d_norm: Pair | None
    ) -> tuple[Tensor, Tensor, list[Product]]:
        """The gradients of x and of the residual."""
        run = self.run
        summed, d_summed = (dy, dy) if self.norm is None else (self.summed, run.like(dy))
        d_projected = run.like(dy) if self.drop.threshold else d_summed
        dx = d_projected if self.projection is None else run.like(dy)
        if dx is not dy:
            run.over_tokens(
                attention_out_backward_kernel, run.tile("linear", dy.shape[1]), *run.counters, dy, summed,
                run.pair(self.projection)[0], run.pair(self.norm)[0], d_summed, d_projected, dx,
                *run.pair(d_norm), *self.folded, dy.shape[1], *self.options,
            )  # fmt: skip
        return dx, d_summed, [] if d_projection is None else [(d_projected, self.x, d_projection)]


def _layer(x, residual, weight, bias, norm_weight, norm_bias, row_ids, key, *, eps, rate, site):
    run = Run(x, len(x), x.shape[1], row_ids, key)
    return AttentionOut(run, paired(weight, bias), paired(norm_weight, norm_bias), eps, Drop.at(site, rate))


@op
def attention_out_forward(*tensors, **options):
    return [_layer(*tensors, **options).forward(tensors[0], tensors[1])]


@op
def attention_out_backward(upstream, saved, *tensors, **options):
    layer, (x, residual), parameters = _layer(*tensors, **options), tensors[:2], tensors[2:6]
    layer.x = x
    if layer.norm is not None:
        layer.forward(x, residual)
    dy, sums = upstream[0], sums_for(*parameters)
    dx, d_residual, products = layer.backward(dy, paired(*sums[:2]), paired(*sums[2:]))
    add_weight_gradients(layer.run, products)
    # Results must be tensors of their own.
    dx = dx.clone() if dx is d_residual else dx
    d_residual = None if residual is None else d_residual.clone() if d_residual is dy else d_residual
    return [dx, d_residual, *typed_like(sums, *parameters)]
