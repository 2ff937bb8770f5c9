import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

from sasrec_fast.data import leave_one_out, shop_log
from sasrec_fast.data.splits import split_at
from sasrec_fast.studies import lab as lab_module
from sasrec_fast.studies import runs
from sasrec_fast.studies.cache import Cache
from sasrec_fast.studies.lab import Lab, sample_users
from sasrec_fast.studies.options import StudyOptions
from sasrec_fast.training.loop import train
from sasrec_fast.training.models import make_learner

SPLIT = leave_one_out(shop_log(users=60))
OPTIONS = StudyOptions(epochs=2, settings={"dim": 8, "max_len": 6})


@pytest.fixture
def trained(monkeypatch):
    """The names of the jobs that were really trained."""
    names = []

    def perform(job, *rest):
        names.append(job.name)
        return runs.perform(job, *rest)

    monkeypatch.setattr(lab_module, "perform", perform)
    return names


@pytest.fixture
def make_lab(tmp_path):
    def make(split=SPLIT, tell=lambda _: None, **changes):
        return Lab("quality", split, replace(OPTIONS, **changes), Cache(tmp_path), tell)

    return make


def test_a_cached_run_is_what_training_gives(make_lab, trained):
    lab = make_lab()
    lab.train([lab.variant("first")])
    (run,) = lab.train([lab.variant("second")])
    assert trained == ["first"]
    outcome = train(make_learner(lab.base, len(SPLIT.log.items), len(SPLIT.log.users)), SPLIT)
    assert run.test.to_dict() == outcome.test.to_dict()
    assert run.best_validation == outcome.validation.metric("sampled", "ndcg@10")


def test_other_data_or_settings_are_never_served_from_the_cache(make_lab, trained):
    lengths = SPLIT.log.histories.lengths
    # The same events and the same counts, but another test target.
    cuts = [split_at(SPLIT.log, (lengths - 3, lengths - 2), targets, "") for targets in ("first", "last")]
    labs = [
        *map(make_lab, (SPLIT, leave_one_out(shop_log(users=60, seed=1)), *cuts)),
        make_lab(epochs=1),
        make_lab(settings={**OPTIONS.settings, "seed": 1}),
    ]
    for lab in labs * 2:
        lab.train([lab.variant("run")])
    assert len(trained) == len(labs)


def test_an_interrupt_loses_only_the_run_in_progress(make_lab, trained):
    def interrupt(line):
        if "b: training" in line:
            raise KeyboardInterrupt

    lab = make_lab(tell=interrupt)
    jobs = [lab.variant("a"), lab.variant("b", blocks=1)]
    with pytest.raises(KeyboardInterrupt):
        lab.train(jobs)
    assert all(run.done for run in make_lab().train(jobs))
    assert trained == ["a", "b"]


@pytest.mark.parametrize("kept", [0, 20, -20])
def test_a_damaged_entry_is_trained_again(make_lab, trained, tmp_path, kept):
    lab = make_lab()
    lab.train([lab.variant("a")])
    (file,) = tmp_path.glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:kept])
    assert lab.train([lab.variant("a")])[0].done
    assert trained == ["a", "a"]


def test_work_that_another_worker_holds_is_left_until_last(make_lab, trained):
    waiting = threading.Event()
    lab = make_lab(tell=lambda line: "waiting" in line and waiting.set())
    jobs = [lab.variant("held"), lab.variant("free", blocks=1)]
    worker = threading.Thread(target=lab.train, args=[jobs])
    with lab.cache.claim({"data": lab.fingerprint, **jobs[0].key()}, wait=False):
        worker.start()
        assert waiting.wait(300)
        assert trained == ["free"]
    worker.join()
    assert trained == ["free", "held"]


def test_failures_are_recorded_and_the_study_goes_on(make_lab, trained):
    lab = make_lab()
    jobs = [lab.variant("huge", dim=2**22), lab.variant("wild", lr=1e30, batch_size=4), lab.variant("fine")]
    for _ in range(2):
        assert [run.status for run in lab.train(jobs)] == ["out of memory", "diverged", "done"]
    assert trained == ["huge", "wild", "fine", "huge"]


def test_an_allocation_that_fails_in_training_is_out_of_memory(make_lab, monkeypatch):
    monkeypatch.setattr(runs, "free_memory", lambda device: None)
    monkeypatch.setattr(runs, "train", lambda *_, **__: torch.empty(2**55))
    lab = make_lab()
    assert lab.train([lab.variant("huge")])[0].status == "out of memory"


def test_limits_only_ever_shorten_a_run_and_are_reported(make_lab):
    preset, lab = make_lab(epochs=None), make_lab(epochs=30, patience=10)
    assert not preset.cuts
    assert lab.job("gru4rec") == preset.job("gru4rec")
    assert (lab.base.epochs, lab.base.patience) == (30, 10)
    assert list(lab.cuts) == [
        f"SASRec: at most 30 epochs instead of {preset.base.epochs}, "
        f"and a patience of 10 epochs instead of {preset.base.patience}."
    ]
    one = make_lab(epochs=30, model_epochs={"gru": 7})
    assert [one.job(model).settings.epochs for model in ("gru", "sasrec")] == [7, 30]


def test_a_sample_keeps_whole_users_with_their_own_targets():
    def by_user(split):
        users, texts = split.log.users.tolist(), split.log.items.texts
        targets = zip(split.test.users, split.validation.targets, split.test.targets, strict=True)
        return {users[u]: (texts(split.train[u]), texts(np.array(held))) for u, *held in targets}

    sample = sample_users(SPLIT, 200)
    assert 200 <= sample.log.histories.events < 220
    assert by_user(sample).items() <= by_user(SPLIT).items()


def test_a_sample_keeps_each_visit_whole():
    test = replace(SPLIT.validation, sizes=np.full(len(SPLIT.validation), 2))
    assert set(sample_users(replace(SPLIT, test=test), 200).test.sizes) == {2}
