"""Other sizes than the paper's, one change at a time, each on an epoch's first few steps."""

import pytest

from .harness.contenders import LABELS, Training

BASE = {"dim": 64}
MANY = {"negatives": 256, "sharing": "position"}
QUICK = [{}, {"dim": 128}, {"dim": 256}, {"heads": 4}, {"max_len": 50}, {"max_len": 600}]
SWEEP = [
    *({"dim": dim} for dim in (16, 24, 33, 100, 129, 200, 512)),
    *({"heads": heads} for heads in (2, 8)),
    {"dim": 128, "heads": 8},
    {"dim": 256, "heads": 8},
    {"heads": 4, "max_len": 600},
    *({"max_len": length} for length in (10, 1024, 2048)),
    *({"batch_size": size} for size in (1, 8, 32, 512, 2048)),
    *({"wiring": wiring} for wiring in ("pre", "post")),
    {"loss": "bpr"},
    {"loss": "gbce", **MANY},
    *(
        {"loss": "sampled-softmax", **MANY, "sharing": sharing}
        for sharing in ("position", "sequence", "batch")
    ),
    {"loss": "softmax"},
]
# A round is this much useful work, but at least one step and at most this many.
ROUND_FLOPS, ROUND_STEPS = 8e9, 40


def name_of(change):
    return ", ".join(f"{name} {value}" for name, value in (BASE | change).items())


def time_steps(case, model, dataset, change, **targets):
    training = Training(model, dataset, **BASE | change).checked()
    count = 1 if case.tiny else max(1, min(int(ROUND_FLOPS / training.flops(1)), ROUND_STEPS, training.steps))
    facts = {"data": dataset, "who": LABELS[model], "flops": training.flops(count) / count}
    rounds = 5 if model == "sasrec" else 2
    case.time(
        f"step, {name_of(change)}",
        lambda: training.run(count),
        rounds=rounds,
        scale=1 / count,
        **facts,
        **targets,
    )


@pytest.mark.parametrize(
    "change", [*QUICK, *(pytest.param(change, marks=pytest.mark.full) for change in SWEEP)], ids=name_of
)
def test_ours(case, dense, change):
    sizes = {"heads": 1, "max_len": 200} | BASE | change
    usual = (
        64 <= sizes["dim"] <= 256 and sizes["dim"] >= 16 * sizes["heads"] and 50 <= sizes["max_len"] <= 600
    )
    time_steps(case, "sasrec", dense, change, peak_share_at_least=0.5 if usual and len(sizes) == 3 else None)


@pytest.mark.full
@pytest.mark.parametrize("change", QUICK + SWEEP, ids=name_of)
def test_tuned_pytorch(case, dense, change):
    time_steps(case, "tuned", dense, change, speedup_at_least=1)
