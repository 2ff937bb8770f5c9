"""Every study from the command line, on a small generated log, with one cache."""

import csv
import json
import re
from html.parser import HTMLParser

import pytest
from click.testing import CliRunner
from PIL import Image

from sasrec_fast.cli import main
from sasrec_fast.data import shop_log, write_csv

HOSTILE = ("<script>alert(1)</script>", "$\\frac{a$ & $b", "日本語のジャンル", "=1+1")


class Shop:
    def __init__(self, folder):
        log = shop_log(users=150)
        self.data, self.items, self.out = folder / "<b>shop.csv", folder / "items.csv", folder / "out"
        write_csv(log, self.data)
        with self.items.open("w", newline="", encoding="utf-8") as file:
            rows = [(item, f"<img src=x> {item}", HOSTILE[i % 4]) for i, item in enumerate(log.items)]
            csv.writer(file).writerows([("item", "title", "genres"), *rows])

    def call(self, name, *flags):
        small = ["--quick", "--epochs", "4", "--set", "dim=16", "--set", "max_len=10", "--set", "lr=0.01"]
        arguments = ["study", name, self.data, "--out", self.out, *small, *flags]
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)

    def study(self, name, *flags):
        done = self.call(name, "--json", *flags)
        assert done.exit_code == 0, done.output
        summary = json.loads(done.stdout)
        assert summary == json.loads((self.out / f"{name}.json").read_text())
        assert all((self.out / file).stat().st_size for file in summary["files"])
        assert all(Image.open(self.out / file).width >= 700 for file in summary["files"] if ".png" in file)
        page = (self.out / f"{name}.html").read_text(encoding="utf-8")
        assert all(source.startswith("data:image/png;") for source in Page(page).sources)
        assert not {"script", "b", "link"} & Page(page).tags
        assert str(self.out.parent) not in page + done.stdout
        self.progress = done.stderr
        return summary

    def rows(self, name):
        with (self.out / f"{name}.csv").open(encoding="utf-8", newline="") as file:
            return {next(iter(row.values())): row for row in csv.DictReader(file)}


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return Shop(tmp_path_factory.mktemp("studies"))


def test_quality_compares_every_model_and_says_that_it_was_cut_short(shop):
    summary = shop.study("quality")
    for protocol in ("sampled", "full"):
        rows = shop.rows(f"quality-{protocol}")
        assert len(rows) == 6
        ours, popular = (float(rows[model]["NDCG@10"]) for model in ("SASRec", "Popularity"))
        assert float(rows["Popularity"]["against SASRec"]) == pytest.approx(popular - ours, abs=1e-5)
    assert "SASRec: at most 4 epochs instead of" in summary["texts"]["setup"]
    assert "--epochs 4" in summary["command"]
    shop.study("quality")
    assert "training" not in shop.progress


def test_ablation_changes_one_setting_a_row_and_averages_seeds(shop):
    summary = shop.study("ablation", "--seeds", 2, "--grid", "dim=8,16", "--epochs", 1)
    rows = shop.rows("ablation-variants")
    assert len(rows) == 12
    assert all(len(run["changes"].keys() - {"seed"}) <= 1 for run in summary["runs"])
    assert len({row["sampled NDCG@10"] for row in rows.values()}) == 12
    assert all(float(row["seed spread"]) > 0 for row in rows.values())
    assert shop.rows("ablation-width")["16"]["full NDCG@10"] == rows["default"]["full NDCG@10"]


@pytest.mark.filterwarnings("error:Glyph")
def test_attention_keeps_any_name_as_text(shop):
    summary = shop.study("attention", "--items", shop.items)
    assert len(shop.rows("attention-reach")) == 5
    text = Page((shop.out / "attention.html").read_text(encoding="utf-8")).text
    assert all(name in text for name in HOSTILE)
    assert "item-pairs" not in summary["tables"]
    shop.study("attention")
    assert not (shop.out / "attention-categories.png").exists()


def test_speed_multiplies_epochs_by_their_time_and_times_only_once(shop):
    summary = shop.study("speed")
    assert [run["name"] for run in summary["runs"]] == ["SASRec", "Caser", "GRU4Rec+", "GRU, whole sequences"]
    seconds = {name: float(row["s an epoch"]) for name, row in shop.rows("speed-epochs").items()}
    for rival, row in shop.rows("speed-to-quality").items():
        theirs = seconds[rival] * int(row["rival's epochs"])
        for column, model in (("fused", "SASRec"), ("tuned PyTorch", "SASRec, tuned PyTorch")):
            ours = seconds[model] * int(row["SASRec's epochs"])
            assert float(row[column]) == pytest.approx(theirs / ours, rel=1e-4)
        before = int(row["rival's epochs"]) - (4 if rival.startswith("GRU,") else 1)
        least = seconds[rival] * before / float(row["fused s"])
        assert float(row["fused, at least"]) == pytest.approx(least, rel=1e-4)
    assert shop.study("speed")["tables"] == summary["tables"]
    assert "timing" not in shop.progress
    shop.study("speed", "--timing", "skip", "--model", "caser")
    assert [row["s an epoch"] for row in shop.rows("speed-epochs").values()] == ["not timed"] * 2


