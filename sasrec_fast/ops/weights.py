"""A model's parameters as the ops take them, whichever module owns them. Their order is written here."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from ..spec.config import SASRecConfig
from .items import ItemTable


class Affine(NamedTuple):
    """A linear layer's parameters, shaped as nn.Linear's, or a layer norm's."""

    weight: Tensor
    bias: Tensor


class FfnWeights(NamedTuple):
    norm: Affine
    up: Affine
    down: Affine


class BlockWeights(NamedTuple):
    """The names are those of the state_dict, and those by which kernels find a layer."""

    attention_norm: Affine
    qkv: Affine  # q, k and v stacked
    out: Affine | None
    ffn_norm: Affine
    up: Affine
    down: Affine

    @classmethod
    def made(cls, config: SASRecConfig, norm: Callable[[], Any], linear: Callable[..., Any]) -> Any:
        """Of new layers: `linear` takes the numbers of inputs and outputs."""
        dim, hidden = config.dim, config.hidden_dim
        return cls(
            attention_norm=norm(),
            qkv=linear(dim, 3 * dim),
            out=linear(dim, dim) if config.output_projection else None,
            ffn_norm=norm(),
            up=linear(dim, hidden),
            down=linear(hidden, dim),
        )

    @property
    def ffn(self) -> FfnWeights:
        return FfnWeights(self.ffn_norm, self.up, self.down)


class Weights(NamedTuple):
    items: ItemTable
    columns: dict[str, Tensor]  # small tables, each indexed by the `Packed.column` of its name
    embedding_norm: Affine | None
    blocks: list[BlockWeights]
    final_norm: Affine | None

    def layers(self) -> Iterator[tuple[int, str, Affine | None]]:
        """Each layer, after its block's index (-1 outside the blocks) and its name."""
        yield -1, "embedding_norm", self.embedding_norm
        for index, block in enumerate(self.blocks):
            for name, layer in zip(block._fields, block, strict=True):
                yield index, name, layer
        yield -1, "final_norm", self.final_norm

    def tensors(self) -> list[Tensor]:
        """All that a kernel reads, fixed tables too."""
        layers = [tensor for _, _, layer in self.layers() for tensor in layer or ()]
        return [*self.items.trained(), *self.columns.values(), *layers]

    def dense(self, config: SASRecConfig) -> list[Tensor]:
        """Every trained tensor but the item table's, in the order of the flat gradient."""
        tables = [table for name, table in self.columns.items() if config.learns(name)]
        return tables + [tensor for _, _, layer in self.layers() for tensor in layer or ()]
