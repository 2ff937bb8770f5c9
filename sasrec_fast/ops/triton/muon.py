"""Muon on the GPU: products around Adam's kernels. None waits for the host, so a graph holds them."""

import torch
from torch import Tensor

from ...kernels.gpu.adam import RATE, Progress, Update
from ...spec.config import AdamSettings
from ..definition.muon import BlockMatrices, orthogonalised


class MuonUpdate:
    """Lets Adam check, clip and average every gradient, then replaces its move of the blocks' matrices."""

    def __init__(
        self, adam: Update, settings: AdamSettings, dense: list[Tensor], matrices: list[BlockMatrices | None]
    ) -> None:
        self.adam, self.settings, state = adam, settings, adam.state
        numbers = torch.arange(len(state.slots)).split([tensor.numel() for tensor in dense])
        upright = [
            (each.T if kind.rows < kind.columns else each, kind.gain)
            for own, kind in zip(numbers, matrices, strict=True)
            if kind
            for each in own.view(kind)
        ]
        # Padded with zeros to one shape, all matrices share each launch.
        shape = len(upright), *(max(each.shape[side] for each, _ in upright) for side in (0, 1))
        layout, gains = torch.full(shape, -1), torch.zeros(shape)
        for index, (each, gain) in enumerate(upright):
            layout[index, : len(each), : each.shape[1]], gains[index] = each, gain * settings.muon
        cells = (layout.flatten() >= 0).nonzero()[:, 0]
        self.cells, self.places, self.gains = (
            part.to(state.dense.device) for part in (cells, layout.flatten()[cells], gains.flatten()[cells])
        )
        self.slots, self.stack = state.slots[self.places].long(), state.dense.new_zeros(shape)

    def __call__(self, scalars: Tensor, progress: Progress, ids: Tensor | None) -> None:
        state, settings, rate = self.adam.state, self.settings, scalars[RATE.value]
        means, squares = state.dense_moments
        values, earlier = state.dense[self.slots], means[self.places]
        self.adam(scalars, progress, ids)
        squares.index_fill_(0, self.places, 0)
        # Nesterov's look ahead, without the gradient, which the kernel has cleared.
        ahead = earlier.lerp(means[self.places], 1 + settings.beta1)
        self.stack.view(-1).index_copy_(0, self.cells, ahead)
        move = orthogonalised(self.stack).flatten()[self.cells] * self.gains
        moved = values - rate * move.add_(values, alpha=settings.weight_decay)
        state.dense.index_copy_(0, self.slots, values.where(progress.halted != 0, moved))
