"""`inspect`, and `prepare`, whose output it must describe in the same way."""

import json

import pytest
from click.testing import CliRunner

from sasrec_fast.cli import main
from sasrec_fast.data import read_items

LOG = "who,item,time\nu,a,1700000000\nu,b,1700000000\nu,a,1700000060\nv,a,1700000030\n,b,1700000000\n"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.csv").write_text(LOG)
    return lambda line, **keywords: CliRunner().invoke(main, line.split(), catch_exceptions=False, **keywords)


def test_json(run):
    summary = json.loads(run("inspect log.csv --user-col who --json").stdout)
    assert (summary["events"], summary["users"], summary["items"]) == (4, 2, 2)
    assert (summary["repeat_share"], summary["tied_share"], summary["users_too_short_to_train"]) == (
        0.25,
        0.5,
        1,
    )
    assert summary["dropped"] == [{"reason": "no user", "rows": 1, "first": "log.csv, line 6"}]
    assert summary["time_span"] == ["2023-11-14 22:13:20", "2023-11-14 22:14:20"]


def test_text_says_what_was_understood(run):
    shown = run("inspect - --user-col 1 --test-from 1700000060", input=LOG).stdout
    for part in (
        "separated by commas; user = who",
        "dropped 1 row: no user",
        "1 for the test from 2023-11-14 22:14:20",
    ):
        assert part in shown


def test_a_refusal_has_no_traceback(run):
    result = run("inspect log.csv")
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith("error: log.csv has no column that looks like a user id")


def test_column_names_stay_text(run):
    shown = run("inspect - --user-col 1", input=LOG.replace("who", "\x1b[2J[bold]")).stdout
    assert "user = \\x1b[2J[bold]" in shown


def test_prepare(run):
    made = json.loads(run("prepare log.csv --user-col who --min-user-events 2 --out ready --json").stdout)
    found = json.loads(run("inspect ready --json").stdout)
    assert found["events"] == 3 and found.items() <= made.items()
    assert "left alone" in run("prepare ready --out log.csv").stderr


def test_fees_and_unsold_items_are_found_and_written_as_not_available(run, tmp_path):
    titles = {"P": "POSTAGE", "9": "Next Day Carriage", "7": "Carriage Clock", "-a": "=Mug", "old": "Jam"}
    rows = [
        f"u,{item},{title},2024-0{1 if item in ('old', '-a') else 3}-01" for item, title in titles.items()
    ]
    (tmp_path / "shop.csv").write_text("\n".join(["user,sku,description,date", *rows]))
    summary = json.loads(run("inspect shop.csv --json").stdout)
    assert ({fee["item"] for fee in summary["fees"]}, summary["unsold_items"]) == ({"P", "9"}, 2)
    assert "Next Day Carriage" in run("inspect shop.csv --write-items items.csv").stdout
    written = read_items(tmp_path / "items.csv")
    assert written.titles == titles and written.available == {item: item == "7" for item in titles}
    assert "'-a,'=Mug" in (tmp_path / "items.csv").read_text()
    assert "the log itself" in run("inspect shop.csv --write-items shop.csv").stderr
