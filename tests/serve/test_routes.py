"""The application, with no socket."""

import asyncio
import json
import threading

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from starlette.applications import Starlette
from starlette.routing import Mount

from sasrec_fast.serve import app, create_app, messages, workers
from sasrec_fast.serve.messages import MAX_BATCH, MAX_BODY_BYTES, MAX_HISTORY, MAX_K

IDS = ["007", "7", "<b>é</b>", *(f"item {n}" for n in range(27))]
VERSION = {"model": "unsaved"}


@pytest.fixture(scope="module")
def ask(model, asking):
    return asking(create_app(model, workers=2))


@pytest.mark.parametrize(
    "fields",
    [
        {"history": ["007", "item 3"]},
        {"history": [7, "unheard of", "\ud800"], "k": MAX_K},
        {"history": [], "k": 3},
        {"history": ["7"] * MAX_HISTORY, "exclude_seen": False, "allow": ["7", "007", "item 1"]},
        {"history": ["7"], "deny": IDS[4:], "allow": None},
        {"user": "ann", "history": ["7"], "categories": ["x"]},
        {"user": 17},
        {"user": "newcomer", "deny": ["mistyped"]},
    ],
)
def test_answers_are_those_of_recommend(ask, model, fields):
    answer = ask(content=json.dumps(fields))
    assert answer.status_code == 200 and answer.headers["content-type"] == "application/json"
    assert answer.json() == model.recommend(**fields, warn=False).to_dict() | VERSION
    assert msgspec.convert(answer.json(), messages.Answer).items


def test_similar_and_rank_are_those_of_python(ask, model):
    fields = {"item": 7, "k": 3, "deny": ["007", "?"], "together": True}
    assert ask("/similar", json=fields).json() == model.similar(**fields, warn=False).to_dict() | VERSION
    answer = ask("/rank", json={"user": "ann", "candidates": ["7", "?", "item 26", "007"]}).json()
    assert answer == model.rank(["item 1", "item 2"], ["7", "007"]).to_dict() | VERSION | {"unknown": ["?"]}
    assert ask("/rank", json={"history": ["7"], "candidates": ["item 26"]}).json()["items"] == []
    assert "does not know the item '?'" in ask("/similar", json={"item": "?"}).json()["error"]


def test_a_batch_keeps_its_order_across_workers_and_refuses_requests_singly(ask, model):
    requests = [{"history": [IDS[n % 30]], "k": 1 + n % 7} for n in range(MAX_BATCH - 1)]
    answer = ask(
        "/recommend/batch", json={"requests": [{"history": [], "categories": ["z"]}, *requests]}
    ).json()
    refused, *answers = msgspec.convert(answer, messages.Answers).answers
    assert "no item has the category 'z'" in refused["error"]
    assert [[row["item"] for row in each["items"]] for each in answers] == [
        model.recommend(**fields).items for fields in requests
    ]
    assert ask("/recommend/batch", json={"requests": []}).json() == {"answers": []} | VERSION
    mixed = [{"user": 17, "k": 0}, 5, {"history": [], "categories": ["z"]}, {"user": 17}]
    wrong, _, _, right = ask("/recommend/batch", content=json.dumps({"requests": mixed})).json()["answers"]
    assert wrong == {"error": "k must be a whole number from 1 to 1,000"}
    assert [row["item"] for row in right["items"]] == model.recommend(user=17).items
    marked = json.dumps({"requests": [{"history": ["\ud800"]}, {"user": 17}]}).encode("utf-8-sig")
    assert ask("/recommend/batch", content=marked).json()["answers"][1]["items"]
    assert ask("/recommend/batch", json={"requests": requests * 2}).status_code == 400


def test_nulls_and_a_byte_order_mark_change_nothing(ask):
    body = '{"history": ["7"], "k": null, "exclude_seen": null, "deny": null}'
    assert ask(content=body.encode("utf-8-sig")).json() == ask(json={"history": ["7"]}).json()


def test_items_are_found_by_id_and_by_words(ask):
    def found(text):
        answer = ask("/items", "GET", params={"q": text}).json()
        return [entry.item for entry in msgspec.convert(answer, messages.Matches).items]

    assert (found("7"), found("TITLE a"), found("none")) == (["7", "item 17", "item 7", "007"], ["007"], [])


def test_health_states_the_version_and_the_limits(ask):
    health = msgspec.convert(ask("/health", "GET").json(), messages.Health)
    assert (health.status, health.items, health.model) == ("ok", 30, "unsaved")
    assert health.limits.items() >= {"body_bytes": 2**20, "history": 10_000, "k": 1000}.items()


def test_the_openapi_document_has_every_route(ask, model):
    document = ask("/openapi.json", "GET").json()
    assert create_app(model).paths.keys() == {*document["paths"], "/", "/openapi.json"}
    assert "categories" in document["components"]["schemas"]["Rank"]["properties"]


def test_metrics_count_requests_unknown_ids_and_fallbacks(asking, model):
    ask = asking(create_app(model))
    ask(json={"history": ["7", "007", "secret"]})
    ask("/recommend/batch", json={"requests": [{"history": ["secret"]}, {"user": "secret"}]})
    ask("/secret")
    ask(json={})
    text = ask("/metrics", "GET").text
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    found = {(each.name.removeprefix("sasrec_"), *each.labels.values()): each.value for each in samples}
    counted = ("lists", "fallbacks", "ids", "unknown_ids", "unknown_users")
    assert [found[f"{name}_total",] for name in counted] == [3, 2, 4, 2, 1]
    assert found["requests_total", "/recommend", "400"] == found["requests_total", "other", "404"] == 1
    assert found["request_seconds_count", "/recommend"] == 2 and "secret" not in text


