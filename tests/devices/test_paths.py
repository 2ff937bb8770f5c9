"""Everything that `device="cuda"` can do, with no tensor on the wrong device."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch

from sasrec_fast import Batch, Objective, Recommender, ReferenceSASRec, SASRec, SASRecConfig, compat, ops
from sasrec_fast.compat.onnx import _scorer
from sasrec_fast.data import leave_one_out
from sasrec_fast.ops.definition.adam import Gradients
from sasrec_fast.studies.runs import Job, perform
from sasrec_fast.training.distributed import Collectives, ProcessTeam
from sasrec_fast.training.presets import resolve

pytestmark = [pytest.mark.usefixtures("gpu"), pytest.mark.filterwarnings("error:unknown items")]

EXAMPLES = Path(__file__).parents[2] / "examples"
HISTORY = ["1", "2"]


def titles(items):
    return {item: f"{['red', 'blue', 'green'][int(item) % 3]} thing" for item in items}


def ask_everything(model, log, history=HISTORY, **details):
    known = model.items.tolist()
    assert len(model.recommend(history, 3, deny=known[:1], **details)) == 3
    assert len(model.recommend([], 2, allow=known[:5])) == 2
    assert len(model.rank(history, known[:4], **details)) == len(model.explain(history, known[:4])) == 4
    assert (
        len(model.recommend_batch([{"history": history}, {"history": history[:1], "allow": known[:9]}])) == 2
    )
    assert len(list(model.recommend_all(log, 2, allow=known[:50]))) == len(log.users)
    assert model.user_vectors([history]).shape[1] == model.item_vectors().shape[1]


def test_the_default_recipe_with_signals_features_and_a_refit(log, tmp_path, quick):
    settings = quick | {"batch_size": 100, "epochs": 1, "device": "cuda", "precision": "fp32"}
    model = Recommender(**settings).fit(log, items=titles([*log.items, "21"]), out=tmp_path / "model")
    assert model.learner.network.device.type == "cuda" and model.learner.signals.mixer.hidden.numel()
    assert model.add_items(titles(["22"])) == ["22"]
    ask_everything(model, log)
    assert len(model.similar("1", 3, allow=log.items.tolist())) == 3
    assert len(model.similar("1", 1, together=True)) == 1
    assert model.attention(HISTORY).weights.shape == (1, 1, 2, 2)
    assert _scorer(model, True).network.device.type == "cpu"
    model.export_vectors(tmp_path / "vectors", log)

    on_gpu, on_cpu = (Recommender.load(tmp_path / "model", device=device) for device in ("auto", "cpu"))
    assert on_gpu.network.device.type == "cuda"
    assert on_gpu.recommend(HISTORY).items == on_cpu.recommend(HISTORY).items
    assert on_gpu.compare(on_cpu, log, protocol="sampled", sampling="popularity").difference == pytest.approx(
        0
    )
    for old, device in ((on_cpu, "cuda"), (on_gpu, "cpu")):
        more = Recommender(device=device, epochs=1, refit=False)
        assert (
            more.fit(
                pa.table({"user": [1, 1, 1, 1], "item": [3, 1, 2, 15]}), start_from=old
            ).learner.device.type
            == device
        )


def test_times_and_event_types(quick):
    rows = [
        {
            "user": user,
            "item": (user + step) % 9,
            "time": 1_700_000_000 + (user + step) * 86_400,
            "event": kind,
        }
        for user in range(40)
        for step, kind in enumerate(["view", "cart", "view", "purchase"])
    ]
    settings = quick | {"device": "cuda", "times": True, "refit": False, "epochs": 1}
    model = Recommender(**settings).fit(table := pa.Table.from_pylist(rows), target_event="purchase")
    assert len(model.recommend([1, 2], 3, times=[1, 9], events=["view", "cart"])) == 3
    assert model.evaluate(table).metric("full", "hr@10") > 0


@pytest.mark.parametrize(
    "changes",
    [
        {"preset": "best-dense", "negatives": 4, "lazy_adam": True, "average": 2, "precision": "bf16"},
        {
            "loss": "gbce",
            "negatives": 3,
            "sampling": "in-batch",
            "padding": "zeroed",
            "positions": "sinusoidal",
        },
        {"loss": "softmax", "tied_output": False, "positions": "rotary", "backend": "torch"},
        {"model": "reference", "loss": "sampled-softmax", "negatives": 9, "sharing": "batch"},
        {"model": "gru", "loss": "softmax"},
        {"model": "caser", "batch_size": 200},
        {"model": "gru4rec", "batch_size": 200, "negatives": 8},
        {"model": "gru4rec", "batch_size": 200, "loss": "sampled-softmax", "negatives": 8},
        {"model": "caser", "batch_size": 200, "loss": "sampled-softmax", "negatives": 8},
        {"attention_span": 2},
        {"model": "transitions"},
    ],
    ids=lambda changes: str(next(iter(changes.values()))),
)
@pytest.mark.filterwarnings("ignore:.* ignores ")
def test_other_recipes_and_the_rivals(log, quick, changes, tmp_path, monkeypatch):
    monkeypatch.setattr("sasrec_fast.training.mixing.Mixing.baselines", lambda *_: {})
    model = Recommender(**{"preset": "paper-sparse", "device": "cuda"} | quick | changes)
    model.fit(log, out=tmp_path / "model")
    assert model.learner.item_vectors().is_cuda
    ask_everything(model, log)


def test_tuned_pytorch(log, quick):
    split = leave_one_out(log)
    settings = resolve(split, "paper-sparse", model="reference", device="cuda", **quick)
    assert perform(Job("", settings, tuned=True), split, True, lambda event: None).facts["status"] == "done"


class Twin(Collectives):
    """Stands for a peer that says whatever this process says."""

    rank, size = 0, 2

    def __init__(self):
        pass

    def gather(self, message):
        assert message.is_cuda
        return torch.stack([message, message])

    def total(self):
        return self._term.mul_(2)


def test_a_team_exchanges_on_the_gpu():
    team, ones = ProcessTeam(Twin(), torch.device("cuda")), torch.ones(2, 3, device="cuda")
    found = team.add_up(Gradients(1.0, ones[0], torch.tensor([1, 4], dtype=torch.int32, device="cuda"), ones))
    assert (found.loss, found.rows.tolist(), float(found.values.sum())) == (2, [1, 4], 12)
    assert team.join(np.arange(2.0)).tolist() == [0, 1, 0, 1]


def test_a_block_of_ones_own(log, quick):
    block = runpy.run_path(str(EXAMPLES / "hstu.py"))["HstuBlock"]
    model = Recommender("paper-sparse", **quick, block=block, device="cuda").fit(log)
    assert len(model.recommend(HISTORY, 3)) == 3


@pytest.mark.parametrize("kind", [SASRec, ReferenceSASRec])
def test_the_network_takes_lists_and_tensors_from_anywhere(kind):
    config = SASRecConfig(9, dim=8, max_len=4)
    network, ids = kind(config).cuda(), [[0, 4, 9], [7, 2, 5]]
    for inputs in (ids, torch.tensor(ids), torch.tensor(ids, device="cuda")):
        assert (network.user_vectors(inputs) @ network.item_vectors().T).is_cuda
        if kind is SASRec:
            network.loss(Batch.from_padded(inputs, ids, ids, config)).backward()
            assert network.loss(Batch.from_padded(inputs, inputs, None, config), Objective("softmax")).is_cuda


def test_the_public_ops_take_indices_from_the_cpu():
    x = torch.randn(5, 1, 8, device="cuda")
    assert ops.causal_attention(x, x, x, torch.tensor([0, 2, 5]), dropout=0.1).is_cuda
    assert ops.sampled_scores(x[:, 0], x[:, 0], torch.ones(5, 2, dtype=torch.int64)).is_cuda


@pytest.mark.parametrize("hooked", [False, True])
def test_the_drop_in_class(hooked):
    sizes = {"hidden_units": 8, "num_heads": 1, "num_blocks": 1, "maxlen": 4, "dropout_rate": 0.1}
    args = SimpleNamespace(device="cuda", **sizes)
    model, train = compat.SASRec(2, 9, args).to(args.device), {1: [1, 2, 3], 2: [4, 5]}
    if hooked:
        model.item_emb.register_forward_hook(lambda *_: None)
    batch = compat.WarpSampler(train, 2, 9, 2, 4).next_batch()
    for given in (batch, [torch.as_tensor(part, device="cuda") for part in batch]):
        positive, negative = model(*given)
        (negative - positive)[np.where(batch[2] != 0)].sum().backward()
        assert model.log2feats(given[1]).is_cuda and model.eval().predict(None, given[1], [1, 2]).is_cuda
    assert compat.evaluate(model, [train, {}, {1: [6]}, 2, 9], args)[1] >= 0
