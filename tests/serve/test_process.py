"""The command, its signals and its connections."""

import json
import os
import signal
import socket
import sys

import pytest
from click.testing import CliRunner

from sasrec_fast import Recommender
from sasrec_fast.cli import main
from sasrec_fast.serve import connections, create_app
from sasrec_fast.serve.records import RequestLog, Tally

BODY = b'{"history": ["007"]}'
HEAD = b"POST /recommend HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n" % len(BODY)


def connected(port, sent=b""):
    client = socket.create_connection(("127.0.0.1", port), 120)
    client.sendall(sent)
    return client


def test_a_port_in_use_is_named(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = CliRunner().invoke(main, ["serve", folder, "--port", str(taken.getsockname()[1])])
    assert done.exit_code == 1 and "pick another --port" in done.stderr


def test_a_missing_library_names_its_extra(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert 'pip install -e ".[serve]"' in CliRunner().invoke(main, ["serve", folder]).stderr


@pytest.mark.parametrize(
    ("key", "flags", "tries"), [("", [], False), (" ", [], False), ("k", [], True), ("", ["--no-key"], True)]
)
def test_listening_beyond_loopback_needs_a_key_or_a_flag(folder, monkeypatch, key, flags, tries):
    def never(*_, **__):
        raise OSError(0, "a stand-in was asked")

    monkeypatch.setattr(socket, "create_server", never)
    done = CliRunner(env={connections.KEY_SETTING: key}).invoke(
        main, ["serve", folder, "--host", "0.0.0.0", *flags]
    )
    assert done.exit_code == 1 and ("a stand-in was asked" if tries else "--no-key") in done.stderr


def test_a_connection_that_stalls_before_its_body_is_closed(model, listening, monkeypatch):
    monkeypatch.setattr(connections, "HEADER_SECONDS", 0.5)
    with listening(create_app(model)) as port:
        for after_a_request in (False, True):
            clients = [connected(port, (HEAD + b"\r\n" + BODY) * after_a_request) for _ in range(2)]
            for client, stump in zip(clients, (HEAD, b"\r\n"), strict=True):
                assert not after_a_request or client.recv(12) == b"HTTP/1.1 200"
                client.sendall(stump)
            for client in clients:
                with client:
                    assert (b"items" in client.makefile("rb").read()) == after_a_request
        with connected(port) as silent:
            assert silent.recv(1) == b""
        monkeypatch.setattr(connections, "HEADER_SECONDS", 1000)
        with connected(port, HEAD + b"Endless: ") as client, pytest.raises(ConnectionError):
            for _ in range(1000):
                client.sendall(b"x" * 2**16)


def test_a_log_that_nobody_reads_holds_up_nothing():
    reader, writer = os.pipe()
    log = RequestLog(writer)
    with log.writing():
        for _ in range(5000):  # far more than a pipe holds
            log.add(Tally("/recommend", "v", 200), 0.001)
    with open(reader) as lines:
        assert [json.loads(next(lines))["ms"] for _ in range(5000)] == [1] * 5000
    os.close(writer)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_finishes_requests_and_refuses_those_that_never_arrive(served, folder, stop):
    head, prelude = (
        HEAD + b"Expect: 100-continue\r\n\r\n",
        "import sasrec_fast.serve.running as r; r.SHUTDOWN_SECONDS = 2",
    )
    with served(folder, "--keep-alive", 1, prelude=prelude) as server:
        with connected(server.port, HEAD + b"\r\n" + BODY) as kept:
            assert (
                kept.makefile("rb").read().startswith(b"HTTP/1.1 200")
            )  # to its end: it is closed when idle
        connected(server.port, head + BODY[:5]).close()
        with (
            connected(server.port) as idle,
            connected(server.port, head) as client,
            connected(server.port, head) as slow,
        ):
            assert client.recv(100).startswith(b"HTTP/1.1 100") and slow.recv(100).startswith(b"HTTP/1.1 100")
            server.process.send_signal(stop)
            assert idle.recv(1) == b""  # so the shutdown has begun
            client.sendall(BODY)
            answer, refusal = (each.makefile("rb").read() for each in (client, slow))
        assert server.process.wait(120) == 0
        said = server.process.stderr.read()
    model = Recommender.load(folder)
    assert json.loads(answer.partition(b"\r\n\r\n")[2]) == model.recommend(["007"]).to_dict() | {
        "model": model.version
    }
    assert refusal.startswith(b"HTTP/1.1 503") and b'{"error":"the server is stopping' in refusal
    assert said.endswith("stopped\n") and "Traceback" not in said
    lines = [json.loads(line) for line in server.log.read_text().splitlines()]
    assert [line["status"] for line in lines] == [200, 408, 200, 503] and lines[0]["ids"] == 1
    assert {
        value for line in lines for name, value in line.items() if type(value) is str and name != "time"
    } == {
        "/recommend",
        model.version,
    }
