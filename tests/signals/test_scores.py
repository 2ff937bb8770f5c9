"""Signals as users meet them: they pay, they never see a target, and every way of scoring agrees."""

import json
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

from sasrec_fast import InputError, Recommender
from sasrec_fast.cli import main
from sasrec_fast.data import read_split
from sasrec_fast.signals.popularity import EVENTS

pa = pytest.importorskip("pyarrow")
QUICK = {"epochs": 2, "dim": 16, "max_len": 5, "negatives": 32}


def grocer(users=400, items=300, seed=0):
    """Customers return to a few favourites, an even item often leads to the next, and 7 is in fashion."""
    random, rows = np.random.default_rng(seed), []
    for user in range(users):
        favourites, item = random.integers(items, size=4), 1
        for time in np.sort(random.choice(10**6, 30, replace=False)):
            if item % 2 == 0 and random.random() < 0.5:
                item += 1
            elif time > 850_000 and random.random() < 0.2:
                item = 7
            else:
                item = random.choice(favourites) if random.random() < 0.6 else random.integers(items)
            rows.append({"user": user, "item": f"i{item}", "timestamp": 1_600_000_000 + int(time)})
    return pa.Table.from_pylist(rows)


@pytest.fixture(scope="module")
def log():
    return grocer()


@pytest.fixture(scope="module")
def folder(log, tmp_path_factory):
    Recommender(**QUICK).fit(log, out=(out := tmp_path_factory.mktemp("signals") / "model"))
    return out


@pytest.fixture(scope="module")
def model(folder):
    return Recommender.load(folder)


def ndcg(figures):
    return figures["full"]["ndcg@10"]


def test_the_mix_beats_each_rule_and_the_network(log, model):
    baselines = model.report["baselines"]
    assert baselines.keys() == {"popularity", "recent-popularity", "own-history", "transitions"}
    alone = Recommender(signals="none", **QUICK).fit(log)
    assert alone.learner.signals is None
    assert alone.report["baselines"] == baselines
    assert ndcg(model.report["test"]) > 1.05 * max(map(ndcg, [alone.report["test"], *baselines.values()]))


@pytest.mark.parametrize("rule", ["recent-popularity", "own-history", "transitions"])
def test_a_rule_is_a_model_with_the_printed_figures(log, model, rule, tmp_path):
    Recommender(model=rule).fit(log, out=tmp_path / "rule")
    stored = Recommender.load(tmp_path / "rule")
    assert stored.report["test"] == model.report["baselines"][rule] == stored.evaluate(log).to_dict()
    first = {"recent-popularity": "i7", "own-history": "i100", "transitions": "i101"}[rule]
    assert first in stored.recommend(["i100"], 2 if rule == "transitions" else 1).items
    with pytest.raises(InputError, match="no notion of similar"):
        stored.similar("i7")
    with pytest.raises(InputError, match="has no vectors"):
        stored.export_vectors(tmp_path / "vectors")


def test_named_presets_stay_plain(log):
    assert Recommender("best-sparse", **QUICK).fit(log).learner.signals is None


def test_a_run_that_never_evaluates_still_has_signals(log):
    quiet = Recommender(eval_every=0, **QUICK).fit(log)
    assert quiet.report["test"] is None and "i101" in quiet.recommend(["i100"], 2).items


def test_counts_hold_no_target_when_measured_and_every_event_when_saved(log, model):
    measured, data = model._model.measured_learner(), model.report["data"]
    assert measured.signals.counts.popularity[:, EVENTS].sum() == data["training_events"]
    assert model.learner.signals.counts.popularity[:, EVENTS].sum() == data["events"]
    assert model.evaluate(log).to_dict() == model.report["test"]


def test_on_noise_signals_find_nothing():
    random = np.random.default_rng(0)
    noise = pa.table({"user": np.repeat(np.arange(1500), 8), "item": random.integers(200, size=12_000)})
    report = Recommender(**QUICK).fit(noise).report
    assert report["settings"]["signals"] == "auto"
    for figures in (report["test"], *report["baselines"].values()):
        assert figures["full"]["hr@10"] < 0.075  # chance is 0.05


def test_every_way_of_scoring_agrees(log, folder, model):
    split = read_split(log)
    cases = split.test.select(slice(25))
    histories = [model.items.texts(rows) for rows in cases.inputs]
    everything, plain = len(model.items), Recommender.load(folder, backend="torch")
    table = pa.Table.from_pylist([{"user": u, "item": i} for u, items in enumerate(histories) for i in items])
    lists = dict(model.recommend_all(table, everything))
    from sasrec_fast.evaluation.evaluator import evaluate

    ranks = [evaluate(each.learner, cases).ranks["full"].tolist() for each in (model, plain)]
    assert ranks[0] == ranks[1]
    for user, (history, target) in enumerate(zip(histories, model.items.texts(cases.targets), strict=True)):
        found = model.recommend(history, everything)
        assert found.items.index(target) == ranks[0][user]
        explained = [(each.item, each.score) for each in model.explain(history, found.items)]
        for other in (
            lists[str(user)],
            plain.recommend(history, everything),
            model.rank(history, model.items),
            explained,
        ):
            assert dict(other) == pytest.approx(dict(found), rel=1e-4, abs=1e-4)


