"""Installs the project's libraries into the Python that runs this, without building the project.

With --dev: every extra, the build requirements and the development tools too.
"""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

TORCH = "torch==2.13.0"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def install(*arguments, **options):
    # Few of these libraries' modules are ever imported, so it is quicker to compile those when they are.
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", *arguments]
    return subprocess.run(command, **options).returncode == 0


def has_gpu():
    return (
        shutil.which("nvidia-smi")
        and not subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode
    )


def install_torch():
    """Without a GPU the CPU build, which is gigabytes smaller. macOS has no other."""
    if has_gpu() or sys.platform == "darwin":
        return install(TORCH)
    if install(f"{TORCH}+cpu", stderr=subprocess.DEVNULL):
        return True
    print(f"pip's own sources gave no {TORCH}+cpu; trying {CPU_INDEX}", file=sys.stderr)
    return install(f"{TORCH}+cpu", "--index-url", CPU_INDEX)


def requirements(dev):
    settings = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))
    groups = [settings["project"]["dependencies"]]
    if dev:
        groups += settings["project"]["optional-dependencies"].values()
        groups += [settings["build-system"]["requires"], settings["dependency-groups"]["dev"]]
    return [requirement for group in groups for requirement in group]


if __name__ == "__main__":
    dev = "--dev" in sys.argv
    print(
        "Installing the development tools" if dev else "Installing PyTorch and the other libraries",
        flush=True,
    )
    sys.exit(not (install_torch() and install(*requirements(dev))))
