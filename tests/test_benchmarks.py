"""The benchmark suite's logic. Nothing here depends on how long anything takes."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def harness(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.harness import case, tables, verdict

    return case, verdict, tables


def test_ratios_shares_and_targets(harness):
    case, verdict, tables = harness
    rows = []
    recorder = case.Case(None, rows, "training", tiny=False)
    recorder.record("epoch", [16, 20, 24], data="log", who="rival", speedup_at_least=17, timed_share=0.05)
    recorder.record("epoch", [1, 2, 3], data="log", flops=400e9, peak_share_at_least=0.5, at_most=1.9)
    recorder.record("epoch", [5], data="other log", who="rival", speedup_at_least=2)
    recorder.report("memory", 0.5, "GB", at_most=0.7)
    judged = verdict.judged(rows, peak=400)
    assert [verdict.cells(row)[2:] for row in judged] == [
        ["sasrec-fast", "2 s", "", "200 (50%)", "at most 1.9 s: MISSED; 50% of peak: met"],
        ["rival", "20 s (from 5%)", "10x (7.2 to 14.7)", "", "17x: MISSED"],
        ["rival", "5 s", "", "", "2x: not compared"],
        ["sasrec-fast", "0.5 GB", "", "", "at most 0.7 GB: met"],
    ]
    machine = {"processor": "P", "threads": 2, "cores": 4, "torch": "2"}
    docs = tables.for_docs(judged, machine, ["training", "weak_spots"])
    assert docs["tables"]["headline"]["rows"] == [
        ["sasrec-fast", "2 s", ""],
        ["rival", "20 s (10x, from 5%)", "5 s"],
    ]
    assert docs["texts"]["targets"] == "2 of 4 targets met."


def test_both_verdicts_and_the_races_table(harness):
    from benchmarks.race import tables as race

    case, verdict, tables = harness
    recorder = case.Case(None, rows := [], "race", tiny=False)
    for who, seconds in {case.OURS: 1, "Caser": 12, "GRU4Rec+": 9, "Popularity": 0.1}.items():
        recorder.record("epoch", [seconds], data="log", who=who)
    theirs = {"epochs": 8, "qualities": [0.1, 0.2], "curve": [(4, 0.09), (8, 0.1)], "laps": [(0, 5)]}
    ours = {"epochs": 2, "qualities": [0.3, 0.3], "curve": [(1, 0.095), (2, 0.3)], "laps": [(1, 1.5)]}
    for who in ("Caser, tuned", "GRU4Rec+, tuned"):
        details = theirs | {"out_of_reach": who != "Caser, tuned"}
        recorder.record(race.GOAL + who, [40], data="log", who=who, details=details, speedup_at_least=10)
    recorder.record(race.GOAL + "Caser, tuned", [4], data="log", details=ours)
    judged = verdict.judged(rows, peak=None)
    assert race.verdicts(judged) == [
        "By epoch: 10x or more against Caser, on log (12x); under 10x against GRU4Rec+, on log (9x).",
        "By seconds to quality: 10x or more against Caser, tuned, on log (10x); "
        "under 10x against GRU4Rec+, tuned, on log (not reached).",
    ]
    assert tables.tally(judged) == "1 of 2 targets met"
    assert race.table([row for row in judged if "details" in row])["rows"] == [
        ["log", "Caser, tuned", "0.150 (0.100 to 0.200)", "8", "40 s", "2", "4 s", "10x", "8x"],
        ["log", "GRU4Rec+, tuned", "0.150 (0.100 to 0.200)", "8", "40 s", "", "never", "", ""],
    ]


@pytest.mark.parametrize(
    ("at_six", "epochs", "shown"), [(0.197, 6, [1, 2, 3, 4, 6]), (0.195, 8, [1, 2, 4, 8])]
)
def test_a_rival_stops_between_doublings_if_it_is_near_its_best(harness, monkeypatch, at_six, epochs, shown):
    from benchmarks.race import entrants

    means = {1: 0.1, 2: 0.15, 3: 0.17, 4: 0.18, 5: 0.19, 6: at_six, 8: 0.2}
    luck = {(8, 0): 0.01, (8, 1): -0.01}  # the first seed alone would always take 8
    monkeypatch.setattr(
        entrants, "final_quality", lambda _, r: means[r["epochs"]] + luck.get((r["epochs"], r["seed"]), 0)
    )
    best = entrants.tuned_best(None, {}, range(2), [1, 2, 4, 8])
    assert (best.epochs, best.quality) == (epochs, pytest.approx(means[epochs]))
    assert [length for length, _ in best.curve] == shown


def test_half_of_an_odd_number_of_epochs_is_rounded_up(harness):
    from benchmarks.race import tables as race

    theirs = {"epochs": 3, "curve": [(1, 0.1), (2, 0.2), (3, 0.3)], "laps": [(0, 5)]}
    ours = {"details": {"curve": [(1, 0.3)], "laps": [(0, 1)]}}
    assert race._lead_at_half({"details": theirs}, ours) == "10x"
    assert race._lead_at_half({"details": theirs | {"epochs": 1}}, ours) == ""


def test_every_case_runs_on_tiny_data(tmp_path):
    options = ["--benchmark-only", "--benchmark-quiet", "--tiny", "-q", f"--results={tmp_path / 'tiny.json'}"]
    # pytest-benchmark turns itself off if it finds the marks of a parallel run.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-m", "pytest", "benchmarks", *options]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    result = json.loads((tmp_path / "tiny.json").read_text())
    assert {"training", "losses", "shapes", "ranking", "kernels", "memory"} <= set(result["tables"])
    assert len(result["tables"]["headline"]["rows"]) == 6
    assert "the figures mean nothing" in done.stdout
    assert "By epoch: " in done.stdout and "By seconds to quality: " in done.stdout


def test_a_case_that_fails_leaves_no_figures(harness):
    from benchmarks import conftest

    rows = ["an earlier figure"]
    hook = conftest.pytest_runtest_call(SimpleNamespace(config=SimpleNamespace(stash={conftest._ROWS: rows})))
    next(hook)
    rows.append("the time of a wrong answer")
    with pytest.raises(AssertionError):
        hook.throw(AssertionError())
    assert rows == ["an earlier figure"]
