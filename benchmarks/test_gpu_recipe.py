"""The `auto` preset's batch and rounding on a GPU, run on the CPU: the network must learn as much."""

import functools

import pytest

from sasrec_fast.data import read_split
from sasrec_fast.training import loop, presets
from sasrec_fast.training.models import make_learner

from .harness.rounding import RoundedLearner

pytestmark = pytest.mark.full

LOGS = {"MovieLens-1M": "data/ml-1m.txt.gz", "Beauty": "data/beauty-5core.txt.gz"}
# Signals would hide a weaker network.
MEASURED = {"signals": "none", "validation_users": 0, "eval_every": 1000, "precision": "fp32"}
WHAT, LEAST_SHARE = "validation NDCG@10", 0.98


@functools.cache
def validation_ndcg(path, precision):
    """With the CPU's recipe for fp32, and otherwise with the GPU's."""
    split = read_split(path)
    sizes = len(split.log.items), len(split.log.users)
    if precision == "fp32":
        learner = make_learner(presets.resolve(split, **MEASURED), *sizes)
    else:
        learner = RoundedLearner(presets.resolve(split, device="cuda", **MEASURED), *sizes, precision)
    return loop.train(learner, split).validation.metric("full", "ndcg@10")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", LOGS)
def test_quality_holds(case, real_file, name, precision):
    usual, found = (validation_ndcg(real_file(LOGS[name]), each) for each in ("fp32", precision))
    if case.median(WHAT, data=name, who="the CPU's recipe") is None:
        case.report(WHAT, usual, "", data=name, who="the CPU's recipe")
    case.report(
        WHAT, found, "", data=name, who=f"the GPU's recipe in {precision}", at_least=LEAST_SHARE * usual
    )
