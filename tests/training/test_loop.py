import os
import signal

import numpy as np
import pytest
import torch

from sasrec_fast import InputError
from sasrec_fast.data import Histories, Ids, Log, everything, leave_one_out, shop_log
from sasrec_fast.evaluation.evaluator import Evaluator, evaluate
from sasrec_fast.spec.settings import Settings
from sasrec_fast.training import capacity, loop
from sasrec_fast.training.checkpoint import Checkpoint
from sasrec_fast.training.events import Epoch, Steps
from sasrec_fast.training.models import make_learner
from sasrec_fast.training.outcome import DivergedError
from sasrec_fast.training.presets import resolve
from sasrec_fast.training.randomness import own_randomness, seed_generators

SMALL = {"dim": 8, "blocks": 1, "max_len": 6, "batch_size": 32, "epochs": 3, "lr": 0.01, "eval_every": 1}
SHOP = leave_one_out(shop_log(80))


def run(split=SHOP, callbacks=(), checkpoint=None, **values):
    baseline = values.get("model", "sasrec") not in ("sasrec", "reference")
    settings = resolve(
        split, "paper-sparse", **({"dim": 8, "epochs": 3, "batch_size": 32} if baseline else SMALL) | values
    )
    learner = make_learner(settings, len(split.log.items), len(split.log.users))
    return learner, loop.train(learner, split, callbacks=callbacks, checkpoint=checkpoint)


def bits(learner):
    return torch.cat([tensor.flatten() for tensor in learner.network.state_dict().values()])


def log_of(lists, items):
    return Log(Histories.from_lists(lists), Ids.numbered(len(lists), first=0), Ids.numbered(items))


def test_the_seed_alone_decides_the_weights(monkeypatch, capsys):
    state = torch.get_rng_state()
    first = bits(run()[0])
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(bits(run(seed=1)[0]), first)
    monkeypatch.setattr(loop, "_PIECE_SECONDS", 0)
    assert torch.equal(bits(run()[0]), first)
    assert capsys.readouterr() == ("", "")


def test_a_run_on_the_cpu_reseeds_no_gpu(monkeypatch):
    seeds = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    run(epochs=1)
    assert not seeds


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_is_seeded_for_the_run_and_then_left_as_it_was():
    before, device, draws = torch.cuda.get_rng_state(), torch.device("cuda"), []
    for seed in (1, 1, 2):
        with own_randomness(device):
            seed_generators(seed, device)
            draws.append(torch.rand(4, device=device).tolist())
    assert draws[0] == draws[1] != draws[2]
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_the_best_epoch_on_validation_is_kept_and_test_is_scored_once(monkeypatch):
    scripted, scored, snapshots = iter([5, 1, 3, 1, 4, 0]), [], []

    class Scripted(Evaluator):
        def __call__(self, learner):
            snapshots.append(bits(learner))
            found = super().__call__(learner)
            found.answer_ranks["sampled"][:] = next(scripted)
            return found

    monkeypatch.setattr(loop, "Evaluator", Scripted)
    monkeypatch.setattr(loop, "evaluate", lambda *given, **_: scored.append(given[1]) or evaluate(*given))
    learner, outcome = run(epochs=20, patience=3)
    assert (outcome.best_epoch, len(outcome.epochs), outcome.stopped) == (2, 5, "patience")
    assert torch.equal(bits(learner), snapshots[1])
    assert scored == [SHOP.validation, SHOP.test]


def test_which_epochs_are_evaluated():
    epochs = run(epochs=5, eval_every=2)[1].epochs
    assert [epoch.epoch for epoch in epochs if epoch.validation] == [2, 4, 5]
    assert sum(epoch.seconds for epoch in epochs) == pytest.approx(epochs[-1].train_seconds)
    never = run(eval_every=0)[1].to_dict()
    assert (never["validation"], never["test"], never["best_epoch"]) == (None, None, 3)
    sampled = run(validation_users=10, test_users=20)[1]
    assert (sampled.validation.users, sampled.test.users) == (10, 20)


def test_a_callback_ends_the_run_and_its_last_epoch_is_judged():
    outcome = run(epochs=9, eval_every=5, callbacks=[lambda e: isinstance(e, Epoch) and e.epoch == 2])[1]
    assert (outcome.stopped, outcome.best_epoch, len(outcome.epochs)) == ("callback", 2, 2)
    assert outcome.epochs[-1].validation["sampled"] == outcome.validation.to_dict()["sampled"]


def test_held_out_events_never_reach_the_weights():
    lists = SHOP.log.histories.tolist()
    other = leave_one_out(log_of([[*history[:-2], 1, 2] for history in lists], len(SHOP.log.items)))
    assert torch.equal(*(bits(run(split, eval_every=0, windows=True)[0]) for split in (SHOP, other)))


def test_on_random_sequences_the_metrics_stay_at_chance():
    lists = np.random.default_rng(0).random((400, 100)).argsort(1)[:, :7] + 1
    test = run(leave_one_out(log_of(lists, 100)), loss="softmax", epochs=6, batch_size=100)[1].test
    assert test.metric("full", "hr@10") == pytest.approx(10 / 94, abs=4 * (0.1 * 0.9 / 400) ** 0.5)


@pytest.mark.parametrize(("schedule", "kept"), [("constant", 1), ("linear", 3)])
def test_a_tie_on_validation_goes_to_the_later_epoch_if_the_rate_falls(schedule, kept):
    only_one_unseen = leave_one_out(log_of([[1, 2, 3, 4, 4]], 4))
    assert run(only_one_unseen, schedule=schedule)[1].best_epoch == kept


