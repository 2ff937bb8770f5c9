import json
import os
import signal
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner

from sasrec_fast import Recommender
from sasrec_fast.cli import main
from sasrec_fast.data import shop_log, write_csv
from sasrec_fast.ops.choice import load
from sasrec_fast.training import selfcheck

QUICK = ["--dim", 16, "--blocks", 1, "--max-len", 8, "--batch-size", 64, "--lr", 0.02]
PROGRAM = [sys.executable, "-m", "sasrec_fast"]


def call(*words, status=0):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def answer(*words):
    return json.loads(call(*words, "--json").stdout)


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    path = tmp_path_factory.mktemp("log") / "events.csv"
    write_csv(shop_log(200), path)
    return path


@pytest.fixture(scope="module")
def trained(log):
    (log.parent / "titles.csv").write_text("item,title\ntent,[bold]Tent\x1b[2J\ndesk,=HYPERLINK(1)\n")
    out = log.parent / "model"
    return out, call(
        "train", log, "--out", out, *QUICK, "--epochs", 8, "--items", log.parent / "titles.csv", "--json"
    )


@pytest.fixture(scope="module")
def model(trained):
    return trained[0]


def test_train_reports_and_evaluate_agrees(trained, log):
    model, result = trained
    report = json.loads(result.stdout)
    assert report["epochs"] == len(report["loss"]) == 8 >= report["best_epoch"]
    assert report["test"]["full"]["ndcg@10"] > report["popularity"]["full"]["ndcg@10"]
    assert "preset auto: dim=16" in result.stderr and "epoch 8/8" in result.stderr
    assert answer("evaluate", model, log) == report["test"]
    assert answer("evaluate", model, log, "--on", "validation") == report["validation"]


def test_every_figure_carries_its_protocol(model, log):
    for flag, word in (("--exclude-seen", "removed"), ("--keep-seen", "kept")):
        header, full, sampled = call(
            "evaluate", model, log, flag, "-k", 3, "--negatives", 20
        ).stdout.splitlines()
        assert "HR@3" in header and "MRR@10" in header
        assert "full catalogue" in full and "20 sampled" in sampled and word in full and word in sampled


def test_no_options_at_all(tmp_path):
    write_csv(shop_log(12), tmp_path / "events.csv")
    assert (
        "chosen on validation" in call("train", tmp_path / "events.csv", "--out", tmp_path / "model").stdout
    )


def test_settings_come_from_flags_then_set_then_config(model, log, tmp_path):
    words = [
        "--config",
        model / "model.json",
        "--set",
        "epochs=1",
        "--set",
        "tied-output=false",
        "--set",
        "seed=3",
    ]
    report = answer("train", log, "--out", tmp_path, *words, "--seed", 4, "--eval-every", 0)
    assert {"dim": 16, "epochs": 1, "tied_output": False, "seed": 4}.items() <= report["settings"].items()
    assert report["validation"] is report["test"] is None


def test_from_may_replace_the_model_that_it_continues(model, log, tmp_path):
    Recommender.load(model).save(tmp_path / "model")
    (tmp_path / "more.csv").write_text(log.read_text() + "customer-1,hoverboard,999999\n")
    words = ["--from", tmp_path / "model", "--out", tmp_path / "model", "--epochs", 1, "--refit"]
    assert "1 new items" in call("train", tmp_path / "more.csv", *words).stderr
    assert answer("similar", tmp_path / "model", "hoverboard")["items"]


def test_ones_own_split_is_used_unchanged_and_the_lists_are_saved(tmp_path):
    for name, rows in {"train": "u,a u,b u,c v,b v,c v,d", "valid": "u,d v,a", "test": "u,e"}.items():
        (tmp_path / f"{name}.csv").write_text("\n".join(["user,item", *rows.split()]))
    own = ["--validation-data", tmp_path / "valid.csv", "--test-data", tmp_path / "test.csv"]
    report = answer("train", tmp_path / "train.csv", "--out", tmp_path / "model", "--epochs", 1, *own)
    assert (report["data"]["training_events"], report["validation"]["users"], report["test"]["users"]) == (
        6,
        2,
        1,
    )
    call("recommend", tmp_path / "model", "--data", tmp_path / "train.csv", "--out", tmp_path / "lists.csv")
    header, *rows = (line.split(",") for line in (tmp_path / "lists.csv").read_text().splitlines())
    assert header == ["user", "rank", "item", "score"]
    assert sorted(row[0] + row[2] for row in rows) == ["ud", "ue", "va", "ve"]


