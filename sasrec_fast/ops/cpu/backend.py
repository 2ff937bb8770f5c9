"""The `cpu` back end: C++ SIMD kernels. They compute in float32, whatever type comes in."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...kernels.cpu import loader
from ...kernels.cpu.arrays import NO_IDS, GradientBuffers, empty, flags, floats, ids, ragged
from ...kernels.cpu.loader import native
from ...spec.config import AdamSettings, Objective, SASRecConfig
from ...spec.packed import Batch, Packed, Ragged
from ..backend import Backend, Searcher
from ..definition.adam import Adam
from ..definition.losses import WithGradients, refuse_second_derivative
from ..definition.ranking import Extras
from ..definition.signals import CONTEXT, EVIDENCE, Mix, Mixer, Tables
from ..native import NativeBackend, Tensors
from ..step import Stepper, StepSettings
from ..weights import Weights
from . import arguments
from .arguments import threads
from .search import CpuSearcher
from .signals import Bonuses, followers, table_arrays
from .step import CpuAdam, CpuStepper

_NARROW = (torch.bfloat16, torch.float16)


class CpuBackend(NativeBackend):
    name = package = "cpu"
    followers = staticmethod(followers)

    @property
    def precisions(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("fp32", "bf16") if native().has_bf16() else ("fp32",)

    def fast_precision(self, device: torch.device) -> str:
        return "bf16" if native().has_bf16() and not native().bf16_is_slower() else "fp32"

    def refusal(self, device: torch.device, dtype: torch.dtype) -> str | None:
        if device.type != "cpu":
            return f"its kernels run on the CPU, and the tensors are on {device}"
        if dtype != torch.float32 and dtype not in _NARROW:
            return f"its kernels take float32, bfloat16 or float16, not {dtype}"
        try:
            native()
        except ImportError as error:
            return (
                f"the C++ kernels were not built ({error}). To get them, install a C++17 compiler "
                "(g++ or clang++) and Python's headers, then install sasrec-fast again. "
                "In a checkout, run: pip install -e ."
            )
        except ValueError as error:
            return str(error)
        return None

    def instruction_set(self) -> str:
        return loader.instruction_set()

    def run(self, op: str, tensors: Tensors, **options: Any) -> tuple[Tensor, ...]:
        if not any(tensor is not None and tensor.dtype in _NARROW for tensor in tensors):
            return super().run(op, tensors, **options)
        widened = [t.float() if t is not None and t.dtype in _NARROW else t for t in tensors]
        dtype = next(tensor.dtype for tensor in tensors if tensor is not None)
        return tuple(output.to(dtype) for output in super().run(op, widened, **options))

    def sampled_scores(self, hidden: Tensor, table: Tensor, ids: Tensor) -> Tensor:
        # Shared rows are one plain matrix product, with nothing to fuse.
        return (Backend if ids.ndim == 1 else NativeBackend).sampled_scores(self, hidden, table, ids)

    def hidden(self, weights: Weights, config: SASRecConfig, packed: Packed, key: Tensor | None) -> Tensor:
        if torch.compiler.is_compiling():
            return self.op_by_op(weights, config, packed, key)
        return _States.apply(weights, config, packed, key, weights.items.inputs, *weights.dense(config))

    def last_hidden(self, weights: Weights, config: SASRecConfig, packed: Packed) -> Tensor:
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            return super().last_hidden(weights, config, packed)
        states = empty(packed.offsets.shape[0] - 1, config.dim)
        network = arguments.kept_network(weights, config)
        network.last_states(arguments.packed_arrays(packed, config), states.numpy(), threads())
        return states.to(weights.items.inputs.dtype)

    def scoring_loss(
        self, hidden: Tensor, table: Tensor, batch: Batch, objective: Objective, cosine: bool
    ) -> Tensor:
        form, scored, touches = _scoring(batch, objective, table.shape[0], table.shape[0], cosine)
        dhidden, buffers = empty(*hidden.shape), GradientBuffers(0, touches, table.shape[1])
        loss, rows = native().loss(
            *(floats(hidden), [floats(table)], table.shape[1], ids(batch.packed.offsets), form, scored),
            *(dhidden.numpy(), buffers.arrays, threads()),
        )
        return _tied(loss, [dhidden, buffers.whole_table(rows, table.shape[0])], [hidden, table])

    def loss(
        self, weights: Weights, config: SASRecConfig, batch: Batch, objective: Objective, key: Tensor | None
    ) -> Tensor:
        network, items, dense = arguments.network(weights, config), weights.items, weights.dense(config)
        cosine = config.scores == "cosine"
        form, scored, touches = _scoring(batch, objective, len(items.scored), items.size, cosine)
        buffers = GradientBuffers(network.dense_size, touches, config.dim)
        rates = arguments.dropout_rates(config, training=key is not None)
        loss, rows = network.gradients(
            *(arguments.packed_arrays(batch.packed, config), form, scored, rates, arguments.key_value(key)),
            *(False, buffers.arrays, threads()),
        )
        of_items = items.by_tensor(buffers.whole_table(rows, items.size))
        return _tied(loss, of_items.trained() + buffers.split(dense), items.trained() + dense)

    def top_k(
        self,
        users: Tensor,
        table: Tensor,
        k: int,
        exclude: Ragged | None = None,
        allowed: Tensor | None = None,
        extras: Extras | None = None,
    ) -> tuple[Tensor, Tensor]:
        scores, items = empty(users.shape[0], k), np.empty((users.shape[0], k), np.int32)
        ranked = _ranked(users, table, exclude, extras)
        native().top_k(*ranked, k, flags(allowed), NO_IDS, scores.numpy(), items, threads())
        return scores.to(users.dtype), torch.from_numpy(items)

    def rank(
        self,
        users: Tensor,
        table: Tensor,
        targets: Tensor,
        exclude: Ragged | None = None,
        extras: Extras | None = None,
    ) -> Tensor:
        return self.rank_and_top(users, table, targets, 0, exclude, extras)[0]

    def rank_and_top(
        self,
        users: Tensor,
        table: Tensor,
        targets: Tensor,
        k: int,
        exclude: Ragged | None = None,
        extras: Extras | None = None,
    ) -> tuple[Tensor, Tensor]:
        ranks, items = np.empty(users.shape[0], np.int32), np.empty((users.shape[0], k), np.int32)
        top = k, np.empty(items.shape, np.float32), items
        native().rank(*_ranked(users, table, exclude, extras), ids(targets), ranks, *top, threads())
        return torch.from_numpy(ranks), torch.from_numpy(items)

    def evidence(self, histories: Ragged, tables: Tables, candidates: Tensor) -> tuple[Tensor, Tensor]:
        found, context = empty(*candidates.shape, EVIDENCE), empty(histories.size, CONTEXT)
        results = found.numpy(), context.numpy()
        native().evidence(ragged(histories), table_arrays(tables), ids(candidates), *results, threads())
        return found, context

    def bonuses(self, histories: Ragged, tables: Tables, mixer: Mixer) -> tuple[Ragged, Tensor]:
        kernel = Bonuses(tables, mixer)
        offsets = np.r_[0, np.cumsum(kernel.room(histories.lengths.numpy()))]
        items, values = kernel(ragged(histories), offsets, threads())
        return Ragged(*map(torch.from_numpy, items)), torch.from_numpy(values)

    def pack(self, histories: Ragged, config: SASRecConfig, first_row: int = 0) -> Packed:
        tokens = int(histories.lengths.clamp(0, config.max_len).sum())
        packer = arguments.Packer(config, tokens, histories.size)
        arrays, _, longest = packer(ragged(histories), first_row)
        items, positions, row_ids, offsets, key_bias = map(torch.from_numpy, tree_leaves(arrays))
        return Packed(items, positions, row_ids, offsets, longest, key_bias if packer.attended else None)

    def negatives(
        self,
        packed: Packed,
        config: SASRecConfig,
        objective: Objective,
        key: Tensor,
        *,
        seen: Ragged | None = None,
        pool: Tensor | None = None,
        first_row: int = 0,
    ) -> Tensor:
        source = (int(key), ragged(seen), ids(pool), first_row)
        drawn = arguments.negatives(
            ids(packed.row_ids), ids(packed.offsets), objective, config.items, *source
        )
        return torch.from_numpy(drawn)

    def adam(self, weights: Weights, config: SASRecConfig, settings: AdamSettings) -> Adam:
        return (CpuAdam if _in_place(weights, config) else Adam)(weights, config, settings)

    def stepper(
        self, weights: Weights, config: SASRecConfig, settings: StepSettings, events: Tensor
    ) -> Stepper:
        kind = CpuStepper if _in_place(weights, config) else Stepper
        if settings.precision == "bf16" and native().has_bf16() and native().bf16_is_slower():
            warnings.warn("on this processor, precision fp32 trains faster than bf16", stacklevel=2)
        return kind(self, weights, config, settings, events)

    def searcher(
        self, weights: Weights, config: SASRecConfig, table: Tensor, mix: Mix | None = None
    ) -> Searcher:
        return CpuSearcher(self, weights, config, table, mix)


class _States(torch.autograd.Function):
    """The whole network as one node: half the time of op by op, and no activations kept."""

    @staticmethod
    def forward(
        ctx: Any, weights: Weights, config: SASRecConfig, packed: Packed, key: Any, *learned: Tensor
    ) -> Any:
        ctx.call = weights, config, packed
        ctx.dropout = arguments.dropout_rates(config, key is not None), arguments.key_value(key)
        ctx.save_for_backward(packed.items, *learned)  # so that torch notices if they change before backward
        states = empty(packed.items.shape[0], config.dim)
        network = arguments.kept_network(weights, config)
        network.states(arguments.packed_arrays(packed, config), *ctx.dropout, states.numpy(), threads())
        return states.to(weights.items.inputs.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        refuse_second_derivative()
        items, table, *dense = ctx.saved_tensors
        weights, config, packed = ctx.call  # not forward's views of them: their memory may have moved
        network = arguments.kept_network(weights, config)
        buffers = GradientBuffers(network.dense_size, min(items.shape[0], table.shape[0]), table.shape[1])
        rows = network.states_backward(
            arguments.packed_arrays(packed, config), *ctx.dropout, floats(upstream), buffers.arrays, threads()
        )
        return None, None, None, None, buffers.whole_table(rows, table.shape[0]), *buffers.split(dense)


def _in_place(weights: Weights, config: SASRecConfig) -> bool:
    """Whether the kernels can update these parameters where they lie."""
    tensors = weights.items.trained() + weights.dense(config)
    return all(tensor.dtype == torch.float32 and tensor.is_contiguous() for tensor in tensors)


def _ranked(users: Tensor, table: Tensor, exclude: Ragged | None, extras: Extras | None) -> tuple[Any, ...]:
    bias, items, bonuses = extras or (None, None, None)
    added = floats(bias), ragged(items), floats(bonuses)
    return floats(users), [floats(table)], table.shape[1], ragged(exclude), added


def _scoring(
    batch: Batch, objective: Objective, rows: int, all_rows: int, cosine: bool
) -> tuple[Any, Any, int]:
    count, drawn = (1, 0) if batch.negatives is None else (batch.negatives.shape[1], batch.negatives.numel())
    touches = arguments.table_touches(objective, batch.targets.shape[0], drawn, all_rows)
    form = arguments.loss_form(objective, count, rows - 1, cosine)
    return form, arguments.target_arrays(batch, objective), touches


def _tied(loss: float, gradients: list[Tensor], inputs: list[Tensor]) -> Tensor:
    return WithGradients.apply(torch.tensor(loss, dtype=torch.float32, device="cpu"), gradients, *inputs)
