"""The pairs of queries and keys that attention works out, as blocks along the diagonal."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Band(NamedTuple):
    """Cuts sequences [..., length, F] into `blocks` of `size` queries.

    A block meets its own keys and the `back` before them, so time and memory are linear in the length.
    """

    span: int
    blocks: int
    size: int
    back: int

    @classmethod
    def of(cls, length: int, span: int) -> "Band":
        if length <= 2 * span:  # where a band has no fewer pairs
            return cls.square(length, span)
        return cls(span, (length + span - 1) // span, span, span)

    @classmethod
    def square(cls, length: int, span: int) -> "Band":
        return cls(span, 1, length, 0)

    def queries(self, x: Tensor) -> Tensor:
        """[..., blocks, size, F]"""
        if self.back:
            x = F.pad(x, (0, 0, 0, self.blocks * self.size - x.shape[-2]))
        return x.unflatten(-2, (self.blocks, self.size))

    def keys(self, x: Tensor) -> Tensor:
        """[..., blocks, back + size, F]"""
        own = self.queries(x)
        return torch.cat([F.pad(own[..., :-1, :, :], (0, 0, 0, 0, 1, 0)), own], -2) if self.back else own

    def first_keys(self, index: Tensor) -> Tensor:
        """For queries at these places in their sequences, the place of their block's first key."""
        return index - index % max(1, self.size) - self.back

    def visible(self, device: torch.device) -> Tensor:
        """[blocks, size, back + size]"""
        queries = torch.arange(self.blocks * self.size, device=device).view(self.blocks, self.size, 1)
        keys = self.first_keys(queries[:, :1]) + torch.arange(self.back + self.size, device=device)
        return (keys >= 0) & (keys <= queries) & (keys > queries - self.span)
