"""The original's padded batches as packed tokens. In NumPy, where a small op costs a fifth of torch's."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..spec.packed import Packed, as_ids

P = ParamSpec("P")
R = TypeVar("R")


def untraced(function: Callable[P, R]) -> Callable[P, R]:
    """Keeps torch.compile out of NumPy code. As a decorator, `disable` would load the compiler at import."""

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        run = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return run(*arguments, **keywords)

    return call


def id_array(ids: Any, largest: int) -> np.ndarray:
    """Checks an array, tensor or list of any integer type or stride, and gives a copy as int32."""
    usual = type(ids) is np.ndarray and ids.dtype.kind in "iu" and ids.size
    if not (usual and ids.min() >= 0 and ids.max() <= largest):
        ids = as_ids(ids, largest).cpu().numpy()
    return ids.astype(np.int32, order="C")


class Grid(NamedTuple):
    """A batch [B, n], whose leading pads are one token a row. A later zero is a token of its own."""

    packed: Packed
    shape: tuple[int, int]
    cells: np.ndarray  # [T]: each token's place in the flattened batch; for leading pads, the last of theirs

    def tokens(self) -> np.ndarray:
        """[B * n]: the token that stands for each cell."""
        return np.repeat(np.arange(len(self.cells)), np.diff(self.cells, prepend=-1))


def pack_grid(log_seqs: Any, items: int, max_len: int, first_position: int, device: torch.device) -> Grid:
    """An item's position is its column, so a batch narrower than `max_len` takes the first positions."""
    ids = id_array(log_seqs, items)
    if ids.ndim != 2 or not ids.shape[1]:
        raise InputError(f"log_seqs must have shape [sequences, length], not {ids.shape}")
    rows, width = ids.shape
    if width > max_len:
        raise InputError(f"log_seqs is {width} items long, but maxlen is {max_len}: keep the last {max_len}")

    # The first token's column is the one before the first item, or the last where there is no item.
    starts_after = np.ones(ids.shape, bool)
    np.not_equal(ids[:, 1:], 0, out=starts_after[:, :-1])
    first = starts_after.argmax(1) * (ids[:, 0] == 0)
    lengths = width - first
    offsets = np.zeros(rows + 1, np.int32)
    np.add.accumulate(lengths, out=offsets[1:])
    cells = (np.arange(width) >= first[:, None]).ravel().nonzero()[0].astype(np.int32)
    tokens = ids.take(cells)
    positions = (cells % width + first_position) * (tokens != 0)
    key_bias = np.zeros(len(cells), np.float32)
    key_bias[offsets[:-1]] = np.log1p(first)

    array = torch.from_numpy
    longest = int(lengths.max(initial=0))
    packed = Packed(array(tokens), array(positions), array(cells), array(offsets), longest, array(key_bias))
    return Grid(packed if device.type == "cpu" else packed.to(device), (rows, width), cells)


def beside(like: Tensor, values: np.ndarray) -> Tensor:
    """An array as a tensor on the device of `like`."""
    tensor = torch.from_numpy(values)
    return tensor if like.is_cpu else tensor.to(like.device)
