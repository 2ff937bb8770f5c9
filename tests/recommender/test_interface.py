import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sasrec_fast import InputError, Recommender, SASRec, SASRecConfig
from sasrec_fast.recommender import UnknownItemsWarning

HISTORY = ["laptop", "mouse", "printer"]


def test_any_history_is_scored_in_the_users_own_ids(model):
    found = model.recommend(HISTORY)
    assert "printer-paper" in found.items[:3] and len(found) == 10 and not found.popular
    scores = dict(zip(model.items, model.item_vectors() @ model.user_vectors([HISTORY])[0], strict=True))
    assert found.items == sorted(scores.keys() - HISTORY, key=scores.get, reverse=True)[:10]
    assert [score for _, score in found] == pytest.approx([scores[item] for item in found.items], abs=1e-4)


@pytest.mark.parametrize("exclude_seen", [True, False])
def test_evaluate_agrees_with_recommend(model, shop, histories, exclude_seen):
    ranks = model.evaluate(shop, exclude_seen=exclude_seen).ranks["full"]
    for rank, (*history, target) in zip(ranks[:100], histories.values(), strict=False):
        assert model.recommend(history, 10**9, exclude_seen=exclude_seen).items.index(target) == rank
    assert model.evaluate(shop).to_dict() == model.report["test"]


def test_the_order_of_users_in_the_log_changes_no_metric(model, histories, table):
    assert model.evaluate(table(dict(reversed(histories.items())))).to_dict() == model.report["test"]


def test_a_history_scores_the_same_alone_and_in_any_batch(model, histories, table):
    some = {"short": HISTORY} | dict(list(histories.items())[:20])
    lists = dict(model.recommend_all(table(some), 5, deny=["printer-paper"]))
    assert lists.keys() == some.keys()
    for user, history in some.items():
        alone = model.recommend(history, 5, deny=["printer-paper"])
        assert lists[user].items == alone.items
        assert dict(lists[user]) == pytest.approx(dict(alone), abs=1e-4)


def test_an_item_before_the_last_max_len_is_known_and_seen(table):
    history = ["early", *"abcdefgh"]
    model = Recommender(max_len=5, epochs=1).fit(table({"u": history, "v": list("xyzab")}))
    assert "early" in model.recommend(["a"], 99).items
    assert sorted(model.recommend(history, 99).items) == ["x", "y", "z"]


@pytest.mark.parametrize("name", ["sasrec", "popularity"])
def test_one_switch_hides_seen_items_everywhere(table, name):
    log = table({"u": list("12345"), "v": list("1231")})
    for hidden in (True, False):
        model = Recommender(model=name, epochs=1, exclude_seen=hidden).fit(log)
        assert ("1" in model.recommend([1, 2, 3]).items) != hidden
        assert ("1" in dict(model.recommend_all(log))["v"].items) != hidden
        assert model.report["test"]["full"]["hr@10"] == (0.5 if hidden else 1)


def test_allow_and_deny(model):
    best = model.recommend(HISTORY).items
    assert model.recommend(HISTORY, 8, deny=[*best[:2], "unknown"], warn=False).items == best[2:]
    assert (
        model.recommend(HISTORY, allow=[best[5], best[3], best[1], "mouse"], deny={best[1]}).items
        == best[3:6:2]
    )
    assert model.recommend(HISTORY, allow=[]) == []
    assert model.recommend([], allow=["tent", "desk"], deny=["desk"]).items == ["tent"]


def test_unknown_items_are_skipped_and_an_empty_history_gets_popular_items(model, histories):
    with pytest.warns(UnknownItemsWarning, match="'hoverboard'"):
        found = model.recommend(["laptop", "hoverboard", "mouse", "printer"])
    assert found == model.recommend(HISTORY) and found.unknown == ["hoverboard"]
    popular = model.recommend(["hoverboard"], warn=False)
    events = [item for history in histories.values() for item in history[:-2]]
    assert popular.popular and popular == model.recommend([])
    assert popular[0].score == max(map(events.count, set(events))) / len(events)


def test_similar_items_are_by_cosine(model):
    vectors = model.item_vectors()
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    cosines = vectors @ vectors[model.items.tolist().index("tent")]
    assert model.similar("tent", 5).items == model.items.texts(np.argsort(-cosines)[1:6] + 1)
    with pytest.raises(InputError, match="does not know the item 'yurt'"):
        model.similar("yurt")


@pytest.mark.parametrize("padding", ["masked", "zeroed"])
def test_attention_by_block_and_head(padding):
    model = Recommender.from_network(
        SASRec(SASRecConfig(5, 8, 2, 3, max_len=4, padding=padding)), list("abcde")
    )
    items, weights = attention = model.attention(list("abc"))
    assert items == list("abc") and weights.shape == (3, 2, 3, 3) and not np.triu(weights, 1).any()
    assert np.allclose(weights.sum(3), 1) == (padding == "masked")
    assert attention.strongest(1)[0][0] == weights[:, :, 2].mean((0, 1)).argmax()
    assert model.attention(list("abcde")).items == list("bcde") and model.attention([]).strongest() == []


def test_exported_vectors_give_the_same_lists(model, shop, histories, tmp_path):
    model.export_vectors(tmp_path, shop)
    items, users = (np.load(tmp_path / f"{kind}_vectors.npy") for kind in ("item", "user"))
    item_ids, user_ids = (
        json.loads((tmp_path / f"{kind}_ids.json").read_text()) for kind in ("item", "user")
    )
    expected = model.recommend(histories[user_ids[7]], exclude_seen=False).items
    assert [item_ids[row] for row in np.argsort(-items @ users[7])[:10]] == expected


def test_threads_and_pickles_give_the_same_lists(model, histories):
    some = list(histories.values())[:40]
    expected = [model.recommend(history) for history in some]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(pickle.loads(pickle.dumps(model)).recommend, some)) == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, log: model.recommend("laptop"), "must be a list"),
        (lambda model, log: model.recommend(None), "must be a list"),
        (lambda model, log: model.recommend(HISTORY, 0), "at least 1"),
        (lambda model, log: model.recommend(HISTORY, 2.5), "whole number"),
        (lambda model, log: model.evaluate(log), "knows none of the log's items"),
        (lambda model, log: model.recommend_all(log), "knows none of the log's items"),
        (lambda model, log: Recommender().recommend(HISTORY), "call fit"),
        (lambda model, log: Recommender("paper-dens"), "Did you mean 'paper-dense'"),
        (lambda model, log: Recommender(epoch=3), "Did you mean 'epochs'"),
        (lambda model, log: Recommender(dim=50, heads=3), "cannot be split"),
        (lambda model, log: Recommender().fit(log, usr_col="a"), "Did you mean 'user_col'"),
        (lambda model, log: Recommender().fit(log, resume=True), "needs `out`"),
        (lambda model, log: Recommender(device="gpu").fit(log), "unknown device"),
        (lambda model, log: Recommender(dim=10**7).fit(log), r"needs at least [\d,.]+ GB(.|\n)*lower --dim"),
    ],
)
def test_bad_calls_name_their_cause(model, table, call, message):
    with pytest.raises(InputError, match=message):
        call(model, table({"u": list("abcde")}))


def test_lists_and_titles_that_match_nothing_are_pointed_out(model):
    with pytest.warns(UnknownItemsWarning, match="nothing is denied.*'tent,desk'"):
        model.recommend(HISTORY, deny=["tent,desk"])
    with pytest.warns(UserWarning, match="no title belongs to an item"):
        Recommender.from_network(model.network, model.items).add_titles({"17": "Tent"})
