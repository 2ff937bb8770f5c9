"""SASRec's embedding and final norm around blocks that the user wrote."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..ops.checks import check_batch
from ..ops.definition.counters import EMBEDDING_SITE, Dropout
from ..ops.weights import Weights
from ..spec.config import Objective, SASRecConfig
from ..spec.packed import Batch, Packed, unpack_padded
from .network import SASRec


class OwnBlocks(SASRec):
    """`block(config)` makes a module whose `forward(x, packed)` takes states [T, D] to new ones."""

    def __init__(self, config: SASRecConfig, block: Callable[..., Any], backend: str = "auto") -> None:
        if config.padding != "masked":
            raise InputError(f"a block of your own is given no pads, so padding cannot be {config.padding}")
        if isinstance(block, nn.Module):
            raise InputError(f"pass the class {type(block).__name__}: each block is made as block(config)")
        super().__init__(replace(config, blocks=0), backend)
        self.config = config
        self.own_blocks = nn.ModuleList(block(config) for _ in range(config.blocks))

    def forward(self, batch: Any) -> Tensor:
        packed, cells = self._pack(batch)
        states = self.states(packed, self._dropout_key())
        return (
            states
            if cells is None
            else unpack_padded(states, cells, (len(batch), len(batch[0])), self.config)
        )

    @torch.no_grad()
    def user_vectors(self, batch: Any) -> Tensor:
        packed = self._pack(batch)[0]
        filled = packed.offsets.diff() > 0
        vectors = self.item_table.inputs.new_zeros(len(filled), self.config.dim)
        if packed.longest:
            vectors[filled] = self.states(packed, None)[packed.offsets[1:][filled] - 1]
        return self._for_scoring(vectors)

    def loss(self, batch: Batch, objective: Objective | None = None) -> Tensor:
        objective, cosine = objective or Objective(), self.config.scores == "cosine"
        batch = check_batch(batch, self.config, objective, self.device)
        states = self.states(batch.packed, self._dropout_key())
        return self.backend.scoring_loss(states, self.item_table.scored, batch, objective, cosine)

    def states(self, packed: Packed, key: Tensor | None) -> Tensor:
        backend, config, weights = self.backend, self.config, self.outer_weights()
        rate = 0.0 if key is None else config.dropout_at("e")
        x = backend.embed(weights, config, packed, Dropout(rate, EMBEDDING_SITE, key, packed.row_ids))
        for block in self.own_blocks:
            shape, x = x.shape, block(x, packed)
            if not isinstance(x, Tensor) or x.shape != shape:
                found = list(x.shape) if isinstance(x, Tensor) else type(x).__name__
                raise InputError(f"{type(block).__name__} must return states {list(shape)}, not {found}")
        return x if weights.final_norm is None else backend.layer_norm(x, weights.final_norm, config.last_eps)

    def outer_weights(self) -> Weights:
        return super().weights()

    def weights(self) -> Weights:
        raise InputError("the fused network cannot stand in for a block of your own")
