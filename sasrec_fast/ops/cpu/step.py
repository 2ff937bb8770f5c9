"""The fused CPU step: one native call for all of a batch's gradients, and one to apply them."""

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ...kernels.cpu.arrays import NO_IDS, NO_ROWS, GradientBuffers, floats, ids, ragged
from ...kernels.cpu.loader import native
from ...spec.config import AdamSettings, SASRecConfig
from ..definition import muon
from ..definition.adam import Adam, Gradients, momentum_fade
from ..step import Plan, Share, Stepper
from ..weights import Weights
from . import arguments
from .arguments import threads


class CpuAdam(Adam):
    bf16 = False  # whether Muon's products are

    def __init__(self, weights: Weights, config: SASRecConfig, settings: AdamSettings) -> None:
        super().__init__(weights, config, settings)
        dense, tables = self.dense, self.tables
        state = self.dense_moments, self.table_moments, self.row_steps
        shapes = [(*each, each.gain) if each else (0, 0, 0, 0.0) for each in self.matrices]

        def kernel() -> Any:  # holds no `self`: a cycle would keep the moments until the collector runs
            # numpy() itself, which never copies: the kernel must write to the parameters, or refuse them.
            return native().Adam(
                [tensor.numpy() for tensor in dense],
                [tensor.numpy() for tensor in tables],
                *(tensor.numpy() for tensor in state),
                [tensor.ndim > 1 for tensor in dense],
                config.dim,
                (settings.beta1, settings.beta2, settings.eps, settings.weight_decay, settings.clip),
                momentum_fade(settings),
                settings.lazy,
                shapes,
                (settings.muon, *muon.POLYNOMIAL, muon.SMALLEST_NORM),
                muon.ROUNDS,
            )

        self.kernel = arguments.Borrower([*dense, *tables, *state], kernel)

    def apply(self, gradients: Gradients, rate: float, step: int) -> bool:
        arrays = floats(gradients.dense), ids(gradients.rows), floats(gradients.values)
        how = rate, step, threads(), self.bf16, False
        return math.isfinite(gradients.loss) and self.kernel().apply(*arrays, *how)


class CpuStepper(Stepper):
    """Everything that stays the same is set up once for a plan, so that a step costs little Python."""

    adam: CpuAdam
    _plan: Plan | None = None
    _buffers: GradientBuffers | None = None

    def __init__(self, *how: Any) -> None:
        super().__init__(*how)
        self._bf16 = self.adam.bf16 = self.settings.precision == "bf16"

    def run(self, plan: Plan) -> list[float]:
        try:
            return super().run(plan)
        finally:  # between steps, item rows that no batch has read may be behind with their updates
            self.adam.kernel().settle(threads())

    def losses(self, plan: Plan, shares: list[Share], keys: Tensor) -> Iterator[float]:
        if self.settings.team is not None:
            yield from super().losses(plan, shares, keys)
            return
        # No tensor is made or asked anything between steps: with cold caches that is a tenth of a short one.
        may_put_off = self.objective.loss != "softmax"  # which reads every row
        for step, (share, key, rate) in enumerate(zip(shares, keys.tolist(), plan.rates, strict=False)):
            loss, buffers, count = self._fill(plan, share, key)
            dense, rows, values = buffers.arrays
            how = rate, plan.first_step + step, threads(), self._bf16, may_put_off
            taken = math.isfinite(loss) and self._adam.apply(dense, rows[:count], values[:count], *how)
            yield loss if taken else math.nan

    def gradients(self, plan: Plan, share: Share, key: Tensor) -> Gradients:
        loss, buffers, count = self._fill(plan, share, int(key))
        return Gradients(loss, buffers.dense, buffers.rows[:count], buffers.values[:count])

    def _fill(self, plan: Plan, share: Share, step_key: int) -> tuple[float, GradientBuffers, int]:
        """The loss, the gradients, and how many table rows those have."""
        if plan is not self._plan:
            self._prepare(plan)
        objective, own = self.objective, share.own
        events, starts, ends = self._windows
        packed, targets, _ = self._packer((events, starts[own], ends[own]), share.first_row, self._columns)
        seen = (self._seen[0], self._seen[1][own], self._seen[2][own])
        negatives = NO_IDS
        if objective.loss != "softmax":
            negatives = self._negatives(packed, seen, share, step_key)
            seen = seen if objective.sharing == "batch" else NO_ROWS
        self._adam.catch_up([packed[0]], [targets, negatives], threads())
        buffers = self._room(len(targets), negatives.size)
        scored = (targets, negatives, seen, self._log_q, share.target_count)
        how = self._rates, step_key, self._bf16, buffers.arrays, threads()
        # Threads that run out of tiles bring Adam's other rows up to date.
        loss, rows = self._network.gradients(packed, self._form, scored, *how, behind=self._adam)
        return loss, buffers, rows

    def _prepare(self, plan: Plan) -> None:
        config, objective = self.config, self.objective
        self._plan, self._table_rows = plan, self.weights.items.size
        self._adam = self.adam.kernel()
        self._network = arguments.network(self.weights, config)
        self._form = arguments.loss_form(
            objective, objective.negatives, config.items, config.scores == "cosine"
        )
        self._rates = arguments.dropout_rates(config, training=True)
        self._log_q, self._pool = floats(self.log_q), ids(self.pool)
        self._windows = ragged(plan.windows)
        self._columns = [ids(plan.columns[name]) for name, _ in config.columns]
        self._seen = ragged(plan.seen if objective.exclude_seen else None)
        sequences = min(plan.batch_size, plan.windows.size)
        # Untouched pages cost nothing, so there is room for the longest batch that could be.
        tokens = sequences * min(config.max_len, int(plan.windows.lengths.max()))
        self._packer = arguments.Packer(config, tokens, sequences, with_targets=True)
        if objective.sampling == "in-batch":
            self._pool_packer = arguments.Packer(config, tokens, sequences, with_targets=True)

    def _negatives(self, packed: tuple[Any, ...], seen: tuple[Any, ...], share: Share, key: int) -> Any:
        pool = self._pool
        if self.objective.sampling == "in-batch":
            events, starts, ends = self._windows
            pool = self._pool_packer((events, starts[share.batch], ends[share.batch]))[1]
            pool = pool[pool != 0]
        source = (key, seen, pool, share.first_row)
        return arguments.negatives(packed[2], packed[3], self.objective, self.config.items, *source)

    def _room(self, tokens: int, negatives: int) -> GradientBuffers:
        needed = arguments.table_touches(self.objective, tokens, negatives, self._table_rows)
        if self._buffers is None or len(self._buffers.arrays[1]) < needed:
            rows = min(self._table_rows, 2 * needed)
            self._buffers = GradientBuffers(self._network.dense_size, rows, self.config.dim)
        return self._buffers
