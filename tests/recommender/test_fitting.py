import json
import shutil

import numpy as np
import pytest

from sasrec_fast import InputError, Recommender
from sasrec_fast.data import leave_one_out, shop_log
from sasrec_fast.training import capacity
from sasrec_fast.training.events import Epoch
from sasrec_fast.training.outcome import DivergedError
from sasrec_fast.training.presets import resolve

LOG = shop_log(60)


def weights(folder):
    return (folder / "weights.safetensors").read_bytes()


def interrupt_at(count):
    epochs = []

    def callback(event):
        epochs.extend([event] * isinstance(event, Epoch))
        if len(epochs) == count:
            raise KeyboardInterrupt

    return [callback]


@pytest.mark.parametrize(("refit", "epochs_done"), [(False, 2), (True, 2), (True, 8)])
def test_resume_takes_the_runs_settings_and_ends_on_the_same_bits(quick, tmp_path, refit, epochs_done):
    out, settings = tmp_path / "model", quick | {"refit": refit}
    whole = Recommender(**settings).fit(LOG, out=tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt) as caught:
        Recommender(**settings).fit(LOG, out=out, callbacks=interrupt_at(epochs_done))
    assert "--resume" in caught.value.__notes__[0] and not out.exists()
    assert len((tmp_path / "model.training" / "metrics.jsonl").read_text().splitlines()) == 2
    with pytest.raises(InputError, match=r"has lr 0.02, which cannot become 0.5"):
        Recommender(lr=0.5).fit(LOG, out=out, resume=True)
    with pytest.raises(InputError, match="other data"):
        Recommender().fit(shop_log(61), out=out, resume=True)
    events = []
    resumed = Recommender().fit(LOG, out=out, resume=True, callbacks=[events.append])
    assert events[0].earlier and weights(out) == weights(tmp_path / "whole")
    assert resumed.report["test"] == whole.report["test"]
    logged = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [epoch["loss"] for epoch in logged[:6]] == whole.report["loss"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "whole"]


def test_a_job_that_always_resumes_does_its_work_once(quick, tmp_path):
    with pytest.warns(UserWarning, match="no checkpoint"):
        first = Recommender(**quick).fit(LOG, out=tmp_path, resume=True)
    with pytest.warns(UserWarning, match="nothing to resume"):
        assert Recommender(**quick).fit(LOG, out=tmp_path, resume=True).report == first.report
    with pytest.warns(UserWarning, match="no checkpoint"):
        assert Recommender(epochs=7).fit(LOG, out=tmp_path, resume=True).settings.dim == quick["dim"]


def test_resume_never_replaces_a_finished_model_of_other_data(quick, tmp_path):
    Recommender(**quick).fit(LOG, out=tmp_path)
    before = weights(tmp_path)
    with pytest.raises(InputError, match="other data"):
        Recommender(**quick).fit(shop_log(61), out=tmp_path, resume=True)
    with pytest.raises(InputError, match="cannot become"):
        Recommender(dim=8).fit(LOG, out=tmp_path, resume=True)
    assert weights(tmp_path) == before


def test_refit_trains_on_everything_for_the_chosen_epochs(quick):
    held, refitted = (Recommender(**quick, refit=refit).fit(LOG) for refit in (False, True))
    direct = Recommender(**quick | {"epochs": held.report["best_epoch"]}).fit(LOG, method="none")
    assert (refitted.item_vectors() == direct.item_vectors()).all()
    assert refitted.report["test"] == held.report["test"]
    assert refitted.evaluate(LOG).to_dict() == held.report["test"]


def test_a_divergence_keeps_its_weights_but_replaces_no_model(quick, tmp_path):
    out, wild = tmp_path / "model", Recommender(**quick | {"lr": 1e30})
    with pytest.raises(DivergedError, match=r"last good weights are in .*model$"):
        wild.fit(LOG, out=out)
    assert np.isfinite(Recommender.load(out).item_vectors()).all()
    Recommender(**quick).fit(LOG, out=out)
    before = weights(out)
    with pytest.raises(DivergedError, match=r"model.diverged$"):
        wild.fit(LOG, out=out)
    assert weights(out) == before


