import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import sasrec_fast
from sasrec_fast import Recommender, SASRec, SASRecConfig
from sasrec_fast.cli import main
from sasrec_fast.compat.sources import SOURCES
from sasrec_fast.data import read_log

ITEMS, MAX_LEN = 60, 6
# Between them, every kind of padding, wiring, position and score.
FORMS = {
    "masked": {**SOURCES["recbole"].form, "tied_output": False, "scores": "cosine", "attention_span": 4},
    "constant": {"padding": "constant", "wiring": "pre", "positions": "rotary"},
    "zeroed": {**SOURCES["rectools"].form, "positions": "sinusoidal"},
}


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved_model(**form):
    torch.manual_seed(0)
    network = SASRec(SASRecConfig(ITEMS, 8, 2, 1, MAX_LEN, **form))
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    model = Recommender.from_network(network, [f"0{n}é" for n in range(ITEMS)], np.arange(ITEMS) * 7 % ITEMS)
    model.save("model")
    return model


def export(flags):
    return CliRunner().invoke(main, f"export model {flags}".split())


@pytest.mark.parametrize(("form", "flag"), [("masked", ""), ("constant", ""), ("zeroed", "--keep-seen")])
def test_onnxruntime_gives_the_same_top_10_at_any_size(form, flag, caplog):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = saved_model(**FORMS[form])
    done = export(f"--onnx out/model.onnx --json {flag}")
    assert json.loads(done.stdout) == {"onnx": "out/model.onnx", "ids": "out/model.ids.json"}
    assert not [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert str(Path(sasrec_fast.__file__).parent).encode() not in Path("out/model.onnx").read_bytes()
    ids = json.loads(Path("out/model.ids.json").read_text())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession("out/model.onnx", options, providers=["CPUExecutionProvider"])
    assert session.get_modelmeta().custom_metadata_map["version"] == "1"

    random = np.random.default_rng(0)
    for batch, length in [(1, 0), (1, 1), (2, 3), (7, MAX_LEN), (1, MAX_LEN + 1), (33, 4 * MAX_LEN)]:
        histories = random.integers(1, ITEMS + 1, (batch, length))
        histories[1:] *= np.arange(length) >= random.integers(0, length + 1, (batch - 1, 1))
        for history, scores in zip(histories, session.run(None, {"histories": histories})[0], strict=True):
            expected = model.recommend([ids[n] for n in history if n], exclude_seen=not flag)
            best = np.argsort(-scores, kind="stable")[:10]
            assert [ids[n] for n in best] == expected.items and scores[0] == -np.inf
            assert scores[best].tolist() == pytest.approx([score for _, score in expected], abs=1e-5)


def write_log():
    random = np.random.default_rng(0)
    rows = (f"u{user},0{item}é\n" for user in range(9) for item in random.integers(ITEMS, size=user + 1))
    Path("log.csv").write_text("user,item\n" + "".join(rows), encoding="utf-8")


@pytest.mark.parametrize("scores", ["dot", "cosine"])
def test_the_faiss_example_recommends_as_the_model_does(scores, capsys):
    pytest.importorskip("faiss")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "faiss_index.py"))
    model = saved_model(scores=scores)
    write_log()
    assert export("--vectors vectors --data log.csv").exit_code == 0
    (item_ids, item_vectors), (user_ids, user_vectors) = (
        example["read"]("vectors", x) for x in ("item", "user")
    )
    log = read_log("log.csv")
    for approximate in (False, True):
        index = example["build_index"](item_vectors, approximate)
        for user, rows in zip(log.users, log.histories, strict=True):
            history = log.items.texts(rows)
            found = example["search"](index, item_ids, user_vectors[user_ids.index(user)], seen=set(history))
            assert [item for item, _ in found] == model.recommend(history).items
    example["main"]("vectors", user)
    assert (
        repr(model.recommend(history, exclude_seen=False)[0].item) in capsys.readouterr().out.split("\n")[0]
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "say what to write"),
        ("--onnx m.onnx --data log.csv", "needs --vectors"),
        ("--vectors v --keep-seen", "need --onnx"),
        ("--onnx model", "is a folder"),
        ("--onnx model/model.json", "part of the model"),
        ("--vectors v --data absent.csv", "absent.csv"),
    ],
)
def test_bad_requests_write_nothing(flags, message):
    saved_model()
    done = export(flags)
    assert done.exit_code in (1, 2) and message in done.stderr
    assert [file.name for file in Path().iterdir()] == ["model"] and Recommender.load("model")


def test_the_size_limit_counts_the_popularity_vector(monkeypatch):
    size = sum(tensor.nbytes for tensor in saved_model().network.state_dict().values()) + 4 * (ITEMS + 1)
    monkeypatch.setattr("sasrec_fast.compat.onnx._LARGEST_BYTES", size - 1)
    assert "an ONNX file holds" in export("--onnx m.onnx").stderr and not Path("m.onnx").exists()


def test_a_baseline_is_pointed_to_vectors():
    write_log()
    Recommender(model="popularity", eval_every=0).fit("log.csv", out="model")
    assert "use --vectors" in export("--onnx m.onnx").stderr


def test_a_missing_library_names_its_extra(monkeypatch):
    saved_model()
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert 'pip install -e ".[onnx]"' in export("--onnx m.onnx").stderr
