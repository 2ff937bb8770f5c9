"""One behaviour suite, run on every baseline."""

import math

import numpy as np
import pytest
import torch

from sasrec_fast import Recommender
from sasrec_fast.baselines import LEARNERS
from sasrec_fast.data import Histories, Shape, generate, leave_one_out
from sasrec_fast.errors import InputError
from sasrec_fast.spec.settings import COUNTING_MODELS
from sasrec_fast.training.loop import train
from sasrec_fast.training.models import make_learner
from sasrec_fast.training.presets import resolve

SPLIT = leave_one_out(generate(Shape(users=300, items=120, events=4500, longest=30)))
SMALL = {
    "reference": {"dim": 16, "blocks": 1, "max_len": 16, "batch_size": 32, "lr": 0.01, "epochs": 15},
    "gru": {"dim": 16, "batch_size": 32, "lr": 0.02, "epochs": 12},
    "gru4rec": {"dim": 16, "negatives": 64, "epochs": 4},
    "caser": {"dim": 16, "targets": 1, "dropout": 0.1, "batch_size": 128, "lr": 0.01, "epochs": 8},
    "popularity": {},
}
TRAINED = [model for model in LEARNERS if model not in COUNTING_MODELS]


def learner_for(model, **changes):
    settings = resolve(SPLIT, "paper-dense", **SMALL[model] | {"model": model, "eval_every": 99} | changes)
    return make_learner(settings, len(SPLIT.log.items), len(SPLIT.train))


def steps(learner, count, seed=0):
    torch.manual_seed(seed)
    planned = learner.plan_epoch(np.random.default_rng(seed))
    return learner.run_steps(0, [learner.settings.lr] * min(count, planned), 0)


@pytest.mark.parametrize("model", TRAINED)
def test_beats_popularity(model):
    found, floor = (
        train(learner_for(name), SPLIT).test.metric("full", "ndcg@10") for name in (model, "popularity")
    )
    assert found > 1.3 * floor


@pytest.mark.parametrize("model", ["caser", "gru4rec"])
def test_a_rival_learns_from_sasrecs_loss_and_keeps_it_when_saved(model, tmp_path):
    recipe = SMALL[model] | {"model": model, "loss": "sampled-softmax", "scores": "cosine"}
    fitted = Recommender("paper-dense", **recipe).fit(SPLIT, out=tmp_path / "m")
    found = Recommender.load(tmp_path / "m").evaluate(SPLIT.log)
    assert found.to_dict() == fitted.evaluate(SPLIT.log).to_dict()
    floor = train(learner_for("popularity"), SPLIT).test.metric("full", "ndcg@10")
    assert found.metric("full", "ndcg@10") > 1.3 * floor


def test_popularity_scores_are_training_counts():
    learner = learner_for("popularity")
    learner.begin(SPLIT.train)
    scores = learner.user_vectors(Histories.from_lists([[]])) @ learner.item_vectors().T
    assert scores[0].tolist() == np.bincount(SPLIT.train.items, minlength=121).tolist()


@pytest.mark.parametrize("model", [*TRAINED, "popularity"])
def test_a_history_scores_the_same_alone_and_in_a_batch(model):
    learner, histories = learner_for(model), [[], [5], list(range(1, 100)) * 3, [7, 7, 2]]
    learner.network.eval()
    alone = [learner.user_vectors(Histories.from_lists([history])) for history in histories]
    torch.testing.assert_close(learner.user_vectors(Histories.from_lists(histories)), torch.cat(alone))


@pytest.mark.parametrize("model", TRAINED)
def test_a_resumed_run_ends_on_the_same_bits(model):
    first, second = learner_for(model), learner_for(model, seed=1)
    for learner in (first, second):
        learner.begin(SPLIT.train)
    steps(first, 3)
    second.network.load_state_dict(first.network.state_dict())
    second.load_optimizer_state(first.optimizer_state())
    assert steps(first, 3, seed=1) == steps(second, 3, seed=1)
    torch.testing.assert_close(first.network.state_dict(), second.network.state_dict(), rtol=0, atol=0)
    with pytest.raises(InputError, match="does not fit"):
        second.load_optimizer_state({})


@pytest.mark.parametrize("model", TRAINED)
def test_a_step_that_is_not_finite_changes_nothing(model):
    learner = learner_for(model)
    learner.begin(SPLIT.train)
    next(learner.network.parameters()).detach().fill_(math.nan)
    before = {name: tensor.clone() for name, tensor in learner.network.state_dict().items()}
    losses = steps(learner, 3)
    assert len(losses) == 1 and math.isnan(losses[0])
    torch.testing.assert_close(learner.network.state_dict(), before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("model", TRAINED)
@pytest.mark.parametrize("histories", [[[], [1], [1, 2]], [list(range(1, 121))]], ids=["short", "seen-all"])
def test_awkward_histories_train(model, histories):
    learner = learner_for(model)
    learner.begin(Histories.from_lists(histories))
    losses = steps(learner, 2)
    assert losses and np.isfinite(losses).all()


@pytest.mark.parametrize("model", ["reference", "gru", "caser"])
def test_bf16_is_close_to_fp32(model):
    losses = []
    for precision in ("fp32", "bf16"):
        learner = learner_for(model, precision=precision, dropout=0.0)
        learner.begin(SPLIT.train)
        losses.append(steps(learner, 2))
    assert losses[1] == pytest.approx(losses[0], rel=0.02) and losses[1] != losses[0]


@pytest.mark.parametrize(
    ("model", "change", "message"),
    [
        ("caser", {"loss": "softmax"}, "caser has no softmax loss"),
        ("gru4rec", {"loss": "bce"}, "gru4rec has no bce loss"),
        ("caser", {"targets": 0}, "targets must be at least 1"),
        ("caser", {"negatives": 0}, "negatives must be"),
        ("gru4rec", {"elu": 0.0}, "elu above 0"),
    ],
)
def test_bad_settings_are_refused(model, change, message):
    with pytest.raises(InputError, match=message):
        learner_for(model, **change)


def test_a_setting_that_does_nothing_is_named():
    with pytest.warns(UserWarning, match="caser ignores heads"):
        learner_for("caser", heads=2)


@pytest.mark.parametrize("model", [*TRAINED, "popularity"])
def test_saved_and_loaded_it_recommends_the_same_and_trains_on(model, tmp_path):
    fitted = Recommender("paper-dense", **SMALL[model] | {"model": model, "epochs": 1}).fit(
        SPLIT, out=tmp_path / "m"
    )
    loaded, history = Recommender.load(tmp_path / "m"), ["i3", "i7"]
    assert loaded.recommend(history).to_dict() == fitted.recommend(history).to_dict()
    assert loaded.evaluate(SPLIT.log).to_dict() == fitted.evaluate(SPLIT.log).to_dict()
    if model == "caser":  # its rows for users tie it to one log
        return
    larger = generate(Shape(users=320, items=130, events=4800, longest=30))
    assert len(Recommender().fit(larger, start_from=loaded).recommend(["i130"])) == 10
