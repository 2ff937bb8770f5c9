"""The first-use check: a variant of the kernels runs small samples, and must agree with float64 PyTorch."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ...errors import BackendError
from ...kernels.gpu.tiles import SMALL_MUON, WIDEST, Choice
from ...spec.config import Objective, SASRecConfig
from ..backend import Backend
from ..definition.adam import Adam
from ..step import StepSettings
from .samples import SHORT_SPAN, Call, Samples
from .step import TritonStepper

# Sequences that share a tile, are empty, and cross the largest tiles often enough to fill a pipelined loop.
LENGTHS = (1, 70, 0, 3, 3, 33, 270)
ITEMS = 300
# Relative errors. Rounding stays several times below them; a miscompiled kernel is wrong by far more.
TOLERANCES = {"fp32": 2e-4, "tf32": 2e-2, "fp16": 2e-2, "bf16": 8e-2}
PRECISION_OF = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
_GATHERING = ("sampled_scores", "gathered_loss")
_INFERENCE = ("last_query_attention", "top_k", "rank", "pack", "negatives")


@dataclass(frozen=True)
class Variant:
    """One op at one size and type. `learned` and `size` are as `Samples` takes them."""

    op: str
    device: torch.device
    dtype: torch.dtype
    learned: torch.dtype
    dim: int
    size: int = 1

    def __str__(self) -> str:
        return f"{self.op} at width {self.dim} in {self.dtype} on {self.device}"

    @property
    def precision(self) -> str:
        return PRECISION_OF[self.dtype if self.dtype != torch.float32 else self.learned]

    @property
    def tiles_to_try(self) -> list[Choice]:
        return [{}]

    def results(
        self, backend: Backend, exact: bool, lengths: Sequence[int], items: int
    ) -> list[list[Tensor]]:
        """In groups of tensors of one kind. `exact` runs it in float64."""
        calls = Samples(self.dtype, self.learned, self.dim, self.size, lengths, items).calls(self.op)
        return [group for call in calls for group in outcome(backend, placed(call, self.device, exact))]


@dataclass(frozen=True)
class StepVariant:
    """The fused step, on a model that is smaller only in ways that choose no other kernel."""

    config: SASRecConfig
    settings: StepSettings
    device: torch.device

    @classmethod
    def of(cls, config: SASRecConfig, settings: StepSettings, device: torch.device) -> "StepVariant":
        most = 9 if settings.objective.sharing == "position" else 200
        objective: Objective = replace(settings.objective, negatives=min(settings.objective.negatives, most))
        # A large epsilon makes the update smooth in the gradient; a small temperature would magnify rounding.
        objective = replace(objective, temperature=max(objective.temperature, 0.5))
        # Under a small clip the update would be lost in the weights' own rounding.
        muon = float(settings.adam.muon > 0)
        adam = replace(settings.adam, eps=0.1, clip=max(muon, float(settings.adam.clip > 0)), muon=muon)
        small = StepSettings(objective=objective, adam=adam, precision=settings.precision)
        # An output table's gradient follows the input table's, whose rows thus decide its alignment.
        items = 1 if config.tied_output else 4 + config.items % 4
        config = replace(config, items=items, max_len=1, blocks=min(config.blocks, 2), eps=1e-3)
        # Every span runs the same kernels, and a long one would hide nothing from the samples.
        config = replace(config, attention_span=config.attention_span and SHORT_SPAN)
        return cls(config, small, device)

    def __str__(self) -> str:
        return f"the fused step at width {self.config.dim} in {self.precision} on {self.device}"

    @property
    def precision(self) -> str:
        return self.settings.precision

    @property
    def tiles_to_try(self) -> list[Choice]:
        """A miscompile of Muon's large default must not cost the whole fused step."""
        return [{}, SMALL_MUON] if self.settings.adam.muon and self.precision in ("bf16", "fp16") else [{}]

    def results(
        self, backend: Backend, exact: bool, lengths: Sequence[int], items: int
    ) -> list[list[Tensor]]:
        """On a catalogue that a step's ids outnumber, and on one that they do not: kernels branch on that."""
        objective, tokens = self.settings.objective, sum(lengths) + len(lengths)
        ids = 2 * tokens + objective.negative_rows(tokens, len(lengths)) * objective.negatives
        catalogues = [items] if objective.loss == "softmax" else [items, items + 2 * ids]
        return [group for size in catalogues for group in self.one_step(backend, exact, lengths, size)]

    def one_step(
        self, backend: Backend, exact: bool, lengths: Sequence[int], items: int
    ) -> list[list[Tensor]]:
        settings = replace(self.settings, precision="fp32") if exact else self.settings
        items += 0 if self.config.tied_output else (self.config.items - items) % 4
        config = replace(self.config, items=items, max_len=max(lengths))
        samples = Samples(torch.float32, torch.float32, config.dim, 1, lengths, items)
        weights = placed(samples.weights(config), self.device, exact)
        plan = samples.plan(len(lengths), config.columns)
        stepper = backend.stepper(weights, config, settings, plan.windows.values)
        if isinstance(stepper, TritonStepper):
            stepper.graphs = False  # a graph is checked on the real plan, and has a fallback of its own
        adam = stepper.adam
        means = adam.dense_moments[0].split([each.numel() for each in adam.dense])
        # Muon would magnify the rounding in so small a batch's gradient, so its matrices start with momentum.
        momentum = [
            samples.direction(mean.numel()).to(mean) * (kind is not None)
            for mean, kind in zip(means, adam.matrices, strict=True)
        ]
        for mean, start in zip(means, momentum, strict=True):
            mean.copy_(start)
        before = _by_rule(adam)
        losses = torch.tensor(stepper.run(plan))
        # After one step, what the first moments have gained is the gradients, scaled.
        gradients = [mean - settings.adam.beta1 * start for mean, start in zip(means, momentum, strict=True)]
        moves = [[after - start] for after, start in zip(_by_rule(adam), before, strict=True)]
        return [[losses], [*gradients, adam.table_moments[0]], *moves]


