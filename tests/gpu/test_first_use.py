"""A wrong kernel, a failed compile or a bad graph must never reach a user unannounced."""

import inspect
import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from sasrec_fast import Objective, SASRecConfig
from sasrec_fast.errors import BackendError
from sasrec_fast.kernels.gpu import layer_norm
from sasrec_fast.kernels.gpu.fusion import Launch
from sasrec_fast.kernels.gpu.tiles import OFFERS
from sasrec_fast.ops.backend import Backend, FallbackWarning
from sasrec_fast.ops.step import Stepper, StepSettings
from sasrec_fast.ops.triton import backend as triton
from sasrec_fast.ops.triton import probes as triton_probes
from sasrec_fast.ops.triton import step as triton_step
from sasrec_fast.ops.triton.backend import TritonBackend
from sasrec_fast.ops.triton.samples import Samples
from sasrec_fast.ops.weights import Affine
from sasrec_fast.spec.config import AdamSettings

pytestmark = [pytest.mark.usefixtures("interpreter"), pytest.mark.filterwarnings("error::UserWarning")]

BY_NAME, AUTO = TritonBackend(checks=True), TritonBackend(checks=True).forgiving()
CONFIG = SASRecConfig(20, 6, blocks=0, max_len=5)
SETTINGS = StepSettings(objective=Objective(), adam=AdamSettings(eps=1e-3))


@pytest.fixture(autouse=True)
def nothing_checked_yet(monkeypatch):
    monkeypatch.setattr(triton_probes, "LENGTHS", (5, 3))
    monkeypatch.setattr(triton_probes, "ITEMS", 20)
    triton._sound_tiles.cache_clear()
    yield
    triton._sound_tiles.cache_clear()


def normed(backend, dim=6):
    x = torch.arange(2.0 * dim).view(2, dim).sin()
    return backend.layer_norm(x, Affine(torch.ones(dim), torch.zeros(dim)), 1e-5)


def trained(backend, settings=SETTINGS):
    samples = Samples(torch.float32, torch.float32, 6, 1, (5, 3, 2, 4, 1, 5), 20)
    weights, plan = samples.weights(CONFIG), samples.plan(2)
    stepper = backend.stepper(weights, CONFIG, settings, plan.windows.values)
    return stepper, (stepper.run(plan), weights)


def skewed(original):
    return lambda *arguments: original(*arguments) * 1.01


def broken(original):
    return mock.Mock(side_effect=RuntimeError("ptxas fatal"))


def test_a_variant_is_checked_once_and_then_used():
    with mock.patch.object(layer_norm, "forward", wraps=layer_norm.forward) as forward:
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
            normed(BY_NAME)
        assert forward.call_count == 2
        torch.testing.assert_close(normed(BY_NAME), normed(Backend()))
        assert forward.call_count == 3


def test_the_check_also_runs_under_torch_compile(monkeypatch):
    monkeypatch.setattr(layer_norm, "forward", skewed(layer_norm.forward))
    compiled = torch.compile(lambda: normed(AUTO), fullgraph=True, backend="eager")
    with pytest.warns(FallbackWarning, match="differs"):
        assert torch.equal(compiled(), normed(Backend()))


def test_the_check_also_runs_under_activation_checkpointing():
    def gradient(backend):
        x = torch.arange(12.0).view(2, 6).sin().requires_grad_()
        norm = Affine(torch.arange(6.0), torch.zeros(6))
        return torch.autograd.grad(
            checkpoint(backend.layer_norm, x, norm, 1e-5, use_reentrant=False).sum(), x
        )

    torch.testing.assert_close(gradient(BY_NAME), gradient(Backend()))


def test_a_small_clip_raises_no_false_alarm():
    stepper, _ = trained(BY_NAME, replace(SETTINGS, adam=AdamSettings(clip=1e-5)))
    assert isinstance(stepper, triton_step.TritonStepper)


