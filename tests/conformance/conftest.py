"""Gives each test every back end and instruction set that this process can run.

`subject` is each set of kernels; `any_subject` adds the torch back end, for properties that it must have too.
"""

from pathlib import Path

import pytest
import torch

from .harness import DEFINITION, INTERPRETED, Yardstick, convert, kernel_subjects

HERE = Path(__file__).parent


def pytest_generate_tests(metafunc):
    for name, extra in (("subject", []), ("any_subject", [] if INTERPRETED else [DEFINITION])):
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, kernel_subjects() + extra, ids=str, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """The interpreter's process takes the small cases alone, and `-m triton` selects them."""
    if not INTERPRETED:
        return
    large = {item for item in items if HERE in item.path.parents and not item.get_closest_marker("small")}
    config.hook.pytest_deselected(items=list(large))
    items[:] = [item for item in items if item not in large]
    for item in items:
        if HERE in item.path.parents:
            item.add_marker("triton")


def _selected(subject):
    refusal = subject.backend.refusal(torch.device(subject.device), torch.float32)
    if refusal:
        pytest.fail(f"the {subject.name} back end cannot run: {refusal}", pytrace=False)
    with subject.selected():
        yield subject


@pytest.fixture
def subject(request):
    yield from _selected(request.param)


@pytest.fixture
def any_subject(request):
    yield from _selected(request.param)


@pytest.fixture(autouse=True)
def unwritten_memory_is_nan():
    """In this mode torch.empty fills with NaN, so a result that a kernel forgets to write shows."""
    torch.use_deterministic_algorithms(not torch.cuda.is_available(), warn_only=True)
    torch.manual_seed(0)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="module")
def yardsticks():
    return {}


@pytest.fixture
def agree(request, subject, yardsticks):
    """Holds `compute(backend, *inputs)` to float64 results, which are worked out once for all subjects."""
    case = request.node.name.replace(str(subject), "")
    calls = 0

    def check(compute, *inputs, dtype=torch.float32, exactly=None):
        nonlocal calls
        calls += 1
        if (case, calls) not in yardsticks:
            yardsticks[case, calls] = Yardstick(compute, inputs, dtype, exactly)
        yardstick = yardsticks[case, calls]
        yardstick.check(compute(subject.backend, *convert(yardstick.inputs, dtype, subject.device)))

    return check
