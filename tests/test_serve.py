import asyncio
import json
import re
import signal
import socket
import subprocess
import sys

import httpx
import pytest
import torch
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from sasrec_fast import Recommender, SASRec, SASRecConfig
from sasrec_fast.cli import main
from sasrec_fast.serve import app as serve

pytest.importorskip("starlette")

IDS = ["007", "7", "<b>é</b>", *(f"item {n}" for n in range(27))]


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    model = Recommender.from_network(SASRec(SASRecConfig(len(IDS), 8, max_len=5)), IDS, range(len(IDS)))
    model.add_titles({"007": "A title"})
    return model


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    model.save(path := tmp_path_factory.mktemp("served") / "model")
    return str(path)


@pytest.fixture(scope="module")
def ask(model):
    """Calls the application in this process, with no socket."""
    transport = httpx.ASGITransport(serve.create_app(model))

    async def request(method, path, **keywords):
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            return await client.request(method, path, **keywords)

    return lambda method="POST", path="/recommend", **keywords: asyncio.run(request(method, path, **keywords))


@pytest.mark.parametrize(
    "fields",
    [
        {"history": ["007", "item 3"]},
        {"history": [7, "unheard of", "\ud800"], "k": serve.MAX_K},
        {"history": [], "k": 3},
        {"history": ["7"] * serve.MAX_HISTORY, "exclude_seen": False, "allow": ["7", "007", "item 1"]},
        {"history": ["7"], "deny": IDS[4:], "allow": None},
    ],
)
def test_answers_are_those_of_recommend(ask, model, fields):
    answer = ask(content=json.dumps(fields))
    assert answer.status_code == 200 and answer.headers["content-type"] == "application/json"
    assert answer.json() == model.recommend(**fields, warn=False).to_dict() and answer.json()["items"]


def test_health_states_the_limits(ask):
    limits = {"body_bytes": 2**20, "history": 10_000, "k": 1000}
    assert ask("GET", "/health").json() == {"status": "ok", "items": 30, "limits": limits}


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
        ({"history": [7] * (serve.MAX_HISTORY + 1)}, "10,000 at most"),
        *(({"history": [], "k": k}, "from 1 to 1,000") for k in (0, -1, 1001, "5", 2.5, True)),
        ({"history": [], "exclude_seen": "no"}, "true or false"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_request_is_told_why(ask, body, message):
    answer = ask(content=body if isinstance(body, bytes) else json.dumps(body))
    assert answer.status_code == 400 and message in answer.json()["error"]


VALUES = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from([*IDS, "", "².0"])
FIELDS = st.dictionaries(st.sampled_from(["k", "exclude_seen", "allow", "deny"]), VALUES | st.lists(VALUES))


@given(history=st.lists(st.sampled_from(IDS) | st.integers() | st.text()), fields=FIELDS)
def test_no_json_is_a_server_error(ask, history, fields):
    answer = ask(content=json.dumps({"history": history, **fields}))
    assert (answer.status_code, "error" in answer.json()) in [(200, False), (400, True)]


def test_large_and_stalled_bodies_are_cut_short(ask, monkeypatch):
    async def endless():
        while True:
            yield b" " * 2**16

    async def stalled():
        yield b"{"
        await asyncio.Event().wait()

    assert ask(content=b" " * (serve.MAX_BODY_BYTES + 1)).status_code == 413
    assert ask(content=endless()).status_code == 413
    monkeypatch.setattr(serve, "BODY_SECONDS", 0.01)
    assert ask(content=stalled()).status_code == 408


def test_other_routes_point_to_the_right_ones(ask):
    for path, status in (("/", 404), ("/recommend", 405)):
        answer = ask("GET", path)
        assert answer.status_code == status and "POST /recommend" in answer.json()["error"]


def test_a_port_in_use_is_named(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = CliRunner().invoke(main, ["serve", folder, "--port", str(taken.getsockname()[1])])
    assert done.exit_code == 1 and "pick another --port" in done.stderr


def test_a_missing_library_names_its_extra(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert 'pip install -e ".[serve]"' in CliRunner().invoke(main, ["serve", folder]).stderr


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_the_command_listens_on_loopback_and_finishes_its_requests(folder, model, stop):
    command = [sys.executable, "-m", "sasrec_fast", "serve", folder, "--port", "0"]
    body = b'{"history": ["007"]}'
    head = b"POST /recommend HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(
        body
    )
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = "127.0.0.1", int(re.search(r"http://127\.0\.0\.1:(\d+)$", server.stderr.readline())[1])
            with (
                socket.create_connection(address, 120) as client,
                socket.create_connection(address, 120) as idle,
            ):
                with socket.create_connection(address) as leaver:
                    leaver.sendall(head + body[:5])
                client.sendall(head)
                assert client.recv(100).startswith(b"HTTP/1.1 100")
                server.send_signal(stop)
                assert idle.recv(1) == b""  # so the shutdown has begun
                client.sendall(body)
                answer = client.makefile("rb").read()
            assert json.loads(answer.partition(b"\r\n\r\n")[2]) == model.recommend(["007"]).to_dict()
            assert server.wait(120) == 0 and server.stderr.read() == "stopped\n"
        finally:
            server.kill()
