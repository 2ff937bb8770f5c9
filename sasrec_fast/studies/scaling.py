"""Time and memory against each size in turn, and the paper's Table V."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ..data import Histories
from ..spec.settings import SASREC_MODELS
from ..training.capacity import free_memory
from ..training.presets import LAZY_FROM
from .cells import Cell, measure
from .lab import Lab
from .machine import describe
from .options import LABELS, STUDIED_SPAN
from .result import OMITTED, Figure, Lines, Result, Table
from .runs import DONE, OUT_OF_MEMORY, Job
from .timing import time_epochs

MODELS = ("sasrec", "span", "tuned", "reference", "caser", "gru4rec", "gru")


class Axis(NamedTuple):
    title: str
    expected: str  # SASRec's exponent, from O(n^2 d + n d^2) for each block and sequence
    values: tuple[int, ...]
    quick: tuple[int, ...]


_CORES = describe()["cores"] or 1
_THREADS = tuple(sorted({_CORES, *(2**power for power in range(_CORES.bit_length()))}))
AXES = {
    "length": Axis("length n", "1 to 2", (10, 50, 200, 512, 1024, 2048, 4096), (10, 50, 200)),
    "dim": Axis("width d", "1 to 2", (32, 64, 128, 256), (32, 128)),
    "blocks": Axis("blocks", "1", (1, 2, 4), (1, 4)),
    "batch_size": Axis("batch size", "0", (16, 64, 256), (16, 64)),
    "items": Axis("items", "0", (1_000, 10_000, 100_000, 1_000_000), (1_000, 30_000)),
    "users": Axis("users", "1", (1_000, 4_000, 16_000), (250, 1_000)),
    "threads": Axis("threads", "-1", _THREADS, (1, _CORES)),
    "max_len": Axis("maximum length n", "", (10, 50, 100, 200, 300, 400, 500, 600), (10, 50, 200)),
}
# On the length axis every history is exactly that long. Few, so that long ones fit in memory.
_LENGTH_USERS, _LENGTH_BATCH = 256, 16
_CELL_SECONDS, _SLOWEST_STEP = 0.2, 30.0
_FITTED_POINTS = 3

Found = dict[tuple[str, str, int], dict[str, Any]]  # by axis, model and value


def run(lab: Lab) -> Result:
    quick = lab.options.quick
    grid = lab.options.chosen_grid(
        {name: axis.quick if quick else axis.values for name, axis in AXES.items()}
    )
    models, lengths = lab.options.chosen_models(MODELS), grid.pop("max_len", [])
    models = [model for model in models if any(model in _on_axis(models, axis) for axis in grid)]
    for dim in grid.get("dim", ()):
        lab.base.changed(dim=dim)  # refuses a width that the heads cannot share, before any work
    parts: list[Table | Figure] = []
    findings, method = [], []
    if grid and lab.options.timing != "skip":
        found = _sweep(lab, grid, models)
        parts += _swept(grid, models, found)
        for status in dict.fromkeys(cell["status"] for cell in found.values() if cell["status"] != DONE):
            cells = [
                f"{LABELS[m]} at {axis} {v:,}" for (axis, m, v), c in found.items() if c["status"] == status
            ]
            findings.append(f"{status.capitalize()}: {'; '.join(cells)}.")
        method += [
            "One size changes at a time. Each cell is a process of its own that takes a warm-up step and "
            "then a few steps twice; the faster time is scaled to an epoch. A step of seconds is timed "
            "once. --full takes steps for ten times as long. Once a model runs out of memory, or needs over "
            f"{_SLOWEST_STEP:.0f} s for a step, its larger sizes are skipped.",
            f"Length: {_LENGTH_USERS} histories of exactly n events, cut from this log, with {_LENGTH_BATCH} "
            f"in a batch of whole sequences. With an attention span of {STUDIED_SPAN}, SASRec should take "
            "time in proportion to n. Items: each item is split or merged at random. Users: drawn with "
            "replacement.",
            "Memory is the peak that the model, its optimizer, its batches and a step add to the process. "
            + (
                f"The limit was {lab.options.memory_limit:g} GB."
                if lab.options.memory_limit
                else "The limit was half of what was free."
            ),
            f"An exponent is the slope of a line through the logarithms of the {_FITTED_POINTS} largest "
            "sizes that ran. O(n^2 d + n d^2) leaves out the optimizer: dense Adam adds time in proportion "
            f"to the items, every step. From {LAZY_FROM:,} items the fused SASRec updates only the rows that "
            "a step touched, as in `train`; of the others, only GRU4Rec+ does.",
        ]
    if lengths:
        parts += _table_v(lab, lengths)
        method.append(
            "For each maximum length SASRec is trained on the real histories. Seconds to train are the "
            "epochs up to the best validation, times the seconds of an epoch, which are measured apart in "
            "one run."
        )
    return Result("Scaling: time and memory by size", findings, parts, method)


def exponent(x: Sequence[float], y: Sequence[float | None]) -> float | None:
    points = [(size, value) for size, value in zip(x, y, strict=True) if value][-_FITTED_POINTS:]
    if len(points) < 2:
        return None
    sizes, values = np.log(np.array(points, float)).T
    return float(np.polyfit(sizes, values, 1)[0])


def reshaped(train: Histories, items: int, axis: str, value: int) -> tuple[Histories, int]:
    """The log's own events at another size, and the size of their catalogue."""
    random = np.random.default_rng(0)
    if axis == "length":
        offsets = np.arange(_LENGTH_USERS + 1) * (value + 1)
        return Histories(np.resize(train.items[: offsets[-1]], offsets[-1]), offsets), items
    if axis == "users":
        return train.select(random.choice(np.flatnonzero(train.lengths >= 2), value)), items
    if axis == "items":
        rows = (train.items - 1 + random.random(train.events)) * value / items
        return Histories(np.minimum(rows.astype(np.int32) + 1, value), train.offsets), value
    return train, items


