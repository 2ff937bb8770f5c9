# mypy: allow-untyped-defs
"""Adam on every parameter in two launches: the gradient's norm, then the update, which also clears it.

Item tables have gradient buffers of their own size, which are zero between steps. Given the ids that a step
touched, only those rows' gradients are visited: each id has a claim, and the one entry that holds it does the
row. Without `lazy` the other rows still move.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Run, cdiv
from .primitives import INFINITY, in_table, load, lookup, only_if, span, store, zeros
from .tiles import BLOCK, ROWS

# At most this many partial sums, added in a fixed order: every process gets the same norm.
PARTS = 256
_PARTS = tl.constexpr(PARTS)
_BLOCK = tl.constexpr(BLOCK)
# Fields of a step's scalars, and of what is recorded about it. STEP has the bits of an int32.
LOSS, PER_TARGET, RATE, FIRST_CORRECTION, SECOND_CORRECTION, STEP = (tl.constexpr(i) for i in range(6))
RECORD = ("loss", "norm", "applied")


@triton.jit
def claim_kernel(program, ids_ptr, entries, claims_ptr, table_rows):
    index = span(program * _BLOCK, entries, _BLOCK)
    ids = in_table(lookup(ids_ptr, index), table_rows)
    tl.atomic_xchg(claims_ptr + ids, index, mask=(index >= 0) & (ids >= 0), sem="relaxed")


@triton.jit
def _rows(piece, ids_ptr, claims_ptr, has_ids, entries, table_rows, TILE: tl.constexpr):
    index = span(piece * TILE.rows, entries, TILE.rows)
    rows = index
    if has_ids:
        rows = only_if(index >= 0, in_table(lookup(ids_ptr, index), table_rows))
        rows = only_if(lookup(claims_ptr, rows) == index, rows)
    return rows


@triton.jit
def _claimed(rows, ids_ptr, claims_ptr, entries):
    """A claim that is left from an earlier step names an entry that now has another id."""
    claims = lookup(claims_ptr, rows)
    return (claims < entries) & (lookup(ids_ptr, only_if((rows >= 0) & (claims < entries), claims)) == rows)


@triton.jit
def _in_second(rows, table, table_rows):
    """Rows of either table, in the numbering that gradients and moments share."""
    return only_if(rows >= 0, rows + table * table_rows)


@triton.jit
def squares_kernel(
    halted_ptr, scalars_ptr, parts_ptr, slots_ptr, d_dense_ptr, d_tables_ptr, ids_ptr, claims_ptr,
    parts, size, has_ids, entries, tables, table_rows, width, TILE: tl.constexpr,
):  # fmt: skip
    part = tl.program_id(0)
    per_target = tl.load(scalars_ptr + PER_TARGET)
    dense = tl.full((_BLOCK,), 0.0, tl.float32)
    for start in range(part * _BLOCK, size, parts * _BLOCK):
        index = span(start, size, _BLOCK)
        gradient = lookup(d_dense_ptr, only_if(index >= 0, lookup(slots_ptr, index))) * per_target
        dense += gradient * gradient
    total = zeros(TILE)
    for piece in range(part, tl.cdiv(entries, TILE.rows), parts):
        rows = _rows(piece, ids_ptr, claims_ptr, has_ids, entries, table_rows, TILE)
        for table in range(0, tables):
            for start in range(0, width, TILE.columns):
                columns = start + tl.arange(0, TILE.columns)
                values = load(d_tables_ptr, _in_second(rows, table, table_rows), columns, width) * per_target
                total += values * values
    tl.store(parts_ptr + part, tl.sum(dense) + tl.sum(total))
    if part == 0:
        # A copy, as the update reads this flag in every program and sets it in one.
        tl.store(parts_ptr + _PARTS, tl.load(halted_ptr))


@triton.jit
def verdict(scalars_ptr, parts_ptr, parts, clip):
    """The mean loss, the gradient's norm, whether the step is taken, and what gradients are multiplied by."""
    per_target = tl.load(scalars_ptr + PER_TARGET)
    loss = tl.load(scalars_ptr + LOSS) * per_target
    norm = tl.sqrt_rn(tl.sum(lookup(parts_ptr, span(0, parts, _PARTS))))
    applied = (tl.abs(loss) + norm < INFINITY) & (tl.load(parts_ptr + _PARTS) == 0)
    return loss, norm, applied, per_target * tl.where((clip > 0) & (clip < norm), clip / norm, 1.0)


@triton.jit
def _move(mean, square, scalars_ptr, eps):
    spread = tl.sqrt_rn(square / tl.load(scalars_ptr + SECOND_CORRECTION)) + eps
    stride = tl.load(scalars_ptr + RATE) / tl.load(scalars_ptr + FIRST_CORRECTION)
    return stride * mean / spread


