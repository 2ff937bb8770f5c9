"""With no device named, training takes a GPU, and a program written for the CPU does not notice."""

import io
import json
import logging
import pickle
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from sasrec_fast import Recommender
from sasrec_fast.cli import main
from sasrec_fast.data import Histories, leave_one_out, write_csv
from sasrec_fast.data.windows import epoch_windows
from sasrec_fast.ops.choice import load
from sasrec_fast.recommender.placing import Placing
from sasrec_fast.training import presets
from sasrec_fast.training.distributed import ProcessTeam
from sasrec_fast.training.events import Epoch, Started
from sasrec_fast.training.hardware import DEVICE_SETTING

from .pretend_gpu import is_on_gpu, pretend_gpu

LIGHT = {"signals": "none", "refit": False, "init": "xavier"}


@pytest.fixture(autouse=True)
def _no_baselines(monkeypatch):
    monkeypatch.setattr("sasrec_fast.training.mixing.Mixing.baselines", lambda *_: {})


@pytest.fixture
def place(log):
    """The device and precision that these settings come to."""

    def place(preset="auto", team=None, **overrides):
        split = leave_one_out(log)
        found = Placing(overrides, team).settings(lambda own: presets.resolve(split, preset, **own), split)
        return found.device, found.precision

    return place


def tensors_in(model):
    found = []

    class Collector(pickle.Pickler):
        def persistent_id(self, part):
            return (found.append(part) or "a tensor") if isinstance(part, torch.Tensor) else None

    Collector(io.BytesIO()).dump(model)
    assert found
    return found


def interrupt(event):
    if isinstance(event, Epoch):
        raise KeyboardInterrupt


def test_what_auto_takes_and_what_wins_over_it(gpu, place, monkeypatch):
    on_cpu = "cpu", load("cpu").fast_precision(torch.device("cpu"))
    assert place() == place(device="auto") == place(device="cuda") == ("cuda", "bf16")
    assert place("best-sparse") == place(precision="fp32") == place(model="caser") == ("cuda", "fp32")
    assert place("best-dense") == place("paper-dense", precision="auto") == ("cuda", "bf16")
    assert place(device="cpu") == place(backend="cpu") == on_cpu
    assert place(model="popularity")[0] == "cpu"
    monkeypatch.setenv(DEVICE_SETTING, "cpu")
    assert place() == on_cpu and place(device="cuda")[0] == "cuda"


def test_processes_train_where_their_team_is(gpu, place):
    exchange = type("Exchange", (), {"rank": 0, "size": 2})
    for device in ("cpu", "cuda:0"):
        assert place(team=ProcessTeam(exchange, torch.device(device)))[0] == device


@pytest.mark.parametrize(
    ("facts", "reason"),
    [({"capability": (6, 1)}, "compute capability"), ({"free": 1000}, "GB free"), ({"broken": True}, "busy")],
)
def test_a_gpu_that_will_not_do_is_left_unused(place, facts, reason, caplog):
    with pretend_gpu(**facts), caplog.at_level(logging.INFO, "sasrec_fast"):
        assert place()[0] == "cpu"
    assert reason in caplog.text


def test_memory_that_an_earlier_job_left_in_pytorchs_cache_is_free(gpu, place):
    gpu.free, gpu.reserved = 1000, 8 << 30
    assert place()[0] == "cuda"
    gpu.allocated = gpu.reserved
    assert place()[0] == "cpu"


