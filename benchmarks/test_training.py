"""An epoch and a step of every model, with its own paper's settings, on dense and on sparse data."""

import pytest
import torch

from sasrec_fast.ops.choice import choose

from .harness.contenders import LABELS, Training, learner_for, on

# How much of an epoch is timed without --full, and how many times.
SHARES = {
    "sasrec": (1.0, 7),
    "reference": (1.0, 1),
    "tuned": (0.2, 3),
    "caser": (0.05, 3),
    "gru4rec": (0.03, 3),
    "gru": (0.2, 3),
}
SPEEDUPS = {"dense": 17, "sparse": 35}
PEAK_SHARES = {"dense": 0.65, "sparse": 0.35}


@pytest.mark.parametrize("model", SHARES)
def test_epoch(case, dataset, model, device, full):
    share, rounds = (1.0, max(3, SHARES[model][1])) if full or device != "cpu" else SHARES[model]
    targets = {
        "sasrec": {"peak_share_at_least": PEAK_SHARES[dataset.kind]},
        "reference": {"speedup_at_least": SPEEDUPS[dataset.kind]},
    }
    training = Training(model, dataset, device=device).checked()
    training.time_epoch(
        case, on("epoch", device), share, rounds, **targets.get(model, {}) if device == "cpu" else {}
    )


def test_epoch_of_popularity(case, dataset):
    learner, train = learner_for("popularity", dataset), dataset.split.train
    learner.begin(train)
    assert learner.item_vectors().sum() == train.events
    case.time("epoch", lambda: learner.begin(train), data=dataset, who=LABELS["popularity"])


@pytest.mark.parametrize("model", ["sasrec", "tuned"])
def test_epoch_in_bf16(case, dense, model, full):
    """On the CPU. test_on_gpu.py has a GPU's 16 bits."""
    if "bf16" not in choose("auto", torch.empty(0)).precisions:
        pytest.skip("this back end has no bf16 on this machine")
    share, rounds = SHARES[model]
    targets = {"peak_share_at_least": 0.85} if model == "sasrec" else {}
    training = Training(model, dense, precision="bf16").checked()
    training.time_epoch(case, "epoch in bf16", 1.0 if full else share, rounds, **targets)


@pytest.mark.parametrize("model", SHARES)
def test_step(case, dataset, model, device):
    training = Training(model, dataset, device=device).checked()
    rounds = {"reference": 3, "tuned": 5, "gru": 5}.get(model, 30)
    case.time(on("step", device), training.run, rounds=rounds, data=dataset, who=LABELS[model])
