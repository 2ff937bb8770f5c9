"""Seconds to a fixed validation quality, for the network alone. Recipes are judged by this."""

import pytest

from sasrec_fast.training import loop, presets
from sasrec_fast.training.models import make_learner

from .harness.case import OURS

LEVELS = {"dense": 0.18, "sparse": 0.06}  # NDCG@10 in the whole catalogue
# The rate falls to zero, so each number of epochs is a run of its own.
LADDER = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
PLAIN = "Adam from random weights"
RECIPES = {OURS: {}, PLAIN: {"muon": 0.0, "init": "xavier", "lr": 0.004}}


@pytest.mark.parametrize("who", [OURS, pytest.param(PLAIN, marks=pytest.mark.full)])
def test_seconds_to_quality(case, dataset, who, tiny):
    if not (dataset.real or tiny):
        pytest.skip("the levels are for the real logs: set SASREC_FAST_DATA")
    split, level = dataset.split, 0.0 if tiny else LEVELS[dataset.kind]
    for epochs in LADDER:
        settings = presets.resolve(split, signals="none", epochs=epochs, eval_every=epochs, **RECIPES[who])
        outcome = loop.train(make_learner(settings, len(split.log.items), len(split.log.users)), split)
        if outcome.validation.metric("full", "ndcg@10") >= level:
            what = f"training to validation NDCG@10 {LEVELS[dataset.kind]}"
            case.record(what, [outcome.train_seconds], data=dataset, who=who)
            return
    pytest.fail(f"{LADDER[-1]} epochs do not reach {level}")
