# mypy: allow-untyped-defs
"""Muon's move of the blocks' matrices, after Adam's kernels have judged the step.

The work is a row of phases, each of which needs all of the one before: the norm of the momentum, its copy
into a wide matrix X, then G = X X^T, P = b G + c G G and X = a X + P X for each round, and the move. Where a
matrix is a few tiles, one program takes it through all phases, in one launch. Otherwise each is a launch.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .adam import RATE, State, verdict
from .launch import Run, cdiv
from .linear import linear_backward
from .primitives import aligned, load, lookup, only_if, row_products, span, store

_FIELDS = tl.constexpr(7)
_MOST_SHARES = tl.constexpr(64)  # programs for one matrix
_TILES_ALONE = 4


@triton.jit
def _piece(piece, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    across = tl.cdiv(width, COLUMNS)
    return piece // across * ROWS + tl.arange(0, ROWS), piece % across * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def _below(index, end):
    return only_if(index < end, index)


@triton.jit
def _round(x_ptr, next_ptr, gram_ptr, phase, short, long, a, b, c, TILE: tl.constexpr):
    """One of a round's three products. P lies after G."""
    powers_ptr = gram_ptr + short * short
    width = tl.where(phase == 2, long, short)
    pieces = tl.cdiv(short, TILE.rows) * tl.cdiv(width, TILE.columns)
    for piece in range(tl.program_id(1), pieces, tl.num_programs(1)):
        rows, columns = _piece(piece, width, TILE.rows, TILE.columns)
        rows = _below(rows, short)
        if phase == 2:
            x = linear_backward(powers_ptr, rows, x_ptr, columns, long, short, TILE)
            store(next_ptr, rows, columns, long, x + a * load(x_ptr, rows, columns, long))
        else:
            # G is symmetric, so both are products of a matrix's rows with each other.
            from_ptr, terms = x_ptr if phase == 0 else gram_ptr, tl.where(phase == 0, long, short)
            product = row_products(from_ptr, rows, from_ptr, _below(columns, short), terms, terms, TILE)
            product *= tl.where(phase == 0, 1.0, c)
            product += b * load(gram_ptr, only_if(phase == 1, rows), columns, short)
            store(gram_ptr if phase == 0 else powers_ptr, rows, columns, short, product)


