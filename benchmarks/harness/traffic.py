"""A server in a process of its own, and requests to it over loopback."""

import itertools
import json
import os
import re
import selectors
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).parents[2]
_HEAD = re.compile(rb"HTTP/1.1 (\d+).*?content-length: (\d+).*?\r\n\r\n", re.DOTALL)


def program(checkout, *words, without=(), **options):
    """The command line of any checkout, as if the libraries in `without` were not installed."""
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({without})); from sasrec_fast.cli import main; main()"
    )
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    command = [sys.executable, "-c", code, *map(str, words)]
    return subprocess.Popen(command, cwd=checkout, env=environment, text=True, **options)


@contextmanager
def served(model, *words, checkout=ROOT, without=()):
    start, pipes = time.perf_counter(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with program(checkout, "serve", model, "--port", 0, *words, without=without, **pipes) as process:
        try:
            port = next(int(found[1]) for line in process.stderr if (found := re.search(r"\.1:(\d+)$", line)))
            yield SimpleNamespace(port=port, pid=process.pid, start_seconds=time.perf_counter() - start)
            process.terminate()
            assert process.wait(30) == 0
        finally:
            process.kill()


def request(path, fields):
    body = json.dumps(fields).encode()
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


def load(port, requests, connections, going_on):
    """Goes round the requests while `going_on(sent)`. Gives each one's place, status, body and seconds."""
    work, answers, asked = itertools.takewhile(going_on, itertools.count()), [], {}

    def send_next(connection):
        if (sent := next(work, None)) is None:
            waiting.unregister(connection)
        else:
            asked[connection] = sent % len(requests), time.perf_counter(), bytearray()
            connection.sendall(requests[sent % len(requests)])

    # Plain sockets, as asyncio's streams would take a tenth of the cores from the server.
    with selectors.DefaultSelector() as waiting, ExitStack() as stack:
        for _ in range(connections):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            waiting.register(connection, selectors.EVENT_READ)
            send_next(connection)
        while waiting.get_map():
            ready = waiting.select(600)
            assert ready, "the server has stopped answering"
            for connection in (key.fileobj for key, _ in ready):
                place, start, received = asked[connection]
                received += (piece := connection.recv(1 << 16))
                assert piece, "the server closed a connection"
                if (head := _HEAD.match(received)) and len(received) == head.end() + int(head[2]):
                    answers.append((place, int(head[1]), received[head.end() :], time.perf_counter() - start))
                    send_next(connection)
    return answers