@triton.jit
def _updated(value, gradient, mean, square, shrink, scalars_ptr, mean_share, square_share, eps):
    mean += (gradient - mean) * mean_share
    square += (gradient * gradient - square) * square_share
    return value * shrink - _move(mean, square, scalars_ptr, eps), mean, square


@triton.jit
def _power(share, exponent):
    return tl.exp2(tl.log2(tl.maximum(share, 1e-30)) * exponent)


@triton.jit
def _update_rows(
    table_ptr, rows, shared_rows, touched, d_tables_ptr, means_ptr, squares_ptr, width, lazy, applied, scale,
    shrink, scalars_ptr, mean_share, square_share, eps, fade, row_steps_ptr, TILE: tl.constexpr,
):  # fmt: skip
    changed = (rows >= 0) & applied
    if lazy:
        nonzero = tl.full((TILE.rows, TILE.columns), 0, tl.int32)
        for start in range(0, width, TILE.columns):
            nonzero += (load(d_tables_ptr, shared_rows, start + tl.arange(0, TILE.columns), width) != 0).to(
                tl.int32
            )
        changed &= tl.sum(nonzero, 1) > 0
    own, shared = only_if(changed, rows), only_if(changed, shared_rows)
    step, counted = tl.load(scalars_ptr + STEP).to(tl.int32, bitcast=True), only_if(lazy != 0, shared)
    missed = tl.maximum(step - lookup(row_steps_ptr, counted), 0).to(tl.float32)[:, None]
    for start in range(0, width, TILE.columns):
        columns = start + tl.arange(0, TILE.columns)
        value = load(table_ptr, own, columns, width)
        mean, square = load(means_ptr, shared, columns, width), load(squares_ptr, shared, columns, width)
        if lazy:
            moves = fade / (1 - fade) * (1 - _power(fade, missed))
            value = value * _power(shrink, missed) - _move(mean * moves, square, scalars_ptr, eps)
            mean *= _power(1 - mean_share, missed)
            square *= _power(1 - square_share, missed)
        gradient = load(d_tables_ptr, only_if(touched, shared), columns, width) * scale
        value, mean, square = _updated(
            value, gradient, mean, square, shrink, scalars_ptr, mean_share, square_share, eps
        )
        tl.debug_barrier()
        store(table_ptr, own, columns, width, value)
        store(means_ptr, shared, columns, width, mean)
        store(squares_ptr, shared, columns, width, square)
        store(d_tables_ptr, only_if(touched, shared_rows), columns, width, zeros(TILE))
    tl.store(row_steps_ptr + counted, step + 1, mask=counted >= 0)


@triton.jit
def adam_kernel(
    halted_ptr, scalars_ptr, parts_ptr, slots_ptr, d_dense_ptr, d_tables_ptr, ids_ptr, claims_ptr,
    parts, size, has_ids, entries, tables, table_rows, width, cursor_ptr, records_ptr, dense_ptr,
    dense_moments_ptr, first_table_ptr, second_table_ptr, table_moments_ptr, row_steps_ptr, decayed, spared,
    mean_share, square_share, fade, eps, weight_decay, clip, lazy, TILE: tl.constexpr,
):  # fmt: skip
    loss, norm, applied, scale = verdict(scalars_ptr, parts_ptr, parts, clip)
    shrink = 1 - tl.load(scalars_ptr + RATE) * weight_decay
    program, dense_programs = tl.program_id(0), tl.cdiv(size, _BLOCK)
    if program == 0:
        step = tl.load(cursor_ptr)
        tl.debug_barrier()
        tl.store(cursor_ptr, step + 1)
        tl.store(halted_ptr, tl.where(applied, 0.0, 1.0))
        tl.store(records_ptr + 3 * step, loss)
        tl.store(records_ptr + 3 * step + 1, norm)
        tl.store(records_ptr + 3 * step + 2, tl.where(applied, 1.0, 0.0))
    if program < dense_programs:
        index = span(program * _BLOCK, size, _BLOCK)
        slots = lookup(slots_ptr, index)
        index = only_if((slots < spared) | (slots >= decayed), index)
        slots = only_if(index >= 0, slots)
        value, mean, square = _updated(
            lookup(dense_ptr, slots), lookup(d_dense_ptr, slots) * scale,
            lookup(dense_moments_ptr, index), lookup(dense_moments_ptr + size, index),
            tl.where(slots < decayed, shrink, 1.0), scalars_ptr, mean_share, square_share, eps,
        )  # fmt: skip
        tl.debug_barrier()
        tl.store(dense_ptr + slots, value, mask=(index >= 0) & applied)
        tl.store(dense_moments_ptr + index, mean, mask=(index >= 0) & applied)
        tl.store(dense_moments_ptr + size + index, square, mask=(index >= 0) & applied)
        tl.store(d_dense_ptr + slots, 0.0, mask=index >= 0)
    else:
        visited = tl.where(lazy != 0, entries, table_rows)
        rows = _rows(program - dense_programs, ids_ptr, claims_ptr, has_ids * lazy, visited, table_rows, TILE)
        touched = rows >= 0
        if has_ids > lazy:
            touched = _claimed(rows, ids_ptr, claims_ptr, entries)
        squares_ptr = table_moments_ptr + tables.to(tl.int64) * table_rows * width
        for table in range(0, tables):
            _update_rows(
                first_table_ptr if table == 0 else second_table_ptr, rows,
                _in_second(rows, table, table_rows), touched, d_tables_ptr, table_moments_ptr, squares_ptr,
                width, lazy, applied, scale, shrink, scalars_ptr, mean_share, square_share, eps, fade,
                row_steps_ptr, TILE,
            )  # fmt: skip


