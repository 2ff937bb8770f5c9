"""Finds the compiled module for the best instruction set that this processor has."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Iterator
from typing import Any

# First, so that the modules find torch's OpenMP runtime already loaded, and share its threads.
import torch  # noqa: F401

SETTING = "SASREC_FAST_ISA"

_forced: list[str] = []


@functools.cache
def _module(name: str) -> Any:
    return importlib.import_module(f"{__package__}._{name}")


@functools.cache
def instruction_sets() -> list[str]:
    """Those that are built and that this processor runs, best first. ImportError if nothing is built."""
    runnable = _module("baseline").instruction_sets()
    return [name for name in runnable if importlib.util.find_spec(f"{__package__}._{name}")]


@functools.cache
def _default() -> str:
    return _checked(os.environ.get(SETTING) or instruction_sets()[0])


def _checked(name: str) -> str:
    if name not in instruction_sets():
        raise ValueError(
            f"{SETTING} cannot be {name!r} on this processor: it runs {', '.join(instruction_sets())}"
        )
    return name


def instruction_set() -> str:
    return _forced[-1] if _forced else _default()


def native() -> Any:
    return _module(instruction_set())


@contextlib.contextmanager
def using(name: str) -> Iterator[None]:
    """For tests and benchmarks: another instruction set, in all threads."""
    _forced.append(_checked(name))
    try:
        yield
    finally:
        _forced.pop()
