"""A few steps in a process of their own, which gives a peak memory and can run out of it harmlessly."""

import multiprocessing
import signal
import sys
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..data import Histories
from ..errors import InputError, SASRecError
from ..training.capacity import read_sizes
from .runs import DONE, OUT_OF_MEMORY, Job, failure
from .timing import Stopwatch

_STATUS = "/proc/self/status"


class Cell(NamedTuple):
    job: Job
    train: Histories
    items: int
    threads: int
    seconds: float  # how long to take steps for
    memory_limit: int | None  # bytes


def process_context() -> Any:
    """On Linux a cell starts with PyTorch imported, and with what its optimizers import.

    This package must not be among them: kernels that were loaded before a fork keep to one thread after it.
    """
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    return context


def measure(cell: Cell) -> dict[str, Any]:
    """`status` and, if that is done, `seconds` an epoch, `steps` an epoch and `memory` in bytes."""
    context = process_context()
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(cell, sender), daemon=True)
    try:
        process.start()
        sender.close()
        facts = receiver.recv()
    except (EOFError, BrokenPipeError):
        if process.pid is None:  # it died while the cell was being sent
            return {"status": "crashed"}
        process.join()
        # A kill is how the system ends a process that takes too much memory.
        return {"status": OUT_OF_MEMORY if process.exitcode == -9 else f"crashed (exit {process.exitcode})"}
    finally:
        receiver.close()
        if process.pid is not None:
            process.kill()
            process.join()
    if "error" in facts:
        raise InputError(facts["error"])
    return facts


def _work(cell: Cell, sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends this process
    warnings.simplefilter("ignore")
    try:
        facts = _measured(cell)
    except SASRecError as error:
        facts = {"error": str(error)}
    except (FloatingPointError, MemoryError, RuntimeError) as error:
        facts = {"status": failure(error)}
    sender.send(facts)


def _measured(cell: Cell) -> dict[str, Any]:
    torch.set_num_threads(cell.threads)
    torch.ones(1 << 20).sum()  # starts the threads, whose stacks are not the model's memory
    device = torch.device(cell.job.settings.device)
    before = _begin_watching(cell.memory_limit) if device.type == "cpu" else 0
    watch = Stopwatch(cell.job, cell.train, cell.items)
    lap = watch.lap(0)
    if lap.seconds * lap.share < 8 * cell.seconds:  # a longer step gains little from a warm-up
        lap = min((watch.lap(cell.seconds / 2) for _ in range(2)), key=lambda lap: lap.seconds)
    memory = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else _peak() - before
    return {"status": DONE, "seconds": lap.seconds, "steps": lap.steps, "memory": max(0, memory) or None}


def _begin_watching(limit: int | None) -> int:
    if sys.platform == "linux":
        import resource

        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        if limit is not None:
            hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
            wanted = read_sizes(_STATUS)["VmData"] + limit
            resource.setrlimit(resource.RLIMIT_DATA, (wanted if hard < 0 else min(wanted, hard), hard))
    return _peak()


def _peak() -> int:
    """On Linux, without the pages of libraries' code, which are shared and come in as they are first run."""
    if sys.platform == "linux":
        status = read_sizes(_STATUS)
        return status["VmHWM"] - status.get("RssFile", 0)
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
