"""The `triton` back end. Each op runs on its kernels once they have passed a check on this device."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...spec.config import PRECISIONS, AdamSettings, Objective, SASRecConfig
from ...spec.packed import Batch, Packed, Ragged
from ..backend import Backend, fall_back, has_bf16
from ..choice import constant_when_compiled
from ..definition.adam import Adam
from ..definition.ranking import Extras
from ..native import IMPLEMENTED, kernels
from ..step import Stepper, StepSettings
from ..weights import Affine, FfnWeights, Weights

_TYPES = (torch.float32, torch.bfloat16, torch.float16)
# For the others, torch.compile is given the definition.
_CUSTOM_OPS = ("embed", "qkv", "causal_attention", "attention_out", "ffn", "layer_norm", "sampled_scores")
_TORCH = Backend()


class TritonBackend(Backend):
    """If a check fails, a `lenient` one warns and uses the torch back end for that op; others raise.

    `checks` turns first-use checks on or off. By default they are on everywhere but in the interpreter.
    Where they are on, tiles are tuned, unless `tiles` says which of those on offer each kind of kernel takes.
    """

    name = "triton"
    precisions = PRECISIONS
    implements = IMPLEMENTED

    def __init__(
        self, lenient: bool = False, checks: bool | None = None, tiles: Mapping[str, int] | None = None
    ) -> None:
        self.lenient, self.checks, self.tiles = lenient, checks, tiles

    def fast_precision(self, device: torch.device) -> str:
        return "fp32" if device.type != "cuda" else "bf16" if has_bf16(device) else "fp16"

    def first_use_seconds(self) -> float:
        from .tuning import FIRST_USE

        return FIRST_USE.spent

    def forgiving(self) -> Backend:
        return TritonBackend(True, self.checks, self.tiles)

    def refusal(self, device: torch.device, dtype: torch.dtype) -> str | None:
        if dtype not in _TYPES:
            return f"its kernels take float32, bfloat16 or float16, not {dtype}"
        try:
            import triton
        except ImportError:
            return (
                "Triton is not installed. It comes with sasrec-fast's gpu extra. "
                'In a checkout, run: pip install -e ".[gpu]"'
            )
        if tuple(int(part) for part in triton.__version__.split(".")[:2]) < (3, 6):
            return f"it needs Triton 3.6 or later, not {triton.__version__}"
        if triton.knobs.runtime.interpret:
            return None if device.type == "cpu" else "TRITON_INTERPRET=1 is set, which is for CPU tensors"
        if device.type != "cuda":
            return f"it needs a GPU, and the device is {device}. Use --device cuda"
        if not torch.cuda.is_available():
            return "PyTorch finds no GPU"
        if torch.version.hip is None and torch.cuda.get_device_capability(device) < (7, 5):
            return (
                f"it needs compute capability 7.5 or later, which {torch.cuda.get_device_name(device)} lacks"
            )
        return None

    # Each op finds the variant that its tensors need, and hands the call on to the kernels or to PyTorch.

    def embed(self, weights: Weights, *rest: Any, **options: Any) -> Tensor:
        table = weights.items.inputs
        return self._runner("embed", table, table).embed(weights, *rest, **options)

    def qkv(self, x: Tensor, norm: Affine, qkv: Affine, wiring: str, eps: float) -> tuple[Tensor, ...]:
        low = _lowered(x)
        return self._runner("qkv", low, qkv.weight).qkv(low, norm, qkv, wiring, eps)

    def causal_attention(self, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> Tensor:
        q, k, v = _lowered(q), _lowered(k), _lowered(v)
        return self._runner("causal_attention", q, q, q.shape[1]).causal_attention(q, k, v, *rest, **options)

    def last_query_attention(self, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> Tensor:
        wants_gradient = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
        runner = _TORCH if wants_gradient else self._runner("last_query_attention", q, q, q.shape[1])
        return runner.last_query_attention(q, k, v, *rest, **options)

    def attention_out(
        self, x: Tensor, residual: Any, projection: Any, norm: Any, *rest: Any, **options: Any
    ) -> Tensor:
        low, layer = _lowered(x), norm if projection is None else projection
        residual = None if residual is None else residual.to(low.dtype)
        runner = self._runner("attention_out", low, None if layer is None else layer.weight)
        return runner.attention_out(low, residual, projection, norm, *rest, **options)

    def ffn(self, x: Tensor, weights: FfnWeights, *rest: Any, **options: Any) -> Tensor:
        low, up = _lowered(x), weights.up.weight
        return self._runner("ffn", low, up, up.shape[0]).ffn(low, weights, *rest, **options).to(x.dtype)

    def layer_norm(self, x: Tensor, norm: Affine, eps: float) -> Tensor:
        x = x.float() if torch.is_autocast_enabled(x.device.type) else x
        return self._runner("layer_norm", x, norm.weight).layer_norm(x, norm, eps)

    def sampled_scores(self, hidden: Tensor, table: Tensor, ids: Tensor) -> Tensor:
        low = _lowered(hidden)
        # Shared ids make this one plain matrix product, with nothing to fuse.
        runner = _TORCH if ids.ndim == 1 else self._runner("sampled_scores", low, table, ids.shape[1])
        return runner.sampled_scores(low, table, ids)

    def scoring_loss(
        self, hidden: Tensor, table: Tensor, batch: Batch, objective: Objective, cosine: bool
    ) -> Tensor:
        low, gathered = _lowered(hidden), batch.negatives is not None and objective.sharing == "position"
        op, size = ("gathered_loss", objective.negatives) if gathered else ("shared_loss", 1)
        return self._runner(op, low, table, size).scoring_loss(low, table, batch, objective, cosine)

    def top_k(
        self,
        users: Tensor,
        table: Tensor,
        k: int,
        exclude: Ragged | None = None,
        allowed: Tensor | None = None,
        extras: Extras | None = None,
    ) -> tuple[Tensor, Tensor]:
        op = "top_k_with_bonuses" if extras else "top_k"
        kept = 0 if torch.compiler.is_compiling() else kernels("gpu").kept_for(min(k, len(table)))
        if not kept or not self._trusts(op, users, table, kept):
            return _TORCH.top_k(users, table, k, exclude, allowed, extras)
        return self._ranked(op, kept, kernels("gpu").top_k, extras, users, table, k, exclude, allowed)

    def rank(
        self,
        users: Tensor,
        table: Tensor,
        targets: Tensor,
        exclude: Ragged | None = None,
        extras: Extras | None = None,
    ) -> Tensor:
        op = "rank_with_bonuses" if extras else "rank"
        if not self._trusts(op, users, table):
            return _TORCH.rank(users, table, targets, exclude, extras)
        return self._ranked(op, 1, kernels("gpu").rank, extras, users, table, targets, exclude)

    def pack(self, histories: Ragged, *rest: Any, **options: Any) -> Packed:
        like = histories.values.new_empty(0, 1, dtype=torch.float32)
        return self._runner("pack", like, like).pack(histories, *rest, **options)

    def negatives(self, packed: Packed, *rest: Any, **options: Any) -> Tensor:
        like = packed.items.new_empty(0, 1, dtype=torch.float32)
        return self._runner("negatives", like, like).negatives(packed, *rest, **options)

    def adam(self, weights: Weights, config: SASRecConfig, settings: AdamSettings) -> Adam:
        from .adam import TritonAdam

        return (TritonAdam if self._can_update(weights, config, settings) else Adam)(
            weights, config, settings
        )

    def stepper(
        self, weights: Weights, config: SASRecConfig, settings: StepSettings, events: Tensor
    ) -> Stepper:
        from .probes import StepVariant
        from .step import TritonStepper, memory_advice
        from .tuning import tuned_step

        variant = StepVariant.of(config, settings, weights.items.inputs.device)
        with memory_advice():
            updates = self._can_update(weights, config, settings.adam)
            if updates and (sound := _sound_tiles(self.lenient, self.checks, variant)) is not None:
                stepper = TritonStepper(self, weights, config, settings, events)
                stepper.lenient, stepper.graphs = (
                    self.lenient,
                    variant.device.type == "cuda" or bool(self.checks),
                )
                stepper.tiles = self.tiles or sound
                if self._tunes() and not sound:  # races are judged against the default tiles
                    stepper.tuner = functools.partial(tuned_step, variant, _with_tiles)
                return stepper
            if settings.precision == "fp16":
                # Op by op it is the mean loss that is differentiated, whose gradients float16 would lose.
                settings = replace(settings, precision="fp32")
            return Stepper(self, weights, config, settings, events)

    def _can_update(self, weights: Weights, config: SASRecConfig, settings: AdamSettings) -> bool:
        """In place, which the kernels do for plain float32 tables. Others are trained op by op."""
        tables = weights.items.trained()
        plain = all(t.dtype == torch.float32 and t.is_contiguous() and not t.data_ptr() % 16 for t in tables)
        op, size = ("muon", config.hidden_dim) if settings.muon else ("adam", 1)
        return plain and self._trusts(op, tables[0], tables[0], size)

    def _tunes(self) -> bool:
        return self.tiles is None and _checks_run(self.checks)

    def _ranked(
        self,
        op: str,
        size: int,
        kernel: Callable,
        extras: Extras | None,
        users: Tensor,
        table: Tensor,
        *rest: Any,
    ) -> Any:
        from .calls import sorted_bonuses
        from .probes import Variant
        from .tuning import tuned_ranking

        call = functools.partial(kernel, users.detach(), table.detach(), *rest, sorted_bonuses(extras))
        if not self._tunes():
            return call(self.tiles or {})
        variant = Variant(op, users.device, users.dtype, table.dtype, users.shape[1], size)
        return call(tuned_ranking(variant, _with_tiles, len(users) * len(table), call))

    def _runner(self, op: str, x: Tensor, learned: Tensor | None, size: int = 1) -> Backend:
        if not self._trusts(op, x, learned, size):
            return _TORCH
        from .calls import KERNELS

        return KERNELS

    def _trusts(self, op: str, x: Tensor, learned: Tensor | None, size: int = 1) -> bool:
        if torch.compiler.is_compiling() and op not in _CUSTOM_OPS:
            return False
        dim = x.shape[1] if x.ndim == 2 else x.shape[1] * x.shape[2]
        # Under torch.compile `range` makes a symbolic size a plain one.
        sizes = range(dim).stop, range(size).stop
        types = x.dtype, torch.float32 if learned is None else learned.dtype
        return _constant_trust(self.lenient, self.checks, op, x.device, *types, *sizes)


def _lowered(x: Tensor) -> Tensor:
    """In autocast's type. Weights are rounded inside the kernels."""
    kind = x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if kind != "meta" and torch.is_autocast_enabled(kind) else x


def _with_tiles(tiles: Mapping[str, int]) -> Backend:
    """For a check to run."""
    return TritonBackend(checks=False, tiles=tiles)


def _checks_run(checks: bool | None) -> bool:
    return not kernels("gpu").INTERPRETED if checks is None else checks


@functools.cache
def _sound_tiles(lenient: bool, checks: bool | None, variant: Any) -> Mapping[str, int] | None:
    """Those with which the variant passes its check, if any: as a rule the defaults."""
    from .probes import fault_of
    from .tuning import FIRST_USE

    for tiles in variant.tiles_to_try:
        with FIRST_USE.spending():
            fault = fault_of(variant, _with_tiles(tiles) if _checks_run(checks) else None)
        if fault is None:
            return tiles
    fall_back(lenient, "triton", f"{variant}: {fault}")
    return None


@constant_when_compiled
def _constant_trust(lenient: bool, checks: bool | None, *fields: Any) -> bool:
    from .probes import Variant

    return _sound_tiles(lenient, checks, Variant(*fields)) is not None
