"""The `triton` back end. Each op runs on its kernels once they have passed a check on this device."""

import functools
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...errors import BackendError
from ...spec.config import PRECISIONS, AdamSettings, Objective, SASRecConfig
from ...spec.packed import Batch, Packed, Ragged
from ..backend import Backend
from ..choice import FallbackWarning
from ..definition.adam import Adam
from ..definition.counters import Dropout
from ..definition.layers import FfnForm, FfnWeights, Sequences
from ..native import NativeBackend, kernels
from ..step import Stepper, StepSettings
from ..weights import Affine, Weights

_TYPES = (torch.float32, torch.bfloat16, torch.float16)
# Beyond this many, a sort beats further passes over the catalogue.
_MOST_FOUND = 256
_TORCH = Backend()


class TritonBackend(NativeBackend):
    """If a check fails, a `lenient` one warns and uses the torch back end for that op; others raise.

    `checks` turns first-use checks on or off. By default they are on everywhere but in the interpreter.
    """

    name = "triton"
    package = "gpu"
    precisions = PRECISIONS

    def __init__(self, lenient: bool = False, checks: bool | None = None) -> None:
        self.lenient, self.checks = lenient, checks

    def forgiving(self) -> Backend:
        return TritonBackend(True, self.checks)

    def refusal(self, device: torch.device, dtype: torch.dtype) -> str | None:
        if dtype not in _TYPES:
            return f"its kernels take float32, bfloat16 or float16, not {dtype}"
        try:
            import triton
        except ImportError:
            return 'Triton is not installed. In the sasrec-fast checkout, run: pip install -e ".[gpu]"'
        if tuple(int(part) for part in triton.__version__.split(".")[:2]) < (3, 6):
            return f"it needs Triton 3.6 or later, not {triton.__version__}"
        if triton.knobs.runtime.interpret:
            return None if device.type == "cpu" else "TRITON_INTERPRET=1 is set, which is for CPU tensors"
        if device.type != "cuda":
            return f"it needs a GPU, and the device is {device}. Use --device cuda"
        if not torch.cuda.is_available():
            return "PyTorch finds no GPU"
        if torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0):
            return (
                f"it needs compute capability 8.0 or later, which {torch.cuda.get_device_name(device)} lacks"
            )
        return None

    def embed(self, weights: Weights, config: SASRecConfig, packed: Packed, dropout: Dropout) -> Tensor:
        if not self._trusts("embed", weights.items, weights.items):
            return _TORCH.embed(weights, config, packed, dropout)
        return super().embed(weights, config, packed, dropout)

    def qkv(self, x: Tensor, norm: Affine, qkv: Affine, wiring: str, eps: float) -> tuple[Tensor, ...]:
        low = _lowered(x)
        if not self._trusts("qkv", low, qkv.weight):
            return _TORCH.qkv(x, norm, qkv, wiring, eps)
        return super().qkv(low, norm, qkv, wiring, eps)

    def causal_attention(
        self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, dropout: Dropout
    ) -> Tensor:
        q, k, v = _lowered(q), _lowered(k), _lowered(v)
        if not self._trusts("causal_attention", q, q, q.shape[1]):
            return _TORCH.causal_attention(q, k, v, sequences, dropout)
        return super().causal_attention(q, k, v, sequences, dropout)

    def last_query_attention(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences) -> Tensor:
        wants_gradient = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
        if wants_gradient or not self._trusts_eagerly("last_query_attention", q, q, q.shape[1]):
            return _TORCH.last_query_attention(q, k, v, sequences)
        return kernels("gpu").last_query_attention(q, k, v, sequences.offsets, sequences.key_bias)

    def attention_out(
        self,
        x: Tensor,
        residual: Tensor | None,
        projection: Affine | None,
        norm: Affine | None,
        eps: float,
        dropout: Dropout,
    ) -> Tensor:
        low, layer = _lowered(x), norm if projection is None else projection
        if not self._trusts("attention_out", low, None if layer is None else layer.weight):
            return _TORCH.attention_out(x, residual, projection, norm, eps, dropout)
        residual = None if residual is None else residual.to(low.dtype)
        return super().attention_out(low, residual, projection, norm, eps, dropout)

    def ffn(self, x: Tensor, weights: FfnWeights, form: FfnForm, inner: Dropout, outer: Dropout) -> Tensor:
        low = _lowered(x)
        if not self._trusts("ffn", low, weights.up.weight, weights.up.weight.shape[0]):
            return _TORCH.ffn(x, weights, form, inner, outer)
        return super().ffn(low, weights, form, inner, outer).to(x.dtype)

    def layer_norm(self, x: Tensor, norm: Affine, eps: float) -> Tensor:
        x = x.float() if torch.is_autocast_enabled(x.device.type) else x
        if not self._trusts("layer_norm", x, norm.weight):
            return _TORCH.layer_norm(x, norm, eps)
        return super().layer_norm(x, norm, eps)

    def sampled_scores(self, hidden: Tensor, table: Tensor, ids: Tensor) -> Tensor:
        low = _lowered(hidden)
        # Shared ids make this one plain matrix product, with nothing to fuse.
        if ids.ndim == 1 or not self._trusts("sampled_scores", low, table, ids.shape[1]):
            return _TORCH.sampled_scores(hidden, table, ids)
        return super().sampled_scores(low, table, ids)

    def scoring_loss(
        self, hidden: Tensor, table: Tensor, batch: Batch, objective: Objective, cosine: bool
    ) -> Tensor:
        low, gathered = _lowered(hidden), batch.negatives is not None and objective.sharing == "position"
        kind = ("gathered_loss", objective.negatives) if gathered else ("shared_loss", 1)
        if not self._trusts_eagerly(kind[0], low, table, kind[1]):
            return _TORCH.scoring_loss(hidden, table, batch, objective, cosine)
        from .calls import scoring_loss

        return scoring_loss(low, table, batch, objective, cosine)

    def top_k(
        self,
        users: Tensor,
        table: Tensor,
        k: int,
        exclude: Ragged | None = None,
        allowed: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        if min(k, len(table)) > _MOST_FOUND or not self._trusts_eagerly("top_k", users, table):
            return _TORCH.top_k(users, table, k, exclude, allowed)
        return kernels("gpu").top_k(users.detach(), table.detach(), k, exclude, allowed)

    def rank(self, users: Tensor, table: Tensor, targets: Tensor, exclude: Ragged | None = None) -> Tensor:
        trusted = self._trusts_eagerly("rank", users, table)
        return (kernels("gpu") if trusted else _TORCH).rank(users.detach(), table.detach(), targets, exclude)

    def pack(self, histories: Ragged, config: SASRecConfig, first_row: int = 0) -> Packed:
        if not self._trusts_on("pack", histories.values.device):
            return _TORCH.pack(histories, config, first_row)
        from .calls import pack

        return pack(histories, config, first_row)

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
        if not self._trusts_on("negatives", key.device):
            return _TORCH.negatives(packed, config, objective, key, seen=seen, pool=pool, first_row=first_row)
        from .calls import negatives

        return negatives(packed, config, objective, key, seen, pool, first_row)

    def adam(self, weights: Weights, config: SASRecConfig, settings: AdamSettings) -> Adam:
        from .adam import TritonAdam

        return (TritonAdam if self._can_update(weights) else Adam)(weights, config, settings)

    def stepper(
        self, weights: Weights, config: SASRecConfig, settings: StepSettings, events: Tensor
    ) -> Stepper:
        from .probes import StepVariant
        from .step import TritonStepper, memory_advice

        self.check_precision(settings.precision)
        variant = StepVariant.of(config, settings, weights.items.device)
        with memory_advice():
            fused = self._can_update(weights) and _passes(self.lenient, self.checks, variant)
            if not fused and settings.precision == "fp16":
                # Op by op it is the mean loss that is differentiated, whose gradients float16 would lose.
                settings = replace(settings, precision="fp32")
            return (TritonStepper if fused else Stepper)(self, weights, config, settings, events)

    def _can_update(self, weights: Weights) -> bool:
        """In place, which the kernels do for plain float32 tables. Others are trained op by op."""
        tables = weights.tables()
        plain = all(t.dtype == torch.float32 and t.is_contiguous() and not t.data_ptr() % 16 for t in tables)
        return plain and self._trusts("adam", weights.items, weights.items)

    def _trusts(self, op: str, x: Tensor, learned: Tensor | None, size: int = 1) -> bool:
        dim = x.shape[1] if x.ndim == 2 else x.shape[1] * x.shape[2]
        # Under torch.compile `range` makes a symbolic size a plain one.
        sizes = range(dim).stop, range(size).stop
        types = x.dtype, torch.float32 if learned is None else learned.dtype
        return _constant_trust(self.lenient, self.checks, op, x.device, *types, *sizes)

    def _trusts_eagerly(self, op: str, x: Tensor, learned: Tensor, size: int = 1) -> bool:
        """For ops with no custom op: torch.compile is given their definition instead."""
        return not torch.compiler.is_compiling() and self._trusts(op, x, learned, size)

    def _trusts_on(self, op: str, device: torch.device) -> bool:
        like = torch.empty(0, 1, dtype=torch.float32, device=device)
        return self._trusts_eagerly(op, like, like)


def give_up(lenient: bool, what: str, cause: str, instead: str) -> None:
    if not lenient:
        raise BackendError(f"the triton back end cannot run {what}: {cause}. Use the auto or torch back end")
    warnings.warn(f"{instead}, as Triton cannot run {what}: {cause}", FallbackWarning, stacklevel=2)


def _lowered(x: Tensor) -> Tensor:
    """In autocast's type. Weights are rounded inside the kernels."""
    kind = x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if kind != "meta" and torch.is_autocast_enabled(kind) else x


@functools.cache
def _passes(lenient: bool, checks: bool | None, variant: Any) -> bool:
    fault = variant.refusal()
    if fault is None and (not kernels("gpu").INTERPRETED if checks is None else checks):
        fault = variant.fault(TritonBackend(checks=False))
    if fault is not None:
        give_up(lenient, str(variant), fault, "using slower PyTorch code")
    return fault is None


def _constant_trust(lenient: bool, checks: bool | None, *fields: Any) -> bool:
    from .probes import Variant

    return _passes(lenient, checks, Variant(*fields))


# torch.compile runs this while it traces, and keeps the answer.
_constant_trust._dynamo_marked_constant = True  # type: ignore[attr-defined]
