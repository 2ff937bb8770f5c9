"""Makes one launch of several kernels, by writing out the function that calls them.

A kernel's first parameter says how it may be joined to others:

- `rows`: it works on one tile of tokens. Such kernels are chained: a program takes its tile through them
  all, with a barrier after each.
- `program`: it does that piece of a job. Jobs, and one chain, run side by side, so none may need another.
- Any other: it has the launch, and its grid, to itself.

The function is written out because Triton would specialise every integer in a tuple of arguments.
"""

import contextvars
import functools
import inspect
import linecache
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .primitives import own_rows
from .tiles import Tile

INTERPRETED = bool(triton.knobs.runtime.interpret)


class Call(NamedTuple):
    kernel: Any
    arguments: tuple[Any, ...]


class Job(NamedTuple):
    calls: list[Call]  # several only in a chain
    grid: tuple[int, ...]
    constants: dict[str, Any]
    extent: tuple[Any, ...] = ()  # of a chain: the arguments of `primitives.token_count`


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    device: torch.device

    def start(self, compile_only: bool = False) -> None:
        if all(self.grid):
            with torch.cuda.device(self.device.index if self.device.type == "cuda" else -1):
                self.kernel.run(*self.arguments, grid=self.grid, warmup=compile_only, **self.options)


def compile_together(launches: Sequence[Launch]) -> None:
    """On every core. One that fails is compiled again when it is started, and raises then."""

    def compile_all() -> None:
        with (
            ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool,
            triton.AsyncCompileMode(pool, ignore_errors=True),
        ):
            for launch in launches:
                launch.start(compile_only=True)

    if not INTERPRETED:
        # Interrupted, Triton 3.6 stays in that mode, and every later compile in its context fails.
        contextvars.copy_context().run(compile_all)


def fused(jobs: Sequence[Job], device: torch.device, fixes_options: bool) -> Launch:
    """With `fixes_options`, booleans and enums are written into the code, whose other branches then go."""
    forms, arguments = [], []
    for job in jobs:
        arguments += [*job.grid[: len(jobs) > 1], *job.extent]
        calls = []
        for kernel, values in job.calls:
            fixed = [
                int(each) if fixes_options and isinstance(each, bool | IntEnum) else None for each in values
            ]
            calls.append((kernel, tuple(fixed)))
            passed = (each for each, known in zip(values, fixed, strict=True) if known is None)
            arguments += [int(each) if isinstance(each, int) else each for each in passed]
        arguments += job.constants.values()
        forms.append((tuple(calls), tuple(job.constants)))
    tile = jobs[0].constants.get("TILE", Tile(1, 1, 1))
    options = {
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        "enable_fp_fusion": True,
        "sanitize_overflow": False,  # whose checks are compiled and then dropped
    }
    grid = jobs[0].grid if len(jobs) == 1 else (sum(job.grid[0] for job in jobs),)
    return Launch(_kernel(tuple(forms)), grid, tuple(arguments), options, device)


# A job's kernels, each with the arguments that are fixed and None for the rest; then its constants' names.
_Form = tuple[tuple[tuple[Any, tuple[int | None, ...]], ...], tuple[str, ...]]


@functools.cache
def _kernel(forms: tuple[_Form, ...]) -> Any:
    """Compiled anew only for another type, constant, or alignment of a `*_ptr` or `*width`."""
    parameters: list[str] = []
    lines = ["program = tl.program_id(0)"]
    for index, form in enumerate(forms):
        if len(forms) == 1:
            lines += _job_lines(form, index, parameters)
            continue
        parameters.append(programs := f"programs_{index}")
        lines.append(f"if (program >= 0) & (program < {programs}):")
        lines += [*_indented(_job_lines(form, index, parameters)), f"program -= {programs}"]
    kernels = {kernel.fn.__name__: kernel for calls, _ in forms for kernel, _ in calls}
    name = "fused_" * (len(kernels) > 1) + "__".join(each.removesuffix("_kernel") for each in kernels)
    signature = ", ".join(each + ": tl.constexpr" * each.isupper() for each in parameters)
    source = [f"{line}\n" for line in (f"def {name}({signature}):", *_indented(lines))]

    # Triton reads a function's source back through `inspect`.
    path = f"<{name} {_kernel.cache_info().misses}>"
    linecache.cache[path] = (0, None, source, path)
    scope = {"__name__": __name__, "tl": tl, "own_rows": own_rows, **kernels}
    exec(compile("".join(source), path, "exec"), scope)
    plain = [each for each in parameters if not each.endswith(("_ptr", "width")) and not each.isupper()]
    return triton.jit(scope[name], do_not_specialize=plain)


def _job_lines(form: _Form, job: int, parameters: list[str]) -> list[str]:
    """Adds the parameters that the lines need, in the order in which `fused` passes them."""
    calls, constants = form
    chained = _parameters(calls[0][0])[0] == "rows"
    parameters += ["count_ptr", "tokens"] * chained
    lines = []
    for index, (kernel, fixed) in enumerate(calls):
        names = [name for name in _parameters(kernel) if not name.isupper()]
        given = [names.pop(0)] if names[0] in ("rows", "program") else []
        for name, value in zip(names, fixed, strict=True):
            if value is None:
                parameters.append(f"k{job}_{index}_{name}")
            # As a tensor, so that the kernel's code sees the same types either way.
            given.append(parameters[-1] if value is None else f"tl.full((), {value}, tl.int32)")
        given += [f"{name}={name}_{job}" for name in constants]
        lines += [*["tl.debug_barrier()"] * (index > 0), f"{kernel.fn.__name__}({', '.join(given)})"]
    parameters += [f"{name}_{job}" for name in constants]
    if chained:
        return [
            f"rows, busy = own_rows(program, count_ptr, tokens, TILE_{job})",
            "if busy:",
            *_indented(lines),
        ]
    return lines


def _parameters(kernel: Any) -> list[str]:
    return list(inspect.signature(kernel.fn).parameters)


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
