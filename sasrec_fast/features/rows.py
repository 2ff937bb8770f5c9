"""What features say about an item table's rows: a ridge regression from the one to the other."""

import torch
import torch.nn.functional as F
from torch import Tensor

_RIDGE = 1.0
_BLOCK_ROWS = 1 << 16


class RowMap:
    """It keeps no weights. Every call fits a table as it stands, on the `known` items that have features."""

    def __init__(self, vectors: Tensor, known: Tensor) -> None:
        self.vectors, self.known = vectors, known & vectors.any(1)
        self._inputs = F.pad(vectors, (0, 1), value=1).mul_(self.known[:, None]).float()
        squares = (self._inputs.T @ self._inputs).cpu().double()
        self._inverse = torch.linalg.inv(squares + _RIDGE * torch.eye(len(squares))).to(self._inputs)

    def rows_for(self, table: Tensor, vectors: Tensor) -> Tensor:
        """Of any items. One without features gets a typical row."""
        weights = self._weights(table)
        return torch.cat([block.float() @ weights[:-1] + weights[-1] for block in vectors.split(_BLOCK_ROWS)])

    def pull(self, table: Tensor, shares: Tensor) -> None:
        """Moves each known item's row by its share of the way to what its features foretell."""
        weights, parts = self._weights(table), (table, self._inputs, (shares * self.known)[:, None])
        for rows, inputs, share in zip(*(part.split(_BLOCK_ROWS) for part in parts), strict=True):
            rows.lerp_(inputs @ weights, share)

    def _weights(self, table: Tensor) -> Tensor:
        return self._inverse @ (self._inputs.T @ table)


def start_rows(table: Tensor, vectors: Tensor, shares: Tensor, seed: int) -> None:
    """Turns each new row by its share towards its features' first directions, and keeps its length."""
    dim, lengths = table.shape[1], table.norm(dim=1, keepdim=True)
    # Rotated, so that no column of the table stands out.
    turn = torch.linalg.qr(torch.randn(dim, dim, generator=torch.Generator().manual_seed(seed))).Q
    first = F.normalize(vectors[:, :dim].float())
    mixed = F.normalize(table).lerp_(first @ turn[: first.shape[1]].to(first), shares[:, None])
    torch.mul(F.normalize(mixed), lengths, out=table)