def test_a_program_that_wants_determinism_keeps_the_cpu(gpu, place, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert (place()[0], place(device="cuda")[0]) == ("cpu", "cuda")


def test_a_time_limit_that_tuning_could_use_up_keeps_the_cpu(gpu, place):
    assert [place(time_limit=seconds)[0] for seconds in (30, 119, 120)] == ["cpu", "cpu", "cuda"]
    assert place(time_limit=30, device="cuda")[0] == "cuda"


def test_a_t4_trains_in_fp16(place, monkeypatch):
    with pretend_gpu(capability=(7, 5)):
        monkeypatch.setattr(load("triton"), "refusal", lambda *_: None)
        assert place() == ("cuda", "fp16")
        assert place(precision="bf16") == ("cpu", "bf16")
        assert place(positions="rotary") == ("cuda", "fp32")  # without the kernels, gradients would underflow
        assert place(padding="zeroed") == ("cuda", "fp16")
        assert place(padding="constant") == ("cuda", "fp32")  # whose first step would overflow


@pytest.mark.parametrize(("users", "length"), [(3000, 160), (25_000, 6), (50_000, 3), (5000, 45)])
def test_a_step_fills_the_gpu(users, length):
    values = presets.auto(presets.LogShape(users, 5000, users * length, 0.0), fills_gpu=True)
    train = Histories(np.ones(users * (length + 1), np.int32), np.arange(users + 1) * (length + 1))
    windows = epoch_windows(train, values["max_len"], True, np.random.default_rng(0))
    assert 8000 < values["batch_size"] * (windows.ends - windows.starts - 1).mean() < 9500


def test_a_small_log_and_a_pace_of_ones_own_keep_the_cpus_recipe(gpu, log, monkeypatch):
    def recipe(**overrides):
        return presets.resolve(leave_one_out(log), precision="fp32", **overrides).changed(device="cpu")

    assert recipe(device="cuda") == recipe()
    monkeypatch.setattr(presets.LogShape, "of", lambda split: presets.LogShape(6000, 5000, 10**6, 0.0))
    assert recipe(device="cuda").batch_size > 4 * recipe().batch_size
    for own in ({"epochs": 3}, {"lr": 0.01}, {"batch_size": 64}):
        assert recipe(device="cuda", **own) == recipe(**own)


def test_the_model_comes_back_to_the_cpu(gpu, log, quick, tmp_path):
    described = {item: ("red", "blue")[int(item) % 2] for item in log.items}
    model = Recommender(**quick).fit(log, items=described)
    assert (model.report["backend"], model.report["settings"]["device"]) == ("triton", "cuda")
    assert not any(map(is_on_gpu, tensors_in(model)))
    calls = gpu.calls
    assert model.network([[1, 2]]).detach().numpy().shape == (1, 2, quick["dim"])
    assert model.evaluate(log).metric("full", "hr@10") == pytest.approx(model.report["test"]["full"]["hr@10"])
    model.save(tmp_path / "model")
    copies = pickle.loads(pickle.dumps(model)), Recommender.load(tmp_path / "model")
    assert all(copy.recommend(["1"]) == model.recommend(["1"]) for copy in copies)
    assert copies[1].report == json.loads(json.dumps(model.report)) and gpu.calls == calls


@pytest.mark.parametrize(
    ("resume", "own"),
    [
        (False, {}),
        (True, {}),
        (False, {"preset": "best-dense"}),
        (False, {"preset": "best-sparse", "precision": "auto"}),
    ],
)
@pytest.mark.parametrize("begun_on_gpu", [False, True])
def test_the_same_command_continues_on_another_machine(log, quick, tmp_path, begun_on_gpu, resume, own):
    def fit(has_gpu, callback):
        with pretend_gpu() if has_gpu else nullcontext():
            model = Recommender(**quick | LIGHT | own)
            model.fit(log, out=tmp_path / "model", resume=resume, callbacks=[callback])

    with pytest.raises(KeyboardInterrupt), pytest.warns(match="no checkpoint") if resume else nullcontext():
        fit(begun_on_gpu, interrupt)
    events = []
    fit(not begun_on_gpu, events.append)
    assert len(events[0].earlier) == 1 and events[0].settings.device == "cpu"


@pytest.mark.parametrize(("fault", "cause"), [("full", "out of memory"), ("broken", "CUDA error")])
def test_the_cpu_takes_over_from_a_gpu_that_fills_up_or_fails(gpu, log, quick, tmp_path, fault, cause):
    starts = []

    def spoil(event):
        if isinstance(event, Epoch):
            setattr(gpu, fault, True)
        if isinstance(event, Started):
            starts.append((event.settings.device, len(event.earlier)))

    with pytest.warns(match=f"{cause}.*the CPU takes over") as warned:
        model = Recommender(**quick | LIGHT).fit(log, out=tmp_path / "model", callbacks=[spoil])
    assert warned[0].filename == __file__
    assert starts == [("cuda", 0), ("cpu", 1)] and len(model.recommend(["1"], 3)) == 3
    with pytest.raises(RuntimeError, match=cause):
        Recommender(**quick, device="cuda").fit(log)


def test_a_gpus_model_repeats_its_run_without_one(log, tmp_path):
    def train(out, *flags):
        result = CliRunner().invoke(
            main, ["train", str(file), "--out", str(tmp_path / out), "--json", *flags]
        )
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)["settings"]

    write_csv(log, file := tmp_path / "log.csv")
    with pretend_gpu():
        first = train(
            "first", *["--dim", "8", "--epochs", "1", "--batch-size", "40", "--signals", "none", "--no-refit"]
        )
    again = train("again", "--config", str(tmp_path / "first/model.json"))
    assert (first["device"], first["precision"], again["device"]) == ("cuda", "bf16", "cpu")
    assert again | {"device": "cuda", "precision": "bf16"} == first
