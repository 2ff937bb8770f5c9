"""sasrec-fast doctor"""

import platform
import sys
from typing import Any

import click

from ..version import __version__
from .options import threads_option
from .terminal import json_option, print_json, print_table


@click.command("doctor")
@json_option
@threads_option
def command(as_json: bool) -> None:
    """Show which back ends can run here, and check each against the reference. Fails if one is wrong."""
    import torch

    from ..spec.config import BACKENDS
    from ..training.selfcheck import examine

    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    backends = {name: examine(name) for name in BACKENDS[1:]}
    result: dict[str, Any] = {
        "version": __version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "machine": f"{platform.system()} {platform.machine()}",
        "threads": torch.get_num_threads(),
        "gpus": gpus,
        "instruction_set": backends["cpu"].get("instruction_set"),
        "backends": backends,
        "ok": all(found["passed"] for found in backends.values() if found["available"]),
    }
    if as_json:
        print_json(result)
    else:
        click.echo(f"sasrec-fast {__version__}, Python {result['python']}, torch {result['torch']}")
        click.echo(f"{result['machine']}, {result['threads']} threads, {', '.join(gpus) or 'no GPU'}\n")
        print_table(
            ["back end", "runs on", "self-check"],
            [[name, *_cells(found)] for name, found in backends.items()],
        )
    sys.exit(0 if result["ok"] else 1)


def _cells(found: dict[str, Any]) -> list[str]:
    if not found["available"]:
        return ["-", f"not available: {found['reason']}"]
    where = found["device"] + (f" ({found['instruction_set']})" if "instruction_set" in found else "")
    if "reason" in found:
        return [where, f"FAILED: {found['reason']}"]
    verdict = "passed" if found["passed"] else "FAILED"
    return [where, f"{verdict}: states, loss and gradients differ from float64 by {found['error']:.1e}"]
