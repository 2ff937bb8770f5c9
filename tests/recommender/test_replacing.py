"""The safety net under a run that replaces a model."""

import json
import random

import pytest
from click.testing import CliRunner

from sasrec_fast import InputError, Recommender
from sasrec_fast.cli import main
from sasrec_fast.recommender import WorseModelError, roll_back


@pytest.fixture
def folder(model, tmp_path):
    model.copy().save(tmp_path / "model")
    return tmp_path / "model"


def version(folder):
    return Recommender.load(folder).version


@pytest.mark.parametrize("continued", [False, True])
def test_an_export_with_other_ids_is_refused_before_training(folder, histories, table, quick, continued):
    prefixed = table({user: [f"SKU-{item}" for item in items] for user, items in histories.items()})
    before, events = version(folder), []
    with pytest.raises(WorseModelError, match=r"only 0% .* look like 'SKU-.*--force"):
        Recommender(**quick).fit(
            prefixed, out=folder, start_from=folder if continued else None, callbacks=[events.append]
        )
    assert not events and version(folder) == before and list(folder.parent.iterdir()) == [folder]


def test_an_export_that_was_cut_short_is_refused_unless_it_continues(folder, histories, table, quick):
    part = table(dict(list(histories.items())[:100]))
    with pytest.raises(WorseModelError, match="this log has only"):
        Recommender(**quick).fit(part, out=folder)
    assert Recommender(epochs=1).fit(part, out=folder, start_from=folder).version == version(folder)


def test_a_filter_may_halve_the_log(histories, table, tmp_path):
    log = table(histories)
    log = log.append_column("event", [["view" if row % 3 else "buy" for row in range(len(log))]])
    Recommender(model="popularity").fit(log, out=tmp_path / "model")
    bought = Recommender(model="popularity").fit(log, out=tmp_path / "model", events=("buy",))
    assert bought.version == version(tmp_path / "model")
    # The checks compare a stored model's options with a new one's.
    assert bought._model.data_options == Recommender.load(tmp_path / "model")._model.data_options


def test_an_export_in_a_jumbled_order_is_refused(folder, histories, table, quick):
    everything = [item for items in histories.values() for item in items]
    random.Random(0).shuffle(everything)
    jumbled = table({user: [everything.pop() for _ in items] for user, items in histories.items()})
    with pytest.raises(WorseModelError, match="has fallen from"):
        Recommender(**quick).fit(jumbled, out=folder)


def test_a_worse_experiment_on_the_same_log_only_warns(folder, shop):
    before = version(folder)
    with pytest.warns(UserWarning, match="worse model: on 500 validation cases, NDCG@10 is"):
        assert Recommender(model="popularity").fit(shop, out=folder).version == version(folder)
    assert roll_back(folder) == before


def test_retraining_keeps_the_rules_until_an_items_file_replaces_them(shop, tmp_path):
    def train(**items):
        Recommender(model="popularity").fit(shop, out=tmp_path / "model", **items)
        model = Recommender.load(tmp_path / "model")
        return model.categories, "tent" in model.recommend([], 1000).items

    (file := tmp_path / "items.csv").write_text("item,category,available\ntent,camping,false\n")
    assert train(items=file) == train() == train(force=True) == (["camping"], False)
    assert train(items={"desk": "A desk"}) == ([], True)


def test_a_clearly_worse_model_is_set_aside_unless_forced(folder, histories, table):
    before, shop = version(folder), table(histories | {"newcomer": ["tent", "desk", "mouse"]})
    with pytest.raises(WorseModelError, match="validation cases, NDCG@10 is"):
        Recommender(model="popularity").fit(shop, out=folder)
    assert version(folder) == before
    assert Recommender.load(folder.with_name("model.refused")).settings.model == "popularity"
    assert Recommender(model="popularity").fit(shop, out=folder, force=True).version == version(folder)
    assert version(folder.with_name("model.previous")) == before


def test_a_model_is_not_favoured_for_what_it_learnt_by_heart(table, tmp_path):
    """On a log of pure chance, the refitted model knows the validation targets and the new one cannot."""
    chance = random.Random(0)
    log = table({f"u{user}": [f"i{item}" for item in chance.sample(range(300), 5)] for user in range(300)})
    for _ in range(2):
        last = Recommender(model="transitions").fit(log, out=tmp_path / "model")
    assert last.version == version(tmp_path / "model") and "refit" in last.report


@pytest.mark.parametrize("inside", [False, True], ids=["movable", "the working directory"])
def test_rollback_swaps_a_model_with_the_one_it_replaced(folder, shop, quick, inside, monkeypatch):
    monkeypatch.chdir(folder if inside else folder.parent)
    with pytest.raises(InputError, match="no earlier model"):
        roll_back(folder)
    first, second = version(folder), Recommender(**quick, seed=1).fit(shop, out=folder).version
    assert first != second == version(folder)
    assert first in CliRunner().invoke(main, ["rollback", str(folder)]).stderr and version(folder) == first
    assert roll_back(folder) == second == version(folder)


def test_a_damaged_model_is_replaced_and_never_becomes_the_previous_one(folder, shop):
    good = version(folder)
    Recommender(model="popularity").fit(shop, out=folder, force=True)
    (folder / "weights.safetensors").write_bytes(b"")
    with pytest.warns(UserWarning, match="replaced unchecked"):
        Recommender(model="popularity").fit(shop, out=folder)
    assert roll_back(folder) == good


def test_a_day_with_one_event_a_user_asks_for_the_earlier_ones(folder, histories, table):
    before, day = version(folder), table({user: items[-1:] for user, items in histories.items()})
    with pytest.raises(InputError, match="earlier events too"):
        Recommender().fit(day, out=folder, start_from=folder)
    assert version(folder) == before


def test_a_model_of_a_later_release_is_kept(folder, shop):
    manifest = folder / "model.json"
    later = json.dumps(json.loads(manifest.read_text()) | {"version": 99})
    manifest.write_text(later)
    with pytest.warns(UserWarning, match="replaced unchecked"):
        Recommender(model="popularity").fit(shop, out=folder)
    assert (folder.with_name("model.previous") / manifest.name).read_text() == later


def test_the_demo_leaves_another_logs_model_alone(histories, table, tmp_path):
    log = table({user: [f"SKU-{item}" for item in items] for user, items in histories.items()})
    before = Recommender(model="popularity").fit(log, out=tmp_path / "model").version
    message = CliRunner().invoke(main, ["demo", "--out", str(tmp_path / "model")]).stderr
    assert "another --out" in message and "--force" not in message and version(tmp_path / "model") == before
