"""What the conformance suite does not reach: the command line, bad indices, half precision."""

import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from sasrec_fast import Objective, Recommender, SASRecConfig
from sasrec_fast.cli import main
from sasrec_fast.data.generated import Shape, generate, write_csv
from sasrec_fast.ops.backend import Backend
from sasrec_fast.ops.definition.counters import Dropout
from sasrec_fast.ops.definition.layers import Sequences
from sasrec_fast.ops.step import StepSettings
from sasrec_fast.ops.triton.backend import TritonBackend
from sasrec_fast.ops.triton.probes import TOLERANCES, StepVariant, worst_error
from sasrec_fast.ops.triton.samples import Samples
from sasrec_fast.spec.config import AdamSettings

pytestmark = pytest.mark.usefixtures("interpreter")

CPU = torch.device("cpu")


def test_the_command_line_trains_as_on_the_torch_back_end(tmp_path):
    write_csv(generate(Shape(5, 20, 35, shortest=5, longest=9)), tmp_path / "log.csv")

    def train(backend):
        flags = "--preset paper-dense --dim 10 --max-len 6 --batch-size 4 --epochs 2 --eval-every 2"
        paths = [str(tmp_path / "log.csv"), "--out", str(tmp_path / backend)]
        result = CliRunner().invoke(main, ["train", *paths, "--json", "--backend", backend, *flags.split()])
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    found, expected = train("triton"), train("torch")
    assert found["backend"] == "triton" and len(found["loss"]) == 2
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert found["test"]["full"] == pytest.approx(expected["test"]["full"])


@pytest.mark.parametrize(
    ("precision", "dim", "changes", "objective"),
    [
        ("bf16", 50, {}, Objective()),
        ("fp16", 10, {"padding": "zeroed", "wiring": "pre"}, Objective("bpr", 3, sharing="sequence")),
        ("tf32", 70, {"wiring": "post", "blocks": 1, "attention_span": 4}, Objective("softmax")),
        ("fp32", 10, {"padding": "constant", "scores": "cosine"}, Objective("sampled-softmax", 9)),
    ],
)
@pytest.mark.slow
def test_rounding_stays_well_inside_the_first_use_check(precision, dim, changes, objective):
    """Or it would raise false alarms on hardware."""
    settings = StepSettings(objective=objective, adam=AdamSettings(lazy=dim == 10), precision=precision)
    variant = StepVariant.of(SASRecConfig(1, dim, **changes), settings, CPU)
    found = variant.results(TritonBackend(), False, (3, 12), 30)
    assert 0 < worst_error(found, variant.results(Backend(), True, (3, 12), 30)) < TOLERANCES[precision] / 2


def test_padding_columns_stay_zero():
    config = SASRecConfig(20, 10, 2, 1, 6, ffn_dim=7, activation="gelu", embedding_norm=True)
    samples = Samples(torch.float32, torch.float32, 10, 1, (6, 3), 20)
    settings, plan = StepSettings(objective=Objective(), adam=AdamSettings()), samples.plan(1)
    stepper = TritonBackend().stepper(samples.weights(config), config, settings, plan.windows.values)
    stepper.run(plan)
    state = stepper.adam.state
    assert not state.d_dense.any() and not state.d_tables.any()
    assert not state.dense.index_fill(0, stepper.adam.slots, 0).any()


@pytest.mark.parametrize("offsets", [[0, 99], [-5, 3, 2], [4, 1, 2**31 - 1], [0]])
def test_attention_stays_in_bounds_whatever_the_offsets(offsets):
    """Under torch.compile nothing checks them first. The interpreter raises on a stray access."""
    q = torch.ones(6, 1, 4, requires_grad=True)
    sequences = Sequences(torch.tensor(offsets, dtype=torch.int32), 6, None)
    out = TritonBackend().causal_attention(q, q, q, sequences, Dropout(0.0, 0, None, torch.arange(6)))
    assert torch.equal(out, q)
    out.sum().backward()


def test_ids_out_of_range_score_zero():
    hidden, table = torch.ones(2, 4, requires_grad=True), torch.ones(3, 4, requires_grad=True)
    scores = TritonBackend().sampled_scores(hidden, table, torch.tensor([[-1, 2], [3, 0]], dtype=torch.int32))
    scores.sum().backward()
    assert scores.tolist() == [[0, 4], [0, 4]] and table.grad[:, 0].tolist() == [1, 0, 1]


def test_features_types_and_times_train_as_on_the_torch_back_end(monkeypatch):
    monkeypatch.setattr("sasrec_fast.training.cold._PROBES", 2)
    monkeypatch.setattr("sasrec_fast.training.cold._LONGEST_PROBE", 1)
    random = np.random.default_rng(0)
    events = {
        "user": np.arange(30) // 6,
        "item": random.integers(12, size=30),
        "time": 1_700_000_000 + np.cumsum(4 ** random.integers(8, size=30)),
        "event": ["view", "cart", "buy"] * 10,
    }
    titles = {str(item): f"{('tea', 'jam', 'soap')[item % 3]} no{item}" for item in range(14)}

    def train(backend):
        sizes = {"dim": 10, "blocks": 1, "max_len": 4, "batch_size": 4, "epochs": 2, "eval_every": 0}
        model = Recommender("paper-dense", **sizes, features="auto", times=True, backend=backend)
        return model.fit(events, items=titles, target_event="buy")

    found, expected = train("triton"), train("torch")
    assert found.report["backend"] == "triton" and len(found.settings.columns()) == 3
    assert len(found.items) == 14 and len(found.report["loss"]) == 2
    assert found.report["loss"] == pytest.approx(expected.report["loss"], rel=1e-5)
    request = {"history": ["1", "13"], "events": ["cart", "view"], "times": [1_700_000_000, 1_700_000_060]}
    assert dict(found.recommend(**request)) == pytest.approx(dict(expected.recommend(**request)), abs=1e-4)
