"""A model's parameters as the ops take them, whichever module owns them."""

from typing import NamedTuple

from torch import Tensor

from ..spec.config import SASRecConfig


class Affine(NamedTuple):
    """A linear layer's parameters, shaped as nn.Linear's, or a layer norm's."""

    weight: Tensor
    bias: Tensor


class BlockWeights(NamedTuple):
    attention_norm: Affine
    qkv: Affine  # [3D, D]: q, k and v stacked
    out: Affine | None
    ffn_norm: Affine
    up: Affine
    down: Affine


class Weights(NamedTuple):
    items: Tensor  # [V + 1, D]
    positions: Tensor | None
    embedding_norm: Affine | None
    blocks: list[BlockWeights]
    final_norm: Affine | None
    output: Tensor | None  # None where scores use `items`

    @property
    def output_table(self) -> Tensor:
        return self.items if self.output is None else self.output

    def tables(self) -> list[Tensor]:
        return [self.items] if self.output is None else [self.items, self.output]

    def dense(self, config: SASRecConfig) -> list[Tensor]:
        """Every trained tensor but the item tables, in the order of the flat gradient."""
        layers = [self.embedding_norm, *(layer for block in self.blocks for layer in block), self.final_norm]
        learned = [self.positions] if self.positions is not None and config.positions == "learned" else []
        return learned + [tensor for layer in layers if layer is not None for tensor in layer]
