"""Imports run one way: from front ends down to config."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# A module may import from its own row and from those below it.
LAYERS = [
    {"__init__", "__main__", "cli"},
    {"serve", "studies", "compat"},
    {"recommender"},
    {"training"},
    {"baselines", "evaluation"},
    {"model"},
    {"signals", "features"},
    {"ops", "data"},
    {"spec", "disk"},
    {"errors", "version"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def modules(folder):
    files = (path.relative_to(ROOT) for path in sorted((ROOT / folder).rglob("*.py")))
    return [path for path in files if path.parts[:2] != ("sasrec_fast", "kernels")]


def imports(path):
    """Each imported name in full, as a tuple."""
    tree = ast.parse((ROOT / path).read_text(encoding="utf-8"))
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = path.parts[: -node.level] if node.level else ()
            module = (*base, *(node.module.split(".") if node.module else ()))
            yield from ((*module, alias.name) for alias in node.names)


def part(path):
    return path.parts[1].removesuffix(".py")


def test_every_module_has_a_layer():
    assert {part(path) for path in modules("sasrec_fast")} == DEPTH.keys()


def test_no_module_imports_from_above():
    upward = [
        f"{path} imports {'.'.join(name)}"
        for path in modules("sasrec_fast")
        for name in imports(path)
        if name[0] == "sasrec_fast"
        and name[1:2] != ("kernels",)
        and DEPTH.get(name[1] if name[1:] else "", 0) < DEPTH.get(part(path), 0)
    ]
    assert not upward


def test_no_imports_form_a_circle():
    """Within folders too, and wherever in a file the import stands."""
    paths = modules("sasrec_fast") + modules("kernels")
    names = {path: tuple(part for part in path.with_suffix("").parts if part != "__init__") for path in paths}
    known = set(names.values())

    def home(name):
        name = name[1:] if name[:2] == ("sasrec_fast", "kernels") else name
        return name if name in known else name[:-1]

    graph = {name: {*map(home, imports(path))} & known for path, name in names.items()}
    graphlib.TopologicalSorter(graph).prepare()  # raises with the circle


def test_only_ops_import_kernels():
    users = {part(path) for path in modules("sasrec_fast") for name in imports(path) if "kernels" in name[:2]}
    assert users <= {"ops"}


def test_kernels_import_nothing_from_the_package():
    allowed = {"kernels", "torch", "triton", "numpy", *sys.stdlib_module_names}
    assert not [
        (path, name) for path in modules("kernels") for name in imports(path) if name[0] not in allowed
    ]


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("from sasrec_fast.cli import main; main(['--help'], standalone_mode=False)", ["torch", "pyarrow"]),
        (
            "from sasrec_fast import Recommender, SASRec",
            ["sasrec_fast.kernels", "triton", "pyarrow", "matplotlib"],
        ),
    ],
)
def test_heavy_imports_wait_until_they_are_needed(code, unwanted):
    check = f"{code}; import sys; sys.exit(' '.join(set({unwanted}) & set(sys.modules)) or None)"
    result = subprocess.run([sys.executable, "-c", check], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
