"""Negatives come from the distribution that was asked for."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sasrec_fast import Objective, Packed, SASRec, SASRecConfig
from sasrec_fast.ops.definition.counters import step_keys
from sasrec_fast.ops.definition.sampling import negatives
from sasrec_fast.ops.step import Plan, StepSettings
from sasrec_fast.spec.config import AdamSettings
from sasrec_fast.spec.packed import Ragged

KEY = step_keys(0, 0, 1)


def draw(items, count, sharing="sequence", seen=None, key=KEY, **options):
    config = SASRecConfig(items)
    packed = Packed.from_histories([[1, 1]] * (len(seen) if seen else 2), config)
    seen = seen and Ragged.from_lists(seen)
    return negatives(packed, config, Objective("bce", count, sharing=sharing), key, seen=seen, **options)


def assert_drawn_from(drawn, weights):
    counts, weights = torch.bincount(drawn.flatten(), minlength=len(weights)), torch.tensor(weights)
    assert not counts[weights == 0].any()
    expected = (weights / weights.sum() * drawn.numel())[weights > 0]
    freedom = len(expected) - 1
    assert ((counts[weights > 0] - expected) ** 2 / expected).sum() < freedom + 5 * math.sqrt(2 * freedom)


@pytest.mark.parametrize("sharing", ["position", "sequence", "batch"])
def test_uniform_over_the_catalogue(sharing):
    assert_drawn_from(draw(97, 20_000, sharing), [0] + [1] * 97)


def test_uniform_over_the_unseen():
    seen = [[1, 2, 3, 40, 41, 97], [], list(range(2, 96))]
    for row, own in zip(draw(97, 20_000, seen=seen), seen, strict=True):
        assert_drawn_from(row, [0] + [int(item not in own) for item in range(1, 98)])


def test_by_popularity_with_seen_items_blanked():
    events = torch.arange(40).repeat_interleave(torch.arange(40)).int()
    assert_drawn_from(draw(39, 20_000, pool=events), list(range(40)))
    blanked = draw(39, 20_000, seen=[[5, 39]], pool=events)
    assert_drawn_from(blanked, [5 + 39] + [item * (item not in (5, 39)) for item in range(1, 40)])


def test_every_row_and_step_draws_afresh():
    drawn = torch.cat([draw(10**6, 8, "position", key=step_keys(0, step, 1)) for step in range(5)])
    assert len(drawn.unique(dim=0)) == len(drawn) == 20


@given(st.lists(st.sets(st.integers(1, 8)), min_size=1, max_size=5))
def test_exactly_the_unseen_items_come_up(sets):
    for row, own in zip(draw(8, 300, seen=[sorted(own) for own in sets]), sets, strict=True):
        assert set(row.tolist()) == (set(range(1, 9)) - own or {0})


def test_in_batch_negatives_are_the_batchs_targets_and_log_q_is_popularity():
    config, users = SASRecConfig(9, dim=4), Ragged.from_lists([[1, 2, 3, 3], [4, 5], [6, 7, 7]])
    objective = Objective("sampled-softmax", 5000, sampling="in-batch", sharing="batch", exclude_seen=False)
    model = SASRec(config, backend="torch")
    settings = StepSettings(objective=objective, adam=AdamSettings())
    stepper = model.backend.stepper(model.weights(), config, settings, users.values)
    plan = Plan(users, users, 2, 0, [0.1, 0.1])
    batch = stepper.batch(plan, stepper.shares(plan)[0], KEY)
    assert batch.targets.tolist() == [2, 3, 3, 5]
    assert_drawn_from(batch.negatives, [0, 0, 1, 2, 0, 1, 0, 0, 0, 0])
    assert float(batch.log_q[3] - batch.log_q[2]) == pytest.approx(math.log(2))
