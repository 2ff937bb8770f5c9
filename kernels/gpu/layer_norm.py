# mypy: allow-untyped-defs
"""Layer norm, alone and as a stage of other kernels."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import Pair, Run, op, sums_for, typed_like
from .primitives import add_column_sums, load, store, vector, zeros


@triton.jit
def _centred(x_ptr, rows, columns, width, dim, mean):
    return tl.where((columns < dim)[None, :], load(x_ptr, rows, columns, width) - mean, 0.0)


@triton.jit
def statistics(x_ptr, rows, width, dim, eps, TILE: tl.constexpr):
    """Each row's mean and reciprocal deviation, as [rows, 1]. Two passes: one would cancel digits."""
    total = zeros(TILE)
    for start in range(0, width, TILE.columns):
        total += load(x_ptr, rows, start + tl.arange(0, TILE.columns), width)
    mean = tl.sum(total, 1)[:, None] / dim
    total = zeros(TILE)
    for start in range(0, width, TILE.columns):
        centred = _centred(x_ptr, rows, start + tl.arange(0, TILE.columns), width, dim, mean)
        total += centred * centred
    return mean, 1 / tl.sqrt_rn(tl.sum(total, 1)[:, None] / dim + eps)


@triton.jit
def normed_tile(x_ptr, weight_ptr, bias_ptr, rows, columns, width, dim, mean, rstd):
    unit = _centred(x_ptr, rows, columns, width, dim, mean) * rstd
    return unit * vector(weight_ptr, columns, width) + vector(bias_ptr, columns, width)


@triton.jit
def norm_stage(x_ptr, weight_ptr, bias_ptr, y_ptr, rows, width, dim, eps, TILE: tl.constexpr):
    mean, rstd = statistics(x_ptr, rows, width, dim, eps, TILE)
    for start in range(0, width, TILE.columns):
        columns = start + tl.arange(0, TILE.columns)
        y = normed_tile(x_ptr, weight_ptr, bias_ptr, rows, columns, width, dim, mean, rstd)
        store(y_ptr, rows, columns, width, y)


@triton.jit
def norm_backward_stage(
    dy_ptr, x_ptr, weight_ptr, dx_ptr, d_weight_ptr, d_bias_ptr, bypass_ptr, bypass_rows,
    rows, width, dim, eps, TILE: tl.constexpr,
):  # fmt: skip
    """`bypass` is gradient that reaches x by another way; it is added where `bypass_rows` is not -1."""
    mean, rstd = statistics(x_ptr, rows, width, dim, eps, TILE)
    shift = tl.full((TILE.rows, 1), 0.0, tl.float32)
    stretch = tl.full((TILE.rows, 1), 0.0, tl.float32)
    for start in range(0, width, TILE.columns):
        columns = start + tl.arange(0, TILE.columns)
        dy = load(dy_ptr, rows, columns, width)
        unit = _centred(x_ptr, rows, columns, width, dim, mean) * rstd
        add_column_sums(d_weight_ptr, columns, width, dy * unit)
        add_column_sums(d_bias_ptr, columns, width, dy)
        d_unit = dy * vector(weight_ptr, columns, width)
        shift += tl.sum(d_unit, 1)[:, None]
        stretch += tl.sum(d_unit * unit, 1)[:, None]
    for start in range(0, width, TILE.columns):
        columns = start + tl.arange(0, TILE.columns)
        d_unit = load(dy_ptr, rows, columns, width) * vector(weight_ptr, columns, width)
        unit = _centred(x_ptr, rows, columns, width, dim, mean) * rstd
        dx = tl.where((columns < dim)[None, :], (d_unit - (shift + unit * stretch) / dim) * rstd, 0.0)
        store(dx_ptr, rows, columns, width, dx + load(bypass_ptr, bypass_rows, columns, width))


@triton.jit
def norm_kernel(rows, x_ptr, weight_ptr, bias_ptr, y_ptr, width, dim, eps, TILE: tl.constexpr):
    norm_stage(x_ptr, weight_ptr, bias_ptr, y_ptr, rows, width, dim, eps, TILE)


@triton.jit
def norm_backward_kernel(
    rows, dy_ptr, x_ptr, weight_ptr, dx_ptr, d_weight_ptr, d_bias_ptr,
    width, dim, eps, TILE: tl.constexpr,
):  # fmt: skip
    none = tl.full((TILE.rows,), -1, tl.int32)
    norm_backward_stage(
        dy_ptr, x_ptr, weight_ptr, dx_ptr, d_weight_ptr, d_bias_ptr, dy_ptr, none, rows, width, dim, eps, TILE
    )


def forward(run: Run, x: Tensor, norm: Pair, eps: float) -> Tensor:
    y = run.like(x)
    run.over_tokens(norm_kernel, run.tile("linear", x.shape[1]), x, *norm, y, x.shape[1], run.dim, eps)
    return y


def backward(run: Run, dy: Tensor, x: Tensor, norm: Pair, d_norm: Pair, eps: float) -> Tensor:
    dx = run.like(x)
    run.over_tokens(
        norm_backward_kernel,
        run.tile("linear", x.shape[1]),
        dy,
        x,
        norm[0],
        dx,
        *d_norm,
        x.shape[1],
        run.dim,
        eps,
    )
    return dx


@op
def layer_norm_forward(x, weight, bias, *, eps):
    return [forward(Run(x, *x.shape), x, (weight, bias), eps)]


@op
def layer_norm_backward(upstream, saved, x, weight, bias, *, eps):
    sums = sums_for(weight, bias)
    dx = backward(Run(x, *x.shape), upstream[0], x, (weight, bias), (sums[0], sums[1]), eps)
    return [dx, *typed_like(sums, weight, bias)]
