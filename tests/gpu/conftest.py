"""Triton either interprets or compiles, for a whole process. Each test says which it needs.

Tests that use `interpreter` run under TRITON_INTERPRET=1; tests that use `compiler` run without it.
"""

import importlib.util
import os

import pytest

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

if importlib.util.find_spec("triton") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    other = {item for item in items if ("compiler" if INTERPRETED else "interpreter") in item.fixturenames}
    config.hook.pytest_deselected(items=list(other))
    items[:] = [item for item in items if item not in other]
    for item in items:
        if "interpreter" in item.fixturenames:
            item.add_marker("triton")


@pytest.fixture
def interpreter():
    pass


@pytest.fixture
def compiler():
    pass
