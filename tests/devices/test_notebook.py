"""The notebook for hosted GPUs: its code parses, and its commands are ones that this checkout takes."""

import ast
import json
import re
import shlex
import tomllib
from pathlib import Path

from sasrec_fast.cli import main

ROOT = Path(__file__).parents[2]
CELLS = json.loads((ROOT / "examples/gpu_race.ipynb").read_text())["cells"]
CODE = [cell for cell in CELLS if cell["cell_type"] == "code"]
SOURCE = "\n".join("".join(cell["source"]) for cell in CODE)
_COMMAND = re.compile(r"^( *)[!%](.*)", re.MULTILINE)


def arguments_of(start):
    (command,) = (command for _, command in _COMMAND.findall(SOURCE) if command.startswith(start))
    return shlex.split(command.removeprefix(start))


def test_it_stores_no_outputs_and_no_address():
    assert all(cell["outputs"] == [] and cell["execution_count"] is None for cell in CODE)
    assert "://" not in SOURCE and "input(" in SOURCE and ast.parse(_COMMAND.sub(r"\1pass", SOURCE))


def test_what_it_installs_and_runs_exists():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.findall(r"\w+", arguments_of("pip install")[2])) <= extras.keys()
    assert main.get_command(None, *arguments_of("python -m sasrec_fast"))
    option, _ = arguments_of("python -m benchmarks.gpu_check")
    assert f'add_argument("{option}"' in (ROOT / "benchmarks/gpu_check/runner.py").read_text()
    assert (ROOT / "benchmarks/gpu_check/__main__.py").exists()


def test_the_benchmarks_take_its_options(pytestconfig):
    folder, *options = arguments_of("python -m pytest")
    suite = (ROOT / folder / "conftest.py").read_text()
    for name in re.findall(r"--([\w-]+)", " ".join(options)):
        assert f'add("--{name}"' in suite or hasattr(pytestconfig.option, name.replace("-", "_"))
    assert f'params=["cpu", "{options[options.index("-k") + 1]}"]' in suite
