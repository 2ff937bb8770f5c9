# mypy: allow-untyped-defs
"""A block's feed-forward half in one kernel: norm, both layers, activation, both dropouts and residual."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .counters import dropout_rows, dropped
from .launch import Drop, Pair, Run, op, sums_for, typed_like
from .layer_norm import norm_backward_stage, norm_stage
from .linear import Product, add_weight_gradients, linear, linear_backward
from .primitives import clear_pads, load, only_if, store, zeros


@triton.jit
def _gelu(x):
    """The value and the slope."""
    below = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    return x * below, below + x * tl.exp(-0.5 * x * x) * 0.3989422804014327


@triton.jit
def ffn_kernel(
    rows, key_ptr, row_ids_ptr, items_ptr, x_ptr, norm_weight_ptr, norm_bias_ptr,
    up_ptr, up_bias_ptr, down_ptr, down_bias_ptr, normed_ptr, hidden_ptr, slope_ptr, residual_ptr,
    summed_ptr, out_ptr, keeps_slope, width, hidden_width, dim, post, gelu, has_residual, zero_pads, eps,
    inner_site, inner_threshold, inner_scale, outer_site, outer_threshold, outer_scale, TILE: tl.constexpr,
):  # fmt: skip
    if post == 0:
        norm_stage(x_ptr, norm_weight_ptr, norm_bias_ptr, normed_ptr, rows, width, dim, eps, TILE)
        tl.debug_barrier()
    bits = dropout_rows(key_ptr, row_ids_ptr, rows, inner_site, inner_threshold)
    for start in range(0, hidden_width, TILE.columns):
        columns = start + tl.arange(0, TILE.columns)
        hidden = linear(normed_ptr, rows, up_ptr, up_bias_ptr, start, width, hidden_width, TILE)
        factor = dropped(zeros(TILE) + 1, bits, columns, inner_threshold, inner_scale)
        if gelu:
            hidden, slope = _gelu(hidden)
            store(slope_ptr, only_if(keeps_slope != 0, rows), columns, hidden_width, slope * factor)
        else:
            hidden = tl.where(hidden < 0, 0.0, hidden)  # unlike a maximum, this keeps a NaN
        store(hidden_ptr, rows, columns, hidden_width, hidden * factor)
    tl.debug_barrier()
    bits = dropout_rows(key_ptr, row_ids_ptr, rows, outer_site, outer_threshold)
    for start in range(0, width, TILE.columns):
        columns = start + tl.arange(0, TILE.columns)
        y = linear(hidden_ptr, rows, down_ptr, down_bias_ptr, start, hidden_width, width, TILE)
        y = dropped(y, bits, columns, outer_threshold, outer_scale)
        y += load(residual_ptr, only_if(has_residual != 0, rows), columns, width)
        store(summed_ptr, rows, columns, width, y)
    if post:
        tl.debug_barrier()
        norm_stage(summed_ptr, norm_weight_ptr, norm_bias_ptr, out_ptr, rows, width, dim, eps, TILE)
    if zero_pads:
        clear_pads(out_ptr, items_ptr, rows, width, TILE)


@triton.jit
def ffn_backward_kernel(
    rows, key_ptr, row_ids_ptr, items_ptr, dy_ptr, x_ptr, norm_weight_ptr, up_ptr, down_ptr,
    slope_ptr, summed_ptr, d_summed_ptr, d_down_ptr, d_up_ptr, d_normed_ptr, dx_ptr,
    d_norm_weight_ptr, d_norm_bias_ptr, pre, width, hidden_width, dim, post, gelu, has_residual, zero_pads,
    eps, inner_scale, outer_site, outer_threshold, outer_scale, TILE: tl.constexpr,
):  # fmt: skip
    if zero_pads:
        clear_pads(dy_ptr, items_ptr, rows, width, TILE)
    if post:
        norm_backward_stage(
            dy_ptr, summed_ptr, norm_weight_ptr, d_summed_ptr, d_norm_weight_ptr, d_norm_bias_ptr,
            dy_ptr, tl.full((TILE.rows,), -1, tl.int32), rows, width, dim, eps, TILE,
        )  # fmt: skip
        tl.debug_barrier()
    if outer_threshold > 0:
        bits = dropout_rows(key_ptr, row_ids_ptr, rows, outer_site, outer_threshold)
        for start in range(0, width, TILE.columns):
            columns = start + tl.arange(0, TILE.columns)
            d_summed = load(d_summed_ptr, rows, columns, width)
            store(
                d_down_ptr,
                rows,
                columns,
                width,
                dropped(d_summed, bits, columns, outer_threshold, outer_scale),
            )
        tl.debug_barrier()
    for start in range(0, hidden_width, TILE.columns):
        columns = start + tl.arange(0, TILE.columns)
        d_hidden = linear_backward(d_down_ptr, rows, down_ptr, columns, hidden_width, width, TILE)
        slope = load(slope_ptr, rows, columns, hidden_width)
        if gelu == 0:
            # `slope` is then the stored output, which is above zero just where the unit was on and kept.
            slope = tl.where(slope > 0, inner_scale, 0.0)
        store(d_up_ptr, rows, columns, hidden_width, d_hidden * slope)
    tl.debug_barrier()
    for start in range(0, width, TILE.columns):
        columns = start + tl.arange(0, TILE.columns)
        d_normed = linear_backward(d_up_ptr, rows, up_ptr, columns, width, hidden_width, TILE)
        d_normed += load(d_summed_ptr, only_if((has_residual != 0) & (pre == 0), rows), columns, width)
        store(d_normed_ptr, rows, columns, width, d_normed)
    if post == 0:
        tl.debug_barrier()
        norm_backward_stage(
            d_normed_ptr, x_ptr, norm_weight_ptr, dx_ptr, d_norm_weight_ptr, d_norm_bias_ptr,
            d_summed_ptr, only_if((has_residual != 0) & (pre != 0), rows), rows, width, dim, eps, TILE,
        )  # fmt: skip


class Layers(NamedTuple):
    """The parameters, or their gradients."""

    norm: Pair
    up: Pair
    down: Pair


class Form(NamedTuple):
    wiring: str
    activation: str
    residual: bool
    eps: float
    inner: Drop
    outer: Drop


class Ffn:
    """Given `items`, the output is zero for tokens whose item is 0."""

    def __init__(self, run: Run, layers: Layers, form: Form, items: Tensor | None = None) -> None:
        self.run, self.layers, self.form = run, layers, form
        self.post, self.gelu = form.wiring == "post", form.activation == "gelu"
        self.leading = (*run.counters, run.optional(items, torch.int32))
        hidden_width, width = layers.up[0].shape
        self.tile = run.tile("linear", width, hidden_width)
        flags = (self.post, self.gelu, form.residual, items is not None)
        self.options = (width, hidden_width, run.dim, *flags, form.eps)

    def forward(self, x: Tensor, for_backward: bool = True) -> Tensor:
        run, (norm, up, down), form = self.run, self.layers, self.form
        out, keeps_slope = run.like(x), self.gelu and for_backward
        self.x, self.hidden = x, run.new(run.tokens, len(up[0]))
        self.normed, self.summed = (x, run.like(x)) if self.post else (run.like(x), out)
        self.slope = run.like(self.hidden) if keeps_slope else self.hidden
        run.over_tokens(
            ffn_kernel, self.tile, *self.leading, x, *norm, *up, *down, self.normed, self.hidden, self.slope,
            x if form.wiring == "pre" else self.normed, self.summed, out,
            keeps_slope, *self.options, *form.inner, *form.outer,
        )  # fmt: skip
        return out

    def backward(self, dy: Tensor, sums: Layers) -> tuple[Tensor, list[Product]]:
        run, (norm, up, down), form = self.run, self.layers, self.form
        dx, d_up = run.like(dy), run.like(self.hidden)
        d_summed, d_normed = (run.like(dy), dx) if self.post else (dy, run.like(dy))
        d_down = run.like(dy) if form.outer.threshold else d_summed
        run.over_tokens(
            ffn_backward_kernel, self.tile, *self.leading, dy, self.x, norm[0], up[0], down[0], self.slope,
            self.summed, d_summed, d_down, d_up, d_normed, dx, *sums.norm,
            form.wiring == "pre", *self.options, form.inner.scale, *form.outer,
        )  # fmt: skip
        return dx, [(d_up, self.normed, sums.up), (d_down, self.hidden, sums.down)]


def _in_layers(tensors):
    return Layers(*zip(tensors[::2], tensors[1::2], strict=True))


def _layer(x, *tensors, wiring, activation, residual, eps, inner_rate, outer_rate, site):
    form = Form(wiring, activation, residual, eps, Drop.at(site, inner_rate), Drop.at(site + 1, outer_rate))
    return Ffn(Run(x, len(x), x.shape[1], *tensors[6:]), _in_layers(tensors[:6]), form)


@op
def ffn_forward(x, *tensors, **options):
    return [_layer(x, *tensors, **options).forward(x, for_backward=False)]


@op
def ffn_backward(upstream, saved, x, *tensors, **options):
    layer, sums = _layer(x, *tensors, **options), sums_for(*tensors[:6])
    layer.forward(x)
    dx, products = layer.backward(upstream[0], _in_layers(sums))
    add_weight_gradients(layer.run, products)
    return [dx, *typed_like(sums, *tensors[:6])]
