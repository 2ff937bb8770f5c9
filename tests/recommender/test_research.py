"""Comparing two models, breaking figures down, and several seeds."""

import csv

import numpy as np
import pyarrow.parquet
import pytest

from sasrec_fast import InputError, Recommender
from sasrec_fast.evaluation.evaluator import evaluate
from sasrec_fast.training import loop


@pytest.fixture(scope="module")
def popular(shop):
    return Recommender("paper-sparse", model="popularity").fit(shop)


def cases_of(evaluation):
    return evaluation.to_arrow().select(["user", "history"]).to_pylist()


def test_a_better_model_is_found_whichever_is_named_first(model, popular, shop):
    found, back = model.compare(popular, shop), popular.compare(model, shop)
    ours, theirs = (each.report["test"]["full"]["ndcg@10"] for each in (model, popular))
    assert found.difference == pytest.approx(ours - theirs) and found.low > 0 and found.p < 1e-3
    assert (back.difference, back.low, back.high, back.p) == (
        -found.difference,
        -found.high,
        -found.low,
        found.p,
    )
    assert model.compare(model, shop, protocol="sampled", sampling="popularity", users=50).p == 1


def test_a_refitted_model_is_compared_with_its_earlier_weights(model, shop, quick):
    refitted = Recommender(**quick, refit=True, refit_share=0.5).fit(shop)
    assert refitted.compare(model, shop).difference == 0


def test_an_edited_network_is_compared_as_edited(model, shop, quick):
    refitted = Recommender(**quick, refit=True, refit_share=0.5).fit(shop)
    refitted.network.items.weight.data.neg_()
    for first, second in ((refitted, model), (model, refitted)):
        with pytest.raises(InputError, match="none that is new to the model"):
            first.compare(second, shop)


def test_models_of_different_target_events_are_paired_on_one(histories, table):
    log = table(histories)
    log = log.append_column("event", [np.random.default_rng(0).choice(["view", "buy"], len(log))])
    plain, aimed = (
        Recommender("paper-sparse", model="popularity").fit(log, target_event=aim) for aim in (None, "buy")
    )
    with pytest.raises(InputError, match="Give --target-event"):
        plain.compare(aimed, log)
    found = plain.compare(aimed, log, target_event="buy", metric="HR@5")
    assert found.metric == "hr@5" and (found.a.answers.items == found.b.answers.items).all()


def test_only_cases_that_are_new_to_both_are_compared(histories, table):
    def trained_on(chosen):
        return Recommender("paper-sparse", model="popularity").fit(table(chosen), method="none")

    users = [user for user, items in histories.items() if len(items) > 4]
    old = {user: histories[user][:-2] for user in users}
    first = trained_on(old | {user: histories[user] for user in users[:100]})
    second = trained_on(old | {user: histories[user] for user in users[50:150]})
    log = table({user: histories[user] for user in users})
    found = first.compare(second, log, method="leave-one-out")
    assert cases_of(found.a) == cases_of(found.b)
    assert {case["user"] for case in cases_of(found.a)} == set(users[150:])
    rest = trained_on(old | {user: histories[user] for user in users[100:]})
    with pytest.raises(InputError, match="learnt by the other"):
        first.compare(rest, log, method="leave-one-out")


def test_models_of_different_splits_share_only_what_both_held_out(histories, table):
    log = table(histories)
    times = np.random.default_rng(0).permutation(len(log))
    log = log.append_column("timestamp", [1_700_000_000 + times])
    by_event, by_time = (
        Recommender(preset, model="popularity").fit(log) for preset in ("paper-sparse", "auto")
    )
    found = by_event.compare(by_time, log)
    assert cases_of(found.a) == cases_of(found.b)
    cases = found.b.held_out
    places = cases.source.offsets[cases.users] + cases.places
    assert (places + 1 == cases.source.offsets[cases.users + 1]).all()
    assert found.b.log.times[places].min() - 1_700_000_000 >= by_time.report["data"]["training_events"]
    same_cases = evaluate(by_time._model.measured_learner(), cases)
    assert (found.b.ranks["full"] == same_cases.ranks["full"]).all()
    assert (found.b.ranks["full"] != evaluate(by_time.learner, cases).ranks["full"]).any()


