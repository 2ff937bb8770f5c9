"""A quick check of a back end on this machine: a small model beside the reference in float64."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..model.network import SASRec
from ..model.reference import ReferenceSASRec
from ..ops.choice import load
from ..spec.config import SASRecConfig
from ..spec.packed import Batch
from .randomness import own_randomness, seed_generators

_CONFIG = SASRecConfig(items=60, dim=50, heads=2, max_len=40, dropout=0.0)
_LENGTHS = (40, 1, 17, 33, 8)
# A hundred times what float32's rounding gives this model, and far below what a wrong kernel would.
_ALLOWED = 1e-4


def examine(name: str) -> dict[str, Any]:
    device = torch.device("cuda" if name == "triton" else "cpu")
    if device.type == "cuda" and not torch.cuda.is_available():
        return {"available": False, "reason": "PyTorch finds no CUDA or ROCm device"}
    backend: Any = load(name)
    if (refusal := backend.refusal(device, torch.float32)) is not None:
        return {"available": False, "reason": refusal}
    found: dict[str, Any] = {"available": True, "device": device.type}
    if name == "cpu":
        found["instruction_set"] = backend.instruction_set()
    try:
        error = largest_error(name, device)
    except RuntimeError as failure:
        return found | {"passed": False, "reason": str(failure)}
    if not math.isfinite(error):
        return found | {"passed": False, "reason": "its results are not finite"}
    return found | {"passed": error <= _ALLOWED, "error": error}


def largest_error(backend: str, device: torch.device) -> float:
    """Among states, loss and gradients, each relative to its largest exact value."""
    with own_randomness():
        seed_generators(0)
        reference, network = ReferenceSASRec(_CONFIG), SASRec(_CONFIG, backend)
        real = torch.arange(_CONFIG.max_len, 0, -1) <= torch.tensor(_LENGTHS)[:, None]
        inputs, targets = (torch.randint(1, _CONFIG.items + 1, real.shape) * real for _ in range(2))
    negatives = (targets % _CONFIG.items + 1) * real
    network.load_state_dict(reference.state_dict())
    network.to(device)
    states = reference.double()(inputs)
    positive, negative = (
        (states * reference.item_vectors()[ids]).sum(2)[real] for ids in (targets, negatives)
    )
    exact = _results(reference, states, (F.softplus(-positive) + F.softplus(negative)).mean())
    found = _results(
        network, network(inputs), network.loss(Batch.from_padded(inputs, targets, negatives, _CONFIG))
    )
    errors = [(ours - true).abs().max() / true.abs().max() for ours, true in zip(found, exact, strict=True)]
    return float(torch.stack(errors).max())


def _results(network: torch.nn.Module, states: Tensor, loss: Tensor) -> list[Tensor]:
    gradients = torch.autograd.grad(loss, list(network.parameters()))
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    return [tensor.detach().cpu().double() for tensor in (states, loss, flat)]
