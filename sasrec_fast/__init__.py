"""Train and run SASRec through fused kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from .version import __version__ as __version__

if TYPE_CHECKING:
    from .errors import InputError, SASRecError
    from .model.network import SASRec
    from .model.reference import ReferenceSASRec
    from .recommender import Recommender
    from .spec.config import Objective, SASRecConfig
    from .spec.packed import Batch, Packed

__all__ = [
    "Batch",
    "InputError",
    "Objective",
    "Packed",
    "Recommender",
    "ReferenceSASRec",
    "SASRec",
    "SASRecConfig",
    "SASRecError",
]

_HOMES = {
    "Batch": "spec.packed",
    "InputError": "errors",
    "Objective": "spec.config",
    "Packed": "spec.packed",
    "Recommender": "recommender",
    "ReferenceSASRec": "model.reference",
    "SASRec": "model.network",
    "SASRecConfig": "spec.config",
    "SASRecError": "errors",
}


def __getattr__(name: str) -> Any:
    # On first use, so that `--help` does not wait for torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
