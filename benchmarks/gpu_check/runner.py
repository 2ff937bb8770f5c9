"""Runs each part in a process of its own, as a bad memory access spoils a process's GPU for good."""

import argparse
import functools
import json
import os
import platform
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from sasrec_fast.ops.triton.backend import TritonBackend

from . import accuracy, timing
from .workload import Checks, Workload

ROOT = Path(__file__).parents[2]
_ROW = "row: "
# For one part. The float64 answers for 256 ids a token gather 3.5 GB of rows, and their gradient is as large.
_CORES, _GPU_BYTES = 2, 10 << 30


class Part(NamedTuple):
    checks: Callable[[Workload], Checks]
    seconds: int  # after which it is stopped
    alone: bool  # timings are; the others share the GPU


PARTS = {
    **{
        f"kernels-{precision}": Part(functools.partial(accuracy.kernels, precision=precision), 150, False)
        for precision in ("fp32", "bf16", "fp16")
    },
    "steps": Part(accuracy.steps, 150, False),
    "replay": Part(accuracy.replay, 150, False),
    "training": Part(accuracy.training, 150, False),
    "epoch-times": Part(timing.epochs, 130, True),
    "kernel-times": Part(timing.kernels, 100, True),
    "tile-sweep": Part(timing.tile_sweep, 80, True),
}


def parts_at_once(cores: int, gpu_bytes: int) -> int:
    """More would fill the card, or spend their time limits waiting for a core to compile on."""
    return max(1, min(cores // _CORES, gpu_bytes // _GPU_BYTES))


def run_checks(checks: Checks, report: Callable[[dict], None]) -> None:
    for name, check in checks:
        try:
            report({"name": name, **check()})
        except Exception:
            report({"name": name, "ok": False, "failure": traceback.format_exc(limit=-3)})


def run_process(command: list[str], seconds: float) -> dict:
    """Keeps the rows that it printed, however it ends."""
    start = time.monotonic()
    try:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=seconds)
        output, failure = done.stdout, None
        if done.returncode:
            failure = f"exit status {done.returncode}: {done.stderr.decode(errors='replace')[-1500:]}"
    except subprocess.TimeoutExpired as late:
        output, failure = late.stdout or b"", f"stopped after {seconds} s"
    whole_lines = output.decode(errors="replace").split("\n")[:-1]
    rows = [json.loads(line.removeprefix(_ROW)) for line in whole_lines if line.startswith(_ROW)]
    ok = failure is None and bool(rows) and all(row["ok"] for row in rows)
    return {"ok": ok, "failure": failure, "seconds": round(time.monotonic() - start, 1), "rows": rows}


def describe(name: str, result: dict) -> str:
    lines = [f"{name}: {'passed' if result['ok'] else 'FAILED'} in {result['seconds']} s"]
    for row in result["rows"]:
        figures = ", ".join(f"{key} {value:.3g}" for key, value in row.items() if isinstance(value, float))
        lines.append(f"  {'ok    ' if row['ok'] else 'FAILED'} {row['name']}: {row.get('failure', figures)}")
    return "\n".join(lines + ([f"  {result['failure']}"] if result["failure"] else []))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu_check", description=sys.modules[__package__].__doc__
    )
    parser.add_argument("--out", type=Path, default=ROOT / "benchmarks" / "results" / "gpu.json")
    parser.add_argument(
        "--only", nargs="+", choices=PARTS, default=list(PARTS), metavar="PART", help=", ".join(PARTS)
    )
    parser.add_argument("--patience", type=float, default=1.0, help="multiplies every time limit")
    parser.add_argument(
        "--tiny", action="store_true", help="on the CPU, under TRITON_INTERPRET=1: tests the check"
    )
    parser.add_argument("--worker", choices=PARTS, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    device = torch.device("cpu" if options.tiny else "cuda")
    if refusal := TritonBackend().refusal(device, torch.float32):
        print(f"error: the triton back end cannot run: {refusal}", file=sys.stderr)
        return 2
    if options.worker and options.tiny:  # Triton's own interpreter gets some of the kernels' types wrong
        from tests.gpu.strict_interpreter import install

        install()
    if options.worker:
        checks = PARTS[options.worker].checks(Workload(options.tiny))
        run_checks(checks, lambda row: print(_ROW + json.dumps(row), flush=True))
        return 0

    import triton

    results = {
        "version": 1,
        "device": "interpreter: times mean nothing" if options.tiny else torch.cuda.get_device_name(),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "parts": {},
    }

    def run(name: str) -> tuple[str, dict]:
        command = [sys.executable, "-m", __package__, "--worker", name, *["--tiny"] * options.tiny]
        return name, run_process(command, PARTS[name].seconds * options.patience)

    def keep(name: str, result: dict) -> None:
        print(describe(name, result), flush=True)
        results["parts"][name] = result
        options.out.parent.mkdir(parents=True, exist_ok=True)
        options.out.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")

    gpu_bytes = 0 if options.tiny else torch.cuda.mem_get_info()[0]
    with ThreadPoolExecutor(parts_at_once(len(os.sched_getaffinity(0)), gpu_bytes)) as pool:
        for name, result in pool.map(run, [name for name in options.only if not PARTS[name].alone]):
            keep(name, result)
    for name in options.only:
        if PARTS[name].alone:
            keep(*run(name))
    failed = [name for name, result in results["parts"].items() if not result["ok"]]
    print(f"{'FAILED: ' + ', '.join(failed) if failed else 'All parts passed'}. Results are in {options.out}")
    return int(bool(failed))
