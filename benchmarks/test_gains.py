"""An epoch with the paper's settings: beside an earlier release's, and in bf16 beside fp32.

The two take turns, so that a slow second on a shared machine cannot fall on all rounds of one.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from sasrec_fast.ops.choice import choose

from .harness import stepping
from .harness.case import OURS
from .harness.contenders import Training

TURNS = 9
# Data, changes to its preset, the share of an epoch that is timed, and the target.
CASES = {
    "epoch": ("sparse", {}, 1.0, 1.3),
    "epoch, dim 64, heads 4": ("dense", {"dim": 64, "heads": 4}, 0.125, 1.25),
}
BF16_SPEEDUP = 1.3


@pytest.mark.parametrize("name", CASES)
def test_beside_the_release(case, load_dataset, pytestconfig, threads, name):
    if not (release := pytestconfig.getoption("release")):
        pytest.skip("needs --release")
    kind, changes, share, target = CASES[name]
    data = load_dataset(kind)
    command = [sys.executable, stepping.__file__, json.dumps([str(data.path), data.preset, changes, share])]

    def start(checkout):
        env = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": str(threads)}
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)

    def lap(side):
        time.sleep(0.02)  # until the other's threads have stopped spinning
        print(file=side.stdin, flush=True)
        return [*map(float, side.stdout.readline().split())]

    with ExitStack() as stack:
        sides = [stack.enter_context(start(checkout)) for checkout in (Path(__file__).parents[1], release)]
        (_, our_loss), (_, their_loss) = map(lap, sides)
        assert our_loss == pytest.approx(their_loss, rel=1e-2)
        ours, theirs = zip(*([lap(side)[0] for side in sides] for _ in range(TURNS)), strict=True)
    what, facts = f"{name}, beside the earlier release", {"data": data, "timed_share": share}
    case.record(what, ours, **facts)
    case.record(what, theirs, who="earlier release", speedup_at_least=target, **facts)


def test_bf16_beside_fp32(case, dense, tiny):
    if choose("auto", torch.empty(0)).fast_precision(torch.device("cpu")) != "bf16":
        pytest.skip("bf16 is absent or slower on this processor")
    sides = [Training("sasrec", dense, precision=precision).checked() for precision in ("bf16", "fp32")]
    count = max(1, sides[0].steps // 6)
    scale = sides[0].epochs_worth(count)
    turns = ([side.run(count) * scale for side in sides] for _ in range(1 if tiny else TURNS))
    narrow, wide = zip(*turns, strict=True)
    what, facts = "epoch in bf16, beside fp32", {"data": dense, "timed_share": 1 / scale}
    case.record(what, narrow, **facts)
    case.record(what, wide, who=f"{OURS} in fp32", speedup_at_least=BF16_SPEEDUP, **facts)
