"""Interprets one whole step of each preset, in bfloat16 with the default tiles, and prints the counts."""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
import triton

from sasrec_fast import SASRec
from sasrec_fast.data import leave_one_out
from sasrec_fast.data.generated import generated_like
from sasrec_fast.data.windows import epoch_windows
from sasrec_fast.model.learner import as_ragged
from sasrec_fast.ops.backend import Backend
from sasrec_fast.ops.step import Plan, Stepper, StepSettings
from sasrec_fast.ops.triton.backend import TritonBackend
from sasrec_fast.spec.packed import Ragged
from sasrec_fast.training.presets import resolve

from .counting import Count, counting
from .least import least_bytes, least_operations

LOGS = {"paper-dense": "ml-1m", "best-dense": "ml-1m", "best-sparse": "games"}
MOST_OVER_LEAST, MOST_LAUNCHES = 1.3, 18
_PARTS = {"attention": "attention", "attention_backward": "attention", "muon": "Muon"}
_PARTS |= {"token_loss": "loss", "candidate_gradient": "loss"}


def part_of(count: Count) -> str:
    return "folding" if "fold" in count.kernel else _PARTS.get(count.kernel, "layers")


def counted_step(stepper: Stepper, plan: Plan) -> dict:
    lengths = (plan.windows.lengths[: plan.batch_size] - 1).tolist()
    with counting() as counts:
        (loss,) = stepper.run(plan)
    parts = {
        part: {"counted": sum(each.operations for each in counts if part_of(each) == part), "least": least}
        for part, least in least_operations(stepper, lengths).items()
    }
    return {
        "tokens": sum(lengths),
        "loss": loss,
        "launches": [asdict(count) for count in counts],
        "parts": parts,
        "operations": {side: sum(each[side] for each in parts.values()) for side in ("counted", "least")},
        "least operations at the stored widths": sum(least_operations(stepper, lengths, 16).values()),
        "bytes": {"counted": sum(each.bytes for each in counts), "least": least_bytes(stepper, lengths)},
    }


def measured(preset: str, **overrides: int) -> dict:
    """On the first batch of a generated log. The loss must be PyTorch's, or the count is of no real step."""
    split = leave_one_out(generated_like(LOGS[preset]))
    settings = resolve(split, preset, device="cpu", **overrides)
    config, events = settings.config(len(split.log.items)), as_ragged(split.train).values
    windows = epoch_windows(split.train, config.max_len, settings.windows, np.random.default_rng(0))
    users, starts, ends = (torch.from_numpy(each[: settings.batch_size]) for each in windows)
    seen = as_ragged(split.train.distinct()).take(users)
    plan = Plan(Ragged(events, starts, ends), seen, settings.batch_size, 0, [settings.lr])

    def stepper(backend: Backend, precision: str) -> Stepper:
        torch.manual_seed(0)
        step = StepSettings(objective=settings.objective(), adam=settings.adam(), precision=precision)
        return backend.stepper(SASRec(config, backend="torch").weights(), config, step, events)

    result = counted_step(stepper(TritonBackend(), "bf16"), plan)
    (expected,) = stepper(Backend(), "fp32").run(plan)
    if not abs(result["loss"] - expected) <= 1e-2 * expected:
        raise ArithmeticError(f"the kernels' loss is {result['loss']}, and PyTorch's is {expected}")
    return result


def table(name: str, result: dict) -> str:
    def against(what: str, figures: dict, unit: float) -> str:
        counted, least = figures["counted"], figures["least"]
        return f"  {what:<22}{counted / unit:>10.2f}{least / unit:>10.2f}{counted / least:>9.2f}x"

    def verdict(met: bool, most: float) -> str:
        return f"  {'met' if met else 'MISSED'}: at most {most}"

    def judged(what: str, figures: dict, unit: float) -> str:
        within = figures["counted"] <= MOST_OVER_LEAST * figures["least"]
        return against(what, figures, unit) + verdict(within, MOST_OVER_LEAST)

    launches, operations = result["launches"], result["operations"]
    lines = [f"{name}, {result['tokens']:,} tokens", f"  {'programs':>8}{'GFLOP':>8}{'MB':>8}  kernels"]
    for each in launches:
        kernels = each["kernel"].removeprefix("fused_").replace("__", " + ")
        lines.append(
            f"  {each['programs']:>8}{each['operations'] / 1e9:>8.3f}{each['bytes'] / 1e6:>8.2f}  {kernels}"
        )
    lines.append(f"  {'':<22}{'counted':>10}{'least':>10}")
    lines += [against(f"GFLOP, {part}", each, 1e9) for part, each in result["parts"].items() if each["least"]]
    lines.append(judged("GFLOP", operations, 1e9))
    if (stored := result["least operations at the stored widths"]) != operations["least"]:
        lines.append(against("GFLOP, widths in 16s", operations | {"least": stored}, 1e9))
    lines.append(judged("MB", result["bytes"], 1e6))
    few = verdict(len(launches) <= MOST_LAUNCHES, MOST_LAUNCHES)
    lines.append(f"  {'launches':<22}{len(launches):>10}{'':>20}{few}")
    return "\n".join(lines)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu_work", description=sys.modules[__package__].__doc__
    )
    parser.add_argument("--only", nargs="+", choices=LOGS, default=list(LOGS), metavar="PRESET")
    parser.add_argument("--batch-size", type=int, help="in place of the preset's")
    parser.add_argument("--out", type=Path, help="a file for the counts, as JSON")
    options = parser.parse_args(arguments)
    overrides = {"batch_size": options.batch_size} if options.batch_size else {}
    results = {}
    for preset in options.only:
        results[preset] = measured(preset, **overrides)
        print(table(preset, results[preset]), end="\n\n", flush=True)
    if options.out:
        report = {"version": 1, "triton": triton.__version__, "overrides": overrides, "presets": results}
        options.out.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
    return 0
