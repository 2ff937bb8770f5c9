"""Event types, a target event and times, from the log to every way of asking."""

import asyncio
import json

import httpx
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from click.testing import CliRunner

from sasrec_fast import InputError, Recommender
from sasrec_fast.cli import main
from sasrec_fast.compat import export_onnx
from sasrec_fast.data import ReadOptions, SplitOptions, prepare, read_log, read_split
from sasrec_fast.data.gaps import gap_steps, with_gaps
from sasrec_fast.data.types import type_counts
from sasrec_fast.serve import create_app
from sasrec_fast.training.events import Epoch

START, DAY = 1_700_000_000, 86_400
SETTINGS = {
    "dim": 16,
    "batch_size": 32,
    "epochs": 12,
    "lr": 0.02,
    "dropout": 0.0,
    "max_len": 6,
    "signals": "none",
}


@pytest.fixture(scope="module")
def events():
    """All view `home` and then `list`, in a hurry or not. Most go on to `ad`, and then buy what the types or
    the gap foretell.
    """
    random, rows = np.random.default_rng(0), []
    for user in range(600):
        kind, gap, now = random.choice(["View", "cart"]), random.choice([5, DAY]), START + user * DAY
        steps = [("home", "view", 0), ("list", kind, gap), *[("ad", "view", gap + 9)] * (user % 5 > 1)]
        steps.append((f"{kind.lower()}-{gap}", "purchase", gap + 20))
        rows += [{"user": user, "item": item, "time": now + at, "event": name} for item, name, at in steps]
    return pa.Table.from_pylist(rows)


@pytest.fixture(scope="module")
def aimed(events):
    return Recommender(**SETTINGS, times=True, refit=False).fit(events, target_event="Purchase")


def asked(kind, gap):
    return {"history": ["home", "list"], "events": ["view", kind], "times": [START, START + gap]}


def test_types_are_found_shown_filtered_and_prepared(events, tmp_path):
    pyarrow.csv.write_csv(events, file := tmp_path / "events.csv")
    shown = json.loads(CliRunner().invoke(main, ["inspect", str(file), "--json"]).stdout)
    assert list(shown["event_types"]) == ["view", "purchase", "cart"] and shown["columns"]["event"] == "event"
    assert sum(shown["event_types"].values()) == len(events)
    assert type_counts(prepare(file, tmp_path / "log")) == shown["event_types"]
    for source in (file, tmp_path / "log"):
        kept = CliRunner().invoke(main, f"inspect {source} --json --events purchase --events CART")
        assert json.loads(kept.stdout)["event_types"].keys() == {"purchase", "cart"}
    assert not type_counts(read_log(file, ReadOptions(event_col="none")))
    with pytest.raises(InputError, match=r"has no event of the type .* Did you mean 'purchase'"):
        read_log(file, ReadOptions(events="purchse"))
    with pytest.raises(InputError, match="--event-col"):
        read_split(events.drop_columns("event"), split=SplitOptions(target_event="purchase"))


def test_types_follow_their_events_and_ratings_serve():
    rows = {"user": [1, 1, 1, 1], "item": list("cabb"), "time": [3, 1, 2, 2], "rating": [5.0, 1.0, 5.0, None]}
    log = read_log(rows, ReadOptions(event_col="rating", events=[5]))
    assert log.items.texts(log.histories[0]) == ["b", "c"] and type_counts(log) == {"5": 2}


@pytest.mark.parametrize(
    ("options", "answers", "trained"),
    [
        ({"method": "leave-one-out"}, [["f"]], 3),
        ({"test_from": 2, "validation_from": 2, "targets": "first"}, [["b"]], 1),
        ({"test_from": 2, "validation_from": 2, "targets": "last"}, [["f"]], 1),
        ({"test_from": 2, "validation_from": 2, "targets": "every"}, [["b"], ["d"], ["f"]], 1),
        ({"test_from": 5, "validation_from": 2, "targets": "visit"}, [["f"]], 1),
    ],
)
def test_only_the_target_type_is_scored(options, answers, trained):
    rows = {
        "user": [1] * 8,
        "item": list("abcdefgh"),
        "time": [1, 2, 3, 4, 5, 6, 6, 7],
        "event": list("vpvpvpvv"),
    }
    split = read_split(rows, split=SplitOptions(**options, target_event="p"))
    assert [split.log.items.texts(own) for own in split.test.answers] == answers
    assert split.train.events == trained


