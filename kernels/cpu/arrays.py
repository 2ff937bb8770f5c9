"""Tensors as the native code takes them: contiguous numpy views, with an empty one for an absent tensor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

NO_FLOATS = np.empty(0, np.float32)
NO_IDS = np.empty(0, np.int32)
NO_FLAGS = np.empty(0, np.bool_)
NO_ROWS = (NO_IDS, np.empty(0, np.int64), np.empty(0, np.int64))


def floats(tensor: Tensor | None) -> Any:
    return NO_FLOATS if tensor is None else _view(tensor.detach(), torch.float32)


def ids(tensor: Tensor | None) -> Any:
    return NO_IDS if tensor is None else _view(tensor, torch.int32)


def flags(tensor: Tensor | None) -> Any:
    return NO_FLAGS if tensor is None else _view(tensor, torch.bool)


def ragged(rows: Sequence[Tensor] | None) -> tuple[Any, Any, Any]:
    """From values, starts and ends."""
    return (
        NO_ROWS if rows is None else (ids(rows[0]), _view(rows[1], torch.int64), _view(rows[2], torch.int64))
    )


def empty(*shape: int) -> Tensor:
    """float32 on the CPU, whatever torch's defaults have been set to."""
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def _view(tensor: Tensor, dtype: torch.dtype) -> Any:
    if tensor.dtype is not dtype:
        tensor = tensor.to(dtype)
    return (tensor if tensor.is_contiguous() else tensor.contiguous()).numpy()


class GradientBuffers:
    """Room for a flat gradient, and for up to `rows` rows of the item tables' with their values."""

    def __init__(self, dense_size: int, rows: int, dim: int) -> None:
        self.dense, self.values = empty(dense_size), empty(rows, dim)
        self.rows = torch.empty(rows, dtype=torch.int32, device="cpu")
        self.arrays = (self.dense.numpy(), self.rows.numpy(), self.values.numpy())

    def split(self, parameters: Sequence[Tensor | None]) -> list[Tensor]:
        """The flat gradient, cut to the shapes of the parameters that are present."""
        present = [tensor for tensor in parameters if tensor is not None]
        pieces = self.dense.split_with_sizes([tensor.numel() for tensor in present])
        return [piece.view(tensor.shape) for piece, tensor in zip(pieces, present, strict=True)]

    def whole_table(self, written: int, rows: int) -> Tensor:
        """The `written` rows, among zeros."""
        if written == rows:
            return self.values
        table = self.values.new_zeros(rows, self.values.shape[1])
        return table.index_copy_(0, self.rows[:written].long(), self.values[:written])
