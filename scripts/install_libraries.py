"""Installs the project's libraries into the Python that runs this, without building the project.

With --dev: the extras, the build requirements and the development tools too.
With --lowest [TORCH]: the lowest version that pyproject.toml allows of each library and extra, and what the
tests need. TORCH is another version of PyTorch to take, where the lowest is not to be had.
"""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

TORCH = "torch==2.13.0"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
SETTINGS = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))
# `make test-triton-3.6` tries Triton's lowest.
NOT_FOR_LOWEST = ("triton", "ruff", "mypy", "build", "mkdocs")
# All but the text models, which are large and in no test.
EXTRAS = {
    name: group for name, group in SETTINGS["project"]["optional-dependencies"].items() if name != "text"
}


def install(*arguments, **options):
    # Few of these libraries' modules are ever imported, so it is quicker to compile those when they are.
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", *arguments]
    return subprocess.run(command, **options).returncode == 0


def has_gpu():
    return (
        shutil.which("nvidia-smi")
        and not subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode
    )


def install_torch(torch=TORCH):
    """Without a GPU the CPU build, which is gigabytes smaller. macOS has no other."""
    if has_gpu() or sys.platform == "darwin":
        return install(torch)
    if install(f"{torch}+cpu", stderr=subprocess.DEVNULL):
        return True
    print(f"pip's own sources gave no {torch}+cpu; trying {CPU_INDEX}", file=sys.stderr)
    return install(f"{torch}+cpu", "--index-url", CPU_INDEX)


def requirements(dev):
    groups = [SETTINGS["project"]["dependencies"]]
    if dev:
        groups += EXTRAS.values()
        groups += [SETTINGS["build-system"]["requires"], SETTINGS["dependency-groups"]["dev"]]
    return [requirement for group in groups for requirement in group]


def install_lowest(torch_version=None):
    groups = [SETTINGS["project"]["dependencies"], *EXTRAS.values()]
    libraries = [library for group in groups for library in group if not library.startswith(NOT_FOR_LOWEST)]
    if unbounded := [library for library in libraries if ">=" not in library]:
        sys.exit(f"pyproject.toml gives no lowest version of {', '.join(unbounded)}")
    pins = {re.match(r"[\w.-]+", library)[0]: library.replace(">=", "==") for library in libraries}
    if torch_version:
        print(f"Not trying {pins['torch']}: taking {torch_version}", flush=True)
        pins["torch"] = f"torch=={torch_version}"
    tools = [tool for tool in SETTINGS["dependency-groups"]["dev"] if not tool.startswith(NOT_FOR_LOWEST)]
    return install_torch(pins["torch"]) and install(*pins.values(), *tools)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--lowest"]:
        sys.exit(not install_lowest(*sys.argv[2:]))
    dev = "--dev" in sys.argv
    print(
        "Installing the development tools" if dev else "Installing PyTorch and the other libraries",
        flush=True,
    )
    sys.exit(not (install_torch() and install(*requirements(dev))))