def test_recommend_and_similar_print_what_python_gives(model, tmp_path):
    loaded = Recommender.load(model)
    assert answer("recommend", model, "laptop", "mouse") == loaded.recommend(["laptop", "mouse"]).to_dict()
    assert answer("similar", model, "tent", "-k", 3) == loaded.similar("tent", 3).to_dict()
    (tmp_path / "allowed").write_text("\ufefftent\r\n\r\nrake\r\n")
    found = answer(
        "recommend", model, "mouse", "--allow-file", tmp_path / "allowed", "--allow", "capo", "--deny", "rake"
    )
    assert {row["item"] for row in found["items"]} == {"tent", "capo"}
    unknown = call("recommend", model, "hoverboard")
    assert "Popular items" in unknown.stdout and "warning: unknown items" in unknown.stderr


def test_explain(model):
    attended = answer("recommend", model, "laptop", "mouse", "printer", "--explain")["attention"]
    assert {row["item"]: row["steps_back"] for row in attended} == {"laptop": 2, "mouse": 1, "printer": 0}
    assert sum(row["weight"] for row in attended) == pytest.approx(1)
    assert "100.0%" in call("recommend", model, "tent", "--explain").stdout


def test_titles_stay_text(model, tmp_path):
    shown = call(
        "recommend", model, "mouse", "--allow", "tent", "--allow", "desk", "--out", tmp_path / "one.csv"
    ).stdout
    assert "[bold]Tent\\x1b[2J" in shown and "=HYPERLINK(1)" in shown
    assert ",'=HYPERLINK(1)\n" in (tmp_path / "one.csv").read_text()


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("trian", 2, "Did you mean 'train'"),
        ("train LOG --out NEW --dropuot 0.1", 2, "--dropout"),
        ("train LOG --out NEW --set dropuot=0.1", 1, "Did you mean 'dropout'"),
        ("train LOG --out NEW --loss sofmax", 1, "Did you mean 'softmax'"),
        ("train LOG --out NEW --dim 50 --heads 3", 1, "cannot be split among 3 heads"),
        ("train LOG --out NEW --lr nan", 1, "lr must be"),
        ("train LOG --out NEW --config LOG", 1, "is not JSON"),
        ("train LOG --out NEW --config NEW", 1, "No such file"),
        ("train LOG --out NEW --device cuda:99", 1, "no device cuda:99"),
        ("train LOG --out NEW --precision fp16", 1, "cannot train in fp16"),
        ("train LOG --out NEW --negatives 1000000000 --sharing position", 1, "needs at least"),
        ("train LOG --out NEW --from NEW", 1, "no model at"),
        ("train LOG --out LOG", 1, "is a file"),
        ("evaluate LOG MODEL", 1, "is a file"),
        ("evaluate MODEL LOG --split none", 1, "no events are held out"),
        ("recommend MODEL tent -k 0", 2, "-k"),
        ("recommend MODEL tent --data LOG", 2, "takes no ITEMs"),
        ("recommend MODEL --data LOG --out LOG", 1, "the log itself"),
        ("recommend MODEL tent --items LOG --out LOG", 1, "the items file"),
        ("recommend MODEL --data NEW --out INSIDE", 1, "would be read as part of it"),
        ("prepare NEW --out INSIDE", 1, "would be read as part of it"),
        ("train NEW --out INSIDE", 1, "would be read as part of it"),
        ("study quality NEW --out INSIDE", 1, "would be read as part of it"),
        ("recommend MODEL tent --min-rating 4", 2, "need --data"),
        ("recommend MODEL --data LOG --out MODEL", 1, "is a folder"),
        ("similar MODEL yurt", 1, "does not know"),
    ],
)
def test_bad_input_gets_a_message_and_leaves_nothing(model, log, tmp_path, line, status, message):
    places = {"LOG": log, "MODEL": model, "NEW": tmp_path / "new", "INSIDE": tmp_path / "new/a.csv"}
    assert message in call(*(places.get(word, word) for word in line.split()), status=status).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("failure", "status", "message"),
    [
        (lambda: torch.empty(2**60, dtype=torch.uint8), 1, "out of memory"),
        (lambda: bytearray(2**60), 1, "out of memory"),
        (lambda: signal.default_int_handler(signal.SIGINT, None), 130, "interrupted"),
    ],
)
def test_running_out_of_memory_or_patience_ends_cleanly(monkeypatch, failure, status, message):
    monkeypatch.setattr(Recommender, "load", lambda *_, **__: failure())
    assert message in call("recommend", "model", status=status).stderr


