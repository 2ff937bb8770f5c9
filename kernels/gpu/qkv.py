# mypy: allow-untyped-defs
"""The norm before attention and the three projections, or where they are folded, the queries' alone."""

import triton
import triton.language as tl
from torch import Tensor

from . import layer_norm
from .launch import Pair, Run, op, paired, sums_for, typed_like
from .layer_norm import norm_backward_stage, norm_stage
from .linear import Product, add_weight_gradients, linear, linear_backward
from .primitives import load, only_if, store


@triton.jit
def qkv_kernel(
    rows, x_ptr, norm_weight_ptr, norm_bias_ptr, normed_ptr, source_ptr, weight_ptr, bias_ptr,
    q_ptr, k_ptr, v_ptr, width, dim, has_norm, folded, eps, TILE: tl.constexpr,
):  # fmt: skip
    if has_norm:
        norm_stage(x_ptr, norm_weight_ptr, norm_bias_ptr, normed_ptr, rows, width, dim, eps, TILE)
        tl.debug_barrier()
    size = width * width
    for start in range(0, width, TILE.columns):
        columns = start + tl.arange(0, TILE.columns)
        q = linear(normed_ptr, rows, weight_ptr, bias_ptr, start, width, width, TILE)
        store(q_ptr, rows, columns, width, q)
        if folded == 0:
            k = linear(source_ptr, rows, weight_ptr + size, bias_ptr + width, start, width, width, TILE)
            store(k_ptr, rows, columns, width, k)
            v_bias_ptr = bias_ptr + 2 * width
            v = linear(source_ptr, rows, weight_ptr + 2 * size, v_bias_ptr, start, width, width, TILE)
            store(v_ptr, rows, columns, width, v)


@triton.jit
def qkv_backward_kernel(
    rows, dq_ptr, dk_ptr, dv_ptr, d_source_ptr, d_residual_ptr, x_ptr, norm_weight_ptr, weight_ptr,
    d_normed_ptr, bypass_ptr, dx_ptr, d_norm_weight_ptr, d_norm_bias_ptr,
    width, dim, has_norm, folded, eps, has_residual, paper, TILE: tl.constexpr,
):  # fmt: skip
    size = width * width
    for start in range(0, width, TILE.columns):
        columns = start + tl.arange(0, TILE.columns)
        if folded:
            d_source = load(d_source_ptr, rows, columns, width)
        else:
            d_source = linear_backward(dk_ptr, rows, weight_ptr + size, columns, width, width, TILE)
            d_source += linear_backward(dv_ptr, rows, weight_ptr + 2 * size, columns, width, width, TILE)
        # In the paper's wiring keys and values bypass the norm; in the others the residual does.
        store(bypass_ptr, only_if(paper != 0, rows), columns, width, d_source)
        d_normed = linear_backward(dq_ptr, rows, weight_ptr, columns, width, width, TILE)
        d_normed += tl.where(paper != 0, 0.0, d_source)
        joins_here = (has_residual != 0) & ((paper != 0) | (has_norm == 0))
        d_normed += load(d_residual_ptr, only_if(joins_here, rows), columns, width)
        store(d_normed_ptr, rows, columns, width, d_normed)
    if has_norm:
        tl.debug_barrier()
        norm_backward_stage(
            d_normed_ptr, x_ptr, norm_weight_ptr, dx_ptr, d_norm_weight_ptr, d_norm_bias_ptr,
            bypass_ptr, only_if((paper != 0) | (has_residual != 0), rows), rows, width, dim, eps, TILE,
        )  # fmt: skip


class Qkv:
    """A square `projection` is a folded one: then keys and values are the input itself."""

    def __init__(self, run: Run, norm: Pair | None, projection: Pair, wiring: str, eps: float) -> None:
        self.run, self.projection, self.paper = run, projection, wiring == "paper"
        self.norm = None if wiring == "post" else norm
        self.folded = projection[0].shape[0] == projection[0].shape[1]
        self.options = (run.dim, self.norm is not None, self.folded, eps)

    def forward(self, x: Tensor) -> list[Tensor]:
        """q, k, v and the residual."""
        run = self.run
        self.x, self.normed = x, x if self.norm is None else run.like(x)
        outputs = [self._source if self.folded and name != "q" else run.like(x) for name in "qkv"]
        run.over_tokens(
            qkv_kernel, run.tile("linear", x.shape[1]), x, *run.pair(self.norm), self.normed, self._source,
            *self.projection, *outputs, x.shape[1], *self.options,
        )  # fmt: skip
        return [*outputs, self.normed if self.paper else x]

    def backward(
        self, d_outputs: list[Tensor], d_residual: Tensor | None, d_norm: Pair | None, d_projection: Pair
    ) -> tuple[Tensor, list[Product]]:
        """Folded, `d_outputs` are the queries' gradient, and the keys' and values' together in float32."""
        run, x = self.run, self.x
        dx = run.like(x)
        d_normed = dx if self.norm is None else run.like(x)
        residual = run.optional(d_residual, run.dtype)
        given = [d_outputs[0]] * 3 + d_outputs[1:] if self.folded else [*d_outputs, run.optional(None)]
        run.over_tokens(
            qkv_backward_kernel, run.tile("linear", x.shape[1]), *given, residual, x,
            run.pair(self.norm)[0], self.projection[0], d_normed, run.like(x) if self.paper else residual, dx,
            *run.pair(d_norm), x.shape[1], *self.options, d_residual is not None, self.paper,
        )  # fmt: skip
        if self.folded:
            return dx, [(d_outputs[0], self.normed, d_projection)]
        sums = zip(d_projection[0].chunk(3), d_projection[1].chunk(3), strict=True)
        return dx, list(zip(d_outputs, (self.normed, self._source, self._source), sums, strict=True))

    @property
    def _source(self) -> Tensor:
        return self.x if self.paper else self.normed


@op
def qkv_forward(x, norm_weight, norm_bias, weight, bias, *, wiring, eps):
    outputs = Qkv(Run(x, *x.shape), paired(norm_weight, norm_bias), (weight, bias), wiring, eps).forward(x)
    return outputs if wiring == "paper" else outputs[:3]


@op
def qkv_backward(upstream, saved, x, *parameters, wiring, eps):
    run, norm, sums = Run(x, *x.shape), paired(*parameters[:2]), sums_for(*parameters)
    layer = Qkv(run, norm, (parameters[2], parameters[3]), wiring, eps)
    layer.x, layer.normed = x, x if norm is None else layer_norm.forward(run, x, norm, eps)
    d_residual = upstream[3] if wiring == "paper" else None
    dx, products = layer.backward([*upstream[:3]], d_residual, paired(*sums[:2]), (sums[2], sums[3]))
    add_weight_gradients(run, products)
    return [dx, *typed_like(sums, *parameters)]
