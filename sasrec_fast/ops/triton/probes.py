"""The first-use check: a variant of the kernels runs small samples, and must agree with float64 PyTorch."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ...kernels.gpu.tiles import WIDEST
from ...spec.config import Objective, SASRecConfig
from ..backend import Backend
from ..step import StepSettings
from .samples import Call, Samples
from .step import TritonStepper

# Sequences that share a tile, cross tiles, and are empty.
LENGTHS = (1, 70, 0, 3, 3, 33)
ITEMS = 150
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
        objective: Objective = replace(settings.objective, negatives=min(settings.objective.negatives, 9))
        # A large epsilon makes the update smooth in the gradient; a small temperature would magnify rounding.
        objective = replace(objective, temperature=max(objective.temperature, 0.5))
        # Under a small clip the update would be lost in the weights' own rounding.
        # Muon has no kernel to check, and would magnify the rounding of so small a batch's gradient.
        adam = replace(settings.adam, eps=0.1, clip=float(settings.adam.clip > 0), muon=0.0)
        small = StepSettings(objective=objective, adam=adam, precision=settings.precision)
        # An output table's gradient follows the input table's, whose rows thus decide its alignment.
        items = 1 if config.tied_output else 4 + config.items % 4
        config = replace(config, items=items, max_len=1, blocks=min(config.blocks, 2), eps=1e-3)
        return cls(config, small, device)

    def __str__(self) -> str:
        return f"the fused step at width {self.config.dim} in {self.precision} on {self.device}"

    @property
    def precision(self) -> str:
        return self.settings.precision

    def results(
        self, backend: Backend, exact: bool, lengths: Sequence[int], items: int
    ) -> list[list[Tensor]]:
        settings = replace(self.settings, precision="fp32") if exact else self.settings
        # Lazy Adam visits rows by id only where the catalogue outnumbers a step's ids.
        items = max(items, 2000) if settings.adam.lazy and settings.objective.loss != "softmax" else items
        items += 0 if self.config.tied_output else (self.config.items - items) % 4
        config = replace(self.config, items=items, max_len=max(lengths))
        samples = Samples(torch.float32, torch.float32, config.dim, 1, lengths, items)
        weights = placed(samples.weights(config), self.device, exact)
        plan = samples.plan(len(lengths), config.columns)
        before = _flat(weights.dense(config) + weights.items.trained())
        stepper = backend.stepper(weights, config, settings, plan.windows.values)
        if isinstance(stepper, TritonStepper):
            stepper.graphs = False  # a graph is checked on the real plan, and has a fallback of its own
        losses = torch.tensor(stepper.run(plan))
        adam = stepper.adam
        # After one step the first moments are the gradients, scaled.
        gradients = [
            *adam.dense_moments[0].split([each.numel() for each in adam.dense]),
            adam.table_moments[0],
        ]
        return [[losses], gradients, [_flat(adam.dense + adam.tables) - before]]


def fault_of(variant: Variant | StepVariant, backend: Backend | None) -> str | None:
    """What keeps the kernels from this variant, if anything. Given their back end, it also runs them."""
    if isinstance(variant, Variant) and not {variant.dtype, variant.learned} <= PRECISION_OF.keys():
        return "its kernels take float32, bfloat16 or float16"
    if (variant.dim if isinstance(variant, Variant) else variant.config.dim) > WIDEST:
        return f"its kernels take widths up to {WIDEST}"
    if backend is None:
        return None
    if isinstance(variant, Variant) and variant.op in _GATHERING and variant.size > 32:
        variant = replace(variant, size=16 + variant.size % 16)  # more ids would only repeat a loop
    with _plain_state(variant.device):
        expected = variant.results(Backend(), True, LENGTHS, ITEMS)
        try:
            error = worst_error(variant.results(backend, False, LENGTHS, ITEMS), expected)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # a compiler may raise anything
            lines = str(failure).strip().splitlines() or [""]
            return f"the kernels did not compile or launch ({type(failure).__name__}: {lines[-1][:300]})"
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
    before = _flat(adam.dense + adam.tables)
    with torch.no_grad():
        for step in (0, 3):  # lazy rows have steps to make up for
            adam.apply(gradients, 0.1, step)
    moments = [[moment] for both in (adam.dense_moments, adam.table_moments) for moment in both]
    return [[_flat(adam.dense + adam.tables) - before], *moments]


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
