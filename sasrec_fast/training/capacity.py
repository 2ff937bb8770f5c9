"""Refuses, before it starts, a job that memory or disk cannot hold. Estimates are lower bounds."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import torch

from ..data import Histories
from ..errors import InputError
from ..ops.cgroups import memory_left
from ..spec.settings import COUNTING_MODELS, SASREC_MODELS, Settings
from .hardware import check_device


def model_bytes(settings: Settings, items: int) -> int:
    if settings.model in COUNTING_MODELS:
        return 4 * items
    table = (items + 1) * settings.dim
    if settings.model not in SASREC_MODELS:
        return 4 * table
    config = settings.config(items)
    block = (3 + config.output_projection) * config.dim**2 + 2 * config.dim * config.hidden_dim
    positions = config.max_len * config.dim * (config.positions != "none")
    return 4 * (
        table * (1 if config.tied_output else 2) + positions + config.blocks * block * (not settings.block)
    )


def memory_needed(settings: Settings, items: int, train: Histories) -> dict[str, int]:
    """Bytes beyond the log itself, by what to change to need fewer."""
    # The weights, Adam's two moments, the best epoch's weights, and an average with room to swap it in.
    copies = 3 + (settings.eval_every > 0 and settings.epochs > 1) + 2 * (settings.average > 1)
    model = "the model and its optimizer (lower --dim, or drop rare items with --min-item-events)"
    needed = {model: copies * model_bytes(settings, items)}
    if settings.model in SASREC_MODELS and len(train):
        windows = min(settings.batch_size, len(train))
        length = min(settings.max_len, max(1, train.events // len(train)))
        padded = settings.model == "reference" or settings.backend == "torch"
        length = settings.max_len if settings.model == "reference" else length
        rows = {"position": windows * length, "sequence": windows, "batch": 1}[settings.sharing]
        step = windows * length * settings.dim + rows * settings.negatives * (settings.loss != "softmax")
        if padded:
            keys = length if settings.model == "reference" else min(length, 2 * settings.span)
            step += windows * settings.blocks * length * (10 * settings.dim + settings.heads * keys)
        needed["one step (lower --batch-size, --max-len or --negatives)"] = 4 * step
    return needed


def check_memory(settings: Settings, items: int, train: Histories, processes: int = 1) -> None:
    needed, free = memory_needed(settings, items, train), free_memory(check_device(settings.device))
    if processes > 1:
        model = next(iter(needed.values()))  # each holds a whole one, but they share a step
        needed["the other processes on this machine (start fewer)"] = (processes - 1) * model
    if free is not None and (total := sum(needed.values())) > free:
        parts = "".join(f"\n  {_size(size)} for {what}" for what, size in needed.items())
        raise InputError(
            f"this job needs at least {_size(total)} of memory, and {_size(free)} is free:{parts}"
        )


def check_disk(settings: Settings, items: int, folder: Path) -> None:
    """A checkpoint stays until the next one, or the model, is whole."""
    checkpoint = 3 + (settings.eval_every > 0) + (settings.average > 1)
    needed = model_bytes(settings, items) * (2 * checkpoint if settings.epochs > 1 else 1)
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    if needed > free:
        raise InputError(
            f"the model and its checkpoints need at least {_size(needed)} of disk at {folder}, and "
            f"{_size(free)} is free. Make room, or choose another --out"
        )


def free_memory(device: torch.device) -> int | None:
    """The least that the machine, a container, a job or a process limit leaves. None if nothing says."""
    if device.type == "cuda":  # the driver counts what PyTorch keeps for reuse as taken
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type != "cpu":
        return None
    limits = []
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, KeyError):
        memory = read_sizes("/proc/meminfo")
        limits.append(memory["MemAvailable"] + memory["SwapFree"])
        process = read_sizes("/proc/self/status")
        if (left := memory_left(process.get("RssAnon", 0))) is not None:
            limits.append(left)
        import resource

        if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            limits.append(address_space - process["VmSize"])
    return max(0, min(limits)) if limits else None


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch and the kernels report a failed allocation as a RuntimeError."""
    signs = ("out of memory", "can't allocate memory", "bad_alloc")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


def read_sizes(file: str) -> dict[str, int]:
    """The sizes in one of Linux's files under /proc, in bytes."""
    rows = (line.split() for line in Path(file).read_text().splitlines() if line.endswith("kB"))
    return {row[0].rstrip(":"): int(row[1]) * 1024 for row in rows}


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
