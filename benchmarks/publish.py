"""Measures, stores the figures in benchmarks/results/ and refreshes the docs' tables."""

import subprocess
import sys
from pathlib import Path

import click
import torch

ROOT = Path(__file__).parents[1]
RECTOOLS = "rectools[torch]==0.19.0"
PARTS = {
    "suite": ["benchmarks"],
    "race": ["benchmarks/test_race.py", "--full"],
    "sweep": ["benchmarks/test_shapes.py", "--full"],
    "scale": ["benchmarks/test_scale.py", "--full", "-k", "(csv_to_one_epoch and 20) or memory_of_signals"],
    "lazy": ["benchmarks/test_scale.py", "--full", "-k", "lazy_adam"],
}


def call(*command):
    return subprocess.call(list(map(str, command)), cwd=ROOT)


def rectools_python(folder):
    """An environment with RecTools on this one's build of torch, which pip would otherwise replace."""
    python, ready = folder / "bin/python", folder / "installed"
    wanted = [f"torch=={torch.__version__}", RECTOOLS]
    if not ready.exists() or ready.read_text().split() != wanted:
        install = [python, "-m", "pip", "install", "--quiet"]
        own_index = ["--index-url", f"https://download.pytorch.org/whl/{torch.__version__.partition('+')[2]}"]
        if (
            call(sys.executable, "-m", "venv", folder)
            or (call(*install, wanted[0]) and call(*install, *own_index, wanted[0]))
            or call(*install, *wanted)
        ):
            raise click.ClickException(f"could not install {' and '.join(wanted)} into {folder}")
        ready.write_text(" ".join(wanted))
    return python


@click.command(help=f"{__doc__} With no part named, it runs the suite.")
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--full", is_flag=True, help="Add the long cases, and time slow rivals on whole epochs.")
@click.option("--rectools-env", type=Path, default=ROOT / ".venv-rectools", help="Made if it is absent.")
@click.option("--release", type=Path, help="A built checkout of an earlier release, to compare with.")
def main(parts, full, rectools_env, release):
    parts, failed = parts or ["suite"], []
    rival = [f"--rectools={rectools_python(rectools_env.resolve())}"] if "suite" in parts else []
    for part in parts:
        options = [
            f"--results=benchmarks/results/{part}.json",
            *["--full"] * full,
            *rival,
            *([f"--release={release.resolve()}"] if release else []),
        ]
        if call(
            sys.executable, "-m", "pytest", *PARTS[part], "--benchmark-only", "--benchmark-quiet", *options
        ):
            failed.append(part)
    stale = call(sys.executable, "benchmarks/update_docs.py")
    if failed:
        raise click.ClickException(f"cases of {' and '.join(failed)} failed, and are missing from the tables")
    sys.exit(stale)


if __name__ == "__main__":
    main()
