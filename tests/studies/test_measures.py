"""The studies' arithmetic, against cases that can be worked by hand."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sasrec_fast.data import Histories
from sasrec_fast.model.network import SASRec
from sasrec_fast.spec.config import PADDINGS, SASRecConfig
from sasrec_fast.spec.settings import Settings
from sasrec_fast.studies import timing
from sasrec_fast.studies.attending import Affinity, Recency, each_map, uniform
from sasrec_fast.studies.cells import process_context
from sasrec_fast.studies.latex import latex
from sasrec_fast.studies.plots import drawable
from sasrec_fast.studies.result import Table
from sasrec_fast.studies.runs import Job
from sasrec_fast.studies.scaling import exponent, reshaped
from sasrec_fast.studies.scores import margin, score


@given(st.lists(st.floats(0, 1), min_size=2, max_size=30), st.integers(1, 4))
def test_the_interval_is_over_users_however_many_cases_each_has(values, copies):
    textbook = 1.96 * np.std(values, ddof=1) / len(values) ** 0.5
    users = np.repeat(np.arange(len(values)) * 7, copies)
    assert margin(np.repeat(values, copies), users) == pytest.approx(textbook, abs=1e-9)


@given(st.floats(-1, 3))
def test_an_exponent_is_fitted_to_the_largest_sizes_that_ran(power):
    times = [99.0, *(5 * size**power for size in (10, 20, 80)), None]
    assert exponent([1, 10, 20, 80, 160], times) == pytest.approx(power, abs=1e-9)
    assert exponent([1, 2], [1.0, None]) is None


@given(st.integers(1, 300))
def test_a_log_is_reshaped_to_exactly_the_size_asked(size):
    train = Histories.from_lists([[1, 2, 9], [], [4], [9, 3, 5, 7]])
    assert set(reshaped(train, 9, "length", size)[0].lengths) == {size + 1}
    assert (reshaped(train, 9, "users", size)[0].lengths >= 2).sum() == size
    histories, items = reshaped(train, 9, "items", size)
    assert (items, histories.events) == (size, train.events)
    histories.check(size)


@pytest.mark.parametrize("limit", [0, 1.0, math.inf])
def test_part_of_an_epoch_is_scaled_up_but_its_planning_is_not(monkeypatch, limit):
    clock = SimpleNamespace(now=0.0)

    def spend(seconds, result):
        clock.now += seconds
        return result

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    watch = timing.Stopwatch(Job("", Settings(dim=4)), Histories.from_lists([[1, 2]]), 3)
    watch.learner = SimpleNamespace(
        plan_epoch=lambda _: spend(2, 100),
        run_steps=lambda start, rates, step: spend(len(rates) / 8, [1.0] * len(rates)),
    )
    lap = watch.lap(limit)
    assert lap.seconds == pytest.approx(2 + 100 / 8)
    assert lap.share == pytest.approx({0: 0.01, 1: 0.09, math.inf: 1}[limit])


def test_a_cell_loads_the_kernels_after_its_fork_and_so_keeps_its_threads():
    with process_context().Pool(1) as pool:
        assert not pool.apply(eval, ["'sasrec_fast.ops.choice' in __import__('sys').modules"])


@pytest.mark.parametrize("padding", PADDINGS)
def test_a_model_with_no_preference_attends_uniformly(padding):
    network = SASRec(SASRecConfig(9, dim=4, heads=2, max_len=4, padding=padding), "torch").eval()
    for block in network.blocks:
        torch.nn.init.zeros_(block.qkv.weight)
    maps = list(each_map(network, Histories.from_lists([[1, 2], [], [3, 4, 5, 6, 7], [8]])))
    assert [items.tolist() for items, _ in maps] == [[4, 5, 6, 7], [1, 2], [8]]
    for items, weights in maps:
        shares = weights / weights.sum(2, keepdims=True)
        np.testing.assert_allclose(shares, uniform(len(items)).repeat(2, 0), atol=1e-6)


def test_reach_and_the_corner_count_from_the_newest_item():
    recency = Recency(1, 3)
    recency.add(uniform(10))
    recency.add(np.eye(2)[None])
    np.testing.assert_allclose(recency.reach(), [[4.5 / 2, (5 + 1) / 2, (0.1 + 1) / 2, (0.5 + 1) / 2]])
    expected = [[1 / 8, np.nan, np.nan], [1 / 9, (1 / 9 + 1) / 2, np.nan], [0.1, 0.05, 0.55]]
    np.testing.assert_allclose(recency.corner()[0], expected)


def test_a_taste_for_recent_items_is_not_taken_for_a_taste_for_like_ones():
    items, distance = np.array([1, 1, 1, 2, 2, 2]), np.subtract.outer(np.arange(6), np.arange(6))
    affinity = Affinity(np.array([-1, 0, 1]), 2, distances=6)
    affinity.add(items, uniform(6) * 0.5 ** np.abs(distance))
    lifts = affinity.over_uniform()
    assert lifts[1, 1] == pytest.approx((0.5 + 0.5 + 0.25) / 3)
    assert lifts[1, 1] > 2 * lifts[1, 0]
    np.testing.assert_allclose(affinity.over_recency(), [[1, np.nan], [1, 1]])


def test_the_interval_of_a_change_takes_in_the_luck_of_the_seeds():
    """Within a seed every user scores the same, so all of the interval is the seeds'."""

    def seeds(*levels):
        tests = [
            SimpleNamespace(values=lambda *_, x=x: np.full(4, x), case_users=np.arange(4)) for x in levels
        ]
        return [SimpleNamespace(test=test) for test in tests]

    found = score(seeds(0.4, 0.6), seeds(0.3, 0.3), "full", "ndcg@10")
    assert (found.change, found.change_margin) == pytest.approx((0.2, 1.96 * 0.1))


def test_a_name_that_the_font_lacks_is_drawn_as_its_number():
    assert drawable(["Комедия", "喜劇", "$5", "a\nb", "x" * 99]) == [
        "Комедия",
        "#2",
        "$5",
        "#4",
        "#5 " + "x" * 22 + "...",
    ]


def test_latex_keeps_text_as_text():
    table = Table("t", "T", {"name": "text", "change ±": "share"}, [["[a_b]\n\\input{x}", 0.5], ["c", None]])
    assert latex(table).splitlines()[:6] == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"name & change $\pm$ \\",
        r"\midrule",
        r"{[}a\_b] \textbackslash{}input\{x\} & 50.0\% \\",
        r"c & - \\",
    ]
