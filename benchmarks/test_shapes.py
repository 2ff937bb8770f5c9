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
TURNS, ROUNDS_A_TURN = 3, {"sasrec": 3, "tuned": 1}


def name_of(change):
    return ", ".join(f"{name} {value}" for name, value in (BASE | change).items())


def peak_share_for(change):
    sizes = {"heads": 1, "max_len": 200} | BASE | change
    usual = (
        64 <= sizes["dim"] <= 256 and sizes["dim"] >= 16 * sizes["heads"] and 50 <= sizes["max_len"] <= 600
    )
    return 0.5 if usual and len(sizes) == 3 else None


@pytest.mark.parametrize(
    "change", [*QUICK, *(pytest.param(change, marks=pytest.mark.full) for change in SWEEP)], ids=name_of
)
def test_step(case, dense, full, tiny, change):
    """The two take turns, so that a slow second on a shared machine cannot fall on all rounds of one."""
    targets = {"sasrec": {"peak_share_at_least": peak_share_for(change)}}
    targets |= {"tuned": {"speedup_at_least": 1}} if full else {}
    trainings = {model: Training(model, dense, **BASE | change).checked() for model in targets}
    ours, seconds = trainings["sasrec"], {model: [] for model in trainings}
    count = 1 if tiny else max(1, min(int(ROUND_FLOPS / ours.flops(1)), ROUND_STEPS, ours.steps))
    for _ in range(1 if tiny else TURNS):
        for model, training in trainings.items():
            seconds[model] += [training.run(count) / count for _ in range(ROUNDS_A_TURN[model])]
    facts = {"data": dense, "flops": ours.flops(count) / count}
    for model, times in seconds.items():
        case.record(f"step, {name_of(change)}", times, who=LABELS[model], **facts, **targets[model])