def test_the_average_is_of_the_epochs_weights():
    ends = [bits(run(epochs=epochs, eval_every=0)[0]) for epochs in (1, 2, 3)]
    expected = ends[0].lerp(ends[1], 2 / 3).lerp(ends[2], 1 / 2)
    torch.testing.assert_close(bits(run(average=2, eval_every=0)[0]), expected)
    watched, unwatched = (run(average=2, eval_every=every)[1] for every in (1, 0))
    assert watched.to_dict()["loss"] == unwatched.to_dict()["loss"]


@pytest.mark.parametrize(
    "values",
    [
        {"loss": "gbce", "negatives": 8},
        {"loss": "bpr", "sampling": "popularity", "weight_decay": 0.1, "clip": 1.0},
        {"loss": "sampled-softmax", "negatives": 16, "sampling": "in-batch", "sharing": "batch"},
        {
            "loss": "sampled-softmax",
            "negatives": 16,
            "sharing": "sequence",
            "lazy_adam": True,
            "windows": True,
        },
        {"loss": "softmax", "scores": "cosine", "temperature": 0.2, "schedule": "cosine", "warmup": 0.1},
        {"padding": "zeroed", "tied_output": False, "unseen_negatives": False},
    ],
    ids=lambda values: "-".join(map(str, values.values())),
)
def test_options_train(values):
    losses = run(epochs=6, eval_every=0, dropout=0.0, **values)[1].to_dict()["loss"]
    assert losses[-1] < 0.97 * losses[0]


def test_users_who_teach_nothing_are_counted():
    outcome = run(everything(log_of([[1, 2, 3, 4], [1], [], [2, 3]], 4)))[1]
    assert (outcome.short_users, outcome.users_without_negatives, outcome.epochs[0].steps) == (2, 1, 1)
    with pytest.raises(InputError, match=r"nothing to learn from.*--split none"):
        run(leave_one_out(log_of([[1, 2, 3], [4]], 4)))


@pytest.mark.parametrize(("batch_size", "epoch"), [(32, 1), (80, 2)])
def test_a_loss_that_is_not_finite_names_its_step_and_leaves_weights_that_work(batch_size, epoch):
    learner = make_learner(Settings(**SMALL | {"lr": 1e30, "batch_size": batch_size}), len(SHOP.log.items), 0)
    with pytest.raises(DivergedError, match=f"at step 2, in epoch {epoch}. Lower --lr") as caught:
        loop.train(learner, SHOP)
    assert caught.value.usable and learner.user_vectors(SHOP.train).isfinite().all()


def test_a_late_divergence_goes_back_to_the_best_epoch(monkeypatch):
    first, usual = bits(run(epochs=1)[0]), loop.epoch_rates
    monkeypatch.setattr(
        loop, "epoch_rates", lambda s, epoch, n: usual(s, epoch, n) if epoch == 1 else [1e30] * n
    )
    learner = make_learner(resolve(SHOP, "paper-sparse", **SMALL), len(SHOP.log.items), 0)
    with pytest.raises(DivergedError, match="in epoch 2"):
        loop.train(learner, SHOP)
    assert torch.equal(bits(learner), first)


@pytest.mark.parametrize(
    "values",
    [
        {"windows": True, "average": 3, "schedule": "linear", "warmup": 0.2},
        {"lazy_adam": True, "loss": "sampled-softmax", "negatives": 4},
        {"muon": 5.0, "init": "transitions"},
        *({"model": model} for model in ("reference", "caser", "gru", "gru4rec")),
    ],
    ids=lambda values: "-".join(map(str, values.values())),
)
def test_ctrl_c_then_resume_ends_on_the_same_bits(tmp_path, monkeypatch, values):
    def press(event):
        if isinstance(event, Steps) and (event.epoch, event.done) == (2, 1):
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(loop, "_PIECE_SECONDS", 0)
    usual = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a background job starts with it ignored
    try:
        with pytest.raises(KeyboardInterrupt):
            run(callbacks=[press], checkpoint=Checkpoint(tmp_path / "run", False), **values)
    finally:
        assert signal.signal(signal.SIGINT, usual) is signal.default_int_handler
    events = []
    resumed, outcome = run(callbacks=[events.append], checkpoint=Checkpoint(tmp_path / "run", True), **values)
    whole, expected = run(**values)
    assert len(events[0].earlier) == 1
    assert events[1].done == (1 if "model" in values else 2)
    assert torch.equal(bits(resumed), bits(whole))
    assert outcome.to_dict()["loss"] == expected.to_dict()["loss"]


def test_a_checkpoint_of_other_data_or_a_cut_off_one_is_refused(tmp_path):
    path = tmp_path / "run"
    run(checkpoint=Checkpoint(path, False))
    with pytest.raises(InputError, match="other data"):
        run(leave_one_out(shop_log(81)), checkpoint=Checkpoint(path, True))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="cut off"):
        run(checkpoint=Checkpoint(path, True))


@pytest.mark.parametrize(
    "values", [{}, {"tied_output": False, "ffn_dim": 200, "blocks": 3, "positions": "none"}]
)
def test_the_size_estimate_is_a_close_lower_bound(values):
    settings = Settings(**values)
    actual = bits(make_learner(settings, 500, 0)).nbytes
    assert 0.95 * actual < capacity.model_bytes(settings, 500) <= actual
