"""The top items for a few histories on the CPU, with no tensors: they would cost more than the arithmetic."""

from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...kernels.cpu.arrays import NO_FLOATS, NO_IDS, NO_ROWS, flags, floats
from ...kernels.cpu.loader import native
from ...spec.config import SASRecConfig
from ..backend import Backend, Searcher, end_to_end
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

    def many(
        self, histories: list[np.ndarray], k: int, exclude: list[np.ndarray], allowed: Tensor | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        config, k, count = self.config, min(k, self.config.items), len(histories)
        network, table = self._borrowed()
        events, threads = end_to_end(histories), 1 if count == 1 else arguments.threads()
        unknown = [np.zeros_like(events[0]) for _ in config.columns]
        packer = arguments.Packer(config, min(len(events[0]), count * config.max_len), count)
        users = np.empty((count, config.dim), np.float32)
        network.last_states(packer(events, 0, unknown)[0], users, threads)
        if config.scores == "cosine":
            users /= np.maximum(np.sqrt(np.square(users).sum(1, keepdims=True)), 1e-12)
        if self._sketched:
            self._renew_sketch(table)
        scores, items = np.empty((count, k), np.float32), np.empty((count, k), np.int32)
        wanted = end_to_end(exclude), self._extras(events, threads), k, flags(allowed)
        native().top_k(users, table, config.dim, *wanted, self.sketch, scores, items, threads)
        return scores, items

    def _extras(self, events: tuple[Any, Any, Any], threads: int) -> tuple[Any, ...]:
        if self._mix is None:
            return NO_FLOATS, NO_ROWS, NO_FLOATS
        bias, bonuses = self._mix
        offsets = np.array([0, *accumulate(bonuses.room(events[2] - events[1]).tolist())], np.int64)
        return bias, *bonuses(events, offsets, threads)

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
