"""Ranking the whole catalogue for every user, and the top 10 for one, from the same weights."""

import numpy as np
import pytest
import torch

from sasrec_fast.data import Histories
from sasrec_fast.evaluation.evaluator import Evaluator, evaluate

from .harness.contenders import LABELS, learner_for, on, twin_of

SPEEDUPS = {"dense": 10, "sparse": 5}

MODELS = ("sasrec", "reference", "tuned")


def pair_for(model, dataset, device):
    """The contender, and another SASRec to check it against."""
    ours = learner_for("sasrec", dataset, device=device)
    twin = twin_of(ours, "reference" if model == "sasrec" else model, dataset, device=device)
    return (ours, twin) if model == "sasrec" else (twin, ours)


@pytest.mark.parametrize("model", MODELS)
def test_all_users(case, dataset, model, device, full):
    learner, other = pair_for(model, dataset, device)
    sample = dataset.split.test.sample(200)
    found, expected = (evaluate(each, sample, protocols=["full"]).ranks["full"] for each in (learner, other))
    assert np.abs(found - expected).max() <= 3 and (found == expected).mean() > 0.8  # near ties may swap

    evaluator = Evaluator(dataset.split.test, protocols=["full"], keep=False)
    target = SPEEDUPS[dataset.kind] if (model, device) == ("reference", "cpu") else None
    rounds = 7 if model == "sasrec" else 3 if full else 1
    facts = {"data": dataset, "who": LABELS[model], "speedup_at_least": target}
    case.time(on("ranking all users", device), lambda: evaluator(learner), rounds=rounds, **facts)


def searcher_of(learner):
    network, table = learner.network, learner.item_vectors()
    if learner.settings.model == "sasrec":
        search = learner.backend.searcher(network.weights(), network.config, table)
        return lambda history: search(history, 10, history)

    @torch.inference_mode()
    def stock(history):
        scores = table @ learner.encode(Histories.from_lists([history]), None)[0]
        scores[[0, *history]] = -torch.inf
        return [part.tolist() for part in scores.topk(10)]

    return stock


@pytest.mark.parametrize("model", MODELS)
def test_one_user(case, dataset, model, device):
    search, other = map(searcher_of, pair_for(model, dataset, device))
    train = dataset.split.train
    history = train[int(train.lengths.argmax())][-dataset.config.max_len :].tolist()
    assert search(history)[0] == pytest.approx(other(history)[0], abs=1e-4)
    facts = {"data": dataset, "who": LABELS[model], "rounds": 200, "warmup": 20}
    case.time(on("top 10 for the longest history", device), lambda: search(history), **facts)
