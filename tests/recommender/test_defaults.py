"""With no options: what the saved model knows, and what its figures are taken on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from sasrec_fast import InputError, Recommender
from sasrec_fast.data import read_log, read_split, shop_log
from sasrec_fast.recommender.continuing import refit_settings
from sasrec_fast.training.events import Epoch, Started
from sasrec_fast.training.presets import resolve

STORED = Path(__file__).parent / "stored"
SMALL = {"dim": 32, "max_len": 12, "dropout": 0.0, "lr": 0.02, "epochs": 12, "weight_decay": 0.0}
START = 1_700_000_000


def noise(events, timed=True, users=250):
    items = np.random.default_rng(0).integers(300, size=events)
    rows = [{"who": f"u{n % users}", "item": f"i{item}", "time": START + n} for n, item in enumerate(items)]
    return rows if timed else [{"who": row["who"], "item": row["item"]} for row in rows]


@pytest.fixture(scope="module", params=[True, False], ids=["timed", "untimed"])
def memoriser(request, tmp_path_factory):
    """Has learnt noise by heart, so that any leak shows."""
    folder = tmp_path_factory.mktemp("memoriser")
    settings = SMALL | {"epochs": 30, "eval_every": 30, "exclude_seen": False}
    Recommender(**settings).fit(noise(3000, request.param), out=folder, user_col="who", drop_repeats=True)
    return Recommender.load(folder), lambda events: noise(events, request.param)


def test_the_training_log_gives_the_runs_figures_with_no_flags(memoriser):
    model, log = memoriser
    for on in ("test", "validation"):
        assert model.evaluate(log(3000), on=on).to_dict() == model.report[on]
    assert model.evaluate(log(3000), method="auto", targets="visit").to_dict() == model.report["test"]
    assert model.report["test"]["full"]["hr@10"] < 0.1


def test_a_test_file_gives_its_own_cases():
    rows = noise(3000)
    model = Recommender(**SMALL | {"epochs": 1, "signals": "none"})
    assert model.fit(rows, user_col="who").evaluate(rows[:-20], test_data=rows[-20:]).cases == 20
    files = {"test_data": rows[-20:], "method": "files"}
    model.fit(rows[:-20], user_col="who", **files)
    assert model.evaluate(rows[:-20], **files).to_dict() == model.report["test"]


def test_a_longer_log_is_scored_on_what_is_new(memoriser):
    model, log = memoriser
    found = model.evaluate(log(3100))
    assert 95 <= found.cases <= 100 and found.metric("full", "hr@10") < 0.12


@pytest.mark.parametrize("options", [{}, {"method": "leave-one-out"}])
def test_an_older_export_has_nothing_to_score(memoriser, options):
    model, log = memoriser
    with pytest.raises(InputError, match="none that is new to the model"):
        model.evaluate(log(2400), **options)


def test_the_figures_of_a_continued_run_are_on_new_events(memoriser):
    model, log = memoriser
    assert Recommender(epochs=1).fit(log(3000), start_from=model).report["test"] is None
    report = Recommender(epochs=1).fit(log(3500), start_from=model).report
    assert report["test"]["cases"] > 50 and report["test"]["full"]["hr@10"] < 0.12


@pytest.mark.filterwarnings("ignore:there is no checkpoint")
def test_resuming_a_finished_continuation_does_nothing(memoriser, tmp_path):
    model, log = memoriser
    model.save(out := tmp_path / "model")
    first = Recommender(epochs=1).fit(log(3500), out=out, start_from=out, resume=True)
    with pytest.warns(UserWarning, match="nothing to resume"):
        again = Recommender(epochs=1).fit(log(3500), out=out, start_from=out, resume=True)
    assert (again.item_vectors() == first.item_vectors()).all()


@pytest.mark.parametrize("first", [0, 3000])
def test_continuing_counts_each_event_once(memoriser, first):
    model, log = memoriser
    rows = log(4000)
    continued = Recommender(epochs=1).fit(rows[first:], start_from=model, drop_repeats=False)
    assert continued._model.counts.sum() == pytest.approx(4000, abs=20)


def test_a_real_log_is_not_forgotten_for_its_newest_events(real_file):
    log = read_log(real_file("data/yoochoose-100k/events.csv.gz"))
    before, after = np.quantile(log.times, [0.87, 0.9])
    past, day = log.where(log.times < before), log.where((log.times >= before) & (log.times < after))
    old = Recommender(epochs=4, dim=32, negatives=128, signals="none").fit(past)
    new = Recommender().fit(day, start_from=old)
    assert new._model.counts.sum() == past.histories.events + day.histories.events
    that_day, later = (
        set(day.items),
        map(log.items.texts, log.where(log.times >= after).in_catalogue(log.items).histories),
    )
    cases = [items for items in later if len(items) > 1 and items[-1] not in that_day]
    hits = [sum(c[-1] in model.recommend(c[:-1], warn=False).items for c in cases) for model in (old, new)]
    assert hits[1] >= 0.95 * hits[0] > 100


def test_the_saved_model_knows_the_newest_events():
    late = [
        {"who": f"u{n // 2 % 250}", "item": ("launch", "add-on")[n % 2], "time": START + 4000 + n}
        for n in range(300)
    ]
    for refit in (None, False):
        model = Recommender(**SMALL, **({} if refit is None else {"refit": refit}))
        model.fit(noise(3000) + late, user_col="who")
        assert (model.recommend(["i1", "launch"], 1).items == ["add-on"]) == (refit is None)
        assert ("launch" in model.recommend([], 5).items) == (refit is None)


@pytest.mark.parametrize("clock", ["when", "time"])
def test_a_log_in_another_layout_keeps_the_remembered_user_column(tmp_path, clock):
    rows = "".join(f"v{n % 30};{n % 2};i{n % 7};{START + n}\n" for n in range(120))
    (old := tmp_path / "old.csv").write_text("visitor;customer_id;item;when\n" + rows)
    (new := tmp_path / "new.csv").write_text(f"visitor,customer_id,item,{clock}\n" + rows.replace(";", ","))
    model = Recommender(model="popularity").fit(old, user_col="visitor", time_col="when", delimiter=";")
    assert len(model.recommend_all(new)) == 30


def test_a_bot_decides_no_default():
    rows = [{"user": n // 12, "item": n % 97} for n in range(12_000)]
    bot = [{"user": "bot", "item": n % 3} for n in range(100_000)]
    plain, with_bot = (resolve(read_split(rows + extra)) for extra in ([], bot))
    assert with_bot.exclude_seen and with_bot.changed(user_events=0, epochs=plain.epochs) == plain
    assert with_bot.epochs == pytest.approx(plain.epochs, abs=1)
    popular = Recommender(model="popularity").fit(rows + bot).recommend([], 97)
    assert popular[0].score < 1.1 * popular[-1].score


def stop_after(count):
    def callback(event):
        if isinstance(event, Epoch) and event.epoch == count:
            raise KeyboardInterrupt

    return [callback]


def test_an_interrupted_run_is_never_lost(tmp_path):
    log, out, events = shop_log(60), tmp_path / "model", []
    whole = Recommender(**SMALL).fit(log)
    with pytest.raises(KeyboardInterrupt):
        Recommender(**SMALL).fit(log, out=out, callbacks=stop_after(6))
    with pytest.warns(UserWarning, match="is kept in .*earlier-1"):
        Recommender(**SMALL | {"epochs": 1}).fit(log, out=out)
    again = Recommender(**SMALL).fit(log, out=out, callbacks=[events.append])
    assert events[0].earlier and (again.item_vectors() == whole.item_vectors()).all()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "model.previous"]


def test_a_second_run_into_one_folder_is_refused(tmp_path):
    log, out, refusals = shop_log(60), tmp_path / "model", []

    def intrude(event):
        if isinstance(event, Epoch):
            with pytest.raises(InputError, match="another run is training") as caught:
                Recommender(**SMALL).fit(log, out=out)
            refusals.append(caught)

    first = Recommender(**SMALL | {"epochs": 2}).fit(log, out=out, callbacks=[intrude])
    assert refusals and (Recommender.load(out).item_vectors() == first.item_vectors()).all()


@pytest.mark.filterwarnings("ignore:the run began on")
def test_a_checkpoint_of_version_2_resumes_on_its_own_split(tmp_path):
    """Written by the release that introduced it, from `noise(600, users=40)` with the auto preset."""
    shutil.copytree(STORED / "checkpoint-2", tmp_path / "model.training")
    events = []
    model = Recommender().fit(
        noise(600, users=40), out=tmp_path / "model", resume=True, user_col="who", callbacks=[events.append]
    )
    assert isinstance(events[0], Started) and len(events[0].earlier) == 1
    assert model.report["loss"] == pytest.approx(
        json.loads((STORED / "checkpoint-2.json").read_text()), rel=1e-4
    )


@pytest.mark.parametrize("through_data", [False, True])
def test_edited_weights_are_used_at_once(through_data):
    model = Recommender(**SMALL | {"epochs": 1, "signals": "none"}).fit(shop_log(60))
    best, table = model.recommend(["tent"], 1).items, model.network.items.weight
    model.recommend(["tent"])
    with torch.no_grad():
        (table.data if through_data else table)[model.items.rows(best)[0]] *= -1
    assert best[0] not in model.recommend(["tent"]).items


def test_a_wrapped_network_may_train_on():
    network = (model := Recommender(**SMALL | {"epochs": 1}).fit(shop_log(60))).network
    wrapped = Recommender.from_network(network, model.items)
    best = wrapped.recommend(["tent"], 1).items
    with torch.no_grad():
        network.items.weight[model.items.rows(best)[0]] *= -1
    assert best[0] not in wrapped.recommend(["tent"]).items


def test_an_edited_network_is_not_scored_by_its_older_weights():
    model = Recommender(**SMALL | {"epochs": 1}).fit(log := shop_log(60))
    table = model.network.items.weight
    assert model.evaluate(log).to_dict() == model.report["test"]
    table.data[1] += 1
    with pytest.raises(InputError, match="no events are held out"):
        model.evaluate(log)


def test_a_continued_popularity_model_keeps_its_counts():
    old = Recommender(model="popularity").fit([{"user": n, "item": "ab"[n % 4 == 0]} for n in range(40)])
    new = Recommender().fit([{"user": "x", "item": "b"}, {"user": "y", "item": "c"}], start_from=old)
    assert new.recommend(["c"], exclude_seen=False) == [("a", 30), ("b", 11), ("c", 1)]


def test_a_remembered_encoding_does_not_garble_a_later_export(tmp_path):
    text = "user,item\n" + "".join(f"{n // 4},{('café', 'thé')[n % 2]}\n" for n in range(40))
    for name in ("cp1252", "utf-8"):
        (tmp_path / name).write_text(text, encoding=name)
    model = Recommender(model="popularity").fit(tmp_path / "cp1252", encoding="cp1252")
    for name in ("cp1252", "utf-8"):
        assert not any(found.popular for _, found in model.recommend_all(tmp_path / name))


def test_events_of_format_1_stay_learnt_after_a_days_events():
    log = shop_log(80)
    old = Recommender("paper-sparse", epochs=1, dim=8).fit(log, method="none")
    old._model.footprint = old._model.measured = None  # as format 1 has it
    with pytest.warns(UserWarning, match="kept no record"):
        new = Recommender(epochs=1).fit(
            [{"user": "x", "item": i} for i in ("tent", "new", "mouse") * 2], start_from=old
        )
    with pytest.raises(InputError, match="no events are held out"):
        new.evaluate(log, method="leave-one-out")


@pytest.mark.parametrize(("length", "factor"), [(10, 1.0), (80, 0.5), (1000, 0.25)])
def test_a_refit_with_little_to_learn_takes_a_lower_rate(length, factor):
    split = read_split([{"user": n % 3, "item": n % 97} for n in range(3 * length)])
    assert refit_settings(resolve(split), 4, split).lr_factor == pytest.approx(factor)


@pytest.mark.parametrize(("events", "total"), [(600, 3600), (3000, 3000)])
def test_events_without_times_are_counted_unless_they_are_the_whole_log(events, total):
    old = Recommender(epochs=1, dim=8).fit(noise(3000), user_col="who")
    new = Recommender().fit(noise(events, timed=False), start_from=old)
    assert new._model.counts.sum() == total and new.report["test"] is None
