"""What a model reads of an event beside its item. tests/conformance holds the numbers."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from sasrec_fast import InputError, Packed, Recommender, SASRec, SASRecConfig
from sasrec_fast.data import Histories, leave_one_out, shop_log
from sasrec_fast.model.sasrec import SASRecLearner
from sasrec_fast.spec.settings import Settings
from sasrec_fast.training.checkpoint import fingerprint

CONFIG = SASRecConfig(3, dim=8, blocks=1, max_len=4, dropout=0.0, columns={"type": 3})


def test_a_learner_finds_what_only_a_column_tells():
    """Everyone starts with item 1, and that event's type decides between 2 and 3."""
    types = np.array([1, 2] * 8)
    train = Histories.from_lists([[1, 1 + kind] for kind in types]).with_columns(type=np.repeat(types, 2))
    torch.manual_seed(0)
    settings = Settings(max_len=4, loss="softmax", unseen_negatives=False)
    learner = SASRecLearner(settings, 3, 0, SASRec(CONFIG))
    learner.begin(train)
    for step in range(40):
        learner.plan_epoch(np.random.default_rng(step))
        learner.run_steps(0, [0.02], step)
    scores = learner.user_vectors(train.head(1)) @ learner.item_vectors().T
    assert scores.argmax(1).tolist() == (1 + types).tolist()
    without = learner.user_vectors(Histories.from_lists([[1]]))
    torch.testing.assert_close(without, learner.network.user_vectors([[1]]))


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("type", [1, 3], "out of range"),
        ("type", [1], "type has shape"),
        ("typ", [1, 1], "Did you mean 'type'"),
    ],
)
def test_bad_columns(name, values, message):
    packed = Packed.from_histories([[1, 2]], CONFIG)._replace(columns={name: torch.tensor(values)})
    with pytest.raises(InputError, match=message):
        SASRec(CONFIG)(packed)


def test_a_recommender_does_not_drop_them_silently():
    with pytest.raises(InputError, match="columns"):
        Recommender.from_network(SASRec(CONFIG), ["a", "b", "c"])


def test_the_fingerprint_covers_them():
    split = leave_one_out(shop_log(20))
    trains = [split.train.with_columns(type=np.full(split.train.events, value)) for value in (1, 2)]
    assert len({fingerprint(replace(split, train=train)) for train in (split.train, *trains)}) == 3
