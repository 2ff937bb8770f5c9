"""What the readers decide reaches the lists that the commands print."""

import json

import pytest
from click.testing import CliRunner

from sasrec_fast import Recommender, SASRec, SASRecConfig
from sasrec_fast.cli import main

ORDERS = "invoice_no,user,item,title\n1,ann,чай,Чай\n1,ann,7.0,Мёд\n2,,чай,Чай\n2,,джем,Джем\n3,bob,7.0,Мёд\n"
NAMED = ("--encoding", "cp1251")


def call(*words):
    return CliRunner().invoke(main, [*map(str, words), "--json"], catch_exceptions=False)


def answer(*words):
    result = call(*words)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def orders(tmp_path_factory):
    path = tmp_path_factory.mktemp("shop") / "orders.csv"
    path.write_text(ORDERS, "cp1251")
    return path


@pytest.fixture(scope="module")
def model(orders):
    out = orders.with_name("model")
    answer(
        "train", orders, "--out", out, "--items", orders, "--model", "popularity", "--split", "none", *NAMED
    )
    return out


def test_guests_are_learnt_from_but_get_no_lists(model, orders, tmp_path):
    assert [row["user"] for row in answer("recommend", model, "--data", orders)["users"]] == ["ann", "bob"]
    loaded = Recommender.load(model)
    assert loaded.titles["джем"] == "Джем"  # which only a guest bought
    loaded.export_vectors(tmp_path, orders)
    assert json.loads((tmp_path / "user_ids.json").read_text()) == ["ann", "bob"]


@pytest.mark.parametrize("flag", ["--items", "--deny-file"])
def test_the_encoding_reaches_items_files_and_lists(flag, model, tmp_path):
    path = tmp_path / "file"
    path.write_text(
        "\n".join(["item,title", "джем,Повидло"] if flag == "--items" else ["чай", "7"]), "cp1251"
    )
    refused = call("recommend", model, flag, path)
    assert refused.exit_code and "--encoding" in refused.stderr
    last = answer("recommend", model, flag, path, *NAMED)["items"][-1:]
    assert [(row["item"], row["title"]) for row in last] == [
        ("джем", "Повидло" if flag == "--items" else "Джем")
    ]


def test_a_model_that_holds_its_ids_as_floats_matches_logs_lists_and_titles(orders, tmp_path):
    Recommender.from_network(SASRec(SASRecConfig(items=3)), ["7.0", "чай", "джем"]).save(tmp_path / "old")
    lists = answer("recommend", tmp_path / "old", "--data", orders, "--exclude-seen", *NAMED)["users"]
    assert [{row["item"] for row in each["items"]} for each in lists] == [{"джем"}, {"чай", "джем"}]
    found = answer("similar", tmp_path / "old", "джем", "--deny", "чай", "--items", orders, *NAMED)["items"]
    assert [(row["item"], row["title"]) for row in found] == [("7.0", "Мёд")]
    found = answer("similar", tmp_path / "old", "джем", "--deny", "7")["items"]
    assert [row["item"] for row in found] == ["чай"]
