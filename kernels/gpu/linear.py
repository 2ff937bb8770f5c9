# mypy: allow-untyped-defs
"""A linear layer's three products. Weights are [outputs, inputs], and are rounded to the activations' type.

A kernel chains stages on its own tile of tokens, and hands each result on through the cache, behind a
barrier. So registers hold one tile however wide the model is, and backward finds its operands stored.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Pair, Run, cdiv
from .primitives import add, aligned, dot, load_part, row_products, span, token_count, vector, zeros
from .tiles import TOKENS_PER_SUM

_TOKENS_PER_SUM = tl.constexpr(TOKENS_PER_SUM)
JOB_FIELDS = tl.constexpr(9)


@triton.jit
def linear(x_ptr, rows, weight_ptr, bias_ptr, start, in_width, out_width, TILE: tl.constexpr):
    """The tile of outputs that begins at column `start`."""
    outputs = span(start, out_width, TILE.columns)
    product = row_products(x_ptr, rows, weight_ptr, outputs, in_width, in_width, TILE)
    return product + vector(bias_ptr, start + tl.arange(0, TILE.columns), out_width)


@triton.jit
def linear_backward(dy_ptr, rows, weight_ptr, columns, in_width, out_width, TILE: tl.constexpr):
    """The gradient of the inputs `columns`."""
    total = zeros(TILE)
    for start in range(0, out_width, TILE.depth):
        dy = load_part(dy_ptr, rows, out_width, start + tl.arange(0, TILE.depth), out_width)
        weight = load_part(weight_ptr, span(start, out_width, TILE.depth), in_width, columns, in_width)
        total = dot(dy, weight.to(dy.dtype), total, TILE)
    return total


@triton.jit
def _weight_gradient(
    dy_ptr, x_ptr, d_weight_ptr, d_bias_ptr, in_width, out_width, piece, first, count, TILE: tl.constexpr
):
    """Adds what the tokens from `first` give to one tile of a weight's gradient."""
    across = tl.cdiv(in_width, TILE.columns)
    outputs = piece // across * TILE.rows + tl.arange(0, TILE.rows)
    inputs = piece % across * TILE.columns + tl.arange(0, TILE.columns)
    end = tl.minimum(first + _TOKENS_PER_SUM, count)
    total = zeros(TILE)
    column_sums = tl.full((TILE.depth, TILE.rows), 0.0, tl.float32)
    for start in range(first, end, TILE.depth):
        rows = span(start, end, TILE.depth)
        dy = load_part(dy_ptr, rows, out_width, outputs, out_width)
        total = dot(tl.trans(dy), load_part(x_ptr, rows, in_width, inputs, in_width), total, TILE)
        column_sums += dy.to(tl.float32)
    if first < count:
        add(d_weight_ptr, tl.where(outputs < out_width, outputs, -1), inputs, in_width, total)
        mine = (outputs < out_width) & (piece % across == 0)
        tl.atomic_add(d_bias_ptr + outputs, tl.sum(column_sums, 0), mask=mine, sem="relaxed")


@triton.jit
def weight_gradient_kernel(
    tokens, dy_ptr, x_ptr, d_weight_ptr, d_bias_ptr, in_width, out_width, pieces, TILE: tl.constexpr
):
    piece, first = tl.program_id(0) % pieces, tl.program_id(0) // pieces * _TOKENS_PER_SUM
    _weight_gradient(dy_ptr, x_ptr, d_weight_ptr, d_bias_ptr, in_width, out_width, piece, first, tokens, TILE)


@triton.jit
def all_weight_gradients_kernel(
    count_ptr, tokens, activations_ptr, gradients_ptr, folded_ptr, jobs_ptr, jobs, TILE: tl.constexpr
):
    """Every linear layer of a step in one launch. A job is a row of `_job_rows`."""
    job_ptr = jobs_ptr + tl.program_id(0) % jobs * JOB_FIELDS
    _weight_gradient(
        activations_ptr + aligned(job_ptr),
        activations_ptr + aligned(job_ptr + 1),
        (folded_ptr if tl.load(job_ptr + 6) != 0 else gradients_ptr) + aligned(job_ptr + 2),
        (folded_ptr if tl.load(job_ptr + 7) != 0 else gradients_ptr) + aligned(job_ptr + 3),
        aligned(job_ptr + 4).to(tl.int32),
        aligned(job_ptr + 5).to(tl.int32),
        tl.load(job_ptr + 8).to(tl.int32),
        tl.program_id(0) // jobs * _TOKENS_PER_SUM,
        token_count(count_ptr, tokens),
        TILE,
    )


# A layer's output gradient, its input, and where its parameters' gradients are summed.
Product = tuple[Tensor, Tensor, Pair]


def _pieces(run: Run, dy: Tensor, x: Tensor) -> int:
    tile = run.tile("weight_gradient")
    return cdiv(dy.shape[1], tile.rows) * cdiv(x.shape[1], tile.columns)


def add_weight_gradients(run: Run, products: list[Product]) -> None:
    """One launch for each, on tensors that lie anywhere."""
    for dy, x, sums in products:
        pieces = _pieces(run, dy, x)
        grid = (pieces * cdiv(run.tokens, TOKENS_PER_SUM),)
        sizes = (x.shape[1], dy.shape[1], pieces)
        run.launch(
            weight_gradient_kernel, grid, run.tokens, dy, x, *sums, *sizes, TILE=run.tile("weight_gradient")
        )


def _job_rows(run: Run, products: list[Product], gradients: Tensor) -> list[list[int]]:
    rows = []
    for dy, x, sums in products:
        fields = [int(tensor.storage_offset()) for tensor in (dy, x, *sums)] + [x.shape[1], dy.shape[1]]
        assert not any(field % 16 for field in fields)
        folded = [int(each.untyped_storage() is not gradients.untyped_storage()) for each in sums]
        rows += [[*(field // 16 for field in fields), *folded, piece] for piece in range(_pieces(run, dy, x))]
    return rows


def add_all_weight_gradients(run: Run, products: list[Product], memory: Tensor, gradients: Tensor) -> None:
    """Activations are views of `memory`. So are folded layers' sums, and the others are of `gradients`."""
    jobs = torch.tensor(_job_rows(run, products, gradients), dtype=torch.int64, device=run.device)
    run.launch(
        all_weight_gradients_kernel, (len(jobs) * cdiv(run.tokens, TOKENS_PER_SUM),), *run.extent,
        memory.view(run.dtype), gradients, memory.view(torch.float32), jobs, len(jobs),
        TILE=run.tile("weight_gradient"),
    )  # fmt: skip
