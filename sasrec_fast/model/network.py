"""SASRec on packed sequences, through a back end's ops."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError, check_choice
from ..ops.backend import Backend
from ..ops.checks import check_batch, check_packed
from ..ops.choice import choose
from ..ops.definition.counters import fresh_key
from ..ops.weights import Affine, BlockWeights, Weights
from ..spec.config import BACKENDS, Objective, SASRecConfig
from ..spec.packed import Batch, Packed, as_padded, pack_padded, unpack_padded
from .parameters import SASRecParameters


class SASRec(SASRecParameters):
    """The same function and state_dict as `ReferenceSASRec`, with no work spent on padding.

    It reads only its layers' weights, so it refuses a hook, a layer of another kind or a changed `eps`.
    """

    def __init__(self, config: SASRecConfig, backend: str = "auto") -> None:
        check_choice("back end", backend, BACKENDS)
        super().__init__(config)
        self.requested_backend = backend

    @property
    def backend(self) -> Backend:
        """The back end for the parameters' present device and type, and for the config."""
        return choose(self.requested_backend, self.item_table.inputs, self.config)

    def forward(self, batch: Any) -> Tensor:
        """Left-padded ids [B, n] give states [B, n, D]; a `Packed` gives [T, D]."""
        packed, cells = self._pack(batch)
        states = self.backend.hidden(self.weights(), self.config, packed, self._dropout_key())
        if cells is None:
            return states
        return unpack_padded(states, cells, np.shape(batch), self.config)

    def user_vectors(self, batch: Any) -> Tensor:
        """[B, D], to be multiplied by `item_vectors`: each history's last state, with no dropout or graph."""
        with torch.no_grad():
            states = self.backend.last_hidden(self.weights(), self.config, self._pack(batch)[0])
            return self._for_scoring(states)

    def loss(self, batch: Batch, objective: Objective | None = None) -> Tensor:
        """The mean loss over the batch's targets; by default the paper's. Fused into one autograd node."""
        objective = objective or Objective()
        batch = check_batch(batch, self.config, objective, self.device)
        backend = choose(self.requested_backend, self.item_table.inputs, self.config, objective)
        return backend.loss(self.weights(), self.config, batch, objective, self._dropout_key())

    def weights(self) -> Weights:
        """The parameters themselves, arranged as the ops take them."""
        if not torch.compiler.is_compiling() and (layer := self.stock_layers.changed(self)):
            raise InputError(
                f"{layer} was replaced, hooked or given another setting, but fused kernels read only its "
                "weights. Set it in SASRecConfig, or build your own model from sasrec_fast.ops"
            )
        names = BlockWeights._fields
        return Weights(
            items=self.item_table,
            columns=self.column_tables(),
            embedding_norm=_affine(self.embedding_norm),
            blocks=[
                BlockWeights(*[_affine(getattr(block, name)) for name in names]) for block in self.blocks
            ],
            final_norm=_affine(self.final_norm),
        )

    def _pack(self, batch: Any) -> tuple[Packed, Tensor | None]:
        if isinstance(batch, Batch):
            raise InputError("a Batch goes to `loss`; pass its `packed` to get states")
        if isinstance(batch, Packed):
            return check_packed(batch, self.config, self.device), None
        return pack_padded(as_padded(batch, self.config).to(self.device), self.config)

    def _dropout_key(self) -> Tensor | None:
        return fresh_key(self.device) if self.training and self.config.dropout else None


def _affine(layer: Any) -> Any:
    return None if layer is None else Affine(layer.weight, layer.bias)
