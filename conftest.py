"""What the tests and the benchmarks share: the one setting that finds real data, and the default device."""

import os
from pathlib import Path

import pytest

DATA_SETTING = "SASREC_FAST_DATA"

# A test or a figure that names no device is of the CPU, also on a machine with a GPU.
os.environ["SASREC_FAST_DEVICE"] = "cpu"


@pytest.fixture(scope="session")
def real_file():
    """Finds a file such as "data/ml-1m.txt.gz", or skips the test."""

    def find(name):
        folder = os.environ.get(DATA_SETTING)
        if not folder or not (Path(folder) / name).exists():
            pytest.skip(f"{name} is absent: set {DATA_SETTING} to a folder that holds it")
        return Path(folder) / name

    return find
