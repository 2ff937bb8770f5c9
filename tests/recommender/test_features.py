"""Item features, and the items that have nothing else."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from click.testing import CliRunner

from sasrec_fast import InputError, Recommender
from sasrec_fast.cli import main
from sasrec_fast.data import Histories, Ids, Log
from sasrec_fast.data.items import read_item_vectors
from sasrec_fast.features.catalogue import Features
from sasrec_fast.recommender import describing
from sasrec_fast.training.events import Steps

KINDS = ["garden hose", "coffee beans", "guitar strings", "running shoes", "baby blanket", "camera lens"]
SIZE = 240
SETTINGS = {"dim": 16, "batch_size": 32, "epochs": 6, "lr": 0.01, "dropout": 0.1, "refit": False}


def titles(numbers):
    return {str(number): f"{KINDS[number % 6]} no{number}" for number in numbers}


def kinds(found):
    return {int(item) % 6 for item in found.items}


def scores(model, history=("1", "7")):
    return dict(model.recommend(history, len(model.items)))


@pytest.fixture(scope="module")
def log():
    """Each user keeps to one kind. Most items are too rare for their ids to tell which."""
    random = np.random.default_rng(0)
    rows = [user % 6 + 1 + 6 * random.choice(SIZE // 6, 4, replace=False) for user in range(240)]
    whole = Log(Histories.from_lists(rows), Ids.numbered(len(rows), first=0), Ids.numbered(SIZE))
    return whole.where(np.ones(whole.histories.events, bool))


@pytest.fixture(scope="module")
def described(log):
    return Recommender(**SETTINGS).fit(log, items=titles(map(int, log.items)))


def test_text_helps_rare_and_cold_items(log, described):
    plain = Recommender(**SETTINGS, features="none").fit(log, items=titles(range(1, 300)))
    assert plain.items == log.items
    with_text, without = described.report["test"], plain.report["test"]
    assert with_text["sampled"]["ndcg@10"] > 1.2 * without["sampled"]["ndcg@10"]
    assert with_text["cold"]["cases"] == without["cold"]["cases"] > 10
    assert with_text["cold"]["cases"] + with_text["warm"]["cases"] == with_text["cases"]
    assert with_text["cold"]["sampled"]["mrr@10"] > without["cold"]["sampled"]["mrr@10"]


def test_added_items_fit_their_kind_and_change_no_old_score(described, log, tmp_path):
    model, before = described.copy(), scores(described)
    new = model.add_items(titles(range(1000, 1012)) | {"1": "renamed"})
    assert new == list(map(str, range(1000, 1012))) and len(described.items) == len(log.items)
    assert {item: score for item, score in scores(model).items() if item in before} == before
    assert model.recommend(["1", "7"], 2, allow=new).items in (["1003", "1009"], ["1009", "1003"])
    page = model.recommend(["1000"], 5)
    assert not page.popular and kinds(page) == kinds(model.similar("1000", 5)) == {1000 % 6}
    model.save(tmp_path / "m")
    loaded = Recommender.load(tmp_path / "m")
    assert scores(loaded) == scores(model) and loaded.titles["1"] == "renamed"
    assert loaded.evaluate(log).to_dict() == described.report["test"]
    assert loaded.add_items(titles([1000, 2000])) == ["2000"]
    assert {item: score for item, score in scores(loaded).items() if item != "2000"} == scores(model)


@pytest.mark.parametrize("signals", ["auto", "none"])
def test_dead_stock_keeps_to_its_share(log, signals):
    model = Recommender(**SETTINGS, signals=signals).fit(log, items=titles(range(1, 5000)))
    assert len(model.items) == 4999
    histories = [{"history": log.items.texts(rows)} for rows in log.histories]
    dead = np.mean([int(item) > SIZE for found in model.recommend_batch(histories) for item in found.items])
    assert dead < 0.05
    assert sum(int(item) > SIZE for item in model.similar("1").items) <= 2
    assert len(model.similar("1", allow=range(1000, 1100))) == 10


def test_continuing_keeps_features_and_added_items(described, log, table):
    old = described.copy()
    old.add_items(titles([1000, 1001, 1002]))
    day = table({f"new{user}": ["1001", "5", "11", "2005"] for user in range(4)})
    new = Recommender(epochs=1).fit(day, start_from=old, items=titles([2005]), method="none")
    assert new.items.tolist() == [*log.items, "1001", "2005", "1000", "1002"]
    assert new.titles["1002"] == old.titles["1002"]
    assert kinds(new.recommend(["1002"], 5)) == {1002 % 6}
    assert kinds(new.similar("2005", 3)) == {2005 % 6}


def test_continuing_without_features_keeps_added_items(log, table):
    old = Recommender(**SETTINGS, features="none").fit(log, items=titles(map(int, log.items)))
    assert old.add_items(titles([1000])) == ["1000"]
    new = Recommender(epochs=1).fit(table({"new": ["5", "11", "17"]}), start_from=old, method="none")
    assert new.items == old.items and new.titles["1000"] == old.titles["1000"]


def test_resuming_gives_the_same_model(log, described, tmp_path):
    def interrupt(event):
        if isinstance(event, Steps) and event.epoch == 3:
            raise KeyboardInterrupt

    items, out = dict(described.titles), tmp_path / "m"
    with pytest.raises(KeyboardInterrupt):
        Recommender(**SETTINGS).fit(log, items=items, out=out, callbacks=[interrupt])
    with pytest.raises(InputError, match="other descriptions"):
        Recommender().fit(log, out=out, resume=True)
    assert scores(Recommender().fit(log, items=items, out=out, resume=True)) == scores(described)


def test_own_vectors_and_a_text_model(log, monkeypatch):
    def vectors(texts, *_):
        return np.array([[kind in text for kind in KINDS] for text in texts], np.float32)

    def by_id(numbers):
        return dict(zip(titles(numbers), vectors(titles(numbers).values()), strict=True))

    monkeypatch.setattr(describing, "sentence_vectors", vectors)
    own = Recommender(**SETTINGS).fit(log, item_vectors=by_id(range(1, 250)))
    read = Recommender(**SETTINGS, text_model="some/model").fit(log, items=titles(range(1, 250)))
    own.add_items(item_vectors=by_id([1000])), read.add_items(titles([1000]))
    assert scores(own) == scores(read)
    assert kinds(own.recommend(["1000"], 5)) == {1000 % 6}
    with pytest.raises(InputError, match="give --item-vectors"):
        own.add_items(titles([1001]))
    with pytest.raises(InputError, match="2 numbers each, and the model's 6"):
        own.add_items(item_vectors={"1001": [1, 2]})
    with pytest.raises(InputError, match="no vector belongs"):
        Recommender().fit(log, item_vectors={"x": [1], "y": [2]})


def test_the_command_adds_to_a_model_that_had_only_ids(model, tmp_path):
    model.save(folder := tmp_path / "m")
    (file := tmp_path / "items.csv").write_text("item,title\nnew,coffee grinder deluxe\n")
    refused = CliRunner().invoke(main, ["add-items", str(folder), str(file)])
    assert refused.exit_code == 1 and "describes the old items too" in refused.output
    file.write_text(file.read_text() + "".join(f"{item},{item}\n" for item in model.items))
    done = CliRunner().invoke(main, ["add-items", str(folder), str(file), "--json"])
    assert json.loads(done.stdout) == {"added": 1, "items": len(model.items) + 1}
    assert "coffee-grinder" in Recommender.load(folder).similar("new", 3).items

    model.save(other := tmp_path / "other")
    refused = CliRunner().invoke(main, ["add-items", str(folder), str(file), "--out", str(other)])
    assert refused.exit_code == 1 and "holds another model" in refused.output
    assert "new" not in Recommender.load(other).items


def test_vector_files(tmp_path):
    ids, matrix = ["7", "b"], np.array([[0.5, -1e-3], [2, 3]], np.float32)
    texts = {
        "wide.csv": "item,0,1\n7,0.5,-1e-3\nb,2,3\n",
        "named.csv": "title,item_id,x,y\nTea,7,0.5,-1e-3\nJam,b,2,3\n",
        "listed.csv": 'item,embedding\n7,"[0.5, -1e-3]"\nb,[2 3]\n',
        "lines.jsonl": '{"id": 7, "vector": [0.5, -1e-3]}\n{"id": "b", "vector": [2, 3]}\n',
        "bare.txt": "7 0.5 -0.001\nb 2 3\n",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    pyarrow.parquet.write_table(pa.table({"item": ids, "vector": matrix.tolist()}), tmp_path / "v.parquet")
    np.savez(tmp_path / "v.npz", vectors=matrix, ids=ids)
    np.save(tmp_path / "v.npy", matrix)
    for file in tmp_path.iterdir():
        found = read_item_vectors(file, listed=ids)
        assert (found.items.tolist(), found.vectors.tolist()) == (ids, matrix.tolist()), file.name
    with pytest.raises(InputError, match="a row for each item"):
        read_item_vectors(tmp_path / "v.npy")
    for text, message in (("a,1 2\nb,1\n", "line 3: .* differ in length"), ("a,1 2\nb,1 x\n", "'b' holds")):
        (tmp_path / "bad.csv").write_text("item,vector\n" + text)
        with pytest.raises(InputError, match=message):
            read_item_vectors(tmp_path / "bad.csv")


def test_text_in_any_script_and_text_with_nothing_in_common():
    texts = ["緑茶の葉", "緑茶パック", "हिंदी किताब", "हिंदी कहानी", "Crème BRÛLÉE", "crème brûlée kit", "?"]
    items = Ids.numbered(len(texts))
    vectors = Features.fitted(items, texts, items).of(items)[1:].float()
    assert (vectors @ vectors.T - 2 * torch.eye(7)).argmax(1)[:6].tolist() == [1, 0, 3, 2, 5, 4]
    assert not vectors[6].any()
    assert Features.fitted(items, list("abcdefg"), items) is None
