"""On a clock that only training steps move, by a second each."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from sasrec_fast import InputError, Recommender
from sasrec_fast.cli import main
from sasrec_fast.data import shop_log, write_csv
from sasrec_fast.model.sasrec import SASRecLearner
from sasrec_fast.ops.backend import Backend
from sasrec_fast.training import loop
from sasrec_fast.training.events import Epoch

LOG = shop_log(80)
SMALL = {"dim": 8, "max_len": 50, "batch_size": 10, "epochs": 50, "patience": 0, "signals": "none"}


@pytest.fixture
def rates(monkeypatch):
    """Those of all steps that were taken."""
    taken, usual = [], SASRecLearner.run_steps

    def run_steps(self, start, rates, step):
        taken.extend(rates)
        return usual(self, start, rates, step)

    monkeypatch.setattr(SASRecLearner, "run_steps", run_steps)
    monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=lambda: float(len(taken))))
    monkeypatch.setattr(loop, "_PIECE_SECONDS", 3)
    return taken


def test_the_whole_schedule_fits_into_the_limit(rates):
    model = Recommender(**SMALL, time_limit=29, refit=False, warmup=0.0, lr=0.01).fit(LOG)
    assert rates == pytest.approx(0.01 * (1 - np.r_[0.5 * 29 / 400, 1.5:29] / 29), rel=0.01)
    assert (model.report["stopped"], model.report["epochs"], model.report["best_epoch"]) == ("time", 4, 4)
    assert model.report["test"]


@pytest.mark.parametrize(("limit", "stopped"), [(11, "time"), (16, "epochs")])
def test_a_last_epoch_that_loses_steps_was_stopped_by_time(rates, limit, stopped):
    report = Recommender(**SMALL | {"epochs": 2}, time_limit=limit, refit=False).fit(LOG).report
    assert (len(rates), report["epochs"], report["stopped"]) == (limit, 2, stopped)


def test_compiling_kernels_comes_on_top_of_the_limit(rates, monkeypatch):
    """The first step takes 100 seconds more."""
    monkeypatch.setattr(loop.time, "perf_counter", lambda: len(rates) + 100.0 * bool(rates))
    monkeypatch.setattr(Backend, "first_use_seconds", lambda _: 100.0 * bool(rates))
    report = Recommender(**SMALL, time_limit=29, refit=False, warmup=0.0, lr=0.01).fit(LOG).report
    assert report["train_seconds"] == 129 and rates[1] > 0.009 and len(rates) == 29


def test_the_refit_has_its_part_of_the_limit(rates):
    report = Recommender(**SMALL, time_limit=30, refit_share=0.5).fit(LOG).report
    assert (report["train_seconds"], report["refit"]["train_seconds"], len(rates)) == (20, 10, 30)


def test_a_limit_that_is_never_near_changes_nothing(rates):
    free, limited = (Recommender(**SMALL | {"epochs": 2}, time_limit=limit).fit(LOG) for limit in (0, 1000))
    assert torch.equal(free.network.items.weight, limited.network.items.weight)
    assert limited.report["stopped"] == "epochs"


def test_a_resumed_run_has_only_the_time_that_was_left(rates, tmp_path):
    def stop(event):
        if isinstance(event, Epoch):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Recommender(**SMALL, time_limit=20, refit=False).fit(LOG, out=tmp_path / "model", callbacks=[stop])
    assert 0 < len(rates) < 20
    Recommender().fit(LOG, out=tmp_path / "model", resume=True)
    assert len(rates) == 20


def test_a_limit_under_one_step_still_gives_a_model(rates):
    assert Recommender(**SMALL, time_limit=1e-9).fit(LOG).recommend(["tent"]).items
    assert len(rates) == 2


def test_the_command_says_that_the_limit_shortened_its_run(rates, tmp_path):
    write_csv(LOG, log := tmp_path / "events.csv")
    result = CliRunner().invoke(main, ["train", str(log), "--out", str(tmp_path / "m"), "--time-limit", "3"])
    assert "The time limit shortened the run" in result.stdout and len(rates) == 3


@pytest.mark.parametrize("limit", [-1, float("nan"), float("inf"), "1m"])
def test_a_limit_must_be_seconds(limit):
    with pytest.raises(InputError, match="time_limit"):
        Recommender(time_limit=limit)
