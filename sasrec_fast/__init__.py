"""Train and run SASRec through fused kernels."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .config import Objective, SASRecConfig
    from .errors import InputError, SASRecError
    from .model import SASRec
    from .packed import Batch, Packed
    from .recommender import Recommender
    from .reference import ReferenceSASRec

__version__ = "0.1.0"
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
    "Batch": "packed",
    "InputError": "errors",
    "Objective": "config",
    "Packed": "packed",
    "Recommender": "recommender",
    "ReferenceSASRec": "reference",
    "SASRec": "model",
    "SASRecConfig": "config",
    "SASRecError": "errors",
}


def __getattr__(name: str) -> Any:
    # On first use, so that `--help` does not wait for torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
