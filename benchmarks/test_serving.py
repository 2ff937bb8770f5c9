"""`sasrec-fast serve` under load on loopback, with the default model. The client shares the machine."""

import itertools
import json
import re
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from sasrec_fast import Recommender

from .harness.case import OURS
from .harness.traffic import load, program, request, served

ROUNDS = 7  # in which the servers take turns
CONNECTIONS, REQUESTS = 32, 3_000
BATCH_CONNECTIONS, BATCH, BATCHES = 4, 250, 24
GROWTH_MB = 1.5  # A leak of 100 bytes a request would show as 2 MB.
# uvicorn uses these libraries if it finds them, and the earlier release did not install them.
EARLIER = {"earlier release": ("httptools", "uvloop"), "earlier release, with our parser and loop": ()}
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
    return len(answer["items"]) == 10 and all(
        abs(entry["score"] - score) < 1e-4 and abs(expected.get(entry["item"], np.inf) - score) < 1e-4
        for entry, score in zip(answer["items"], expected.values(), strict=False)
    )


def resident_mb(server):
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]) * 1024 / 1e6


def report(case, data, who, server, rounds, **target):
    """Gives the median round's rate."""
    rate = np.median([rate for _, rate in rounds])
    case.report(f"{SINGLE}: throughput", rate, "requests/s", data=data, who=who, **target)
    seconds = [seconds for answers, _ in rounds for *_, seconds in answers]
    for name, share in (("median", 0.5), ("99th percentile", 0.99)):
        case.report(f"{SINGLE}: {name}", 1000 * np.quantile(seconds, share), "ms", data=data, who=who)
    case.report("HTTP: start", 1000 * server.start_seconds, "ms", data=data, who=who)
    return rate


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
    turns, count, batch_count = (1, 200, 4) if tiny else (ROUNDS, REQUESTS, BATCHES)

    with ExitStack() as stack:
        servers = {OURS: (ours := stack.enter_context(served(tmp_path / "model", "--workers", threads)))}
        if release := pytestconfig.getoption("release"):
            words = "train", dense.path, "--out", tmp_path / "earlier", "--epochs", 1, "--eval-every", 0
            assert program(release, *words).wait() == 0
            for who, without in EARLIER.items():
                servers[who] = stack.enter_context(
                    served(tmp_path / "earlier", checkout=release, without=without)
                )
        for server in servers.values():
            timed(server, singles, CONNECTIONS, count)
        before, rounds = resident_mb(ours), {who: [] for who in servers}
        for _, (who, server) in itertools.product(range(turns), servers.items()):
            rounds[who].append(timed(server, singles, CONNECTIONS, count))
        growth = resident_mb(ours) - before
        batch_rounds = [timed(ours, batches, BATCH_CONNECTIONS, batch_count) for _ in range(turns)]

    for answers, _ in rounds[OURS]:
        assert all(is_right(json.loads(body), expected[place]) for place, _, body, _ in answers)
    for place, _, body, _ in (answer for answers, _ in batch_rounds for answer in answers):
        pairs = zip(json.loads(body)["answers"], expected[place * size : (place + 1) * size], strict=True)
        assert all(itertools.starmap(is_right, pairs))

    rate = report(case, dense, OURS, ours, rounds.pop(OURS), at_least=1000)
    earlier = [report(case, dense, who, servers[who], rounds[who]) for who in rounds]
    if earlier:
        case.report(f"{SINGLE}: against the earlier release", rate / earlier[0], "x", data=dense, at_least=2)
    what = f"{SINGLE}: memory growth in {turns * count:,} requests"
    case.report(what, growth, "MB", data=dense, at_most=GROWTH_MB)
    what, batch_rate = f"HTTP, batches of {BATCH}", size * np.median([rate for _, rate in batch_rounds])
    case.report(what, batch_rate, "histories/s", data=dense, at_least=8000)
