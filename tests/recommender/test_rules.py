"""Catalogue rules, lookups by customer, and batches."""

import json

import pyarrow as pa
import pytest
from click.testing import CliRunner

from sasrec_fast import InputError, Recommender
from sasrec_fast.cli import main
from sasrec_fast.data import read_items, write_csv
from sasrec_fast.recommender import UnknownItemsWarning

HISTORY = ["laptop", "mouse", "printer"]
ITEMS = """item,title,category,available
printer-paper,Paper,office,false
stapler,Stapler,office|metal,TRUE
desk,Desk,office,
tent,Tent,outdoors,yes
compass,Compass,outdoors|metal,Out of stock
"""
GONE = {"printer-paper", "compass"}


@pytest.fixture(scope="module")
def items(tmp_path_factory):
    (path := tmp_path_factory.mktemp("items") / "items.csv").write_text(ITEMS)
    return path


@pytest.fixture(scope="module")
def stocked(model, items, shop):
    stocked = model.copy()
    stocked.update_items(items)
    stocked.use_log(shop)
    return stocked


@pytest.fixture(
    params=["recommend", "popular", "customer", "batch", "everyone", "rank", "similar", "together"]
)
def listing(request, stocked, table):
    """Each call that gives a list, asked for all that it has."""
    log = table({"u": HISTORY})
    return {
        "recommend": lambda **filters: stocked.recommend(HISTORY, 999, **filters),
        "popular": lambda **filters: stocked.recommend([], 999, **filters),
        "customer": lambda **filters: stocked.recommend(
            k=999, user="customer-1", exclude_seen=False, **filters
        ),
        "batch": lambda **filters: stocked.recommend_batch([{"history": HISTORY, "k": 999} | filters] * 9)[4],
        "everyone": lambda **filters: dict(stocked.recommend_all(log, 999, **filters))["u"],
        "rank": lambda **filters: stocked.rank(HISTORY, stocked.items, **filters),
        "similar": lambda **filters: stocked.similar("laptop", 999, **filters),
        "together": lambda **filters: stocked.similar("laptop", 999, together=True, **filters),
    }[request.param]


def test_every_call_keeps_to_the_rules(listing, model):
    assert set(model.items) - set(listing().items) - set(HISTORY) == GONE
    assert sorted(listing(categories=["office"]).items) == ["desk", "stapler"]
    assert sorted(listing(categories=["metal", "outdoors"]).items) == ["stapler", "tent"]
    assert listing(categories=["office"], deny=["desk"]).items == ["stapler"]
    assert listing(categories=["office"], allow=["desk", "tent", "printer-paper"]).items == ["desk"]
    assert "printer-paper" in model.recommend(HISTORY).items  # the original is untouched


@pytest.mark.parametrize("name", ["allow", "deny"])
def test_every_call_reports_a_mistyped_id(listing, name, request):
    with pytest.warns(UnknownItemsWarning, match=f"{name} list were skipped: 'tnet'"):
        found = listing(**{name: ["desk", "tnet"]})
    assert found.unknown == ["tnet"] or "everyone" in request.node.name


def test_an_unknown_category_is_refused(stocked, model):
    with pytest.raises(InputError, match="Did you mean 'office'"):
        stocked.recommend(HISTORY, categories=["ofice"])
    with pytest.raises(InputError, match="must be a list"):
        stocked.recommend(HISTORY, categories="office")
    with pytest.raises(InputError, match="no item has a category"):
        model.recommend(HISTORY, categories=["office"])


def test_rules_are_stored_continued_and_overridden_item_by_item(stocked, shop, tmp_path):
    stocked.save(tmp_path / "model")
    loaded = Recommender(epochs=1, eval_every=0).fit(shop, start_from=tmp_path / "model")
    assert loaded.categories == ["metal", "office", "outdoors"]
    loaded.update_items(pa.table({"sku": ["compass", "desk"], "in_stock": [True, False]}))
    assert set(loaded.items) - set(loaded.rank([], loaded.items).items) == {"printer-paper", "desk"}


def test_availability_that_is_neither_true_nor_false_is_refused():
    assert read_items(pa.table({"item": [7, 8], "available": [1.0, 0.0]})).available == {
        "7": True,
        "8": False,
    }
    with pytest.raises(InputError, match="'7' is available 'soon'"):
        read_items(pa.table({"item": [7], "available": ["soon"]}))