def fault_of(variant: Variant | StepVariant, backend: Backend | None) -> str | None:
    """What keeps the kernels from this variant, if anything. Given their back end, it also runs them."""
    if isinstance(variant, Variant) and not {variant.dtype, variant.learned} <= PRECISION_OF.keys():
        return "its kernels take float32, bfloat16 or float16"
    if (variant.dim if isinstance(variant, Variant) else variant.config.dim) > WIDEST:
        return f"its kernels take widths up to {WIDEST}"
    if backend is None:
        return None
    if variant.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        # Raised, as the check would spoil the graph, and its failure would be held against the kernels.
        raise BackendError(
            f"{variant} must be checked on first use, which cannot happen while a CUDA graph is captured. "
            "Call it once before the capture"
        )
    if isinstance(variant, Variant) and variant.op in _GATHERING and variant.size > 32:
        variant = replace(variant, size=16 + variant.size % 16)  # more ids would only repeat a loop
    with _plain_state(variant.device):
        stage = "PyTorch could not work out the answers to check against"
        try:
            expected = variant.results(Backend(), True, LENGTHS, ITEMS)
            stage = "the kernels did not compile or launch"
            error = worst_error(variant.results(backend, False, LENGTHS, ITEMS), expected)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # a compiler may raise anything
            lines = str(failure).strip().splitlines() or [""]
            return f"{stage} ({type(failure).__name__}: {lines[-1][:300]})"
    if error <= TOLERANCES[variant.precision]:
        return None
    return f"on a test input the result differs from PyTorch's by {error:.2g} of its size"


def placed(nested: Any, device: torch.device, exact: bool) -> Any:
    def one(tensor: Tensor) -> Tensor:
        dtype = torch.float64 if exact and tensor.requires_grad else tensor.dtype
        return tensor.detach().to(device, dtype, copy=True).requires_grad_(tensor.requires_grad)

    return tree_map_only(Tensor, one, nested)


def outcome(backend: Backend, call: Call) -> list[list[Tensor]]:
    """The call's results, and where it has them, the gradients of its inputs."""
    if call.method == "adam":
        return _updated(backend, *call.arguments)
    with torch.set_grad_enabled(call.method not in _INFERENCE):
        outputs = _tensors(getattr(backend, call.method)(*call.arguments, **call.options or {}))
    if call.method in _INFERENCE:
        return [outputs]
    learned = [tensor for tensor in _tensors(call.arguments) if tensor.requires_grad]
    random = torch.Generator().manual_seed(1)
    # Halves, which are the same in every type.
    upstream = [(torch.randint(-3, 3, y.shape, generator=random) + 0.5).to(y) for y in outputs]
    return [outputs, list(torch.autograd.grad(outputs, learned, upstream, materialize_grads=True))]


def worst_error(found: list[list[Tensor]], expected: list[list[Tensor]]) -> float:
    """The largest relative error of any tensor. Integers must be equal."""
    worst = 0.0
    for results, wanted in zip(found, expected, strict=True):
        pairs = [(a.detach(), b.detach()) for a, b in zip(results, wanted, strict=True)]
        if any(not torch.equal(a, b) for a, b in pairs if not b.is_floating_point()):
            return math.inf
        # top_k fills up with -inf.
        reals = [
            [x.double().nan_to_num(math.nan, math.inf, 0) for x in pair]
            for pair in pairs
            if pair[1].is_floating_point()
        ]
        # A result that cancels to nearly nothing is measured against the largest of its group.
        floor = max([1e-30, *(0.002 * float(b.norm()) for _, b in reals)])
        for a, b in reals:
            error = float((a - b).norm()) / max(float(b.norm()), floor)
            worst = max(worst, math.inf if math.isnan(error) else error)
    return worst


def _updated(
    backend: Backend, weights: Any, config: SASRecConfig, settings: Any, gradients: Any
) -> list[list[Tensor]]:
    adam = backend.adam(weights, config, settings)
    before = _by_rule(adam)
    with torch.no_grad():
        for step in (0, 3):  # lazy rows have steps to make up for
            adam.apply(gradients, 0.1, step)
    moments = [[moment] for both in (adam.dense_moments, adam.table_moments) for moment in both]
    return [*([after - start] for after, start in zip(_by_rule(adam), before, strict=True)), *moments]


def _by_rule(adam: Adam) -> list[Tensor]:
    """Copies of the weights that Adam moves, and apart, as its larger moves would hide them, of Muon's."""
    kinds = list(zip(adam.dense, adam.matrices, strict=True))
    groups = [
        [each for each, kind in kinds if not kind] + adam.tables,
        [each for each, kind in kinds if kind],
    ]
    return [_flat(group) for group in groups if group]


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def _tensors(nested: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


@contextlib.contextmanager
def _plain_state(device: torch.device) -> Iterator[None]:
    """Whatever modes the first call happens to be made under, the check is not."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.device("cpu"),
        # Activation checkpointing would take the check's tensors for its own, and start it again.
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        yield
