# mypy: allow-untyped-defs
"""With one head, keys and values need no projections of their own, which spares two of a block's six layers.

A softmax ignores what all of a query's logits share, so q . (Wk x + bk) may be (Wk^T q) . x. And
Wo sum p (Wv x + bv) is Wo Wv sum p x + Wo bv sum p. So each pair of layers becomes one, attention reads x
itself, and the pairs' gradients follow from their products' by the chain rule, once for a step.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Pair, Run, cdiv
from .primitives import aligned, dot, load, lookup, only_if, store, vector, zeros
from .tiles import FOLD


@triton.jit
def _tile(ptr, rows, columns, width, FLIPPED: tl.constexpr):
    if FLIPPED:
        values = tl.trans(load(ptr, only_if(columns < width, columns), rows, width))
    else:
        values = load(ptr, only_if(rows < width, rows), columns, width)
    return values


@triton.jit
def _product(
    a_ptr, b_ptr, vector_ptr, rows, columns, width,
    FLIP_A: tl.constexpr, FLIP_B: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """A tile of a times b, and those rows of a times the vector."""
    total = zeros(TILE)
    along = tl.full((TILE.rows, TILE.depth), 0.0, tl.float32)
    for start in range(0, width, TILE.depth):
        terms = start + tl.arange(0, TILE.depth)
        a = _tile(a_ptr, rows, terms, width, FLIP_A)
        total = dot(a, _tile(b_ptr, terms, columns, width, FLIP_B), total, TILE)
        along += a * vector(vector_ptr, terms, width)
    return total, tl.sum(along, 1)


@triton.jit
def _piece(program, width, TILE: tl.constexpr):
    """Which matrix, the tile's rows and columns, and whether it is the first of its rows."""
    across, down = tl.cdiv(width, TILE.columns), tl.cdiv(width, TILE.rows)
    rows = program // across % down * TILE.rows + tl.arange(0, TILE.rows)
    columns = program % across * TILE.columns + tl.arange(0, TILE.columns)
    return program // (across * down), rows, columns, program % across == 0


@triton.jit
def _places(places_ptr, block):
    """Of the stacked weights, the stacked biases and the output's weight."""
    places_ptr += 3 * block
    return aligned(places_ptr), aligned(places_ptr + 1), aligned(places_ptr + 2)


@triton.jit
def fold_kernel(
    program, dense_ptr, places_ptr, weights_ptr, biases_ptr, d_weights_ptr, d_biases_ptr, width,
    TILE: tl.constexpr,
):  # fmt: skip
    pair, rows, columns, leads = _piece(program, width, TILE)
    stacked, biases, out = _places(places_ptr, pair // 2)
    q_ptr, bias_ptr, size, own = (
        dense_ptr + stacked,
        dense_ptr + biases,
        width * width,
        only_if(rows < width, rows),
    )
    if pair % 2 == 0:
        weight, bias = _product(q_ptr + size, q_ptr, bias_ptr, rows, columns, width, True, False, TILE)
        bias += lookup(bias_ptr + width, own) * 0  # or a damaged bias of the keys would go unnoticed
    else:
        weight, bias = _product(
            dense_ptr + out, q_ptr + 2 * size, bias_ptr + 2 * width, rows, columns, width, False, False, TILE
        )
    store(weights_ptr + pair * size, own, columns, width, weight)
    store(d_weights_ptr + pair * size, own, columns, width, zeros(TILE))
    tl.store(biases_ptr + pair * width + rows, bias, mask=leads & (own >= 0))
    tl.store(d_biases_ptr + pair * width + rows, 0.0, mask=leads & (own >= 0))


@triton.jit
def unfold_kernel(
    program, dense_ptr, d_dense_ptr, places_ptr, d_weights_ptr, d_biases_ptr, width, TILE: tl.constexpr
):
    """The gradients of q, k, v and the output, in that order. The keys' bias has none."""
    matrix, rows, columns, leads = _piece(program, width, TILE)
    stacked, biases, out = _places(places_ptr, matrix // 4)
    q_ptr, bias_ptr, size, own = (
        dense_ptr + stacked,
        dense_ptr + biases,
        width * width,
        only_if(rows < width, rows),
    )
    layer, d_pair_ptr, d_bias_ptr = (
        matrix % 4,
        d_weights_ptr + matrix // 2 * size,
        d_biases_ptr + matrix // 2 * width,
    )
    if layer == 0:
        weight, bias = _product(
            q_ptr + size, d_pair_ptr, d_bias_ptr, rows, columns, width, False, False, TILE
        )
    elif layer == 1:
        weight, bias = _product(q_ptr, d_pair_ptr, d_bias_ptr, rows, columns, width, False, True, TILE)
        weight += lookup(bias_ptr, own)[:, None] * vector(d_bias_ptr, columns, width)
    elif layer == 2:
        weight, bias = _product(
            dense_ptr + out, d_pair_ptr, d_bias_ptr, rows, columns, width, True, False, TILE
        )
    else:
        weight, bias = _product(
            d_pair_ptr, q_ptr + 2 * size, d_bias_ptr, rows, columns, width, False, True, TILE
        )
        weight += lookup(d_bias_ptr, own)[:, None] * vector(bias_ptr + 2 * width, columns, width)
    store(d_dense_ptr + tl.where(layer == 3, out, stacked + layer * size), own, columns, width, weight)
    tl.store(d_dense_ptr + biases + layer * width + rows, bias, mask=leads & (own >= 0) & (layer % 2 == 0))


class Fold:
    """Each block's two folded layers, and sums for their gradients: index 0 is the queries', 1 the output's.

    `blocks` gives each one's stacked projections and its output's weight, as views of `dense`.
    """

    def __init__(self, run: Run, dense: Tensor, blocks: Sequence[tuple[Pair, Tensor]]) -> None:
        self.run, self.dense, self.width = run, dense, len(blocks[0][1])
        places = [[int(each.storage_offset()) // 16 for each in (*qkv, out)] for qkv, out in blocks]
        self.places = torch.tensor(places, device=run.device)
        shape = (len(blocks), 2, self.width)
        self.weights = run.new(*shape, self.width)
        self.d_weights = run.new(*shape, self.width, dtype=torch.float32)
        self.biases, self.d_biases = (run.new(*shape, dtype=torch.float32) for _ in range(2))
        self.pieces = len(blocks) * cdiv(self.width, FOLD.rows) * cdiv(self.width, FOLD.columns)

    def forward(self) -> None:
        tensors = (self.weights, self.biases, self.d_weights, self.d_biases)
        self.run.beside(
            fold_kernel, 2 * self.pieces, self.dense, self.places, *tensors, self.width, TILE=FOLD
        )

    def backward(self, d_dense: Tensor) -> None:
        tensors = (self.dense, d_dense, self.places, self.d_weights, self.d_biases)
        self.run.beside(unfold_kernel, 4 * self.pieces, *tensors, self.width, TILE=FOLD)
