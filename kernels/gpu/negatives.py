# mypy: allow-untyped-defs
"""Draws negatives from counters: uniformly among unseen items, or from a pool of events."""

from enum import IntEnum
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .counters import draw, row_bits, site_key
from .launch import Run, cdiv
from .loss_terms import seen_arguments
from .primitives import count_up_to, is_member, lookup, only_if, owners_of, set_bounds, token_count
from .tiles import BLOCK

_BLOCK = tl.constexpr(BLOCK)
_SITE = tl.constexpr(0)
_POSITION, _SEQUENCE, _BATCH = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_Sharing = IntEnum("_Sharing", ["position", "sequence", "batch"], start=0)


@triton.jit
def _below(bits, limit):
    return (bits.to(tl.int64) * limit) >> 32


@triton.jit
def negatives_kernel(
    program, count_ptr, tokens, key_ptr, row_ids_ptr, offsets_ptr, first_row_ptr,
    seen_ptr, seen_starts_ptr, seen_ends_ptr, has_seen, pool_ptr, pool_starts_ptr, pool_offsets_ptr, pieces,
    out_ptr, sequences, sharing, per_row, items,
):  # fmt: skip
    count = tl.where(
        sharing == _POSITION, token_count(count_ptr, tokens), tl.where(sharing == _BATCH, 1, sequences)
    )
    entries = program.to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    rows = (entries // per_row).to(tl.int32)
    rows = only_if(rows < count, rows)
    owners = rows
    row_ids = rows + tl.where(sharing == _SEQUENCE, tl.load(first_row_ptr), 0)
    if sharing == _POSITION:
        owners = owners_of(offsets_ptr, sequences, rows)
        row_ids = lookup(row_ids_ptr, rows)
    bits = draw(row_bits(site_key(key_ptr, _SITE, True), row_ids), (entries % per_row).to(tl.int32))
    start, length, longest = set_bounds(seen_starts_ptr, seen_ends_ptr, only_if(has_seen != 0, owners))
    if pieces > 0:
        size = tl.load(pool_offsets_ptr + pieces)
        place = _below(bits, size)
        piece = only_if(place < size, count_up_to(pool_offsets_ptr, 1, pieces, pieces, place, 0))
        place += lookup(pool_starts_ptr, piece) - lookup(pool_offsets_ptr, piece)
        drawn = lookup(pool_ptr, only_if(piece >= 0, place))
        drawn = tl.where(is_member(seen_ptr, start, length, longest, drawn), 0, drawn)
    else:
        # A seen item pushes the answer up by one if fewer than `nth` unseen items lie below it.
        nth = _below(bits, items - length).to(tl.int32) + 1
        drawn = tl.where(length < items, nth + count_up_to(seen_ptr, start, length, longest, nth, 1), 0)
    tl.store(out_ptr + entries, drawn, mask=rows >= 0)


class Pool(NamedTuple):
    """Runs of `values`: run i begins at `starts[i]`, and `offsets` [runs + 1] sums their lengths."""

    values: Tensor
    starts: Tensor
    offsets: Tensor


def draw_negatives(
    run: Run,
    out: Tensor,
    offsets: Tensor,
    first_row: Tensor,
    seen: tuple[Tensor, Tensor, Tensor] | None,
    pool: Pool | None,
    *,
    sharing: str,
    items: int,
) -> None:
    """Fills `out`: [T, K], [B, K] or [1, K]."""
    none = run.optional(None, torch.int64)
    pieces = (
        (run.optional(None, torch.int32), none, none, False) if pool is None else (*pool, len(pool.starts))
    )
    run.beside(
        negatives_kernel, cdiv(out.numel(), BLOCK), *run.extent, *run.counters, offsets, first_row,
        *seen_arguments(run, None if sharing == "batch" else seen), *pieces,
        out, len(offsets) - 1, _Sharing[sharing], out.shape[1], items,
    )  # fmt: skip
