from dataclasses import replace

import pytest

from sasrec_fast.data import Ids, Shape, generate

from .pretend_gpu import pretend_gpu


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr("sasrec_fast.training.cold._PROBES", 8)
    monkeypatch.setattr("sasrec_fast.signals.fitting._STEPS", 5)
    with pretend_gpu() as card:
        yield card


@pytest.fixture(scope="session")
def log():
    """Few items, as signals in plain PyTorch cost time for each."""
    return replace(generate(Shape(40, 14, 240, shortest=5, longest=8)), items=Ids.numbered(14))


@pytest.fixture(scope="session")
def quick():
    return {"dim": 8, "blocks": 1, "max_len": 6, "batch_size": 20, "epochs": 2, "windows": False}
