"""What the real classes returned, on every back end."""

import json
import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from sasrec_fast import InputError, Packed, Recommender
from sasrec_fast.compat import SASRec, import_checkpoint

PMIXER = ["pmixer-2020", "pmixer-2024", "pmixer-2025-post", "pmixer-2025-pre"]
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
TRITON_DEVICE = "cuda" if torch.cuda.is_available() and not INTERPRETED else "cpu"
# The interpreter's run selects its cases by the marker, which is skipped in any other.
BACKENDS = ["torch", "cpu", pytest.param("triton", marks=[pytest.mark.triton] * (TRITON_DEVICE == "cpu"))]
EPS = np.finfo(np.float32).eps


@pytest.fixture(params=BACKENDS)
def backend(request):
    if request.param == "triton" and TRITON_DEVICE == "cpu" and not INTERPRETED:
        pytest.skip("needs a GPU, or TRITON_INTERPRET=1")
    return request.param


def placed(module, backend):
    return module.to(TRITON_DEVICE if backend == "triton" else "cpu")


def assert_to_rounding(found, golden, exact, name):
    """As close to float64 as 4 times the real class came, plus one unit of rounding."""
    rounding, error = (np.abs(values - exact).max() / np.abs(exact).max() for values in (golden, found))
    assert rounding < 100 * EPS, f"{name} is another function"
    assert error <= 4 * rounding + EPS, name


def load(golden, backend):
    meta = json.loads(str(golden["meta"]))
    args = SimpleNamespace(**meta["args"])
    model = SASRec(8, meta["item_num"], args, generation=meta["generation"], backend=backend)
    weights = {key[7:]: torch.from_numpy(golden[key]) for key in golden.files if key.startswith("weight/")}
    assert list(model.state_dict()) == list(weights)
    model.load_state_dict(weights)
    return placed(model, backend)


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


@pytest.mark.slow
@pytest.mark.parametrize("source", PMIXER)
def test_outputs_and_gradients_are_the_originals(source, backend, real_file):
    golden = np.load(real_file(f"golden/{source}.npz"))
    exact = results(load(golden, "torch").double(), golden)
    found = results(load(golden, backend), golden)
    for name, value in exact.items():
        assert_to_rounding(found[name], golden[name], value, name)


def imported_scores(network, histories, items):
    packed = Packed.from_histories(histories, network.config)
    return (network.user_vectors(packed) @ network.item_vectors()[items].T).detach().cpu().numpy()


@pytest.mark.parametrize("source", [*PMIXER, "recbole", "rectools"])
def test_an_imported_model_scores_as_its_source(source, backend, real_file):
    golden = np.load(real_file(f"golden/{source}.npz"))
    if source in PMIXER:
        checkpoint = {key[7:]: golden[key] for key in golden.files if key.startswith("weight/")}
        heads = json.loads(str(golden["meta"]))["args"]["num_heads"]
        histories = [row[row > 0].tolist() for row in golden["log_seqs"]]
        items, expected = golden["item_indices"], golden["predict"]
    else:
        checkpoint, heads = real_file(f"golden/{source}.pt"), 2
        rows = zip(golden["histories"], golden["lengths"], strict=True)
        histories = [row[:length].tolist() for row, length in rows]
        items, expected = slice(1, None), golden["scores"][:, 1:]
    found, exact = (
        import_checkpoint(checkpoint, source, heads, backend=b).network for b in (backend, "torch")
    )
    scores = [
        imported_scores(network, histories, items) for network in (placed(found, backend), exact.double())
    ]
    assert_to_rounding(scores[0], expected, scores[1], "scores")


def test_the_published_checkpoint_has_its_figures(real_file, tmp_path):
    import_checkpoint(real_file("golden/pmixer-2024-ml-1m.pth"), "pmixer-2024", heads=1).save(tmp_path / "m")
    result = Recommender.load(tmp_path / "m").evaluate(real_file("data/ml-1m.txt.gz"), protocols=["full"])
    assert [round(result.metric("full", name), 4) for name in ("hr@10", "ndcg@10")] == [0.2460, 0.1321]


@pytest.mark.parametrize(("year", "other"), [(2020, 2024), (2024, 2020)])
def test_the_published_checkpoints_are_told_apart(year, other, real_file):
    file = real_file(f"golden/pmixer-{year}-ml-1m.pth")
    assert import_checkpoint(file, f"pmixer-{year}", heads=1).settings.max_len == 200
    with pytest.raises(InputError, match=f"as in pmixer-{year}"):
        import_checkpoint(file, f"pmixer-{other}", heads=1)
