"""A user's own block or loss, through the trainer."""

import pickle
import signal
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from sasrec_fast import InputError, Recommender
from sasrec_fast.compat import export_onnx
from sasrec_fast.ops import sampled_scores
from sasrec_fast.recommender import roll_back
from sasrec_fast.training import loop
from sasrec_fast.training.events import Steps


class RunningSum(nn.Module):
    def __init__(self, config, width=None):
        super().__init__()
        self.mix, self.dropout = nn.Linear(config.dim, width or config.dim), nn.Dropout(config.dropout)
        self.gate, self.frozen = nn.Parameter(torch.tensor(0.1)), nn.Parameter(torch.ones(()), False)

    def forward(self, x, packed):
        mixed = self.dropout(self.mix(packed.unpad(packed.pad(x).cumsum(1))))
        return mixed if mixed.shape != x.shape else x * self.frozen + self.gate * mixed


def bce(states, table, targets, negatives):
    scores = sampled_scores(states, table, torch.cat([targets[:, None], negatives], 1))
    return F.softplus(-scores[:, 0]) + (F.softplus(scores[:, 1:]) * (negatives != 0)).sum(1)


@pytest.fixture(scope="module")
def own(shop, quick, tmp_path_factory):
    out = tmp_path_factory.mktemp("own") / "model"
    return Recommender(**quick, block=RunningSum, refit=True, refit_share=0.2).fit(shop, out=out), out


def test_an_own_block_learns_and_is_what_recommends(own, histories):
    model, history = own[0], next(iter(histories.values()))
    assert model.report["test"]["full"]["ndcg@10"] > 1.5 * model.report["popularity"]["full"]["ndcg@10"]
    block = model.learner.network.own_blocks[0]
    assert abs(block.gate - 0.1) > 1e-3 and block.frozen == 1
    state = model.learner.network([model.items.rows(history[-8:])])[0, -1].detach().numpy()
    scores = [score for _, score in model.recommend(history, 3, exclude_seen=False)]
    assert scores == pytest.approx(np.sort(model.item_vectors() @ state)[::-1][:3], rel=1e-4)
    assert not model.user_vectors([[]]).any()


def test_loading_needs_the_block_again(own, model, shop, tmp_path):
    trained, out = own
    with pytest.raises(InputError, match="block=RunningSum"):
        Recommender.load(out)
    with pytest.raises(InputError, match=r"mix\.bias"):
        Recommender.load(out, block=partial(RunningSum, width=3))
    loaded = Recommender.load(out, block=RunningSum)
    assert loaded.evaluate(shop).to_dict() == trained.report["test"]
    assert pickle.loads(pickle.dumps(loaded)).recommend(["tent"]) == trained.recommend(["tent"])
    assert Recommender(epochs=1).fit(shop, start_from=loaded).settings.block == "RunningSum"
    model.save(tmp_path / "plain")
    with pytest.raises(InputError, match="no block of your own"):
        Recommender.load(tmp_path / "plain", block=RunningSum)


def test_a_run_without_the_block_keeps_the_model_that_it_replaces(own, shop, tmp_path):
    own[0].copy().save(out := tmp_path / "model")
    with pytest.warns(UserWarning, match="replaced unchecked"):
        Recommender(model="popularity").fit(shop, out=out)
    assert roll_back(out) == own[0].version == Recommender.load(out, block=RunningSum).version


def test_what_would_skip_the_block_refuses(own, tmp_path):
    with pytest.raises(InputError, match="block of your own"):
        own[0].attention(["tent"])
    pytest.importorskip("onnxscript")
    with pytest.raises(InputError, match="block of your own"):
        export_onnx(own[0], tmp_path / "model.onnx")


def test_a_run_resumes_to_the_same_weights(shop, quick, tmp_path):
    def interrupt(event):
        if isinstance(event, Steps) and event.epoch == 2 and event.done < event.total:
            signal.raise_signal(signal.SIGINT)

    settings = quick | {"block": RunningSum, "loss": bce, "epochs": 3, "batch_size": 16}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "_PIECE_SECONDS", 0)
        Recommender(**settings).fit(shop, out=tmp_path / "model", callbacks=[interrupt])
    with pytest.raises(InputError, match="resume=True"):
        Recommender(**settings).fit(shop, out=tmp_path / "model")
    resumed = Recommender(**settings).fit(shop, out=tmp_path / "model", resume=True)
    assert (resumed.item_vectors() == Recommender(**settings).fit(shop).item_vectors()).all()


@pytest.mark.parametrize(
    "more", [{}, {"sharing": "sequence", "unseen_negatives": False}, {"sharing": "batch", "scores": "cosine"}]
)
def test_an_own_loss_with_a_known_formula_trains_as_ours_does(shop, quick, more, tmp_path):
    settings = quick | {"epochs": 1, "negatives": 5, "lr": 1e-3} | more
    ours, theirs = (Recommender(**settings | {"loss": loss}).fit(shop) for loss in ("bce", bce))
    assert theirs.report["loss"] == pytest.approx(ours.report["loss"], rel=1e-4)
    theirs.save(tmp_path / "model")
    assert Recommender.load(tmp_path / "model").recommend(["tent"]) == theirs.recommend(["tent"])
    with pytest.raises(InputError, match="loss=bce again"):
        Recommender().fit(shop, start_from=tmp_path / "model")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"block": nn.Identity()}, "pass the class"),
        ({"block": 3}, "a class or a function"),
        ({"block": "os.system"}, "loading runs no code"),
        ({"block": partial(RunningSum, width=3)}, "must return states"),
        ({"block": RunningSum, "model": "gru"}, "only a sasrec"),
        ({"block": RunningSum, "padding": "zeroed"}, "no pads"),
        ({"loss": lambda *given: bce(*given).mean()}, "not their mean"),
    ],
)
def test_mistakes_are_named(shop, quick, settings, message):
    with pytest.raises(InputError, match=message):
        Recommender(**quick | settings).fit(shop)
