"""A model with an attention span, from end to end."""

import pytest

from sasrec_fast import InputError, Recommender
from sasrec_fast.data import Histories
from sasrec_fast.spec.settings import Settings
from sasrec_fast.training.capacity import memory_needed


def test_the_span_is_stored_and_served_and_kept_by_a_continued_run(shop, quick, tmp_path):
    Recommender(**quick | {"attention_span": 3, "epochs": 1}).fit(shop).save(tmp_path / "model")
    model = Recommender.load(tmp_path / "model")
    first, second, third, *others = model.items.texts(range(1, 6))

    def answer(history):
        return list(model.recommend(history, exclude_seen=False))

    assert answer([first, third, *others]) == answer([second, third, *others])
    assert answer([first, *others]) != answer([second, *others])
    weights = model.attention([first, third, *others]).weights[0, 0]
    assert (weights[-1] > 0).tolist() == [False, True, True, True]
    with pytest.raises(InputError, match="attention_span 3, which cannot become 4"):
        Recommender(attention_span=4).fit(shop, start_from=model)


def test_the_memory_estimate_is_linear_in_length():
    def step(length):
        settings = Settings(backend="torch", max_len=length, attention_span=16)
        return list(memory_needed(settings, 9, Histories.from_lists([[1] * length])).values())[1]

    assert step(4000) == 4 * step(1000)
