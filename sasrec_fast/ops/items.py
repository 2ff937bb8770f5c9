"""The item table: the one object that knows how an item's id becomes a row, and which tensors learn."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class ItemTable(NamedTuple):
    """Kernels read `inputs` and `scored`, each [V + 1, D], and give back the gradients of rows.

    Those rows have one numbering, in which an untied output table's follow the input table's.
    """

    inputs: Tensor
    outputs: Tensor | None = None  # None where scores use `inputs`

    @property
    def scored(self) -> Tensor:
        return self.inputs if self.outputs is None else self.outputs

    @property
    def size(self) -> int:
        """How many rows that numbering has."""
        return sum(len(table) for table in self.trained())

    def rows(self, ids: Tensor) -> Tensor:
        """What these items put into the network. Padding's row gets no gradient."""
        return F.embedding(ids, self.inputs, padding_idx=0)

    def trained(self) -> list[Tensor]:
        """What an optimizer updates row by row."""
        return [self.inputs] if self.outputs is None else [self.inputs, self.outputs]

    def by_row(self, gradients: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """From the gradients of `trained`, the rows that have one, as int32, and their values."""
        stacked = torch.cat(list(gradients))
        rows = stacked.any(1).nonzero()[:, 0]
        return rows.int(), stacked[rows]

    def by_tensor(self, stacked: Tensor) -> "ItemTable":
        """From the gradients of all rows, [size, D], each tensor's in its place. They are views."""
        return ItemTable(*stacked.split(len(self.inputs)))
