"""The softmax losses at width 64."""

import pytest

from .harness.contenders import Training, on

FULL = "epoch, full softmax"
SAMPLED = "epoch, 256 negatives a position"
SETTINGS = {
    FULL: {"dim": 64, "loss": "softmax"},
    SAMPLED: {"dim": 64, "loss": "sampled-softmax", "negatives": 256, "sharing": "position"},
}


@pytest.mark.parametrize("what", SETTINGS, ids=["full", "sampled"])
def test_ours(case, dense, what, device):
    targets = {"peak_share_at_least": [0.55, 0.70]} if (what, device) == (FULL, "cpu") else {}
    training = Training("sasrec", dense, device=device, **SETTINGS[what]).checked()
    seconds = training.time_epoch(case, on(what, device), **targets)
    if (what, device) == (SAMPLED, "cpu") and (whole := case.median(FULL, data=dense)):
        case.report(
            "256 negatives' time over full softmax's", 100 * seconds / whole, "%", data=dense, at_most=50
        )


@pytest.mark.parametrize("what", SETTINGS, ids=["full", "sampled"])
def test_tuned_pytorch(case, dense, what, device, full):
    training = Training("tuned", dense, device=device, **SETTINGS[what]).checked()
    training.time_epoch(case, on(what, device), 1.0 if full else 0.04)
