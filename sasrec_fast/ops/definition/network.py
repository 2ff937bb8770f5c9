"""The whole network and its loss, made of ops. With them comes all else that a training step calls."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...spec.config import AdamSettings, Objective, SASRecConfig
from ...spec.packed import Batch, Packed, Ragged, pack
from ..weights import Weights
from . import losses, sampling
from .adam import Adam
from .counters import EMBEDDING_SITE, Dropout, block_site
from .layers import Layers


class Network(Layers):
    name = "torch"
    precisions: tuple[str, ...] = ("fp32", "bf16")

    pack = staticmethod(pack)
    negatives = staticmethod(sampling.negatives)
    scoring_loss = staticmethod(losses.scoring_loss)

    def adam(self, weights: Weights, config: SASRecConfig, settings: AdamSettings) -> Adam:
        return Adam(weights, config, settings)

    def pack_events(
        self, histories: Ragged, columns: Mapping[str, Tensor], config: SASRecConfig, first_row: int = 0
    ) -> Packed:
        """`pack`, with the config's columns. Each lies beside `histories.values`, and is packed like them."""
        given = {name: histories._replace(values=columns[name]) for name, _ in config.columns}
        packed = {name: self.pack(values, config).items for name, values in given.items()}
        return self.pack(histories, config, first_row)._replace(columns=packed)

    def hidden(self, weights: Weights, config: SASRecConfig, packed: Packed, key: Tensor | None) -> Tensor:
        """Every token's state [T, D]. No key means no dropout."""
        return self.op_by_op(weights, config, packed, key)

    def last_hidden(self, weights: Weights, config: SASRecConfig, packed: Packed) -> Tensor:
        """For inference: each sequence's last state [B, D], or zeros if it is empty."""
        filled = (packed.offsets[1:] > packed.offsets[:-1])[:, None]
        if not packed.items.shape[0]:
            return weights.items.inputs.new_zeros(filled.shape[0], config.dim)
        return torch.where(filled, self.op_by_op(weights, config, packed, None, last_only=True), 0)

    def loss(
        self, weights: Weights, config: SASRecConfig, batch: Batch, objective: Objective, key: Tensor | None
    ) -> Tensor:
        hidden = self.op_by_op(weights, config, batch.packed, key)
        return self.scoring_loss(hidden, weights.items.scored, batch, objective, config.scores == "cosine")

    def op_by_op(
        self,
        weights: Weights,
        config: SASRecConfig,
        packed: Packed,
        key: Tensor | None,
        last_only: bool = False,
    ) -> Tensor:
        """`hidden`, with no fusing across ops."""

        def dropout(letter: str, site: int) -> Dropout:
            rate = 0.0 if key is None else config.dropout_at(letter)
            return Dropout(rate, site, key if rate else None, packed.row_ids)

        def zero_pads(x: Tensor, tokens: Tensor | None = None) -> Tensor:
            items = packed.items if tokens is None else packed.items[tokens]
            return x * (items != 0)[:, None] if config.padding == "zeroed" else x

        last = (packed.offsets[1:] - 1).clamp(min=0) if last_only else None
        x = zero_pads(self.embed(weights, config, packed, dropout("e", EMBEDDING_SITE)))
        if last is not None and not weights.blocks:
            x = x[last]
        for index, block in enumerate(weights.blocks):
            dropouts = [dropout(letter, block_site(index, letter)) for letter in "pahf"]
            only = last if index == len(weights.blocks) - 1 else None
            x = zero_pads(self.block(x, block, config, packed, dropouts, only), only)
        return x if weights.final_norm is None else self.layer_norm(x, weights.final_norm, config.last_eps)
