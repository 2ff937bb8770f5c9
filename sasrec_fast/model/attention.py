"""The attention weights that the fused kernels never store, worked out again in plain PyTorch."""

import torch
from torch import Tensor

from ..ops.backend import Backend
from ..ops.checks import check_packed
from ..ops.definition.counters import Dropout
from ..ops.definition.layers import Sequences, attention_weights
from ..spec.packed import Packed
from .network import SASRec
from .parameters import SASRecParameters


class _Recorder(Backend):
    def __init__(self) -> None:
        self.maps: list[Tensor] = []

    def causal_attention(
        self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, dropout: Dropout
    ) -> Tensor:
        self.maps.append(attention_weights(q, k, sequences))
        return super().causal_attention(q, k, v, sequences, dropout)


@torch.no_grad()
def attention_maps(network: SASRecParameters, packed: Packed) -> Tensor:
    """[blocks, B, H, longest, longest]: how much each token (row) attends to each token (column).

    Each sequence starts at index 0, and rows past its end are zero. Memory grows with B * longest^2.
    """
    config, device = network.config, network.device
    packed = check_packed(packed, config, device)
    lengths = packed.offsets.diff()
    if not config.blocks or not packed.longest:
        shape = (config.blocks, len(lengths), config.heads, packed.longest, packed.longest)
        return network.item_table.inputs.new_zeros(shape)
    recorder = _Recorder()
    recorder.hidden(SASRec.weights(network), config, packed, None)  # type: ignore[arg-type]
    real = torch.arange(packed.longest, device=device) < lengths[:, None]
    return torch.stack(recorder.maps) * real[:, None, :, None]