def test_a_customers_events_come_before_the_requests(stocked, model, histories):
    past = histories["customer-7"]
    assert stocked.history_of("customer-7") == past
    assert stocked.recommend(["tent"], user="customer-7") == stocked.recommend([*past, "tent"])
    assert stocked.rank([], HISTORY, user="customer-7") == stocked.rank(past, HISTORY)
    with pytest.warns(UserWarning, match="no user 'newcomer'"):
        found = stocked.recommend(["tent"], user="newcomer")
    assert found == stocked.recommend(["tent"]) and found.to_dict()["unknown_user"]
    with pytest.raises(InputError, match="needs a log"):
        model.recommend(user="customer-7")


def test_a_model_with_a_row_for_each_user_is_given_that_row(shop):
    model = Recommender(model="caser", epochs=1, eval_every=0).fit(shop)
    model.use_log(shop)
    expected = dict(dict(model.recommend_all(shop))["customer-7"])
    assert dict(model.recommend(user="customer-7")) == pytest.approx(expected, abs=1e-4)
    assert dict(model.rank([], list(expected), user="customer-7")) == pytest.approx(expected, abs=1e-4)


def test_a_batch_gives_each_request_its_own_answer(stocked, histories):
    extras = [{}, {"k": 12}, {"deny": ["desk", "?"]}, {"exclude_seen": False}, {"categories": ["office"]}]
    extras += [{"allow": ["tent"]}, {"history": ["?"]}, {"user": "customer-3"}, {"k": 200}]
    requests = [{"history": history} | extra for history in list(histories.values())[:8] for extra in extras]
    refused, *answers = stocked.recommend_batch([{"k": 0}, *requests], warn=False)
    assert isinstance(refused, InputError)
    for request, found in zip(requests, answers, strict=True):
        alone = stocked.recommend(**request, warn=False)
        assert (found.items, found.unknown, found.popular) == (alone.items, alone.unknown, alone.popular)
        assert dict(found) == pytest.approx(dict(alone), abs=1e-4)


def test_the_commands_give_what_python_gives(stocked, model, shop, items, tmp_path):
    def printed(name, *words):
        done = CliRunner().invoke(main, [name, str(tmp_path / "model"), *words, "--items", items, "--json"])
        return json.loads(done.stdout)

    model.copy().save(tmp_path / "model")
    write_csv(shop, tmp_path / "log.csv")
    whose = ["--user", "customer-7", "--data", tmp_path / "log.csv"]
    assert printed("recommend", "tent", *whose) == stocked.recommend(["tent"], user="customer-7").to_dict()
    assert printed("recommend", *whose, "--explain")["attention"]
    expected = stocked.similar("tent", categories=["office"]).to_dict()
    assert printed("similar", "tent", "--category", "office") == expected
    expected = stocked.rank([], ["desk", "compass"], user="customer-7").to_dict()
    assert printed("rank", "--candidate", "desk", "--candidate", "compass", *whose) == expected


def test_an_item_that_is_also_a_users_id_is_pointed_out(tmp_path):
    days = [f"2024-01-0{day}" for day in (1, 2, 3, 4)]
    log = pa.table({"user": [15036] * 4, "item": [15036, 7, 8, 9], "time": days})
    Recommender(model="popularity").fit(log, out=tmp_path / "model")
    notes = [
        CliRunner().invoke(main, ["recommend", str(tmp_path / "model"), item]).stderr
        for item in ("15036", "7")
    ]
    assert "--user ID --data LOG" in notes[0] and not notes[1]


def test_also_bought_is_counted_and_never_the_item_itself(table):
    baskets = {f"t{n}": ["pot", "cup", "pot", "cup", "tea"] for n in range(30)}
    baskets |= {f"g{n}": ["hoe", "rake", "seed", "hose"] for n in range(30)}
    model = Recommender(epochs=1, dim=8).fit(table(baskets))
    found = model.similar("pot", 4, together=True)
    assert found.items[:2] == ["cup", "tea"] and len(set(found.items) - {"pot"}) == 4
    assert [score > 0 for _, score in found] == [True, True, False, False]
    assert model.similar("pot", 1, together=True, deny=["cup"]).items == ["tea"]
    assert "cup" not in model.similar("pot", together=True, deny=["cup"]).items