@pytest.mark.parametrize(("items", "choice"), [(3000, 0), (3001, 1), (3002, 2), (3003, 3), (9, 0)])
@pytest.mark.parametrize(
    ("changes", "objective"),
    [
        ({}, Objective()),
        ({"dim": 15, "heads": 3, "blocks": 3, "tied_output": False}, Objective("gbce", 20)),
        ({"tied_output": False}, Objective("sampled-softmax", 64, sampling="in-batch", sharing="batch")),
        ({"blocks": 4, "columns": {"type": 3}}, Objective("sampled-softmax", 512, sharing="sequence")),
    ],
)
def test_a_step_launches_only_variants_that_its_check_launched(
    monkeypatch, items, choice, changes, objective
):
    launched = set()

    def specialised(name, value):
        if name.endswith("_ptr"):
            return value.dtype, value.data_ptr() % 16 == 0
        return (
            value
            if name.isupper()
            else (value == 1, value % 16 == 0)
            if name.endswith("width")
            else type(value)
        )

    def note(launch):
        names = inspect.signature(launch.kernel.fn).parameters
        launched.add((launch.kernel, *map(specialised, names, launch.arguments)))

    monkeypatch.setattr(Launch, "start", note)
    config, backend = (
        SASRecConfig(items, max_len=7, **changes),
        TritonBackend(tiles=dict.fromkeys(OFFERS, choice)),
    )
    adam = AdamSettings(lazy=items % 2 == 0, muon=5.0)
    settings = StepSettings(objective=objective, adam=adam, precision="bf16")
    variant = triton_probes.StepVariant.of(config, settings, torch.device("cpu"))
    variant.results(backend, False, triton_probes.LENGTHS, triton_probes.ITEMS)
    checked = set(launched)
    samples = Samples(torch.float32, torch.float32, config.dim, 1, (7, 2, 4), items)
    plan = samples.plan(2, config.columns)
    backend.stepper(samples.weights(config), config, settings, plan.windows.values).run(plan)
    assert checked and launched == checked


def test_a_fault_in_the_checks_own_reference_is_no_crash(monkeypatch):
    """As on a device that has no float64."""
    stock = Backend.layer_norm

    def without_float64(backend, x, *rest):
        if x.dtype == torch.float64:
            raise TypeError("this device has no float64")
        return stock(backend, x, *rest)

    monkeypatch.setattr(Backend, "layer_norm", without_float64)
    with pytest.raises(BackendError, match=r"PyTorch could not .* no float64"):
        normed(BY_NAME)
    with pytest.warns(FallbackWarning, match="no float64"):
        assert torch.equal(normed(AUTO), normed(Backend()))


def test_a_wrong_muon_is_found(monkeypatch):
    monkeypatch.setattr("sasrec_fast.ops.triton.adam.ROUNDS", 3)
    settings = replace(SETTINGS, adam=AdamSettings(muon=5.0), precision="bf16")
    variant = triton_probes.StepVariant.of(replace(CONFIG, blocks=1), settings, torch.device("cpu"))
    found, expected = (
        variant.one_step(TritonBackend(), False, (3,), 9),
        variant.one_step(Backend(), True, (3,), 9),
    )
    assert triton_probes.worst_error(found[:-1], expected[:-1]) < triton_probes.TOLERANCES["bf16"]
    assert triton_probes.worst_error(found, expected) > triton_probes.TOLERANCES["bf16"]


def test_a_miscompile_of_muons_large_tile_keeps_the_fused_step(monkeypatch):
    def fault(variant, backend):
        tile = OFFERS["muon"]["half"][backend.tiles.get("muon", 0)]
        return "differs" if isinstance(variant, triton_probes.StepVariant) and tile.rows > 32 else None

    monkeypatch.setattr(triton_probes, "fault_of", fault)
    stepper, _ = trained(BY_NAME, replace(SETTINGS, adam=AdamSettings(muon=5.0), precision="bf16"))
    assert stepper.bucket.space.tile("muon").rows == 32 and stepper.tuner is None


def test_a_first_call_inside_a_capture_says_what_to_do(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    variant = triton_probes.Variant("ffn", torch.device("cuda"), torch.float32, torch.float32, 6)
    with pytest.raises(BackendError, match="once before the capture"):
        triton._sound_tiles(True, True, variant)


def test_checks_leave_the_random_generator_alone():
    before = torch.get_rng_state()
    trained(BY_NAME)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("function", "plant", "cause"),
    [("forward", skewed, "differs"), ("backward", skewed, "differs"), ("forward", broken, "ptxas fatal")],
)
def test_a_bad_kernel_raises_by_name_and_is_replaced_under_auto(monkeypatch, function, plant, cause):
    monkeypatch.setattr(layer_norm, function, plant(getattr(layer_norm, function)))
    for _ in range(2):
        with pytest.raises(BackendError, match=f"layer_norm at width 6 .*{cause}"):
            normed(BY_NAME)
    with pytest.warns(FallbackWarning, match=cause):
        assert torch.equal(normed(AUTO), normed(Backend()))
    normed(AUTO)  # warns once


