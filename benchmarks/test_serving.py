"""`sasrec-fast serve` under load from 32 connections on loopback. The client shares the machine."""

import asyncio
import itertools
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from sasrec_fast import Recommender, SASRec

CONNECTIONS = 32
# The allocator's arenas are 1 MB each. A leak of 100 bytes a request would show as 2 MB.
REQUESTS, GROWTH_MB = 20_000, 1.5


async def load(port, cases, count):
    """Sends `count` requests. Gives each one's seconds, and how many answers were not the right one."""
    work, seconds, wrong = itertools.islice(itertools.cycle(cases), count), [], 0

    async def connection():
        nonlocal wrong
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for request, expected in work:
            start = time.perf_counter()
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
            seconds.append(time.perf_counter() - start)
            found = [entry["item"] for entry in json.loads(body).get("items", ())]
            wrong += not head.startswith(b"HTTP/1.1 200") or found != expected
        writer.close()
        await writer.wait_closed()

    async with asyncio.timeout(120):
        await asyncio.gather(*(connection() for _ in range(CONNECTIONS)))
    return seconds, wrong


def resident_mb(process):
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024 / 1e6


@pytest.mark.skipif(sys.platform != "linux", reason="reads the server's memory from /proc")
def test_requests(case, dense, tiny, tmp_path):
    pytest.importorskip("uvicorn")
    model = Recommender.from_network(SASRec(dense.config), dense.split.log.items)
    model.save(tmp_path / "model")
    cases = []
    for rows in itertools.islice(dense.split.train, 1000):
        history = model.items.texts(rows)
        body = json.dumps({"history": history, "k": 10}).encode()
        head = f"POST /recommend HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        cases.append((head.encode() + body, [item for item, _ in model.recommend(history)]))

    command = [sys.executable, "-m", "sasrec_fast", "serve", tmp_path / "model", "--port", "0"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, cwd=Path(__file__).parents[1]
    ) as server:
        try:
            port = next(int(found[1]) for line in server.stderr if (found := re.search(r"\.1:(\d+)", line)))
            count = 200 if tiny else REQUESTS
            asyncio.run(load(port, cases, count // 10))
            before, start = resident_mb(server), time.perf_counter()
            seconds, wrong = asyncio.run(load(port, cases, count))
            rate, growth = count / (time.perf_counter() - start), resident_mb(server) - before
            server.terminate()
            assert server.wait(30) == 0
        finally:
            server.kill()

    assert len(seconds) == count and not wrong
    what = f"HTTP, {CONNECTIONS} connections"
    case.report(f"{what}: throughput", rate, "requests/s", data=dense, at_least=1000)
    case.report(f"{what}: 99th percentile", 1000 * np.quantile(seconds, 0.99), "ms", data=dense)
    case.report(f"{what}: memory growth in {count:,} requests", growth, "MB", data=dense, at_most=GROWTH_MB)
