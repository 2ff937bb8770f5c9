"""The adapter against the real RecTools."""

import numpy as np
import pytest
import torch

pytest.importorskip("rectools", reason="RecTools is not installed: see docs/development.md")

import pandas as pd
from rectools.dataset import Dataset
from rectools.models import SASRecModel as Theirs
from rectools.models import load_model

from sasrec_fast.compat.rectools import SASRecModel
from sasrec_fast.ops.backend import FallbackWarning

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning", "ignore:Ignoring ")
SMALL = {"n_factors": 16, "n_heads": 2, "session_max_len": 8, "epochs": 1, "batch_size": 64}


def walks(weight=1.0):
    """Users who walk through 60 items, each of which has a category."""
    rows = [(user, (user + step) % 60, step) for user in range(180) for step in range(3 + user % 9)]
    events = pd.DataFrame(rows, columns=["user_id", "item_id", "datetime"])
    events["weight"] = np.where(events["item_id"] % 2, weight, 1.0)
    features = pd.DataFrame({"id": range(60), "feature": "kind", "value": np.arange(60) // 10})
    return Dataset.construct(events, item_features_df=features, cat_item_features=["kind"])


def both(dataset, **changes):
    torch.manual_seed(0)
    ours, theirs = (kind(**SMALL | changes).fit(dataset) for kind in (SASRecModel, Theirs))
    for parameter in theirs.torch_model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    ours.torch_model.load_state_dict(theirs.torch_model.state_dict())
    return ours, theirs


@pytest.mark.parametrize(
    ("weight", "changes"),
    [
        (1, {}),
        (3, {"use_key_padding_mask": True}),
        (3, {"loss": "BCE", "pos_encoding_kwargs": {"use_scale_factor": True}}),
        (1, {"loss": "gBCE", "n_negatives": 4}),
        (
            1,
            {"loss": "sampled_softmax", "n_negatives": 4, "similarity_module_kwargs": {"distance": "cosine"}},
        ),
        (1, {"lightning_module_kwargs": {"logits_t": 0.5}}),
    ],
)
def test_scores_and_gradients_are_rectools(weight, changes, monkeypatch):
    models = both(dataset := walks(weight), **changes)
    monkeypatch.setattr(type(models[1].lightning_model), "log", lambda *_, **__: None)
    monkeypatch.setattr(type(models[0].torch_model), "_merge_masks", None)
    batch, found = next(iter(models[0].data_preparator.get_dataloader_train())), []
    assert models[0].torch_model.can_fuse(batch["x"])
    for model in models:
        network = model.torch_model.eval()
        network.zero_grad()
        (loss := model.lightning_model.training_step(batch, 0)).backward()
        found.append([loss, network(batch), {name: each.grad for name, each in network.named_parameters()}])
    torch.testing.assert_close(*found)
    ours, theirs = (model.recommend(np.arange(20), dataset, 5, filter_viewed=True) for model in models)
    pd.testing.assert_frame_equal(ours, theirs, atol=1e-5)


def test_what_the_kernels_lack_runs_on_rectools_layers():
    with pytest.warns(FallbackWarning):
        models = both(dataset := walks(), use_causal_attn=False)
    assert pd.DataFrame.equals(*(model.recommend([1, 2], dataset, 5, True) for model in models))


def test_it_learns_and_is_saved_as_rectools_saves(tmp_path):
    torch.manual_seed(0)
    model = SASRecModel(**SMALL | {"epochs": 15, "lr": 0.02}).fit(dataset := walks())
    model.save(tmp_path / "model")
    users = np.arange(180)
    found = model.recommend(users, dataset, 1, filter_viewed=True)
    assert (found["item_id"] == (users + 3 + users % 9) % 60).mean() > 0.8
    assert load_model(tmp_path / "model").recommend(users, dataset, 1, filter_viewed=True).equals(found)
