"""What the real classes returned, on every back end."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from sasrec_fast.compat import SASRec

PMIXER = ["pmixer-2020", "pmixer-2024", "pmixer-2025-post", "pmixer-2025-pre"]


def load(golden, backend):
    meta = json.loads(str(golden["meta"]))
    args = SimpleNamespace(**meta["args"])
    model = SASRec(8, meta["item_num"], args, generation=meta["generation"], backend=backend)
    weights = {key[7:]: torch.from_numpy(golden[key]) for key in golden.files if key.startswith("weight/")}
    assert list(model.state_dict()) == list(weights)
    model.load_state_dict(weights)
    return model


def results(model, golden):
    seqs, pos, neg = (golden[name] for name in ("log_seqs", "pos_seqs", "neg_seqs"))
    pos_logits, neg_logits = model(None, seqs, pos, neg)
    real = np.nonzero(pos)
    loss = F.softplus(-pos_logits[real]).mean() + F.softplus(neg_logits[real]).mean()
    loss.backward()
    found = {"pos_logits": pos_logits, "neg_logits": neg_logits, "loss": loss}
    found |= {
        "log2feats": model.log2feats(seqs),
        "predict": model.predict(None, seqs, golden["item_indices"]),
    }
    found |= {f"grad/{name}": parameter.grad for name, parameter in model.named_parameters()}
    return {name: value.detach().double().cpu().numpy() for name, value in found.items()}


@pytest.mark.parametrize("backend", ["torch", "cpu"])
@pytest.mark.parametrize("source", PMIXER)
def test_outputs_and_gradients_are_the_originals(source, backend, real_file):
    golden = np.load(real_file(f"golden/{source}.npz"))
    exact = results(load(golden, "torch").double(), golden)
    found = results(load(golden, backend), golden)
    eps = np.finfo(np.float32).eps
    for name, value in exact.items():
        scale = np.abs(value).max()
        rounding = np.abs(golden[name] - value).max() / scale
        assert rounding < 100 * eps, f"{name} is another function"
        assert np.abs(found[name] - value).max() / scale <= 4 * rounding + eps, name
