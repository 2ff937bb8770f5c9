import numpy as np
import pytest

from sasrec_fast.spec.settings import Settings
from sasrec_fast.training.schedule import epoch_rates


def rates(steps=100, **values):
    settings = Settings(lr=2.0, epochs=10, **values)
    return np.concatenate([epoch_rates(settings, epoch, steps) for epoch in range(1, 11)])


def test_constant():
    assert set(rates()) == {2.0} and set(rates(lr_factor=0.25)) == {0.5}


@pytest.mark.parametrize(("schedule", "at_a_quarter"), [("linear", 1.5), ("cosine", 1 + 0.5**0.5)])
def test_warm_up_then_decay(schedule, at_a_quarter):
    found = rates(schedule=schedule, warmup=0.2)
    assert found[[100, 200, 400, 600, 999]] == pytest.approx([1, 2, at_a_quarter, 1, 0], abs=0.01)
    assert (np.diff(found[:200]) > 0).all() and (np.diff(found[200:]) < 0).all()


@pytest.mark.parametrize("warmup", [0, 0.05, 1])
def test_no_step_is_wasted_on_a_rate_of_zero(warmup):
    assert (rates(steps=1, schedule="linear", warmup=warmup) > 0).all()