def test_a_gap_looks_back_only(events):
    assert gap_steps(np.array([7, 7, 8, 11, np.nan, 12, 1e12])).tolist() == [0, 1, 2, 3, 0, 0, 28]
    gaps = with_gaps(read_log(events)).histories
    assert not gaps.head(1).columns["gap"].any() and gaps.after(np.ones(600, int)).columns["gap"].all()


def test_types_and_times_decide_and_may_be_left_out(aimed, events, tmp_path):
    aimed.save(tmp_path / "m")
    model = Recommender.load(tmp_path / "m")
    requests = [asked(kind, gap) for kind in ("view", "cart") for gap in (5, DAY)]
    best = [model.recommend(**request, k=1).items[0] for request in requests]
    assert best == ["view-5", f"view-{DAY}", "cart-5", f"cart-{DAY}"]  # and never `ad`, which nobody buys
    batch = model.recommend_batch([*requests, {"history": ["home", "list"]}] * 2)
    assert [found.items[0] for found in batch[:4]] == best and batch[4].items[0] in best
    scores = dict(model.recommend(**requests[3]))
    assert dict(model.rank(candidates=list(scores), **requests[3])) == pytest.approx(scores, abs=1e-5)
    for times in (["2024-01-01T10:00:00Z", "2024-01-02 10:00"], [START * 1000, (START + DAY) * 1000]):
        assert dict(model.recommend(**requests[3] | {"times": times})) == scores
    skipping = {
        "history": ["home", "list", "?"],
        "events": ["view", "cart", "x"],
        "times": [START, START + DAY, None],
    }
    assert dict(model.recommend(**skipping, warn=False)) == scores
    assert model.evaluate(events).to_dict() == aimed.report["test"]
    assert aimed.report["test"]["full"]["ndcg@10"] > 0.95
    start = {
        "user": [1, 1],
        "item": ["home", "list"],
        "time": requests[3]["times"],
        "event": ["view", "cart"],
    }
    model.use_log(start)
    assert dict(model.recommend(user=1)) == scores
    assert dict(next(iter(model.recommend_all(start)))[1]) == pytest.approx(scores, abs=1e-5)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"times": [1]}, "1 times"),
        ({"times": [2, 1]}, "oldest first"),
        ({"times": [1, "soon"]}, "not a time"),
    ],
)
def test_bad_requests(aimed, given, message):
    with pytest.raises(InputError, match=message):
        aimed.recommend(["home", "list"], **given)


@pytest.mark.parametrize(("kind", "gap"), [("cart", DAY), ("cart", 5), ("view", DAY)])
def test_every_route_passes_them_on_and_a_customer_goes_on_from_the_log(aimed, kind, gap):
    def post(path, body):
        transport = httpx.ASGITransport(create_app(model))
        client = httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1")
        return asyncio.run(client.post(path, json=body)).json()

    whole, model = asked(kind, gap), aimed.copy()
    scores = dict(model.recommend(**whole))
    assert next(iter(scores)) == f"{kind}-{gap}"
    model.use_log({"user": [1, 2], "item": ["home"] * 2, "time": [START, START - DAY], "event": ["view"] * 2})
    for request in (whole, {"user": 1} | {name: values[1:] for name, values in whole.items()}):
        for answer in (
            post("/recommend", request | {"explain": True}),
            post("/rank", request | {"candidates": list(scores)}),
            post("/recommend/batch", {"requests": [{"user": 2}, request]})["answers"][1],
        ):
            assert {row["item"]: row["score"] for row in answer["items"]} == pytest.approx(scores, abs=1e-5)
    mistyped = whole | {"events": ["view", "crat"]}
    for answer in (
        post("/recommend", mistyped),
        post("/rank", mistyped | {"candidates": ["ad"]}),
        post("/recommend/batch", {"requests": [mistyped]})["answers"][0],
    ):
        assert answer["unknown_events"] == ["crat"]
    assert "unknown_events" not in post("/recommend", whole)
    assert "there are 1 times" in post("/recommend", whole | {"times": [1]})["error"]


