"""A step as a list of fused launches, on buffers whose addresses never change: what a CUDA graph replays."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .fusion import Job, Launch, fused
from .launch import Run, cdiv
from .tiles import Choice, Tile

_ALIGNMENT = 256


class Workspace(Run):
    """Room for `tokens` rows, of which `count` are in use. Each pass must ask for the same buffers."""

    def __init__(self, like: Tensor, tokens: int, dim: int, count: Tensor, key: Tensor, tf32: bool) -> None:
        super().__init__(like, tokens, dim, key=key)
        self.count, self.tf32 = count, tf32
        self.memory = torch.empty(2**60, dtype=torch.uint8, device="meta")
        self.used = 0
        self.launches: list[Launch] = []
        self.offered: dict[str, list[Tile]] = {}  # to the kinds of kernel that a pass has used
        self._jobs: list[Job] = []

    def reserve(self, one_pass: Callable[[], None]) -> None:
        """Goes through a pass to see what it asks for."""
        self.record(one_pass, {})
        self.memory = torch.empty(self.used, dtype=torch.uint8, device=self.device)

    def record(self, one_pass: Callable[[], None], tiles: Choice) -> list[Launch]:
        """Starts nothing."""
        self.used, self.tiles, self.launches, self._jobs = 0, tiles, [], []
        self.memory.zero_()  # padding columns that no kernel writes are still read
        one_pass()
        self.close()
        return self.launches

    def new(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype
        start, size = self.used, math.prod(shape) * dtype.itemsize
        self.used += cdiv(size, _ALIGNMENT) * _ALIGNMENT
        return self.memory[start : start + size].view(dtype).view(shape)

    def offers(self, kind: str, *widths: int) -> list[Tile]:
        self.offered[kind] = super().offers(kind, *widths)
        return self.offered[kind]

    def add(self, job: Job) -> None:
        """The chain goes first, as it takes longest and sets the launch's warps."""
        if not job.extent:
            self._jobs.append(job)
        elif self._jobs and self._jobs[0].extent:
            assert self._jobs[0].constants == job.constants, "a chain has one tile"
            self._jobs[0].calls.extend(job.calls)
        else:
            self._jobs.insert(0, job)

    def close(self) -> None:
        if any(all(job.grid) for job in self._jobs):
            self.launches.append(fused(self._jobs, self.device, fixes_options=True))
        self._jobs = []
