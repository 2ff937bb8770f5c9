"""A model that follows its files."""

import shutil

import pytest

from sasrec_fast import Recommender
from sasrec_fast.recommender import LiveModel

HISTORY = ["laptop", "mouse", "printer"]


@pytest.fixture(scope="module")
def other(shop):
    return Recommender(model="transitions").fit(shop)


@pytest.fixture
def live(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sasrec_fast.recommender.live._REST_FACTOR", 0)
    model.copy().save("model")
    (tmp_path / "items.csv").write_text("item,available\nprinter-paper,false\n")
    (tmp_path / "log.csv").write_text("user,item\nann,tent\nann,desk\n")
    return LiveModel("model", data="log.csv", items="items.csv")


def settled(live):
    live.refresh()
    live.refresh()
    return live.current


def test_a_new_model_is_taken_up_with_the_same_rules_and_customers(live, other):
    before = live.current
    assert settled(live) is before and before._model.measured is None
    other.save("model")
    live.refresh()
    assert live.current is before  # it may still be being written
    live.refresh()
    assert live.current.version == other.version != before.version
    assert live.current.history_of("ann") == ["tent", "desk"] and 0 <= live.age < 600
    assert live.current.recommend(HISTORY) == other.recommend(HISTORY, deny=["printer-paper"])


def test_the_items_file_and_the_log_are_reread(live, tmp_path):
    before = live.current
    (tmp_path / "items.csv").write_text("item,available\n")
    (tmp_path / "log.csv").write_text("user,item\nbob,flour\n")
    assert "printer-paper" in settled(live).recommend(HISTORY).items
    assert (live.current.history_of("ann"), live.current.history_of("bob")) == ([], ["flour"])
    assert "printer-paper" not in before.recommend(HISTORY).items and before.history_of("ann")


@pytest.mark.parametrize(
    ("name", "text", "part", "message"),
    [
        ("model/weights.safetensors", "", "model", "damaged"),
        ("model/model.json", "{", "model", "damaged"),
        ("items.csv", "item,available\ntent,perhaps\n", "items", "true or false"),
        ("items.csv", "item,available\nSKU-tent,false\n", "items", "no row belongs"),
        ("items.csv", "", "items", "empty"),
        ("log.csv", "user,item\nann,SKU-1\nann,SKU-2\nann,tent\n", "data", "67% of its events"),
    ],
)
def test_a_broken_file_changes_nothing_until_it_is_mended(live, tmp_path, name, text, part, message):
    before, whole = live.current, (tmp_path / name).read_bytes()
    (tmp_path / name).write_text(text)
    assert settled(live) is before and list(live.problems) == [part] and message in live.problems[part]
    (tmp_path / name).write_bytes(whole)
    assert settled(live) is not before and not live.problems


def test_a_broken_log_does_not_hold_up_a_model(live, other, tmp_path):
    (tmp_path / "log.csv").unlink()
    other.save("model")
    assert settled(live).version == other.version and list(live.problems) == ["data"]
    assert live.current.history_of("ann") == ["tent", "desk"]


def test_a_log_with_new_ids_waits_for_its_model(live, tmp_path):
    (tmp_path / "log.csv").write_text("user,item\nann,a\nann,b\nann,c\n")
    assert settled(live).history_of("ann") == ["tent", "desk"]
    Recommender(model="popularity").fit("log.csv", out="model", force=True)
    with pytest.warns(UserWarning, match="no row belongs"):  # of the items file
        assert settled(live).history_of("ann") == ["a", "b", "c"] and not live.problems


def test_a_loaded_model_outlives_its_files(live, other, tmp_path):
    other.save("model")
    before = settled(live).recommend(HISTORY)
    for file in (tmp_path / "model").iterdir():  # as a plain copy over them does
        with file.open("rb+") as content:
            content.write(bytes(file.stat().st_size))
    assert settled(live).recommend(HISTORY) == before and live.problems
    shutil.rmtree("model")
    assert settled(live).recommend(HISTORY) == before and "does not exist" in live.problems["model"]


def test_a_log_that_never_pauses_is_read_with_the_next_model(live, other, tmp_path):
    other.save("model")
    for _ in range(2):
        with (tmp_path / "log.csv").open("a") as log:
            log.write("bob,flour\n")
        live.refresh()
    assert live.current.history_of("bob") == ["flour", "flour"]


def test_the_log_is_read_as_the_new_model_read_its_own(tmp_path):
    log, folder = tmp_path / "log.csv", tmp_path / "model"
    log.write_text("user,item,event\nann,tent,buy\nann,desk,view\nbob,desk,buy\nbob,tent,buy\n")
    Recommender(model="popularity").fit(log, out=folder, events="buy")
    live = LiveModel(folder, data=log)
    assert live.current.history_of("ann") == ["tent"]
    Recommender(model="popularity").fit(log, out=folder)
    assert settled(live).history_of("ann") == ["tent", "desk"]
