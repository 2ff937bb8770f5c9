"""Which back end runs where."""

import contextlib
import functools
import importlib
import os
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from ..errors import check_choice
from ..spec.config import BACKENDS, Spec
from .backend import Backend, fall_back

Function = TypeVar("Function", bound=Callable[..., object])

_FASTEST = {"cpu": "cpu", "cuda": "triton"}

_loaded: dict[str, Backend] = {"torch": Backend()}


def constant_when_compiled(function: Function) -> Function:
    """torch.compiler.assume_constant_result, without the 1.6 s that it spends importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def choose(name: str, like: Tensor, *specs: Spec) -> Backend:
    """For these specs and tensors such as `like`. `auto` warns if it falls back; a name raises."""
    # PyTorch 2.11 cannot hand a dataclass to a constant function, so the specs are looked at here.
    chosen = _choice(name, like.device, like.dtype, None)
    if (setting := _loaded[chosen].declined(*specs)) is not None:
        chosen = _choice(name, like.device, like.dtype, setting)
    return _loaded[chosen]


def expected(name: str, device: torch.device, *specs: Spec) -> Backend:
    """What would train float32 weights there. Unlike `choose`, it neither warns nor raises."""
    backend = load(_FASTEST.get(device.type, "torch") if name == "auto" else name)
    return load("torch") if backend.refusal(device, torch.float32) or backend.declined(*specs) else backend


def load(name: str) -> Backend:
    """A back end by name, whether or not it can run here: ask its `refusal`."""
    if name not in _loaded:
        check_choice("back end", name, BACKENDS[1:])
        module = importlib.import_module(f"{__package__}.{name}.backend")
        _loaded[name] = getattr(module, f"{name.title()}Backend")()
    return _loaded[name]


@constant_when_compiled
def _choice(name: str, device: torch.device, dtype: torch.dtype, declined: str | None) -> str:
    chosen = _on_device(name, device, dtype)
    if declined is None:
        return chosen
    return _next_after(_loaded[chosen].name, name, f"{declined}: only the torch back end has it")


@functools.cache
def _on_device(name: str, device: torch.device, dtype: torch.dtype) -> str:
    check_choice("back end", name, BACKENDS)
    wanted = _FASTEST.get(device.type, "torch") if name == "auto" else name
    if name == "auto" and dtype == torch.float64:
        return "torch"
    if (refusal := load(wanted).refusal(device, dtype)) is not None:
        return _next_after(wanted, name, f"here: {refusal}")
    _loaded[f"{name}:{wanted}"] = load(wanted).forgiving() if name == "auto" else load(wanted)
    return f"{name}:{wanted}"


@functools.cache  # so that it warns once
def _next_after(wanted: str, name: str, cause: str) -> str:
    fall_back(name == "auto", wanted, cause, "using the slower torch back end")
    return "torch"


def _load_cpu_kernels() -> None:
    with contextlib.suppress(ImportError, ValueError):
        importlib.import_module("sasrec_fast.kernels.cpu.loader").native()


# The kernels only notice a fork that comes after their loading. A child that loaded them itself would wait
# for ever for the parent's threads.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_load_cpu_kernels)