@triton.jit
def muon_kernel(
    scalars_ptr, parts_ptr, parts, clip, jobs_ptr, gains_ptr, dense_ptr, d_dense_ptr, means_ptr, scratch_ptr,
    squares_ptr, rounds, a, b, c, smallest_norm, mean_share, weight_decay, first_phase, end_phase,
    TILE: tl.constexpr,
):  # fmt: skip
    _loss, _norm, applied, scale = verdict(scalars_ptr, parts_ptr, parts, clip)
    matrix, share, shares = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    job_ptr = jobs_ptr + matrix * _FIELDS
    dense_ptr += aligned(job_ptr)
    d_dense_ptr += aligned(job_ptr)
    scratch_ptr += aligned(job_ptr + 1)
    means_ptr += tl.load(job_ptr + 2)
    squares_ptr += matrix * _MOST_SHARES
    outputs, inputs = tl.load(job_ptr + 3).to(tl.int32), tl.load(job_ptr + 4).to(tl.int32)
    height, width = tl.cdiv(outputs, 16) * 16, tl.cdiv(inputs, 16) * 16
    short, long = aligned(job_ptr + 5).to(tl.int32), aligned(job_ptr + 6).to(tl.int32)
    size, pieces = short * long, tl.cdiv(height, TILE.others) * tl.cdiv(width, TILE.columns)

    for phase in range(first_phase, end_phase):
        if phase < 2:
            squares = tl.sum(lookup(squares_ptr, only_if(phase == 1, span(0, shares, _MOST_SHARES))))
            norm = tl.maximum(tl.sqrt_rn(squares), smallest_norm)
            for piece in range(share, pieces, shares):
                rows, columns = _piece(piece, width, TILE.others, TILE.columns)
                own = _below(rows, outputs)
                gradient = load(d_dense_ptr, own, columns, width)
                gradient = tl.where((columns < inputs)[None, :], gradient * scale, 0.0)
                mean = load(means_ptr, own, columns, inputs)
                mean += (gradient - mean) * mean_share
                ahead = mean + (gradient - mean) * mean_share  # Nesterov's
                if phase == 0:
                    squares += tl.sum(ahead * ahead)
                else:
                    tl.debug_barrier()
                    store(means_ptr, only_if(applied, own), columns, inputs, mean)
                    store(d_dense_ptr, own, columns, width, tl.zeros_like(mean))
                    if height > width:
                        store(scratch_ptr, _below(columns, short), rows, long, tl.trans(ahead / norm))
                    else:
                        store(scratch_ptr, _below(rows, short), columns, long, ahead / norm)
            tl.store(squares_ptr + share, squares, mask=phase == 0)
        elif phase < 2 + 3 * rounds:
            side = (phase - 2) // 3 % 2
            x_ptr, next_ptr = scratch_ptr + side * size, scratch_ptr + (1 - side) * size
            _round(x_ptr, next_ptr, scratch_ptr + 2 * size, (phase - 2) % 3, short, long, a, b, c, TILE)
        else:
            rate, last_ptr = tl.load(scalars_ptr + RATE), scratch_ptr + rounds % 2 * size
            stride = rate * tl.load(gains_ptr + matrix)
            for piece in range(share, pieces, shares):
                rows, columns = _piece(piece, width, TILE.others, TILE.columns)
                if height > width:
                    move = tl.trans(load(last_ptr, _below(columns, short), rows, long))
                else:
                    move = load(last_ptr, _below(rows, short), columns, long)
                own = only_if(applied, _below(rows, outputs))
                value = load(dense_ptr, own, columns, width) * (1 - rate * weight_decay) - stride * move
                tl.debug_barrier()
                store(dense_ptr, own, columns, width, value)
        tl.debug_barrier()


class Matrix(NamedTuple):
    slot: int  # of its first number in the padded buffers
    moment: int  # and among the moments, which are not padded
    rows: int
    columns: int
    gain: float


class Muon:
    def __init__(self, state: State, matrices: Sequence[Matrix], options: tuple[float, ...]) -> None:
        """`options` are the kernel's, from `rounds` to `weight_decay`."""
        self.state, self.options, self.phases = state, options, 3 + 3 * int(options[0])
        self.shapes = [sorted(16 * cdiv(side, 16) for side in each[2:4]) for each in matrices]
        jobs, self.room = [], 0
        for each, (short, long) in zip(matrices, self.shapes, strict=True):
            jobs.append([each.slot // 16, self.room // 16, *each[1:4], short // 16, long // 16])
            self.room += 2 * short * (long + short)
        self.jobs = torch.tensor(jobs, device=state.dense.device)
        self.gains = state.dense.new_tensor([each.gain for each in matrices])

    def __call__(self, run: Run, judged: tuple) -> None:
        """`judged` are the arguments of `verdict`."""
        state, tile = self.state, run.tile("muon")
        # No number here is far above 1, so float16's finer steps serve a bfloat16 model too.
        scratch = run.new(self.room, dtype=torch.float16 if run.dtype.itemsize == 2 else torch.float32)
        squares = run.new(len(self.jobs), _MOST_SHARES.value, dtype=torch.float32)
        tiles = max(cdiv(short, tile.rows) * cdiv(long, tile.columns) for short, long in self.shapes)
        shares, together = (1, self.phases) if tiles <= _TILES_ALONE else (min(tiles, _MOST_SHARES.value), 1)
        for phase in range(0, self.phases, together):
            run.launch(
                muon_kernel, (len(self.jobs), shares), *judged, self.jobs, self.gains, state.dense,
                state.d_dense, state.dense_moments, scratch, squares, *self.options, phase, phase + together,
                TILE=tile,
            )  # fmt: skip
