import gzip
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sasrec_fast import InputError
from sasrec_fast.compat import WarpSampler, build_index, data_partition, evaluate, evaluate_valid

ARGS = SimpleNamespace(maxlen=3)


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def test_partition_holds_out_two_events_of_users_with_four(data):
    text = "7 1\n2 5\n7 2\n7 3\n2 6\n7 9\n2 4\n"
    (data / "plain.txt").write_text(text)
    (data / "zipped.txt.gz").write_bytes(gzip.compress(text.replace("\n", "\r\n").encode()))
    expected = [{7: [1, 2], 2: [5, 6, 4]}, {7: [3], 2: []}, {7: [9], 2: []}, 7, 9]
    assert data_partition("plain") == data_partition("zipped") == expected
    assert list(data_partition("plain")[0]) == [7, 2]
    by_user, by_item = build_index("plain")
    assert by_user == [[], [], [5, 6, 4], [], [], [], [], [1, 2, 3, 9]]
    assert by_item == [[], [7], [7], [7], [2], [2], [2], [], [], [7]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "does not exist"),
        ("", "is empty"),
        ("1 2\n1 x\n", "'x'"),
        ("1 2\n1\n", "columns changed"),
        ("1 2 5\n", "3 columns"),
        ("1 2\n1 0\n", "event 2 .* id 0"),
    ],
)
def test_a_bad_file_is_named(data, text, message):
    if text is not None:
        (data / "log.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        data_partition("log")


@settings(max_examples=30)
@given(st.lists(st.lists(st.integers(1, 6), max_size=9), max_size=5), st.integers(1, 6), st.integers(1, 9))
def test_batches_hold_each_users_last_steps(histories, maxlen, batch_size):
    train = dict(enumerate([*histories, [1, 2, 3, 4, 5, 6]], 1))
    sampler = WarpSampler(train, len(train), 6, batch_size=batch_size, maxlen=maxlen, n_workers=3)
    users, *arrays = sampler.next_batch()
    sampler.close()
    assert all(array.shape == (batch_size, maxlen) and array.dtype == np.int32 for array in arrays)
    for user, seq, pos, neg in zip(users, *arrays, strict=True):
        history, unseen = train[user], set(range(1, 7)) - set(train[user])
        assert len(history) > 1
        assert seq.tolist() == ([0] * maxlen + history[:-1])[-maxlen:]
        assert pos.tolist() == ([0] * maxlen + history[1:])[-maxlen:]
        assert set(neg[seq > 0]) <= (unseen or {0}) and not neg[seq == 0].any()


def test_a_pass_meets_every_user_and_numpy_fixes_the_seed():
    def two_batches(seed):
        np.random.seed(seed)
        sampler = WarpSampler({user: [1, 2] * 200 for user in range(1, 9)}, 8, 6, 4, 300, 1)
        return [
            np.concatenate(parts) for parts in zip(sampler.next_batch(), sampler.next_batch(), strict=True)
        ]

    users, _, _, negatives = two_batches(0)
    assert sorted(users) == list(range(1, 9))
    assert np.abs(np.bincount(negatives.ravel())[3:] - 600).max() < 90  # four standard deviations
    assert not np.array_equal(negatives[:4], negatives[4:])
    assert np.array_equal(negatives, two_batches(0)[3]) and not np.array_equal(negatives, two_batches(1)[3])


def test_nothing_to_learn_or_score_is_an_error_not_a_hang():
    with pytest.raises(InputError, match="no user has two"):
        WarpSampler({1: [4]}, 1, 5)
    with pytest.raises(InputError, match="outside the catalogue"):
        WarpSampler({1: [4, 6]}, 1, 5)
    with pytest.raises(InputError, match="held-out"):
        evaluate(None, [{1: [4]}, {1: []}, {1: []}, 1, 5], ARGS)


class Scripted:
    """Puts `ahead[user]` negatives before the target, and notes what it was asked."""

    def __init__(self, ahead, target_score=1.0):
        self.ahead, self.target_score, self.asked = ahead, target_score, {}

    def predict(self, users, seqs, items):
        scores = torch.zeros(items.shape)
        for row, user in enumerate(users):
            self.asked[user] = seqs[row].tolist(), items[row, 0], set(items[row, 1:])
            scores[row, 0], scores[row, 1 : 1 + self.ahead[user]] = self.target_score, 2
        return scores


DATASET = [{1: [1, 2, 3, 4], 2: [2], 3: [1, 1], 5: [6]}, {1: [5], 2: [3], 3: [2], 5: []}]
DATASET += [{1: [6], 2: [4], 3: [3], 5: []}, 5, 7]


def test_metrics_inputs_and_negatives():
    np.random.seed(0)
    model = Scripted({1: 0, 2: 9, 3: 10})
    assert evaluate(model, DATASET, ARGS) == pytest.approx(((1 + 1 / np.log2(11)) / 3, 2 / 3))
    assert model.asked[1] == ([3, 4, 5], 6, {5, 7}) and model.asked[2][:2] == ([0, 2, 3], 4)
    evaluate_valid(model, DATASET, ARGS)
    assert model.asked[1] == ([2, 3, 4], 5, {6, 7}) and set(model.asked) == {1, 2, 3}


@pytest.mark.parametrize("score", [0.0, float("nan")])
def test_equal_or_undefined_scores_are_no_hits(score):
    assert evaluate(Scripted({1: 0, 2: 0, 3: 0}, score), DATASET, ARGS) == (0, 0)