@pytest.mark.parametrize(("precision", "plant"), [("fp32", skewed), ("fp16", broken)])
def test_a_bad_step_trains_op_by_op(monkeypatch, precision, plant):
    """In float32 both times: op by op, float16 would need a loss scale."""
    monkeypatch.setattr(triton_step, "add_loss", plant(triton_step.add_loss))
    with pytest.raises(BackendError, match="fused step"):
        trained(BY_NAME, replace(SETTINGS, precision=precision))
    with pytest.warns(FallbackWarning, match="fused step"):
        stepper, result = trained(AUTO, replace(SETTINGS, precision=precision))
    assert type(stepper) is Stepper
    torch.testing.assert_close(result, trained(Backend())[1], rtol=1e-4, atol=1e-5)


def recorded(launches, device, skipping=False):
    """Does what a CUDA graph does: the same launches with the same arguments, and no Python in between."""
    calls = []
    with mock.patch.object(Launch, "start", lambda launch: calls.append(launch)):
        launches()

    def replay():
        for launch in calls[skipping:]:  # the first selects the step's batch
            launch.start()

    return replay


def test_replayed_steps_train_as_plain_ones(monkeypatch):
    monkeypatch.setattr(triton_step, "capture", recorded)
    stepper, result = trained(BY_NAME)
    assert stepper.bucket.replay.__name__ == "replay"
    torch.testing.assert_close(result, trained(TritonBackend())[1], rtol=0, atol=0)


def test_an_epoch_of_reordered_events_keeps_its_graph():
    def two_epochs(backend):
        samples = Samples(torch.float32, torch.float32, 6, 1, (5, 3), 20)
        weights, plan = samples.weights(CONFIG), samples.plan(2)
        events = plan.windows.values.clone()
        stepper = backend.stepper(weights, CONFIG, SETTINGS, events)
        losses, first = stepper.run(plan), getattr(stepper, "bucket", None)
        losses += stepper.run(plan._replace(windows=plan.windows._replace(values=events.roll(1))))
        assert getattr(stepper, "bucket", None) is first and torch.equal(plan.windows.values, events)
        return losses

    assert two_epochs(TritonBackend()) == pytest.approx(two_epochs(Backend()), rel=1e-5)


@pytest.mark.parametrize(
    ("capture", "cause"),
    [(broken(None), "capture failed"), (lambda *call: recorded(*call, skipping=True), "gradient norms")],
)
def test_a_bad_graph_gives_way_to_plain_launches(monkeypatch, capture, cause):
    monkeypatch.setattr(triton_step, "capture", capture)
    with pytest.raises(BackendError, match=cause):
        trained(BY_NAME)
    with pytest.warns(FallbackWarning, match=cause):
        stepper, result = trained(AUTO)
    assert stepper.bucket.replay is None
    torch.testing.assert_close(result, trained(TritonBackend())[1], rtol=0, atol=0)


def test_too_wide_a_model_is_refused_with_the_limit():
    with pytest.raises(BackendError, match="widths up to 1024"):
        normed(BY_NAME, dim=1025)
    with warnings.catch_warnings(action="ignore"):
        assert torch.equal(normed(AUTO, dim=1025), normed(Backend(), dim=1025))


def test_refusals_give_the_reason():
    assert "float64" in BY_NAME.refusal(torch.device("cpu"), torch.float64)
    assert "TRITON_INTERPRET" in BY_NAME.refusal(torch.device("cuda"), torch.float32)


def test_running_out_of_memory_names_the_flags(monkeypatch):
    monkeypatch.setattr(triton_step.Workspace, "reserve", mock.Mock(side_effect=torch.OutOfMemoryError()))
    with pytest.raises(torch.OutOfMemoryError, match="--batch-size"):
        trained(TritonBackend())