def test_scaling_goes_on_past_a_case_that_runs_out_of_memory(shop):
    grid = ["--grid", "length=8,1500,3000", "--grid", "max_len=5,10,50,100"]
    summary = shop.study("scaling", *grid, "--model", "reference", "--memory-limit", 0.25)
    rows = shop.rows("scaling-time-by-length")
    padded = [row["SASRec, padded PyTorch"] for row in rows.values()]
    assert float(padded[0]) > 0
    assert padded[1:] == ["out of memory", "skipped"]
    assert "Out of memory: " in summary["findings"][0]
    assert list(shop.rows("scaling-max-len")) == ["5", "10", "50"]


def test_scaling_times_an_attention_span_on_the_length_axis_alone(shop, monkeypatch):
    def measure(cell):
        settings = cell.job.settings
        seconds = settings.max_len * min(settings.max_len, settings.span) / 1e6
        return {"status": "done", "seconds": seconds, "steps": 1, "memory": 1}

    monkeypatch.setattr("sasrec_fast.studies.scaling.measure", measure)
    shop.study("scaling", "--grid", "length=100,200", "--grid", "blocks=1,2", "--model", "span")
    name, exponents = "SASRec, attention span 64", shop.rows("scaling-time-exponents")["length n"]
    assert [float(exponents[model]) for model in ("SASRec", name)] == pytest.approx([2, 1])
    assert name not in shop.rows("scaling-time-by-blocks")["1"]


def test_a_search_resumes_and_its_winner_can_be_trained(shop, tmp_path):
    pytest.importorskip("optuna")
    shop.study("tune", "--trials", 2)
    first = shop.rows("tune-trials")
    summary = shop.study("tune", "--trials", 4)
    assert len(re.findall("training for", shop.progress)) == 2
    assert "leave one out" not in summary["texts"]["data"]
    trials = shop.rows("tune-trials")
    assert first.items() <= trials.items()
    assert "lr" not in trials["1"]  # --set fixed it
    # A quick search passes on nothing that it fitted to its sample, so that is given again here.
    assert not {"batch_size", "epochs", "lazy_adam"} & summary["settings"].keys()
    batch_size = max(trials.values(), key=lambda row: float(row["validation NDCG@10 (full)"]))["batch_size"]
    train = ["train", shop.data, "--config", shop.out / "tune.json", "--out", tmp_path / "model", "--json"]
    train += ["--batch-size", batch_size, "--epochs", 4, "--eval-every", 4, "--signals", "none"]
    train += ["--precision", "fp32"]  # a study's, on any chip
    report = json.loads(CliRunner().invoke(main, list(map(str, train)), catch_exceptions=False).stdout)
    best = max(float(row["validation NDCG@10 (full)"]) for row in trials.values())
    assert report["validation"]["full"]["ndcg@10"] == pytest.approx(best, abs=1e-5)
    assert f"{report['test']['full']['ndcg@10']:.4f}" == summary["tables"]["best"]["rows"][1][3]


def test_a_trial_changes_what_train_would_along_with_its_setting(shop):
    pytest.importorskip("optuna")
    summary = shop.study("tune", "--grid", "scores=dot", "--trials", 2, "--epochs", 1)
    assert [run["changes"] for run in summary["runs"]] == [{}, {"scores": "dot", "temperature": 1.0}]


def test_a_search_ends_when_a_small_grid_is_spent(shop):
    pytest.importorskip("optuna")
    shop.study("tune", "--grid", "heads=2,3", "--grid", "wiring=pre", "--trials", 5, "--epochs", 1)
    pairs = {(row["heads"], row["wiring"]) for row in shop.rows("tune-trials").values()}
    assert len(pairs) >= 2
    assert "3" not in {heads for heads, _ in pairs}


@pytest.mark.parametrize("name", ["quality", "ablation", "attention", "speed", "tune"])
def test_a_report_can_be_made_before_any_run_has_finished(shop, name):
    flags = ["--timing", "skip"] * (name == "speed")
    summary = shop.study(name, "--no-train", "--seed", 99, *flags)
    assert {run["status"] for run in summary["runs"]} == {"not run"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["speed", "--seeds", 2], "--seeds is for the studies quality, ablation"),
        (["quality", "--model", "casr"], "Did you mean 'caser'"),
        (["quality", "--epochs", "gru=0"], "N or MODEL=N"),
        (["quality", "--epochs", "grue=3"], "Did you mean 'gru'"),
        (["quality", "--split", "none"], "needs validation and test events"),
        (["quality", "--set", "model=caser"], "chooses its own models"),
        (["scaling", "--grid", "lenght=1"], "Did you mean 'length'"),
        (["scaling", "--grid", "dim=0.5"], "whole numbers"),
        (["scaling", "--grid", "dim=1,,2"], "AXIS=A,B,C"),
        (["attention", "--category", "a"], "needs --items"),
        (["attention", "--set", "blocks=0"], "at least one block"),
        (["tune", "--grid", "select=full,sampled"], "cannot be searched"),
        (["tune", "--grid", "dropout=2"], "dropout must be"),
    ],
)
def test_a_bad_request_is_refused_before_any_training(shop, arguments, message):
    done = shop.call(*arguments)
    assert done.exit_code == 1
    assert message in done.stderr
    assert "training for" not in done.stderr


def test_a_file_that_is_not_ours_is_never_replaced(shop, tmp_path):
    (tmp_path / "quality.html").write_text("mine")
    assert "not written by this study" in shop.call("quality", "--out", tmp_path).stderr
    assert (tmp_path / "quality.html").read_text() == "mine"