def test_a_closed_pipe_ends_quietly(model):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*PROGRAM, "recommend", model, "tent"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.returncode == 141 and b"Error" not in done.stderr


def test_resume_after_a_kill_ends_on_the_same_bits(log, tmp_path):
    words = list(
        map(str, ["train", log, *QUICK, "--epochs", 12, "--threads", torch.get_num_threads(), "--out"])
    )
    # The child kills itself after its third epoch, so that the kill cannot come too late.
    dying = (
        "import os, signal, sasrec_fast.cli as cli, sasrec_fast.cli.progress as p\n"
        "p.ProgressDisplay.end_epoch = lambda _, e: e.epoch == 3 and os.kill(os.getpid(), signal.SIGKILL)\n"
        "cli.main()"
    )
    assert (
        subprocess.run([sys.executable, "-c", dying, *words, tmp_path / "killed"]).returncode
        == -signal.SIGKILL
    )
    assert "resuming after epoch" in call(*words, tmp_path / "killed", "--resume").stderr
    call(*words, tmp_path / "whole")
    assert len({(tmp_path / name / "weights.safetensors").read_bytes() for name in ("killed", "whole")}) == 1


def test_the_demo_beats_popularity():
    shown = call("demo").stdout
    ours, *rules = (float(line.split()[-3]) for line in shown.splitlines() if "full catalogue" in line)
    assert ours > 5 * rules[0] and ours > max(rules) and "generated" in shown
    assert "printer-paper" in shown.split("After laptop, mouse, printer:")[1].splitlines()[2]


def test_doctor_passes_and_can_fail(monkeypatch):
    found = answer("doctor")
    assert found["ok"] and found["backends"]["torch"]["error"] < selfcheck._ALLOWED / 10
    layer_norm = load("torch").layer_norm
    monkeypatch.setattr(load("torch"), "layer_norm", lambda *given: layer_norm(*given) * 1.001)
    assert "FAILED" in call("doctor", status=1).stdout


def test_seeds_and_compare(model, log, tmp_path):
    done = call("train", log, "--out", tmp_path / "rule", "--model", "popularity", "--seeds", 2)
    assert "+/- 0.0000" in done.stdout and "training again with seed 1" in done.stderr
    found = answer("compare", model, tmp_path / "rule", log, "--metric", "hr@5")
    assert found["difference"] == pytest.approx(found["a"]["full"]["hr@5"] - found["b"]["full"]["hr@5"])
    assert found["low"] < found["difference"] < found["high"]
    assert "do not show a difference" in call("compare", model, model, log).stdout
    assert "cut-off" in call("compare", model, model, log, "--metric", "hr", status=1).stderr


def test_evaluate_by_group_and_by_user(model, log, tmp_path):
    found = answer("evaluate", model, log, "--groups", "--per-user", tmp_path / "users.csv")
    assert found["short"]["cases"] + found["long"]["cases"] == found["cases"]
    assert len((tmp_path / "users.csv").read_text().splitlines()) == 1 + found["cases"]
    shown = call("evaluate", model, log, "--groups", "--sampling", "popularity").stdout
    assert "100 by popularity" in shown and "tail" in shown
    assert "another file" in call("evaluate", model, log, "--per-user", log, status=1).stderr