def test_a_key_guards_all_but_health_the_document_and_the_page(asking, model):
    guarded = create_app(model, key="sésame")
    ask = asking(guarded)
    for headers in ({}, {"authorization": "Bearer wrong"}, {"authorization": "Bearer"}):
        let_in = {
            path
            for path, route in guarded.paths.items()
            if ask(path, route.methods[0], headers=headers).status_code != 401
        }
        assert let_in == {"/health", "/openapi.json", "/"}
    for name, value in (("authorization", "Bearer sésame"), ("x-api-key", "sésame")):
        assert ask(json={"history": []}, headers={name: value.encode()}).status_code == 200


def test_waiting_requests_share_a_call_and_too_many_are_refused_at_once(client_of, model, monkeypatch):
    slow, sizes, busy, go = model.copy(), [], threading.Event(), threading.Event()

    def held_up(requests, **options):
        sizes.append(len(requests))
        busy.set()
        go.wait(120)
        return model.recommend_batch(requests, **options)

    async def crowd():
        async with client_of(create_app(slow)) as client:

            def send(item):
                return asyncio.ensure_future(client.post("/recommend", json={"history": [item]}))

            first = send("7")
            await asyncio.to_thread(busy.wait)
            others = [send(item) for item in IDS[:11]]
            await asyncio.wait(others, return_when=asyncio.FIRST_COMPLETED)
            monkeypatch.setattr(workers, "MAX_WAITING", 10**6)
            monkeypatch.setattr(workers, "MAX_WAIT_SECONDS", -1)
            late, health = await send("7"), await client.get("/health")
            go.set()
            return await asyncio.gather(first, *others), late, health

    monkeypatch.setattr(slow, "recommend_batch", held_up)
    monkeypatch.setattr(workers, "MAX_WAITING", 10 * 16)
    monkeypatch.setattr(workers, "_FEW_LISTS", 8)
    monkeypatch.setattr(workers, "MAX_WAIT_SECONDS", 1000)
    (*answers, refused), late, health = asyncio.run(crowd())
    assert (refused.status_code, late.status_code, health.status_code) == (503, 503, 200)
    assert sizes == [1, 8, 2] and refused.headers["retry-after"] == "1"
    for item, answer in zip(["7", *IDS[:10]], answers, strict=True):
        assert [row["item"] for row in answer.json()["items"]] == model.recommend([item]).items


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "not JSON"),
        (b'{"history": [', "not JSON"),
        (b"\xff\xfe\xfd", "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b'{"history": [%s]}' % (b"1" * 5000), "not JSON"),
        (["7"], "JSON object"),
        ({"k": 3}, "no history"),
        ({"histroy": []}, "Did you mean 'history'"),
        *(({"history": ids}, "history must be a list") for ids in ("7", [1.5], [True], [None], [["7"]])),
        ({"history": [], "deny": "7"}, "deny must be a list"),
        ({"history": [7] * (MAX_HISTORY + 1)}, "10,000 at most"),
        *(({"history": [], "k": k}, "from 1 to 1,000") for k in (0, -1, 1001, "5", 2.5, True)),
        ({"history": [], "exclude_seen": "no"}, "true or false"),
        ({"user": ["ann"]}, "user must be an id"),
        ({"history": [], "categories": "x"}, "categories must be a list of names"),
        ({"history": [], "categories": ["\ud800"]}, "no item has the category"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_request_is_told_why(ask, body, message):
    answer = ask(content=body if isinstance(body, bytes) else json.dumps(body))
    assert answer.status_code == 400 and message in answer.json()["error"]


VALUES = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from([*IDS, "", "².0"])
FIELDS = st.dictionaries(
    st.sampled_from(["k", "exclude_seen", "allow", "deny", "user", "categories", "explain"]),
    VALUES | st.lists(VALUES),
)


@given(history=st.lists(st.sampled_from(IDS) | st.integers() | st.text()), fields=FIELDS)
def test_no_json_is_a_server_error(ask, history, fields):
    answer = ask(content=json.dumps({"history": history, **fields}))
    assert (answer.status_code, "error" in answer.json()) in [(200, False), (400, True)]


ODD_TIMES = ["1e999", "9" * 400, "0000-00-00", "9999-12-31T23:59:59-23:59", "nan", "²", "\ud800", 10**400]
DETAILS = st.lists(VALUES | st.text() | st.sampled_from(ODD_TIMES), min_size=1, max_size=1)


@given(name=st.sampled_from(["times", "events"]), values=DETAILS)
def test_no_time_or_type_is_a_server_error(ask, name, values):
    assert ask(content=json.dumps({"history": ["7"], name: values})).status_code in (200, 400)


def test_large_and_stalled_bodies_are_cut_short(ask, monkeypatch):
    async def endless():
        while True:
            yield b" " * 2**16

    async def stalled():
        yield b"{"
        await asyncio.Event().wait()

    assert ask(content=b" " * (MAX_BODY_BYTES + 1)).status_code == 413
    assert ask(content=endless()).status_code == 413
    monkeypatch.setattr(app, "BODY_SECONDS", 0.01)
    assert ask(content=stalled()).status_code == 408


def test_other_routes_point_to_the_right_ones(ask):
    for path, status in (("/nowhere", 404), ("/recommend", 405)):
        answer = ask(path, "GET")
        assert answer.status_code == status and "POST /recommend" in answer.json()["error"]


def test_the_application_can_be_mounted_in_another(model, asking):
    ask = asking(Starlette(routes=[Mount("/shop", create_app(model))]))
    assert (
        ask("/shop/recommend", json={"history": ["7"]}).json() == model.recommend(["7"]).to_dict() | VERSION
    )
