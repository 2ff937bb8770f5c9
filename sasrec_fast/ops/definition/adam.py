"""The definition of the update, in plain PyTorch, and the state that every back end's Adam keeps."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...errors import InputError
from ...spec.config import AdamSettings, SASRecConfig
from ..weights import Weights
from .muon import BlockMatrices, block_matrices, orthogonalised


class Gradients(NamedTuple):
    """A step's result. A back end may reuse these buffers for its next step."""

    loss: float
    dense: Tensor  # flat, in the order of `Weights.dense`
    rows: Tensor  # int32 [R], ascending, in `ItemTable`'s numbering
    values: Tensor  # [R, D]


def momentum_fade(settings: AdamSettings) -> float:
    """With no gradient, each move is this share of the one before. Less if beta2 < beta1, to stay below 1."""
    return settings.beta1 and settings.beta1 / math.sqrt(max(settings.beta1, settings.beta2))


class Adam:
    def __init__(self, weights: Weights, config: SASRecConfig, settings: AdamSettings) -> None:
        self.settings = settings
        self.dense = [tensor.detach() for tensor in weights.dense(config)]
        self.tables = [tensor.detach() for tensor in weights.items.trained()]
        self.matrices = [each if settings.muon else None for each in block_matrices(weights, config)]
        like, rows = self.tables[0], weights.items.size
        # Index 0 is the gradient's running mean, index 1 its square's, which Muon does not read.
        self.dense_moments = like.new_zeros(2, sum(tensor.numel() for tensor in self.dense))
        self.table_moments = like.new_zeros(2, rows, like.shape[1])
        # How many steps each row of a lazy table is up to date with.
        self.row_steps = like.new_zeros(rows * settings.lazy, dtype=torch.int32)

    def state_dict(self) -> dict[str, Tensor]:
        """The same on every back end, so a run can resume on another."""
        moments = {"dense_moments": self.dense_moments, "table_moments": self.table_moments}
        return moments | ({"row_steps": self.row_steps} if self.settings.lazy else {})

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, own in self.state_dict().items():
            if name not in state or state[name].shape != own.shape:
                raise InputError(f"the stored optimizer's {name} do not fit this model")
            own.copy_(state[name])

    def apply(self, gradients: Gradients, rate: float, step: int) -> bool:
        """The update of `step`, counted from 0. Changes nothing, and says so, if anything is not finite."""
        norm = math.hypot(float(gradients.dense.norm()), float(gradients.values.norm()))
        if not math.isfinite(norm + gradients.loss):
            return False
        scale = self.settings.clip / norm if 0 < self.settings.clip < norm else 1.0
        sizes = [tensor.numel() for tensor in self.dense]
        for tensor, matrices, gradient, moments in zip(
            self.dense,
            self.matrices,
            gradients.dense.split(sizes),
            self.dense_moments.split(sizes, 1),
            strict=True,
        ):
            if matrices:
                self._update_matrices(tensor, matrices, gradient * scale, moments[0], rate)
            else:
                self._update(
                    tensor, gradient.view_as(tensor) * scale, moments.view(2, *tensor.shape), rate, step
                )
        size = self.tables[0].shape[0]
        for index, (table, moments) in enumerate(
            zip(self.tables, self.table_moments.split(size, 1), strict=True)
        ):
            own = (gradients.rows // size == index) & gradients.values.any(1)
            rows, values = gradients.rows[own].long() % size, gradients.values[own] * scale
            if self.settings.lazy:
                touched, touched_moments = table[rows], moments[:, rows]
                row_steps = self.row_steps[index * size :]
                self._catch_up(touched, touched_moments, (step - row_steps[rows]).clamp(min=0), rate, step)
                self._update(touched, values, touched_moments, rate, step)
                table[rows], moments[:, rows], row_steps[rows] = touched, touched_moments, step + 1
            else:
                self._update(table, torch.zeros_like(table).index_copy_(0, rows, values), moments, rate, step)
        return True

    def _update(self, tensor: Tensor, gradient: Tensor, moments: Tensor, rate: float, step: int) -> None:
        settings = self.settings
        mean = moments[0].lerp_(gradient, 1 - settings.beta1)
        square = moments[1].lerp_(gradient.square(), 1 - settings.beta2)
        if tensor.ndim > 1:
            tensor.mul_(1 - rate * settings.weight_decay)
        self._move(tensor, mean, square, rate, step)

    def _update_matrices(
        self, tensor: Tensor, matrices: BlockMatrices, gradient: Tensor, mean: Tensor, rate: float
    ) -> None:
        settings = self.settings
        ahead = mean.lerp_(gradient, 1 - settings.beta1).lerp(gradient, 1 - settings.beta1)  # Nesterov's
        move = orthogonalised(ahead.view(matrices)).reshape_as(tensor)
        tensor.mul_(1 - rate * settings.weight_decay).sub_(move, alpha=rate * settings.muon * matrices.gain)

    def _catch_up(self, rows: Tensor, moments: Tensor, missed: Tensor, rate: float, step: int) -> None:
        """What `missed` updates with no gradient would have done, at this step's rate and corrections."""
        settings, fade, missed = self.settings, momentum_fade(self.settings), missed[:, None].to(rows.dtype)
        rows.mul_(max(0.0, 1 - rate * settings.weight_decay) ** missed)
        self._move(rows, moments[0] * (fade / (1 - fade) * (1 - fade**missed)), moments[1], rate, step)
        moments[0].mul_(settings.beta1**missed)
        moments[1].mul_(settings.beta2**missed)

    def _move(self, tensor: Tensor, mean: Tensor, square: Tensor, rate: float, step: int) -> None:
        settings = self.settings
        spread = (square / (1 - settings.beta2 ** (step + 1))).sqrt_().add_(settings.eps)
        tensor.addcdiv_(mean, spread, value=-rate / (1 - settings.beta1 ** (step + 1)))
