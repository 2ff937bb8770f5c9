"""The counts of `make gpu-work`, and the formulas for the least, held against each other."""

import sys
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

sys.path.insert(0, str(Path(__file__).parents[2]))
from benchmarks.gpu_work import report
from benchmarks.gpu_work.counting import Count, counting
from sasrec_fast import Objective, SASRecConfig
from sasrec_fast.ops.step import StepSettings
from sasrec_fast.ops.triton.backend import TritonBackend
from sasrec_fast.ops.triton.samples import Samples
from sasrec_fast.spec.config import AdamSettings

pytestmark = pytest.mark.usefixtures("interpreter")


@triton.jit
def _square(x_ptr, scratch_ptr, sums_ptr):
    cells = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x = tl.load(x_ptr + cells, mask=cells < 100, other=0.0)
    own_ptr = scratch_ptr + tl.program_id(0) * 256 + cells
    tl.store(own_ptr, tl.dot(x, x))
    tl.debug_barrier()
    tl.atomic_add(sums_ptr + cells, tl.load(own_ptr))


def test_a_planted_kernel_is_counted():
    with counting() as counts:
        _square[(3,)](torch.ones(256).half(), torch.empty(3, 256), torch.zeros(256))
    assert counts == [Count("_square", 3, 3 * 2 * 16**3, 100 * 2 + 3 * 256 * 4 + 2 * 256 * 4)]


@pytest.mark.parametrize("dim", [64, *(pytest.param(dim, marks=pytest.mark.slow) for dim in (128, 256))])
def test_in_whole_tiles_only_scores_are_computed_twice(dim):
    """So the formulas are the counts, but for that, and for the keys that a tile's first queries miss."""
    config, samples = (
        SASRecConfig(40, dim, 1, 1, 32),
        Samples(torch.float32, torch.float32, dim, 1, (32, 32), 40),
    )
    objective = Objective("sampled-softmax", 32, sharing="sequence")
    settings = StepSettings(objective=objective, adam=AdamSettings(muon=float(dim == 128)), precision="bf16")
    plan = samples.plan(2)
    stepper = TritonBackend().stepper(samples.weights(config), config, settings, plan.windows.values)
    result = report.counted_step(stepper, plan)
    ratios = {
        part: each["counted"] / each["least"] for part, each in result["parts"].items() if each["least"]
    }
    expected = {"layers": 1, "folding": 1, "loss": 4 / 3, "attention": 7 / 6 * 32 / 16.5}
    assert ratios == pytest.approx(expected | ({"Muon": 1} if dim == 128 else {}), rel=1e-12)
    assert result["bytes"]["counted"] > result["bytes"]["least"]
    table = report.table("preset", result)
    assert (
        f"{len(result['launches'])}                      met" in table
        and "x  MISSED" in table.split("MB")[-1]
    )
