"""The suite's options, its data, and the verdict that ends a run. docs/benchmarks.md has more."""

import json
import os
from pathlib import Path

import pytest
import torch

from sasrec_fast.studies.machine import describe

from .harness import datasets, machine, tables, verdict
from .harness.case import Case
from .race.tables import verdicts

RESULTS = Path(__file__).parent / "results"
FORMAT = 1

_ROWS = pytest.StashKey[list]()
_PEAKS = pytest.StashKey[list]()


def pytest_addoption(parser):
    add = parser.getgroup("sasrec-fast benchmarks").addoption
    add("--full", action="store_true", help="add the long cases, and time slow rivals on whole epochs")
    add("--tiny", action="store_true", help="check the cases on tiny data; the times mean nothing")
    add("--threads", type=int, default=2, help="for every contender; the targets are set for 2")
    add("--rectools", metavar="PYTHON", help="also time RecTools, which this interpreter has")
    add(
        "--release",
        metavar="FOLDER",
        help="also time the training and the server of the built checkout in this folder",
    )
    add("--results", metavar="FILE", default=RESULTS / "latest.json", help="where the figures are written")


def pytest_configure(config):
    config.addinivalue_line("markers", "full: a long case, which runs only with --full")
    config.stash[_ROWS], config.stash[_PEAKS] = [], []


def pytest_collection_modifyitems(config, items):
    long = [item for item in items if item.get_closest_marker("full") and not config.getoption("full")]
    config.hook.pytest_deselected(items=long)
    items[:] = [item for item in items if item not in long]


@pytest.fixture(scope="session")
def full(request):
    return request.config.getoption("full")


@pytest.fixture(scope="session")
def tiny(request):
    return request.config.getoption("tiny")


@pytest.fixture(scope="session")
def threads(request, tiny):
    return 1 if tiny else request.config.getoption("threads")


@pytest.fixture(scope="session")
def load_dataset(tmp_path_factory, tiny):
    folder = os.environ.get("SASREC_FAST_DATA")
    return lambda kind: datasets.load(kind, folder, tmp_path_factory.mktemp(kind), tiny)


@pytest.fixture(scope="session")
def dense(load_dataset):
    return load_dataset("dense")


@pytest.fixture(scope="session")
def sparse(load_dataset):
    return load_dataset("sparse")


@pytest.fixture(scope="session", params=datasets.KINDS)
def dataset(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture(scope="module", autouse=True)
def _peak(request, threads):
    """Measured before each file's cases. The best reading counts, which keeps every share on the low side."""
    torch.set_num_threads(threads)
    request.config.stash[_PEAKS].append(machine.peak_gflops() or 0)


@pytest.fixture
def case(benchmark, request, threads, tiny):
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    case = Case(benchmark, request.config.stash[_ROWS], request.path.stem.removeprefix("test_"), tiny)
    yield case
    torch.set_num_threads(threads)
    benchmark.skipped = not case.timed  # or it warns about a case that only reports a figure


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A case that fails, even after its timing, leaves no figures behind."""
    rows = item.config.stash[_ROWS]
    before = len(rows)
    try:
        return (yield)
    except BaseException:
        del rows[before:]
        raise


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if not config.stash.get(_ROWS, None):
        return
    facts = describe() | {"peak_gflops": max(config.stash[_PEAKS]), "peak_readings": config.stash[_PEAKS]}
    rows = verdict.judged(config.stash[_ROWS], facts["peak_gflops"])
    modes = {mode: config.getoption(mode) for mode in ("full", "tiny")}
    path = Path(config.getoption("results"))
    topics = [file.stem.removeprefix("test_") for file in sorted(RESULTS.parent.glob("test_*.py"))]
    result = {
        "format": FORMAT,
        "machine": facts,
        **modes,
        "rows": rows,
        **tables.for_docs(rows, facts, topics),
    }
    path.write_text(json.dumps(result, indent=1) + "\n")

    judged = {(row["what"], row["data"]) for row in rows if row["targets"]}
    for title, wanted in (("figures without a target", False), ("verdict", True)):
        if shown := [row for row in rows if ((row["what"], row["data"]) in judged) == wanted]:
            terminalreporter.section(title)
            for line in verdict.aligned(shown):
                terminalreporter.line(line, red="MISSED" in line)
    outcome = "Tiny data: the figures mean nothing" if modes["tiny"] else tables.tally(rows)
    terminalreporter.line(f"\n{verdict.hardware(facts)}\n{verdict.LEGEND}\n{outcome}. Written to {path}")
    for line in verdicts(rows):
        terminalreporter.line(line, bold=True)