def _on_axis(models: list[str], axis: str) -> list[str]:
    """An attention span changes only how time grows with length."""
    return [model for model in models if model != "span" or axis == "length"]


def _job(lab: Lab, model: str, axis: str, value: int) -> Job | None:
    if axis == "blocks" and lab.job(model).settings.model not in SASREC_MODELS:
        return None
    if axis == "length" and model not in ("caser", "gru4rec"):  # which read histories of any length
        return lab.job(model, max_len=value, batch_size=_LENGTH_BATCH)
    if axis == "items" and model == "sasrec" and "lazy_adam" not in lab.options.settings:  # as `train` would
        return lab.job(model, lazy_adam=value >= LAZY_FROM and lab.base.loss != "softmax")
    return lab.job(model, **({axis: value} if axis in ("dim", "blocks", "batch_size") else {}))


def _sweep(lab: Lab, grid: dict[str, list[int]], models: list[str]) -> Found:
    options, free = lab.options, free_memory(torch.device("cpu"))
    limit = int(options.memory_limit * 1e9) if options.memory_limit else free and free // 2
    seconds = _CELL_SECONDS * (10 if options.full else 0.25 if options.quick else 1)
    found: Found = {}
    for axis, values in grid.items():
        given_up = set()
        for value in values:
            lab.tell(f"timing {axis} {value:,}: keep the machine quiet")
            train, items = reshaped(lab.split.train, len(lab.split.log.items), axis, value)
            threads = value if axis == "threads" else torch.get_num_threads()
            for model in _on_axis(models, axis):
                if model in given_up:
                    found[axis, model, value] = {"status": "skipped"}
                elif job := _job(lab, model, axis, value):
                    cell = Cell(job, train, items, threads, seconds, limit)
                    key = {"cell": [axis, value, seconds, options.memory_limit], **job.key()}
                    facts = found[axis, model, value] = lab.timed(key, partial(measure, cell))
                    slow = facts["status"] == DONE and facts["seconds"] > _SLOWEST_STEP * facts["steps"]
                    if facts["status"] == OUT_OF_MEMORY or (slow and axis != "threads"):
                        given_up.add(model)
    return found


def _swept(grid: dict[str, list[int]], models: list[str], found: Found) -> list[Table | Figure]:
    summaries: list[Table | Figure] = []
    details: list[Table | Figure] = []
    names = [LABELS[model] for model in models]
    for what, label in (("time", "seconds an epoch"), ("memory", "peak MB")):
        panels, exponents = [], []
        for axis, values in grid.items():
            title, timed = AXES[axis].title, _on_axis(models, axis)
            rows = [[value, *(_amount(found.get((axis, m, value)), what) for m in timed)] for value in values]
            columns = {title: "count"} | {LABELS[model]: "amount" for model in timed}
            table = Table(f"{what}-by-{axis.replace('_', '-')}", f"By {title}: {label}", columns, rows)
            lines = {model: table.line(LABELS[model]) for model in timed}
            details.append(table)
            panels.append(Lines("", title, label, [*lines.values()], log_x=True, log_y=True))
            fitted = {model: exponent(line.x, line.y) for model, line in lines.items()}
            exponents.append([title, AXES[axis].expected, *map(fitted.get, models)])
        columns = {"size": "text", "O(n^2 d + n d^2)": "exponent" if what == "time" else OMITTED}
        columns |= dict.fromkeys(names, "exponent")
        summaries += [
            Figure(what, f"{what.capitalize()} by size", panels, "Both axes are logarithmic.", columns=3),
            Table(f"{what}-exponents", f"Fitted exponents of {what}", columns, exponents),
        ]
    return summaries + details


def _amount(facts: dict[str, Any] | None, what: str) -> float | str | None:
    """Seconds or megabytes, or why there are none."""
    if facts is None or facts["status"] != DONE:
        return facts["status"] if facts else None
    return facts["seconds"] if what == "time" else facts["memory"] and facts["memory"] / 1e6


def _table_v(lab: Lab, lengths: list[int]) -> list[Table | Figure]:
    # Once a length holds the longest history, greater ones add nothing.
    lengths = lengths[: np.searchsorted(lengths, lab.split.log.histories.lengths.max()) + 1]
    jobs = [lab.variant(f"maximum length {length}", max_len=length) for length in lengths]
    rows = []
    for length, run, timing in zip(lengths, lab.train(jobs), time_epochs(lab, jobs, limit=0.6), strict=True):
        total = run.best_epoch * timing.seconds if run.done and timing.seconds else None
        scores = [run.metric(protocol, "ndcg@10") for protocol in ("sampled", "full")]
        rows.append([length, timing.seconds or timing.status, total, *scores, run.ending()])
    columns = {"n": "count", "s an epoch": "amount", "s to train": "amount"}
    columns |= {"sampled NDCG@10": "metric", "full NDCG@10": "metric", "epoch kept": "text"}
    table = Table("max-len", "Quality and time by maximum length", columns, rows)
    plotted = {"sampled NDCG@10": "test NDCG@10 (sampled)", "s an epoch": "seconds an epoch"}
    panels = [
        Lines("", AXES["max_len"].title, label, [table.line(heading, "SASRec")])
        for heading, label in plotted.items()
        if any(table.numbers(heading))
    ]
    return [table, Figure("max-len", "What a longer history buys", panels)] if panels else [table]
