"""`sasrec-fast serve` under load on loopback, with the default model. The client shares the machine."""

import itertools
import json
import re
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from sasrec_fast import Recommender

from .harness.case import OURS
from .harness.traffic import load, program, request, served

CONNECTIONS, REQUESTS = 32, 20_000
BATCH_CONNECTIONS, BATCH, BATCHES = 4, 250, 120
GROWTH_MB = 1.5  # A leak of 100 bytes a request would show as 2 MB.
SINGLE = f"HTTP, {CONNECTIONS} connections"


def timed(server, requests, connections, count):
    """The answers, and how many came a second."""
    start = time.perf_counter()
    answers = load(server.port, requests, connections, lambda sent: sent < count)
    rate = count / (time.perf_counter() - start)
    assert [status for _, status, _, _ in answers] == [200] * count
    return answers, rate


def is_right(answer, expected):
    """A batch rounds otherwise than one history, so items with all but equal scores may change places."""
    found = [[entry["score"], expected.get(entry["item"], np.nan)] for entry in answer["items"]]
    return np.allclose(found, np.array(list(expected.values()))[:10, None], atol=1e-4)


def resident_mb(server):
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]) * 1024 / 1e6


def report(case, data, who, server, answers, rate, **target):
    case.report(f"{SINGLE}: throughput", rate, "requests/s", data=data, who=who, **target)
    for name, share in (("median", 0.5), ("99th percentile", 0.99)):
        seconds = np.quantile([seconds for *_, seconds in answers], share)
        case.report(f"{SINGLE}: {name}", 1000 * seconds, "ms", data=data, who=who)
    case.report("HTTP: start", 1000 * server.start_seconds, "ms", data=data, who=who)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the server's memory from /proc")
def test_requests(case, dense, tiny, threads, tmp_path, pytestconfig):
    pytest.importorskip("uvicorn")
    # How long a model has trained does not change its speed.
    brief = {"epochs": 1, "validation_users": 500, "test_users": 500, "refit": False}
    model = Recommender(**brief).fit(dense.path, out=tmp_path / "model")
    histories = [dense.split.log.items.texts(rows) for rows in itertools.islice(dense.split.train, 1000)]
    expected = [dict(model.recommend(history, 20)) for history in histories]
    asked = [{"history": history, "k": 10} for history in histories]
    singles = [request("/recommend", fields) for fields in asked]
    size = min(BATCH, len(asked))
    batches = [
        request("/recommend/batch", {"requests": asked[start : start + size]})
        for start in range(0, len(asked) - size + 1, size)
    ]
    count, batch_count = (200, 4) if tiny else (REQUESTS, BATCHES)

    with served(tmp_path / "model", "--workers", threads) as server:
        timed(server, singles, CONNECTIONS, count // 2)
        before = resident_mb(server)
        answers, rate = timed(server, singles, CONNECTIONS, count)
        growth = resident_mb(server) - before
        timed(server, batches, BATCH_CONNECTIONS, BATCH_CONNECTIONS)
        batch_answers, batch_rate = timed(server, batches, BATCH_CONNECTIONS, batch_count)
    assert all(is_right(json.loads(body), expected[place]) for place, _, body, _ in answers)
    for place, _, body, _ in batch_answers:
        pairs = zip(json.loads(body)["answers"], expected[place * size : (place + 1) * size], strict=True)
        assert all(itertools.starmap(is_right, pairs))

    report(case, dense, OURS, server, answers, rate, at_least=2000)
    case.report(f"{SINGLE}: memory growth in {count:,} requests", growth, "MB", data=dense, at_most=GROWTH_MB)
    what = f"HTTP, batches of {BATCH} on {BATCH_CONNECTIONS} connections"
    case.report(what, size * batch_rate, "histories/s", data=dense, at_least=8000)

    if release := pytestconfig.getoption("release"):
        words = "train", dense.path, "--out", tmp_path / "earlier", "--epochs", 1, "--eval-every", 0
        assert program(release, *words).wait() == 0
        with served(tmp_path / "earlier", checkout=release) as server:
            timed(server, singles, CONNECTIONS, count // 20)
            answers, earlier_rate = timed(server, singles, CONNECTIONS, count // 2)
        report(case, dense, "earlier release", server, answers, earlier_rate)
        case.report(
            f"{SINGLE}: against the earlier release", rate / earlier_rate, "x", data=dense, at_least=2
        )
