# mypy: allow-untyped-defs
"""Random bits as a hash of (key, site, row, column): the same bits as on every other back end."""

import triton
import triton.language as tl

from .primitives import lookup, only_if

HEAD_STRIDE = tl.constexpr(1 << 16)


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def site_key(key_ptr, site, needed):
    x = (tl.load(key_ptr, mask=needed, other=0) + site).to(tl.uint64, bitcast=True) + 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@triton.jit
def row_bits(key, row_ids):
    return _mix(_mix(row_ids.to(tl.uint32, bitcast=True) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))


@triton.jit
def draw(row, columns):
    return _mix(row + columns.to(tl.uint32, bitcast=True) * 0x9E3779B9)


@triton.jit
def dropout_rows(key_ptr, row_ids_ptr, rows, site, threshold):
    key = site_key(key_ptr, site, threshold > 0)
    return row_bits(key, lookup(row_ids_ptr, only_if(threshold > 0, rows)))


@triton.jit
def dropout_factor(row, columns, threshold, scale):
    return tl.where((draw(row, columns) >> 8).to(tl.int32) >= threshold, scale, 0.0)


@triton.jit
def dropped(x, row, columns, threshold, scale):
    if threshold > 0:
        x *= dropout_factor(row[:, None], columns[None, :], threshold, scale)
    return x