def test_onnx_gives_the_same_scores(model, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    from sasrec_fast.compat import export_onnx

    ids = json.loads(export_onnx(model, tmp_path / "model.onnx").read_text())
    session, random = runtime.InferenceSession(tmp_path / "model.onnx"), np.random.default_rng(0)
    for width in (1, 60):
        rows = random.integers(1, 40, (3, width)) * (
            np.arange(width) >= np.array([[0], [width // 2], [width - 1]])
        )
        for history, scores in zip(rows, session.run(None, {"histories": rows})[0], strict=True):
            found = model.recommend([ids[row] for row in history if row], len(model.items))
            assert dict(zip(ids[1:], scores[1:], strict=True)) == pytest.approx(
                dict(found), rel=1e-4, abs=1e-4
            )


def test_vectors_keep_the_networks_scores(model):
    history = ["i3", "i10", "i3"]
    scores = model.item_vectors() @ model.user_vectors([history])[0]
    assert [each.parts["network"] for each in model.explain(history, model.items)] == pytest.approx(
        scores, abs=1e-5
    )


def test_own_items_count_beyond_the_networks_window(model):
    assert "i51" in model.recommend(["i51"] * 6 + [f"i{item}" for item in range(201, 225, 2)], 3).items


def test_rank_reports_strangers_and_takes_an_empty_history(model):
    found = model.rank(["i20", "gone"], ["i99", "i21", "new", "i21"], warn=False)
    assert (found.items, found.unknown) == (["i21", "i99"], ["gone", "new"])
    assert model.rank([], ["i99", "i7"]).items == ["i7", "i99"]
    assert model.rank(["i20"], []) == []


def test_explain_says_why(folder):
    history = ["i51", "i51", "i51", "i20"]
    result = CliRunner().invoke(main, ["recommend", str(folder), *history, "--explain", "--json"])
    answer = json.loads(result.stdout)
    reasons = {each["item"]: each["reasons"] for each in answer["explanations"]}
    assert "had 3 times before" in reasons["i51"]
    assert "often follows i20" in reasons["i21"]
    assert "selling now" in reasons["i7"]
    assert "own history" in CliRunner().invoke(main, ["recommend", str(folder), "i51", "--explain"]).stdout


def test_repeated_and_new_targets_and_coverage(model):
    test, popular = model.report["test"], model.report["baselines"]["popularity"]
    parts = test["repeated"], test["new"]
    assert sum(part["cases"] * ndcg(part) for part in parts) / test["cases"] == pytest.approx(ndcg(test))
    assert ndcg(test["repeated"]) > ndcg(test["new"])
    assert popular["full"]["coverage@10"] == 10 / len(model.items) < test["full"]["coverage@10"]


def test_continuing_with_new_events_alone_adds_to_the_counts(model):
    new = grocer(users=20, items=320, seed=1)
    new = new.set_column(2, "timestamp", pa.array(new["timestamp"].to_numpy() + 10**6))
    grown = Recommender(epochs=1).fit(new, start_from=model).learner.signals
    assert grown.counts.popularity[:, EVENTS].sum() == model.report["data"]["events"] + len(new)
    assert all(map(np.array_equal, grown.mixer, model.learner.signals.mixer))


def test_counts_of_another_catalogue_are_refused(model):
    from sasrec_fast.signals.counts import Counts

    counts = model.learner.signals.counts
    strays = counts.followers._replace(items=counts.followers.items * 1000)
    for state, items in (
        (counts.state(), len(model.items) + 1),
        (replace(counts, followers=strays).state(), len(model.items)),
    ):
        with pytest.raises(ValueError):
            Counts.from_state(state, items)


@pytest.mark.parametrize("own_test", [False, True])
def test_a_split_without_validation_still_gets_signals(log, model, own_test):
    cut = np.quantile(times := log["timestamp"].to_numpy(), 0.9)
    options = {"test_data": log.filter(times >= cut)} if own_test else {"method": "none"}
    found = Recommender(**QUICK).fit(log.filter(times < cut), **options)
    figures = found.report["test"] if own_test else found.evaluate(log, method="auto").to_dict()
    assert ndcg(figures) > 0.75 * ndcg(model.report["test"])


def test_compare_leaves_out_the_visits_that_fitted_a_mixer(log, model):
    rule = Recommender("paper-sparse", model="popularity").fit(log)
    compared = model.compare(rule, log, method="leave-one-out").a.case_users
    assert (
        len(compared) > 100 and not np.isin(compared, model.evaluate(log, on="validation").case_users).any()
    )
