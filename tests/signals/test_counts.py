from collections import defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sasrec_fast.data import Histories
from sasrec_fast.ops.backend import Backend
from sasrec_fast.signals import transitions
from sasrec_fast.signals.counts import Counts
from sasrec_fast.signals.popularity import EVENTS, REPEATERS, TIME, USERS

KERNEL = transitions.expected("auto", torch.device("cpu")).followers
needs_cpp = pytest.mark.skipif(KERNEL is None, reason="the C++ kernels are not built")
logs = st.lists(st.lists(st.integers(1, 9), max_size=25), max_size=6)


def counted(counts):
    """(item, follower) to its counts of coming later, earlier and next."""
    offsets, items, strengths = counts.followers
    sources = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    sums = transitions._sums(strengths[:-1], counts.popularity[sources, EVENTS])
    return dict(zip(zip(sources.tolist(), items[:-1].tolist(), strict=True), sums.T, strict=True))


def assert_counts(counts, histories):
    expected = defaultdict(lambda: np.zeros(3))
    for history in histories:
        for place, item in enumerate(history):
            for distance, later in enumerate(history[place + 1 : place + 11], 1):
                expected[item, later] += [distance**-0.5, 0, distance == 1]
                expected[later, item] += [0, distance**-0.5, 0]
    found = counted(counts)
    assert found.keys() == expected.keys()
    for pair, sums in expected.items():
        assert found[pair] == pytest.approx(sums, rel=2**-7)  # twice stored as float16 logarithms


@given(logs)
@settings(max_examples=40, derandomize=True, deadline=None)
def test_counts_are_those_of_plain_loops(histories):
    counts = Counts.of(Histories.from_lists(histories), 9)
    assert_counts(counts, histories)
    for item in range(10):
        times = np.array([history.count(item) for history in histories])
        expected = [times.sum(), (times > 0).sum(), (times > 1).sum()]
        assert counts.popularity[item, [EVENTS, USERS, REPEATERS]].tolist() == expected


@given(logs, logs)
@settings(max_examples=25, derandomize=True, deadline=None)
def test_new_events_and_items_add_to_the_old_counts(old, new):
    new = [[item + 3 for item in history] for history in new]
    counts = Counts.of(Histories.from_lists(new), 12, Counts.of(Histories.from_lists(old), 9))
    assert_counts(counts, old + new)
    assert counts.popularity[:, EVENTS].sum() == sum(map(len, old + new))


def test_blocks_change_nothing(monkeypatch):
    monkeypatch.setattr(transitions, "_BLOCK_EVENTS", 7)
    monkeypatch.setattr(transitions, "_NATIVE_BLOCK_EVENTS", 7)
    histories = np.random.default_rng(0).integers(1, 30, (9, 14)).tolist()
    old = Counts.of(Histories.from_lists(histories[:4]), 29)
    assert_counts(Counts.of(Histories.from_lists(histories[4:]), 60, old), histories)


def test_a_large_log_keeps_the_strongest_followers(monkeypatch):
    monkeypatch.setattr(transitions, "_MOST_ENTRIES", 40)
    monkeypatch.setattr(transitions, "_MOST_SAMPLED", 20)
    found = counted(Counts.of(Histories.from_lists([[1, 2]] * 40 + [[1, item] for item in range(3, 43)]), 42))
    assert len(found) <= 40 + 42
    assert found[1, 2][0] == pytest.approx(40, rel=0.01)


@pytest.mark.parametrize("seed", range(4))
@needs_cpp
def test_cpp_keeps_the_same_followers_as_numpy(seed, monkeypatch):
    for name, value in {"MOST_FOLLOWERS": 9, "MOST_SAMPLED": 37, "NATIVE_BLOCK_EVENTS": 500}.items():
        monkeypatch.setattr(transitions, f"_{name}", value)
    random = np.random.default_rng(seed)
    log = Histories.from_lists([random.zipf(1.3, size) % 150 + 1 for size in random.integers(0, 40, 120)])
    found = Counts.of(log, 160).followers
    monkeypatch.setattr(transitions, "expected", lambda *_: Backend())
    for ours, plain in zip(found, Counts.of(log, 160).followers, strict=True):
        np.testing.assert_array_equal(ours, plain)


@pytest.mark.parametrize(
    "wrong",
    [
        {"places": [3]},
        {"places": [-1]},
        {"before": [2]},
        {"after": [-1]},
        {"events": [1, 2, 3]},
        {"bounds": [0, 2]},
    ],
)
@needs_cpp
def test_cpp_trusts_no_index(wrong):
    parts = {"events": [1, 2, 1], "places": [1], "before": [1], "after": [1], "bounds": [0, 1]} | wrong
    arrays = {
        name: np.array(part, "i8" if name in ("places", "bounds") else "i4") for name, part in parts.items()
    }
    block = transitions._Block(slice(2, 3), **arrays, scales=np.ones(1, "f4"))
    with pytest.raises(ValueError, match="bad input"):
        transitions._strongest_by(KERNEL, block, np.array([5]), np.ones(3, "f4"))


def test_recent_popularity_follows_the_clock_and_not_the_file():
    histories = Histories.from_lists([[1]] * 100 + [[2]] * 100).with_columns(**{TIME: np.arange(200)[::-1]})
    popularity = Counts.of(histories, 2).popularity
    assert (popularity[1, :3] > 10 * popularity[2, :3]).all()


def test_a_bot_is_not_counted():
    people = [[1, 2, 3]] * 300
    assert_counts(Counts.of(Histories.from_lists([*people, [4, 1] * 5000]), 4), people)