class State(NamedTuple):
    """All float32. Dense number i, with moments [:, i], lies at `slots[i]` of `dense` and `d_dense`."""

    dense: Tensor
    d_dense: Tensor
    slots: Tensor  # int32
    decayed: int  # weight decay applies to the slots below this
    spared: int  # and those from this one up to that are left to Muon
    dense_moments: Tensor
    tables: list[Tensor]  # one or two, [V + 1, D]
    d_tables: Tensor  # their rows end to end
    table_moments: Tensor
    row_steps: Tensor  # int32; empty unless lazy


class Progress(NamedTuple):
    """What the device keeps of a run of steps, so that the host need not look until it is over."""

    cursor: Tensor  # int64 [1]: the next step's row of `records`
    halted: Tensor  # float32 [1]: once a step is not finite, none changes anything
    records: Tensor  # float32 [steps, RECORD]

    @classmethod
    def of(cls, steps: int, device: torch.device) -> "Progress":
        cursor = torch.zeros(1, dtype=torch.int64, device=device)
        return cls(
            cursor, *(torch.zeros(shape, dtype=torch.float32, device=device) for shape in (1, (steps, 3)))
        )

    def restart(self, halted: bool = False) -> None:
        self.cursor.zero_()
        self.halted.fill_(halted)
        self.records.zero_()


class Update:
    """`ids`, if known, include every row of either table that has a gradient."""

    def __init__(
        self, state: State, fades: tuple[float, ...], eps: float, decay: float, clip: float, lazy: bool
    ) -> None:
        """`fades` are the two betas, and what a row's move shrinks by in a step with no gradient."""
        self.state, self.lazy, self.clip = state, lazy, clip
        # No booleans, so that a step and a single update share one compiled kernel.
        self.options = (1 - fades[0], 1 - fades[1], fades[2], eps, decay, clip, int(lazy))
        self.rows, self.width = state.tables[0].shape
        self.parts = state.dense.new_empty(PARTS + 1)
        self.claims = state.dense.new_zeros(self.rows, dtype=torch.int32)

    def claim(self, run: Run, ids: Tensor | None) -> None:
        """Comes before the update."""
        if ids is not None:
            programs = cdiv(len(ids), BLOCK) if self._few(ids) else 0
            run.beside(claim_kernel, programs, ids, len(ids), self.claims, self.rows)

    def __call__(self, run: Run, scalars: Tensor, progress: Progress, ids: Tensor | None) -> tuple:
        """Gives the arguments of `verdict`."""
        state, size = self.state, len(self.state.slots)
        ids = ids if ids is not None and self._few(ids) else None
        entries = self.rows if ids is None else len(ids)
        parts = min(PARTS, cdiv(entries, 2 * ROWS.rows) + cdiv(size, 16 * BLOCK))
        shared = (
            progress.halted, scalars, self.parts, state.slots, state.d_dense, state.d_tables,
            run.optional(ids, torch.int32), self.claims, parts, size, int(ids is not None), entries,
            len(state.tables), self.rows, self.width,
        )  # fmt: skip
        run.launch(squares_kernel, (parts,), *shared, TILE=ROWS)
        run.launch(
            adam_kernel, (cdiv(size, BLOCK) + cdiv(entries if self.lazy else self.rows, ROWS.rows),), *shared,
            progress.cursor, progress.records, state.dense, state.dense_moments, state.tables[0],
            state.tables[-1], state.table_moments, state.row_steps, state.decayed, state.spared,
            *self.options, TILE=ROWS,
        )  # fmt: skip
        return scalars, self.parts, parts, self.clip

    def _few(self, ids: Tensor) -> bool:
        return 0 < len(ids) < self.rows
