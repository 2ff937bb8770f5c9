"""Random numbers as pure functions of counters, the same bits on every back end.

    key      = splitmix64(splitmix64(seed) + step)
    (k0, k1) = the low and high words of splitmix64(key + site)
    row      = mix(mix(row_id ^ k0) + k1)                 mix is MurmurHash3's 32-bit finaliser
    draw     = mix(row + column * 0x9E3779B9)

Dropout keeps a value where draw >> 8 >= round(rate * 2^24). A draw below n is (draw * n) >> 32. So nothing
depends on tiles, threads or processes, backward can draw again, and resuming needs only seed and step.
"""

from typing import NamedTuple

import torch
from torch import Tensor

NEGATIVES_SITE = 0
EMBEDDING_SITE = 1
# In attention, column = head * HEAD_STRIDE + the key's index in its sequence.
HEAD_STRIDE = 1 << 16


def block_site(block: int, site: str) -> int:
    return 2 + 4 * block + "pahf".index(site)


class Dropout(NamedTuple):
    rate: float
    site: int
    key: Tensor | None  # int64 [1], on the device, so that a CUDA graph sees it change; None where rate is 0
    row_ids: Tensor

    def keep(self, columns: Tensor, first: Tensor | None = None) -> Tensor:
        """[T, *columns.shape], true where a value is kept. Each row counts its columns from `first` [T]."""
        assert self.key is not None
        bits = draws(self.key, self.site, self.row_ids, columns, first)
        return _shift_right(bits, 8) >= round(self.rate * 2**24)

    def apply(self, x: Tensor) -> Tensor:
        if not self.rate:
            return x
        return x * self.keep(torch.arange(x.shape[1], device=x.device)) / (1 - self.rate)


def fresh_key(device: torch.device) -> Tensor:
    """A key from torch's generator, so that `torch.manual_seed` fixes it."""
    return torch.randint(2**62, (1,), device=device)


def step_keys(seed: int, first_step: int, steps: int) -> Tensor:
    start = _splitmix64(torch.tensor(_signed(seed % 2**64, 64)))
    return _splitmix64(start + torch.arange(first_step, first_step + steps))


def draws(key: Tensor, site: int, row_ids: Tensor, columns: Tensor, first: Tensor | None = None) -> Tensor:
    """[rows, *columns.shape]: 32 random bits each, as int32."""
    site_key = _splitmix64(key + site)
    rows = _mix(_mix(row_ids.int() ^ site_key.int()) + (site_key >> 32).int())
    if first is not None:
        rows = rows + _stepped(first)
    return _mix(rows.view(-1, *[1] * columns.ndim) + _stepped(columns))


def below(bits: Tensor, limit: Tensor | int) -> Tensor:
    return ((bits.long() & 0xFFFFFFFF) * limit) >> 32


def _stepped(columns: Tensor) -> Tensor:
    return (columns.long() * 0x9E3779B9).int()


def _signed(value: int, bits: int) -> int:
    return value - (1 << bits) if value >> (bits - 1) else value


def _shift_right(x: Tensor, places: int) -> Tensor:
    # torch has no arithmetic on unsigned types, so the sign's copies are masked off.
    return (x >> places) & ((1 << (8 * x.dtype.itemsize - places)) - 1)


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _shift_right(x, 16)) * _signed(0x85EBCA6B, 32)
    x = (x ^ _shift_right(x, 13)) * _signed(0xC2B2AE35, 32)
    return x ^ _shift_right(x, 16)


def _splitmix64(x: Tensor) -> Tensor:
    x = x + _signed(0x9E3779B97F4A7C15, 64)
    x = (x ^ _shift_right(x, 30)) * _signed(0xBF58476D1CE4E5B9, 64)
    x = (x ^ _shift_right(x, 27)) * _signed(0x94D049BB133111EB, 64)
    return x ^ _shift_right(x, 31)
