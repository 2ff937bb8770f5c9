# mypy: allow-untyped-defs
"""Small kernels that only move numbers, and that share launches with others."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Run, cdiv
from .primitives import load, lookup, only_if, span, store, zeros

_SIZE = tl.constexpr(1024)


@triton.jit
def select_kernel(program, table_ptr, cursor_ptr, row_ptr, table_rows, size):
    cursor = tl.load(cursor_ptr)
    index = only_if(cursor < table_rows, span(program * _SIZE, size, _SIZE))
    tl.store(row_ptr + index, lookup(table_ptr + cursor * size, index), mask=index >= 0)


@triton.jit
def round_kernel(program, x_ptr, y_ptr, width):
    index = program * _SIZE + tl.arange(0, _SIZE)
    values = tl.load(x_ptr + index, mask=index < width, other=0.0)
    tl.store(y_ptr + index, values.to(y_ptr.dtype.element_ty), mask=index < width)


@triton.jit
def clear_kernel(rows, x_ptr, width, TILE: tl.constexpr):
    for start in range(0, width, TILE.columns):
        store(x_ptr, rows, start + tl.arange(0, TILE.columns), width, zeros(TILE))


@triton.jit
def lower_kernel(rows, x_ptr, y_ptr, width, TILE: tl.constexpr):
    for start in range(0, width, TILE.columns):
        columns = start + tl.arange(0, TILE.columns)
        store(y_ptr, rows, columns, width, load(x_ptr, rows, columns, width))


def select(run: Run, table: Tensor, cursor: Tensor, row: Tensor) -> None:
    """Copies the row of `table` that the device's `cursor` names."""
    run.beside(select_kernel, cdiv(table.shape[1], _SIZE.value), table, cursor, row, *table.shape)


def rounded(run: Run, flat: Tensor) -> Tensor:
    """In the activations' type: once for a step, as every tile of tokens reads all weights."""
    if flat.dtype == run.dtype:
        return flat
    out = run.like(flat)
    run.beside(round_kernel, cdiv(len(flat), _SIZE.value), flat, out, len(flat))
    return out


def token_sums(run: Run, width: int) -> Tensor:
    """Float32 zeros for each token."""
    sums = run.new(run.tokens, width, dtype=torch.float32)
    run.over_tokens(clear_kernel, run.tile("linear", width), sums, width)
    return sums


def lowered(run: Run, sums: Tensor) -> Tensor:
    """`token_sums` in the activations' type."""
    if sums.dtype == run.dtype:
        return sums
    out = run.like(sums)
    run.over_tokens(lower_kernel, run.tile("linear", sums.shape[1]), sums, out, sums.shape[1])
    return out
