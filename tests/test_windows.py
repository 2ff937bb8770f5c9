import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sasrec_fast.data import Histories
from sasrec_fast.data.windows import epoch_windows

LENGTHS = st.lists(st.integers(0, 40), min_size=1, max_size=8)


def histories(lengths):
    return Histories.from_lists([[1] * length for length in lengths])


@given(LENGTHS, st.integers(1, 12), st.booleans(), st.integers(0, 99))
def test_each_wanted_event_is_a_target_once(lengths, max_len, whole, seed):
    train = histories(lengths)
    windows = epoch_windows(train, max_len, whole, np.random.default_rng(seed))
    targets = []
    for user, start, end in zip(*windows, strict=True):
        assert train.offsets[user] <= start < end - 1 and end <= min(
            train.offsets[user + 1], start + max_len + 1
        )
        targets += range(start + 1, end)
    wanted = [
        list(range(start + 1, start + length))[0 if whole else -max_len :]
        for start, length in zip(train.offsets, lengths, strict=False)
    ]
    assert sorted(targets) == [event for events in wanted for event in events]


def test_only_long_histories_are_cut_and_differently_each_time():
    train = histories([11, 100])
    epochs = [epoch_windows(train, 10, True, np.random.default_rng(seed)) for seed in range(60)]
    assert all((windows.users == 0).sum() == 1 for windows in epochs)
    assert len({tuple(sorted(windows.ends)) for windows in epochs}) == 10