def test_empty_cells_are_unknown_times_and_types(aimed):
    pandas, history = pytest.importorskip("pandas"), ["home", "list"]
    for blank in (None, np.nan, pandas.NA, pandas.NaT):
        found = aimed.recommend(history, times=[blank] * 2, events=[blank] * 2)
        assert found == aimed.recommend(history) and not found.unknown_events


def test_continuing_cannot_change_the_target(aimed, events):
    with pytest.raises(InputError, match="does not aim at 'cart'"):
        Recommender(epochs=1).fit(events, start_from=aimed, target_event="cart")


def test_types_enter_only_when_named_or_aimed_at(events):
    quick = SETTINGS | {"epochs": 1, "refit": False}
    plain = Recommender(**quick).fit(events)
    assert plain.settings.columns() == ()
    assert list(plain.recommend(**asked("cart", 5))) == list(plain.recommend(["home", "list"]))
    assert plain.evaluate(events, target_event="purchase").cases > 0
    assert Recommender(**quick).fit(events, event_col="event").settings.event_types == (
        "view",
        "purchase",
        "cart",
    )


def test_resuming_and_continuing_keep_them(aimed, events, tmp_path):
    def interrupt(event):
        if isinstance(event, Epoch) and event.epoch == 1:
            raise KeyboardInterrupt

    out, request = tmp_path / "m", asked("cart", 5)
    with pytest.raises(KeyboardInterrupt):
        Recommender(**SETTINGS, times=True, refit=False).fit(
            events, target_event="purchase", out=out, callbacks=[interrupt]
        )
    resumed = Recommender().fit(events, target_event="purchase", out=out, resume=True)
    assert list(resumed.recommend(**request)) == list(aimed.recommend(**request))
    later = Recommender(epochs=1).fit(events, start_from=out)
    assert later.settings.columns() == aimed.settings.columns()
    assert later.recommend(**request).items[0] == "cart-5"
    assert later.report["test"]["cases"] == later.evaluate(events, target_event="purchase").cases


def test_onnx_takes_them_or_goes_without(aimed, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model = aimed.copy()
    model.add_items({item: item for item in [*model.items, "cart-7"]})
    export_onnx(model, tmp_path / "m.onnx")
    session = runtime.InferenceSession(tmp_path / "m.onnx")
    types = json.loads(session.get_modelmeta().custom_metadata_map["event_types"])
    long = {
        "history": ["home", "list"] * 4,
        "events": ["purchase", "cart"] * 4,
        "times": START + 4.0 ** np.arange(8),
    }
    requests = [asked("cart", DAY), long]

    def padded(name, numbers):
        return np.stack([np.pad(numbers(each[name]), (8 - len(each[name]), 0)) for each in requests])

    inputs = {
        "histories": padded("history", model.items.rows).astype(np.int64),
        "events": padded("events", lambda names: [*map(types.index, names)]),
        "times": padded("times", np.float64),
    }
    for left_out in ((), ("events",), ("events", "times")):
        found = session.run(None, {name: inputs[name] for name in inputs if name not in left_out})[0]
        for scores, request in zip(found, requests, strict=True):
            wanted = model.recommend(**{name: request[name] for name in request if name not in left_out})
            assert scores[model.items.rows(wanted.items)] == pytest.approx([s for _, s in wanted], abs=1e-4)


def test_a_logs_own_descriptions_serve_unless_they_differ_in_every_row(events, tmp_path):
    titles = [f"The {item} page" for item in events["item"].to_pylist()]
    described = events.append_column("Description", pa.array(["damaged", *titles[1:]]))
    quick = SETTINGS | {"epochs": 1, "refit": False}
    prepare(described, tmp_path / "log")
    model = Recommender(**quick).fit(tmp_path / "log")
    assert model.titles["home"] == "The home page" and model.add_items({"new": "The cart page"}) == ["new"]
    assert not Recommender("best-sparse", **quick).fit(described).titles
    reviews = events.append_column("title", pa.array(f"review {n}" for n in range(len(events))))
    assert not read_log(reviews).descriptions
