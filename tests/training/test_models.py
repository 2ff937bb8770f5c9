"""A model follows from its settings, and not from how the caller has set torch."""

from contextlib import contextmanager

import pytest
import torch

from sasrec_fast import Recommender


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
        assert torch.get_default_dtype() == dtype
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "settings",
    [
        {"backend": "cpu"},
        {"backend": "torch"},
        {"model": "gru4rec"},
        {"model": "caser"},
        {"model": "popularity"},
    ],
    ids=lambda settings: "-".join(settings.values()),
)
def test_default_types_and_inference_mode_change_nothing(tmp_path, settings):
    log = tmp_path / "log.txt"
    log.write_text("".join(f"{user} {(user + 3 * i) % 31}\n" for user in range(12) for i in range(9)))

    def recommended(name):
        model = Recommender(epochs=1, **settings).fit(log)
        model.save(tmp_path / name)
        return [fitted.recommend(["1", "2"]) for fitted in (model, Recommender.load(tmp_path / name))]

    expected = recommended("stock")
    modes = [default_dtype(torch.float64), default_dtype(torch.bfloat16), torch.inference_mode()]
    for index, mode in enumerate(modes):
        with mode:
            assert recommended(str(index)) == expected