def test_logs_that_are_read_differently_are_not_paired(popular, shop):
    filtered = Recommender("paper-sparse", model="popularity").fit(shop, min_user_events=8)
    with pytest.raises(InputError, match="cannot be paired"):
        popular.compare(filtered, shop)
    assert popular.compare(filtered, shop, min_user_events=8).a.users == filtered.report["test"]["users"]


def test_groups_divide_the_cases(popular, shop):
    found = popular.evaluate(shop)
    groups = found.groups()
    for pair in (("head", "tail"), ("short", "long")):
        total = sum(groups[name].values("full", "ndcg@10").sum() for name in pair)
        assert total == pytest.approx(found.values("full", "ndcg@10").sum())
    assert groups["head"].metric("full", "hr@10") > groups["tail"].metric("full", "hr@10")
    lengths = shop.histories.lengths
    assert lengths[groups["short"].case_users].max() < lengths[groups["long"].case_users].min()


def test_each_users_rank_is_that_in_their_list(model, shop, histories, tmp_path):
    model.evaluate(shop).write(tmp_path / "users.parquet", ks=[5])
    for row in pyarrow.parquet.read_table(tmp_path / "users.parquet").to_pylist()[:20]:
        *history, target = histories[row["user"]]
        listed = model.recommend(history, 1000).items
        assert (row["item"], row["history"]) == (target, len(history))
        assert row["full_rank"] == (listed.index(target) + 1 if target in listed else None)
        assert row["full_hr@5"] == (target in listed[:5])


def test_ids_in_the_csv_stay_text(table, tmp_path):
    log = table({"=1+1": ["a", "b", "@c"], 'x,"y': ["b", "a", "a"]})
    Recommender("paper-sparse", model="popularity").fit(log).evaluate(log).write(tmp_path / "users.csv")
    with (tmp_path / "users.csv").open(newline="") as file:
        rows = [(row["user"], row["item"], row["full_rank"]) for row in csv.DictReader(file)]
    assert rows == [("'=1+1", "'@c", "1"), ('x,"y', "a", "")]


def test_seeds_report_each_run_and_keep_the_first(model, shop, quick, tmp_path):
    several = Recommender(**quick).fit(shop, seeds=2, out=tmp_path / "model")
    second = Recommender(**quick, seed=1).fit(shop)
    values = [each.report["test"]["full"]["ndcg@10"] for each in (model, second)]
    stored = Recommender.load(tmp_path / "model")
    assert stored.report["seeds"] == several.report["seeds"] and stored.report["seeds"]["seeds"] == [0, 1]
    found = stored.report["seeds"]["test"]["full"]["ndcg@10"]
    assert found["values"] == values and values[0] != values[1]
    assert (found["mean"], found["spread"]) == pytest.approx((np.mean(values), np.std(values, ddof=1)))
    assert (stored.item_vectors() == model.item_vectors()).all()
    with pytest.raises(InputError, match="several seeds need"):
        Recommender(**quick).fit(shop, seeds=2, method="none")


def test_resuming_adds_the_seeds_that_a_finished_run_lacks(shop, quick, tmp_path):
    def fitted(**options):
        return Recommender(**quick | {"epochs": 1}).fit(shop, **options)

    run = {"out": tmp_path / "model", "items": {item: f"a {item}" for item in shop.items}}
    fitted(**run)
    with pytest.raises(InputError, match="other descriptions"):
        fitted(out=run["out"], resume=True, seeds=2)
    seeds = fitted(**run, resume=True, seeds=2).report["seeds"]
    assert seeds == fitted(items=run["items"], seeds=2).report["seeds"]
    events = []
    with pytest.warns(UserWarning, match="nothing to resume"):
        assert fitted(**run, resume=True, seeds=2, callbacks=[events.append]).report["seeds"] == seeds
    assert not events


def test_each_seed_has_the_same_share_of_a_time_limit(shop, quick, monkeypatch):
    def train(*arguments, real=loop.train, **options):
        shares.append(options["time_share"])
        return real(*arguments, **options)

    shares = []
    monkeypatch.setattr(loop, "train", train)
    Recommender(**quick | {"epochs": 1}, refit=True, refit_share=0.25).fit(shop, seeds=2)
    assert shares == pytest.approx([0.8, 0.2, 0.8])
