"""What the adapters share: another library's module keeps its parameters, and our kernels read them."""

import warnings
from operator import attrgetter

import torch
from torch import Tensor, nn

from ..ops.backend import FallbackWarning
from ..ops.items import ItemTable
from ..ops.weights import Affine, BlockWeights, Weights
from .sources import Keys


def weights_in(
    module: nn.Module, keys: Keys, blocks: int, items: Tensor, positions: Tensor | None
) -> Weights:
    """Looked up afresh, so that gradients and new values reach the module's own parameters."""

    def tensor(key: str, block: int) -> Tensor:
        parts = [attrgetter(name.format(block))(module) for name in keys[key]]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def layer(name: str, block: int = 0) -> Affine:
        return Affine(tensor(f"{name}.weight", block), tensor(f"{name}.bias", block))

    first, last = (
        layer(name) if f"{name}.weight" in keys else None for name in ("embedding_norm", "final_norm")
    )
    stack = [
        BlockWeights(*(layer(f"blocks.{{}}.{name}", block) for name in BlockWeights._fields))
        for block in range(blocks)
    ]
    return Weights(
        ItemTable(items), {} if positions is None else {"positions": positions}, first, stack, last
    )


def warn_of_own_layers(library: str, cause: str) -> None:
    message = f"{library}'s own, slower layers run, as the fused kernels lack {cause}"
    warnings.warn(message, FallbackWarning, stacklevel=3)
