"""Adam and Muon on the GPU, and the padded copy of the dense parameters that the fused step shares."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...kernels.gpu.adam import RECORD, Progress, State, Update
from ...kernels.gpu.launch import Run
from ...kernels.gpu.muon import Matrix, Muon
from ...spec.config import AdamSettings, SASRecConfig
from ..definition.adam import Adam, Gradients, momentum_fade
from ..definition.muon import POLYNOMIAL, ROUNDS, SMALLEST_NORM
from ..items import ItemTable
from ..weights import Weights


def padded_width(size: int) -> int:
    """Rows of a multiple of 16 numbers are read 16 bytes at a time."""
    return size + -size % 16


def step_scalars(settings: AdamSettings, target_counts: Tensor, rates: Tensor, steps: Tensor) -> Tensor:
    """[steps, 6], in the order that the kernels' `adam` module names. The loss starts at zero."""
    corrections = [1 - beta ** (steps.double() + 1) for beta in (settings.beta1, settings.beta2)]
    per_target = 1 / target_counts.double().clamp(min=1)
    numbers = torch.stack([torch.zeros_like(per_target), per_target, rates.double(), *corrections], 1).float()
    return torch.cat([numbers.view(torch.int32), steps.int()[:, None]], 1).view(torch.float32)


class TritonAdam(Adam):
    """`padded` and `sums` are the model's weights and their gradients as the step's kernels take them.

    All but the item tables are views of one buffer each. The model's own tensors stay the truth: they are
    read into `padded` before steps, and written back after them.
    """

    def __init__(self, weights: Weights, config: SASRecConfig, settings: AdamSettings) -> None:
        super().__init__(weights, config, settings)
        dense, like = weights.dense(config), self.tables[0]
        shapes = {id(tensor): _Shape(tensor, weights) for tensor in dense}
        # Matrices first, so that one comparison says whether weight decay applies.
        size = decayed = 0
        for tensor in sorted(dense, key=lambda tensor: -tensor.ndim):
            shapes[id(tensor)].start = size
            size += math.prod(shapes[id(tensor)].padded)
            decayed = size if tensor.ndim > 1 else decayed
        numbers = torch.arange(size)
        slots = [shapes[id(tensor)].unpadded(numbers).flatten() for tensor in dense]
        self.slots = torch.cat([numbers[:0], *slots]).to(like.device)
        matrices = list(self._matrices([shapes[id(tensor)] for tensor in dense]))
        self.state = State(
            like.new_zeros(size), like.new_zeros(size), self.slots.int(), decayed,
            min((each.slot for each in matrices), default=decayed), self.dense_moments, self.tables,
            like.new_zeros(self.table_moments.shape[1:]), self.table_moments, self.row_steps,
        )  # fmt: skip
        fades = (settings.beta1, settings.beta2, momentum_fade(settings))
        self.kernels = Update(
            self.state, fades, settings.eps, settings.weight_decay, settings.clip, settings.lazy
        )
        options = (ROUNDS, *POLYNOMIAL, SMALLEST_NORM, 1 - settings.beta1, settings.weight_decay)
        self.muon = Muon(self.state, matrices, options) if matrices else None
        self.progress = Progress.of(1, like.device)

        def arranged(flat: Tensor, items: ItemTable) -> Weights:
            views = tree_map_only(
                Tensor, lambda t: shapes[id(t)].view(flat) if id(t) in shapes else None, weights
            )
            return views._replace(items=items)

        self.padded = arranged(self.state.dense, tree_map_only(Tensor, Tensor.detach, weights.items))
        self.sums = arranged(self.state.d_dense, weights.items.by_tensor(self.state.d_tables))
        for name, table in weights.columns.items():
            if not config.learns(name):
                self.padded.columns[name] = F.pad(table, (0, padded_width(config.dim) - config.dim))

    def _matrices(self, shapes: list["_Shape"]) -> Iterator[Matrix]:
        moment = 0
        for shape, kind in zip(shapes, self.matrices, strict=True):
            for layer in range(kind.stacked if kind else 0):
                assert kind is not None
                slot = shape.start + layer * math.prod(shape.padded[1:])
                first = moment + layer * kind.rows * kind.columns
                yield Matrix(slot, first, kind.rows, kind.columns, kind.gain * self.settings.muon)
            moment += math.prod(shape.plain)

    def update(self, run: Run, scalars: Tensor, progress: Progress, ids: Tensor | None) -> None:
        """From the gradients in `sums`, once `kernels.claim` has seen the `ids`."""
        judged = self.kernels(run, scalars, progress, ids)
        if self.muon is not None:
            self.muon(run, judged)

    def read_weights(self) -> None:
        if self.dense:
            self.state.dense.index_copy_(0, self.slots, torch.cat([each.flatten() for each in self.dense]))

    def write_weights(self) -> None:
        if self.dense:
            pieces = self.state.dense[self.slots].split([tensor.numel() for tensor in self.dense])
            shaped = [piece.view_as(tensor) for piece, tensor in zip(pieces, self.dense, strict=True)]
            torch._foreach_copy_(self.dense, shaped)

    def apply(self, gradients: Gradients, rate: float, step: int) -> bool:
        self.read_weights()
        applied = self.apply_to_padded(gradients, rate, step)
        self.write_weights()
        return applied

    def apply_to_padded(self, gradients: Gradients, rate: float, step: int) -> bool:
        state = self.state
        state.d_dense.index_copy_(0, self.slots, gradients.dense)
        state.d_tables.index_copy_(0, gradients.rows.long(), gradients.values)
        rates = torch.tensor([rate], dtype=torch.float64)
        scalars = step_scalars(self.settings, torch.ones(1), rates, torch.tensor([step]))[0]
        scalars[0] = gradients.loss
        self.progress.restart()
        run, ids = Run(state.dense, 0, 0), gradients.rows.int() % len(self.tables[0])
        self.kernels.claim(run, ids)
        self.update(run, scalars.to(run.device), self.progress, ids)
        return bool(self.progress.records[0, RECORD.index("applied")])

    def take_gradients(self, scalars: Tensor, ids: Tensor | None) -> Gradients:
        """Empties the sums that a step's kernels left. `ids`, if known, include every row with a gradient."""
        state, size = self.state, len(self.tables[0])
        if ids is None:
            rows = state.d_tables.any(1).nonzero()[:, 0]
        else:
            distinct = ids.unique().long()
            rows = torch.cat([distinct + table * size for table in range(len(self.tables))])
            rows = rows[state.d_tables[rows].any(1)]
        loss, per_target = scalars[:2].tolist()
        dense, values = state.d_dense[self.slots] * per_target, state.d_tables[rows] * per_target
        state.d_dense.zero_()
        state.d_tables.index_fill_(0, rows, 0)
        return Gradients(loss * per_target, dense, rows.int(), values)


class _Shape:
    """Where one parameter lies in the flat buffer. q, k and v are padded each on its own."""

    def __init__(self, tensor: Tensor, weights: Weights) -> None:
        stacked = any(tensor is part for block in weights.blocks for part in block.qkv)
        by_row = any(tensor is table for table in weights.columns.values())
        layers = len(tensor) if by_row else 3 if stacked else 1
        self.plain = (layers, len(tensor) // layers, *tensor.shape[1:])
        self.padded = (layers, *map(padded_width, self.plain[1:]))
        if by_row:
            self.padded = (layers, 1, self.padded[2])
        self.start = 0

    def _whole(self, flat: Tensor) -> Tensor:
        return flat[self.start : self.start + math.prod(self.padded)].view(self.padded)

    def view(self, flat: Tensor) -> Tensor:
        return self._whole(flat).flatten(0, 1)

    def unpadded(self, flat: Tensor) -> Tensor:
        return self._whole(flat)[tuple(slice(size) for size in self.plain)]
