"""A step's buffers, at addresses that never change, so that the step can be replayed as a CUDA graph."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .launch import Run, cdiv
from .linear import Product, add_all_weight_gradients, job_rows

_ALIGNMENT = 256


class Workspace(Run):
    """Room for `tokens` rows, of which `count` are in use. Each pass must ask for the same buffers."""

    def __init__(self, like: Tensor, tokens: int, dim: int, count: Tensor, key: Tensor, tf32: bool) -> None:
        super().__init__(like, tokens, dim, key=key)
        self.count, self.tf32 = count, tf32
        self.memory = torch.empty(2**60, dtype=torch.uint8, device="meta")
        self.used, self.rehearsing = 0, True
        self.jobs = torch.empty(0)

    def reserve(self, one_pass: Callable[[], None]) -> None:
        """Goes through a pass without launching anything, to see what it asks for."""
        one_pass()
        # Zeros, as padding columns that no kernel writes are still read.
        self.memory = torch.zeros(self.used, dtype=torch.uint8, device=self.device)
        self.rehearsing = False

    def rewind(self) -> None:
        self.used = 0

    def new(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype
        start, size = self.used, math.prod(shape) * dtype.itemsize
        self.used += cdiv(size, _ALIGNMENT) * _ALIGNMENT
        return self.memory[start : start + size].view(dtype).view(shape)

    def launch(self, function: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        if not self.rehearsing:
            super().launch(function, grid, *arguments, **constants)

    def add_weight_gradients(self, products: list[Product], gradients: Tensor) -> None:
        """In one launch. Every sum is a view of `gradients`, which begins its storage."""
        if self.rehearsing:
            self.jobs = torch.tensor(job_rows(self, products), dtype=torch.int64, device=self.device)
        else:
            add_all_weight_gradients(self, self.memory.view(self.dtype), gradients, self.jobs)
