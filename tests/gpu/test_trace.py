"""What a step launches. On meta tensors, where reading any value back to the host raises."""

import gc
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sasrec_fast import Objective, SASRec, SASRecConfig
from sasrec_fast.kernels.gpu.fusion import Launch
from sasrec_fast.ops.step import Plan, StepSettings
from sasrec_fast.ops.triton.backend import TritonBackend
from sasrec_fast.ops.triton.step import bucket, capture
from sasrec_fast.spec.config import AdamSettings
from sasrec_fast.spec.packed import Ragged
from sasrec_fast.spec.settings import Settings
from sasrec_fast.training.presets import PRESETS

pytestmark = pytest.mark.usefixtures("compiler")


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if not operator.is_view:
            self.names.append(str(operator))
        return operator(*arguments, **options or {})


def stepper_on_meta(objective, items=3416, lazy=False, muon=0.0, config=None):
    config = config or SASRecConfig(items)
    with torch.device("meta"):
        weights = SASRec(config).weights()
    settings = StepSettings(objective=objective, adam=AdamSettings(lazy=lazy, muon=muon), precision="bf16")
    return TritonBackend(checks=False).stepper(weights, config, settings, EVENTS)


EVENTS = torch.ones(128 * 201, dtype=torch.int32)


def plan_of(length, first_step, rate):
    starts = torch.arange(128) * 201
    windows = Ragged(EVENTS, starts, starts + length + 1)
    return Plan(windows, windows, 128, first_step, [rate], {"type": EVENTS, "gap": EVENTS})


def trace(stepper, plan):
    """PyTorch's operators, and each kernel with its grid and every argument."""
    stepper.prepare(plan)
    launches = []
    with mock.patch.object(Launch, "start", lambda launch: launches.append(launch)), Operators() as operators:
        stepper.bucket.launch()

    def place(value):
        return (value.untyped_storage()._cdata, value.storage_offset()) if torch.is_tensor(value) else value

    kernels = [
        (each.kernel.fn.__name__, each.kernel, each.grid, [*map(place, each.arguments)]) for each in launches
    ]
    return operators.names, kernels


@pytest.mark.parametrize(
    ("objective", "items", "lazy", "count"),
    [
        (Objective(), 3416, False, 16),
        (Objective(), 10**6, True, 16),
        (Objective("softmax"), 3416, False, 17),
        (Objective("sampled-softmax", 256, sampling="in-batch", sharing="batch"), 10**6, True, 17),
    ],
)
def test_two_steps_in_a_bucket_are_the_same_few_launches(objective, items, lazy, count):
    stepper = stepper_on_meta(objective, items, lazy)
    operators, kernels = trace(stepper, plan_of(110, 0, 0.001))
    assert not operators and len(kernels) == count
    assert trace(stepper, plan_of(97, 5, 0.002)) == (operators, kernels)


@pytest.mark.parametrize("preset", ["paper-dense", "best-dense", "best-sparse"])
@pytest.mark.parametrize("changes", [{}, {"heads": 2, "columns": {"type": 3, "gap": 9}}])
def test_two_blocks_of_a_preset_are_at_most_18_launches(preset, changes):
    """With Muon, lazy rows and further inputs too."""
    settings = Settings(**{"sharing": "sequence"} | PRESETS[preset])
    config = replace(settings.config(10**6), blocks=2, **changes)
    stepper = stepper_on_meta(settings.objective(), lazy=True, muon=5.0, config=config)
    operators, kernels = trace(stepper, plan_of(50, 0, 0.001))
    assert not operators and len(kernels) <= 18 and kernels[-1][0] == "muon"
    assert trace(stepper, plan_of(49, 5, 0.002)) == (operators, kernels)


def test_a_larger_step_gets_a_larger_bucket():
    stepper = stepper_on_meta(Objective())
    small, large = (trace(stepper, plan_of(length, 0, 0.001))[1] for length in (10, 200))
    assert [grid for name, _, grid, _ in small + large if "embed__qkv" in name] == [(48,), (800,)]
    assert [bucket(count) for count in (0, 1, 3, 5, 7, 1024, 1025, 1537)] == [1, 1, 3, 6, 8, 1024, 1536, 2048]


def test_a_longer_plan_keeps_the_bucket_and_so_its_graph():
    def bucket_for(steps):
        windows = plan_of(10, 0, 0.001).windows.take(torch.arange(steps * 8) % 128)
        assert stepper.prepare(Plan(windows, windows, 8, 0, [0.001] * steps)) == steps
        assert len(stepper.bucket.schedule.table) >= steps
        return stepper.bucket

    stepper = stepper_on_meta(Objective())
    assert bucket_for(1) is bucket_for(8) is bucket_for(512) is not bucket_for(5000)


def test_a_lazy_step_launches_as_many_programs_for_any_catalogue():
    """The last one's table has more than 2^31 numbers."""
    steppers = (stepper_on_meta(Objective(), items, lazy=True) for items in (10**5, 10**8))
    small, large = ([grid for _, _, grid, _ in trace(each, plan_of(100, 0, 0.001))[1]] for each in steppers)
    assert small == large


def test_no_garbage_is_collected_during_a_capture():
    def launches():
        raise RuntimeError(f"collecting: {gc.isenabled()}")

    cuda = {name: mock.MagicMock() for name in ("CUDAGraph", "synchronize", "device", "stream", "Stream")}
    with mock.patch.multiple(torch.cuda, **cuda), pytest.raises(RuntimeError, match="collecting: False"):
        capture(launches, torch.device("cuda"))
    assert gc.isenabled()


def test_a_wait_for_the_device_would_show():
    stepper = stepper_on_meta(Objective())
    waiting = mock.patch("sasrec_fast.ops.triton.step.pack", lambda space, *_: int(space.count))
    with waiting, pytest.raises(RuntimeError, match="meta"):
        trace(stepper, plan_of(10, 0, 0.001))
