# mypy: allow-untyped-defs
"""Builds a batch on the device, from stored histories."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Run
from .primitives import lookup, only_if, owners_of

# A token's position is `base` + these times its index, its history's length and max_len.
_ORDERS = {"end": (1, -1, 1, 0), "start": (1, 0, 0, 0), "reversed": (-1, 1, 0, -1)}


@triton.jit
def pack_kernel(
    rows, values_ptr, ends_ptr, lengths_ptr, offsets_ptr, first_row_ptr,
    items_ptr, positions_ptr, row_ids_ptr, bias_ptr, targets_ptr,
    has_bias, has_targets, sequences, max_len, by_index, by_length, base, TILE: tl.constexpr,
):  # fmt: skip
    owners = owners_of(offsets_ptr, sequences, rows)
    length = lookup(lengths_ptr, owners)
    # Counted from the end, so that the token for the pads, if there is one, gets -1.
    index = length - (lookup(offsets_ptr + 1, owners) - rows)
    places = only_if((owners >= 0) & (index >= 0), lookup(ends_ptr, owners) - length + index)
    items = lookup(values_ptr, places)
    live = rows >= 0
    tl.store(items_ptr + rows, items, mask=live)
    tl.store(
        positions_ptr + rows, tl.where(items != 0, base + by_index * index + by_length * length, 0), mask=live
    )
    row_ids = (owners + tl.load(first_row_ptr)) * max_len + rows - lookup(offsets_ptr, owners)
    tl.store(row_ids_ptr + rows, row_ids, mask=live)
    bias = tl.where(index >= 0, 0.0, tl.log((max_len - length).to(tl.float32)))
    tl.store(bias_ptr + rows, bias, mask=live & (has_bias != 0))
    targets = lookup(values_ptr + 1, only_if(has_targets != 0, places))
    tl.store(targets_ptr + rows, targets, mask=live & (has_targets != 0))


class Source(NamedTuple):
    """History i is the `lengths[i]` values before `ends[i]`. Its tokens may number one more, for its pads."""

    values: Tensor
    ends: Tensor
    lengths: Tensor
    offsets: Tensor
    first_row: Tensor  # int32 [1]


class Tokens(NamedTuple):
    items: Tensor
    positions: Tensor
    row_ids: Tensor
    key_bias: Tensor | None
    targets: Tensor | None  # the value after each item


def pack(run: Run, source: Source, out: Tokens, max_len: int, order: str, first_position: int) -> None:
    by_index, by_length, by_max_len, base = _ORDERS[order]
    run.over_tokens(
        pack_kernel, run.tile("linear"), *source, *out[:3], run.optional(out.key_bias),
        run.optional(out.targets, torch.int32), out.key_bias is not None, out.targets is not None,
        len(source.lengths), max_len, by_index, by_length, base + by_max_len * max_len + first_position,
    )  # fmt: skip
