import asyncio
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import torch

from sasrec_fast import Recommender, SASRec, SASRecConfig

pytest.importorskip("msgspec")

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def model():
    import pyarrow as pa

    torch.manual_seed(0)
    ids = ["007", "7", "<b>é</b>", *(f"item {n}" for n in range(27))]
    model = Recommender.from_network(SASRec(SASRecConfig(len(ids), 8, max_len=5)), ids, range(len(ids)))
    described = {"title": ["A title", "Seven", "Gone"], "category": ["x", "x|y", "x"]}
    model.update_items(pa.table({"item": ["007", "7", "item 26"], "available": [1, 1, 0], **described}))
    model.use_log(pa.table({"user": ["ann", "ann", "17"], "item": ["item 1", "item 2", "7"]}))
    return model


@pytest.fixture(scope="session")
def folder(model, tmp_path_factory):
    model.copy().save(path := tmp_path_factory.mktemp("served") / "model")
    return str(path)


@pytest.fixture(scope="session")
def client_of():
    """Calls an application in this process, with no socket."""
    return lambda app: httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1")


@pytest.fixture(scope="session")
def asking(client_of):
    async def request(app, method, path, **keywords):
        async with client_of(app) as client:
            return await client.request(method, path, **keywords)

    return lambda app: (
        lambda path="/recommend", method="POST", **more: asyncio.run(request(app, method, path, **more))
    )


@pytest.fixture(scope="session")
def until():
    def wait(condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    return wait


@pytest.fixture(scope="session")
def listening(until):
    """Serves an application from a thread, and gives its port."""
    import uvicorn

    from sasrec_fast.serve.connections import Connection, bound

    @contextmanager
    def listen(app):
        server = uvicorn.Server(
            uvicorn.Config(app, http=Connection, lifespan="off", ws="none", log_config=None)
        )
        with bound("127.0.0.1", 0, may_be_public=False) as listener:
            (thread := threading.Thread(target=server.run, args=([listener],))).start()
            try:
                until(lambda: server.started)
                yield listener.getsockname()[1]
            finally:
                server.should_exit = True
                thread.join()

    return listen


@pytest.fixture
def served(tmp_path):
    """Runs the command, after any `prelude` of Python. Its stdout goes to the file `log`."""

    @contextmanager
    def serve(*words, prelude=""):
        command = [sys.executable, "-c", f"{prelude}\nfrom sasrec_fast.cli import main; main()"]
        command += ["serve", *map(str, words), "--port", "0"]
        options = {"env": os.environ | {"PYTHONPATH": str(ROOT)}, "stderr": subprocess.PIPE, "text": True}
        log = tmp_path / "requests.jsonl"
        with log.open("w") as file, subprocess.Popen(command, stdout=file, **options) as process:
            try:
                addresses = (re.search(r"http://127\.0\.0\.1:(\d+)$", line) for line in process.stderr)
                url, port = next(filter(None, addresses)).group(0, 1)
                with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                    yield SimpleNamespace(process=process, port=int(port), client=client, log=log)
            finally:
                process.kill()

    return serve
