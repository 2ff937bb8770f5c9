"""A server in a process of its own, and requests to it over loopback."""

import asyncio
import itertools
import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).parents[2]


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
    work, answers = itertools.takewhile(going_on, itertools.count()), []

    async def connection():
        reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 22)
        for sent in work:
            place, start = sent % len(requests), time.perf_counter()
            writer.write(requests[place])
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
            answers.append((place, int(head[9:12]), body, time.perf_counter() - start))
        writer.close()
        await writer.wait_closed()

    async def all_connections():
        async with asyncio.timeout(600):
            await asyncio.gather(*(connection() for _ in range(connections)))

    asyncio.run(all_connections())
    return answers
