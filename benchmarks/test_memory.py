"""Peak memory, each figure from a process of its own."""

import json
import math

import pytest

from .harness.contenders import LABELS
from .harness.machine import run_python


@pytest.mark.parametrize("model", ["sasrec", pytest.param("reference", marks=pytest.mark.full)])
def test_train_command(case, dataset, model, tmp_path):
    """Reading the log, an epoch, validation, test and saving the model."""
    options = f"--preset {dataset.preset} --model {model} --epochs 1 --json".split()
    output, peak = run_python(
        "-m", "sasrec_fast", "train", dataset.path, "--out", tmp_path / "model", *options
    )
    outcome = json.loads(output)
    assert math.isfinite(outcome["loss"][0]) and outcome["test"]["users"] == len(dataset.split.test)
    facts = {"data": dataset, "who": LABELS[model], "at_most": 0.7 if model == "sasrec" else None}
    case.report("peak memory of train", peak, "GB", **facts)


def test_full_softmax_step(case, tiny):
    """Of the growth with tokens, the part that also grows with items. Stored logits would make it 4 bytes."""
    sequences, items = ((1, 2), (1_000, 2_000)) if tiny else ((64, 256), (4_000, 16_000))
    growth = []
    for catalogue in items:
        steps = json.loads(run_python("-m", "benchmarks.harness.step_memory", catalogue, *sequences)[0])
        for step in steps:
            assert step["loss"] == pytest.approx(math.log(catalogue), abs=1)  # as any untrained model's
        growth.append(steps[1]["bytes"] - steps[0]["bytes"])
        what = f"a full-softmax step's memory, {steps[1]['tokens']:,} tokens and {catalogue:,} items"
        case.report(what, steps[1]["bytes"] / 1e6, "MB")
    pairs = (steps[1]["tokens"] - steps[0]["tokens"]) * (items[1] - items[0])
    case.report(
        "its growth for each token and item", max(0, growth[1] - growth[0]) / pairs, "bytes", at_most=0.05
    )
