"""Muon (Jordan et al., 2024): a block's matrix moves by its momentum, made nearly orthogonal."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...spec.config import SASRecConfig
from ..weights import Weights

# Each round takes every singular value s to a s + b s^3 + c s^5, which draws it towards 1.
POLYNOMIAL = (3.4445, -4.7750, 2.0315)
ROUNDS = 4
SMALLEST_NORM = 1e-12


class BlockMatrices(NamedTuple):
    """`stacked` matrices that lie end to end in one tensor: q, k and v are each their own."""

    stacked: int
    rows: int
    columns: int

    @property
    def gain(self) -> float:
        """So that a move changes each output as much, whatever the shape."""
        return math.sqrt(max(1, self.rows / self.columns))


def block_matrices(weights: Weights, config: SASRecConfig) -> list[BlockMatrices | None]:
    """For each of `weights.dense`: None where it is no matrix of a block."""
    counts = {id(layer.weight): 3 if name == "qkv" else 1 for _, name, layer in weights.layers() if layer}
    return [
        BlockMatrices(count, len(tensor) // count, tensor.shape[1])
        if tensor.ndim == 2 and (count := counts.get(id(tensor)))
        else None
        for tensor in weights.dense(config)
    ]


def orthogonalised(matrices: Tensor) -> Tensor:
    """[N, rows, columns], with singular values near 1 but for the smallest. Zero rows and columns stay so."""
    if matrices.shape[1] < matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    a, b, c = POLYNOMIAL
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=SMALLEST_NORM)
    for _ in range(ROUNDS):
        gram = x.mT @ x
        x = torch.baddbmm(x, x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), beta=a)
    return x
