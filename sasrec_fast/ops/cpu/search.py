"""The top items for one history on the CPU, with no tensors: they would cost more than the arithmetic."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...kernels.cpu.arrays import NO_FLOATS, NO_IDS, NO_ROWS, flags, floats
from ...kernels.cpu.loader import native
from ...spec.config import SASRecConfig
from ..backend import Backend, Searcher
from ..definition.signals import Mix
from ..weights import Weights
from . import arguments
from .signals import Bonuses

# A table too large for a core's own cache gets a bf16 sketch, once enough calls have come to repay it.
SKETCH_FROM_BYTES, SKETCH_FROM_CALL = 2 << 20, 32


class CpuSearcher(Searcher):
    def __init__(
        self, backend: Backend, weights: Weights, config: SASRecConfig, table: Tensor, mix: Mix | None = None
    ) -> None:
        super().__init__(backend, weights, config, table, mix)
        self._mix = mix and (floats(mix.bias), Bonuses(mix.tables, mix.mixer))
        self._borrowed = arguments.Borrower(
            [*weights.tensors(), table],
            lambda: (arguments.network(weights, config), [floats(table)]),
        )
        # An inference tensor does not count its changes, so a sketch of one could go stale unseen.
        self._sketched = table.nbytes >= SKETCH_FROM_BYTES and not table.is_inference()
        self._stamp, self._calls, self.sketch = ("", -1, b""), 0, NO_IDS

    def __call__(
        self, history: list[int], k: int, exclude: list[int], allowed: Tensor | None = None
    ) -> tuple[list[float], list[int]]:
        config, k = self.config, min(k, self.config.items)
        network, table = self._borrowed()
        recent = history[-config.max_len :]
        user = np.empty(config.dim, np.float32)
        unknown = [np.zeros(len(recent), np.int32) for _ in config.columns]
        packed, _, _ = arguments.Packer(config, len(recent), 1)(_one_row(recent), 0, unknown)
        network.last_states(packed, user, 1)
        if config.scores == "cosine":
            user /= max(float(np.linalg.norm(user)), 1e-12)
        if self._sketched:
            self._renew_sketch(table)
        scores, items = np.empty(k, np.float32), np.empty(k, np.int32)
        wanted = _one_row(exclude), self._extras(history), k, flags(allowed)
        native().top_k(user, table, config.dim, *wanted, self.sketch, scores, items, 1)
        found = np.count_nonzero(items)
        return scores[:found].tolist(), items[:found].tolist()

    def _extras(self, history: list[int]) -> tuple[Any, ...]:
        if self._mix is None:
            return NO_FLOATS, NO_ROWS, NO_FLOATS
        bias, bonuses = self._mix
        return bias, *bonuses(_one_row(history), np.array([0, bonuses.room(len(history))]), 1)

    def _renew_sketch(self, table: list[Any]) -> None:
        # The table is not meant to change. This notices what torch counts, and any change to most rows.
        stamp = native().__name__, self.table._version, table[0][:: len(table[0]) // 64 + 1, 0].tobytes()
        if stamp != self._stamp:
            self._stamp, self._calls, self.sketch = stamp, 0, NO_IDS
        self._calls = calls = self._calls + 1
        if calls == SKETCH_FROM_CALL:
            size = native().sketch_size(table, self.config.dim)
            sketch = torch.empty(size, dtype=torch.int32, device="cpu").numpy()  # torch's memory is aligned
            native().sketch(table, self.config.dim, sketch)
            self.sketch = sketch


def _one_row(values: list[int]) -> tuple[Any, Any, Any]:
    bounds = np.array([0, len(values)], np.int64)
    return np.array(values, np.int32), bounds[:1], bounds[1:]
