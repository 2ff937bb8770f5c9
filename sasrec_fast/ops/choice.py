"""Which back end runs where."""

import contextlib
import functools
import importlib
import os
import warnings

import torch
from torch import Tensor

from ..errors import BackendError, check_choice
from ..spec.config import BACKENDS
from .backend import Backend

_CLASSES = {"cpu": "CpuBackend", "triton": "TritonBackend"}
_FASTEST = {"cpu": "cpu", "cuda": "triton"}

_loaded: dict[str, Backend] = {"torch": Backend()}


class FallbackWarning(UserWarning):
    """`auto` took a slower back end than it wanted."""


def choose(name: str, like: Tensor) -> Backend:
    """The back end for tensors such as `like`. `auto` warns once if it falls back; a name raises."""
    chosen = _constant_choice(name, like.device, like.dtype)
    return _loaded[chosen]


def load(name: str) -> Backend:
    """A back end by name, whether or not it can run here: ask its `refusal`."""
    if name not in _loaded:
        check_choice("back end", name, BACKENDS[1:])
        _loaded[name] = getattr(importlib.import_module(f"{__package__}.{name}.backend"), _CLASSES[name])()
    return _loaded[name]


@functools.cache
def _choice(name: str, device: torch.device, dtype: torch.dtype) -> str:
    check_choice("back end", name, BACKENDS)
    wanted = _FASTEST.get(device.type, "torch") if name == "auto" else name
    if name == "auto" and dtype == torch.float64:
        return "torch"
    refusal = load(wanted).refusal(device, dtype)
    if refusal is None and name == "auto":
        _loaded[f"auto:{wanted}"] = load(wanted).forgiving()
        return f"auto:{wanted}"
    if refusal is None:
        return wanted
    if name != "auto":
        raise BackendError(f"the {name} back end cannot run: {refusal}")
    warnings.warn(f"using the slower torch back end, as {refusal}", FallbackWarning, stacklevel=2)
    return "torch"


def _load_cpu_kernels() -> None:
    with contextlib.suppress(ImportError, ValueError):
        importlib.import_module("sasrec_fast.kernels.cpu.loader").native()


# The kernels only notice a fork that comes after their loading. A child that loaded them itself would wait
# for ever for the parent's threads.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_load_cpu_kernels)


def _constant_choice(name: str, device: torch.device, dtype: torch.dtype) -> str:
    return _choice(name, device, dtype)


# What torch.compiler.assume_constant_result does, without the seconds that it spends importing the compiler.
_constant_choice._dynamo_marked_constant = True  # type: ignore[attr-defined]
