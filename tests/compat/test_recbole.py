"""The adapter against the real RecBole."""

import numpy as np
import pytest
import torch

pytest.importorskip("recbole", reason="RecBole is not installed: see docs/development.md")

from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.model.sequential_recommender import SASRec as Theirs

from sasrec_fast.compat.recbole import SASRec, run_recbole
from sasrec_fast.ops.backend import FallbackWarning


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """For users who walk through 60 items."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["recbole"])
    rows = (f"{user}\t{(user + step) % 60}\t{step}\n" for user in range(180) for step in range(4 + user % 9))
    (tmp_path / "walks").mkdir()
    (tmp_path / "walks/walks.inter").write_text(
        "user_id:token\titem_id:token\ttimestamp:float\n" + "".join(rows)
    )
    data = {"data_path": str(tmp_path), "load_col": {"inter": ["user_id", "item_id", "timestamp"]}}
    sizes = {"MAX_ITEM_LIST_LENGTH": 8, "hidden_size": 16, "inner_size": 24, "train_batch_size": 128}
    return data | sizes | {"train_neg_sample_args": None, "use_gpu": False, "show_progress": False}


def both(settings, model=SASRec):
    config = Config(model=model, dataset="walks", config_dict=settings | {"initializer_range": 0.3})
    train = data_preparation(config, create_dataset(config))[0]
    torch.manual_seed(0)
    theirs, ours = Theirs(config, train.dataset), SASRec(config, train.dataset)
    for parameter in theirs.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    ours.load_state_dict(theirs.state_dict())
    return ours.eval(), theirs.eval(), next(iter(train))


BPR = {"loss_type": "BPR", "train_neg_sample_args": {"distribution": "uniform", "sample_num": 1}}


@pytest.mark.parametrize("changes", [{}, {"n_layers": 1}, {"n_layers": 3, "hidden_act": "relu"}, BPR])
def test_scores_and_gradients_are_recboles(settings, changes, monkeypatch):
    ours, theirs, batch = both(settings | changes)
    monkeypatch.setattr(type(ours), "get_attention_mask", None)  # which RecBole's own layers would call
    torch.testing.assert_close(ours.full_sort_predict(batch), theirs.full_sort_predict(batch))
    for model in (ours, theirs):
        model.calculate_loss(batch).backward()
    torch.testing.assert_close(*({n: p.grad for n, p in m.named_parameters()} for m in (ours, theirs)))


def test_dropout_has_recboles_effect(settings):
    *models, batch = both(settings)
    ours, theirs = ([model.train().calculate_loss(batch).item() for _ in range(40)] for model in models)
    assert abs(np.mean(ours) - np.mean(theirs)) < 4 * np.std(theirs) * (2 / 40) ** 0.5 and np.std(ours) > 0


def test_what_the_kernels_lack_runs_on_recboles_layers(settings):
    with pytest.warns(FallbackWarning, match="swish"):
        ours, theirs, batch = both(settings | {"hidden_act": "swish"})
    assert torch.equal(ours.full_sort_predict(batch), theirs.full_sort_predict(batch))
    ours, theirs, batch = both(settings)
    batch[ours.ITEM_SEQ][:, 1] = 0
    assert torch.equal(ours.full_sort_predict(batch), theirs.full_sort_predict(batch))


def test_the_whole_pipeline_learns(settings, monkeypatch):
    calls, fused = [], SASRec._last_block
    monkeypatch.setattr(SASRec, "_last_block", lambda *given: calls.append(1) or fused(*given))
    settings |= {"epochs": 8, "eval_step": 8, "learning_rate": 0.02}
    found = run_recbole(model="SASRec", dataset="walks", config_dict=settings, saved=False)
    assert found["test_result"]["hit@10"] > 0.8 and len(calls) > 50  # chance is 1/6