@pytest.mark.parametrize(
    ("changes", "copies"), [({"epochs": 1}, 1), ({"eval_every": 0}, 6), ({}, 8), ({"average": 3}, 10)]
)
def test_a_disk_that_is_too_small_is_noticed_before_training(quick, tmp_path, monkeypatch, changes, copies):
    quick = quick | {"epochs": 3, "eval_every": 1} | changes
    size = capacity.model_bytes(resolve(leave_one_out(LOG), **quick), len(LOG.items))
    full = shutil.disk_usage(tmp_path)._replace(free=copies * size - 1)
    monkeypatch.setattr(capacity.shutil, "disk_usage", lambda _: full)
    with pytest.raises(InputError, match="of disk"):
        Recommender(**quick).fit(LOG, out=tmp_path / "model", callbacks=[pytest.fail])


@pytest.fixture(scope="module")
def new_events():
    """200 events of 20 new users, with 30 new items."""
    old = ["laptop", "tent", "desk", "guitar", "bicycle"]
    return {f"new-{user}": [*old, *(f"item-{(user * 5 + i) % 30}" for i in range(5))] for user in range(20)}


@pytest.mark.parametrize("with_old_events", [True, False])
def test_continuing_grows_the_catalogue_and_keeps_what_was_learnt(
    model, shop, histories, new_events, table, with_old_events
):
    before = model.item_vectors()
    grown = Recommender().fit(table(new_events | (histories if with_old_events else {})), start_from=model)
    assert grown.items.tolist()[: len(model.items)] == model.items.tolist()
    assert len(grown.items) == len(model.items) + 30 and grown.settings.dim == model.settings.dim
    old, new = (each.evaluate(shop).values("full", "hr@10") for each in (model, grown))
    assert new.mean() > old.mean() - 2 * old.std() / len(old) ** 0.5
    assert (model.item_vectors() == before).all()


def test_old_items_keep_their_rows_and_the_network_its_shape(model, new_events, table):
    log = table(new_events)
    still = Recommender(lr=1e-30, epochs=1).fit(log, start_from=model)
    assert (still.item_vectors()[: len(model.items)] == model.item_vectors()).all()
    with pytest.raises(InputError, match="has dim 16, which cannot become 32"):
        Recommender(dim=32).fit(log, start_from=model)
    imported = Recommender.from_network(model.network, model.items)
    assert Recommender(epochs=1).fit(log, start_from=imported).settings.max_len == model.settings.max_len


def test_a_rate_that_is_asked_for_is_not_cut_by_an_earlier_continuation(quick):
    first = Recommender(**quick | {"epochs": 1}).fit(LOG)
    second = Recommender().fit(LOG, start_from=first)
    third = Recommender(lr=0.001).fit(LOG, start_from=second)
    assert (second.settings.lr_factor, third.settings.lr_factor) == (0.25, 1)


@pytest.mark.parametrize(("preset", "asks"), [("auto", True), ("best-dense", True), ("best-sparse", False)])
def test_a_continuation_chooses_its_precision_as_its_preset_does(preset, asks, monkeypatch):
    first = Recommender(preset, dim=8, epochs=1, signals="none", backend="torch").fit(LOG)
    monkeypatch.setattr("sasrec_fast.ops.backend.Backend.fast_precision", lambda *_: "bf16")
    second = Recommender(backend="torch").fit(LOG, start_from=first)
    assert second.report["settings"]["precision"] == ("bf16" if asks else "fp32")


def test_a_continuation_draws_new_negatives_unless_given_a_seed(quick):
    first = Recommender(**quick | {"epochs": 1, "seed": 5}).fit(LOG)
    second = Recommender().fit(LOG, start_from=first)
    third = Recommender("paper-sparse", epochs=1).fit(LOG, start_from=second)
    chosen = Recommender(seed=5).fit(LOG, start_from=first)
    assert [model.settings.seed for model in (second, third, chosen)] == [6, 7, 5]
