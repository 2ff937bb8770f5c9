"""What the server tells its operators: metrics, and a line for each request. Neither ever holds an id."""

import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from typing import TYPE_CHECKING, Any

import msgspec
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector
from prometheus_client.exposition import generate_latest

if TYPE_CHECKING:
    from ..recommender import Recommendations

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_COUNTED = {
    "lists": "Lists that were given",
    "fallbacks": "Lists of popular items, given as a history had no known item",
    "ids": "Item ids in requests",
    "unknown_ids": "Distinct item ids in each request that the model does not know",
    "unknown_users": "Users who were named, and whom the log does not have",
}
_ID_LISTS = ("history", "allow", "deny", "candidates")
_KEPT_LINES, _FLUSH_SECONDS = 50_000, 0.2


@dataclass(slots=True)
class Tally:
    """Of one request."""

    route: str
    model: str
    status: int = 500
    lists: int = 0
    fallbacks: int = 0
    ids: int = 0
    unknown_ids: int = 0
    unknown_users: int = 0

    def count(self, ids: int, found: "Recommendations") -> None:
        self.lists += 1
        self.fallbacks += found.popular
        self.ids += ids
        self.unknown_ids += len(found.unknown)
        self.unknown_users += found.unknown_user


def ids_in(arguments: dict[str, Any]) -> int:
    return sum([len(arguments[name]) for name in _ID_LISTS if name in arguments])


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        own: dict[str, Any] = {"namespace": "sasrec", "registry": self._registry}
        requests = Counter("requests", "Requests that were answered", ["route", "status"], **own)
        seconds = Histogram("request_seconds", "Time to answer", ["route"], buckets=_BUCKETS, **own)
        self._requests, self._seconds = cache(requests.labels), cache(seconds.labels)
        self._counters = {name: Counter(name, meaning, **own) for name, meaning in _COUNTED.items()}
        self._model = Info("model", "The model in use", **own)
        self._age = Gauge("model_age_seconds", "Since the model in use was saved", **own)
        self._problems = Gauge("problems", "Changed files that cannot be used", **own)
        self._waiting = Gauge("waiting", "Requests, or parts of batches, in the queue", **own)

    def add(self, tally: Tally, seconds: float) -> None:
        self._requests(tally.route, tally.status).inc()
        self._seconds(tally.route).observe(seconds)
        for name, counter in self._counters.items():
            if count := getattr(tally, name):
                counter.inc(count)

    def text(self, version: str, age: float, problems: int, waiting: int) -> bytes:
        self._model.info({"version": version})
        self._age.set(age)
        self._problems.set(problems)
        self._waiting.set(waiting)
        return generate_latest(self._registry)


class RequestLog:
    """JSON lines, written by a thread of their own. If their reader stalls, lines are lost, not requests."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._entries: deque[tuple[float, float, Tally]] = deque(maxlen=_KEPT_LINES)

    def add(self, tally: Tally, seconds: float) -> None:
        self._entries.append((time.time(), seconds, tally))

    @contextmanager
    def writing(self) -> Iterator[None]:
        done = threading.Event()

        def write() -> None:
            while not done.wait(_FLUSH_SECONDS):
                self._flush()
            self._flush()

        (thread := threading.Thread(target=write, name="request log", daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join(1)

    def _flush(self) -> None:
        entries = [self._entries.popleft() for _ in range(len(self._entries))]
        lines = [
            {
                "time": datetime.fromtimestamp(at, UTC),
                "ms": round(1000 * seconds, 2),
                **msgspec.to_builtins(tally),
            }
            for at, seconds, tally in entries
        ]
        text = msgspec.json.Encoder().encode_lines(lines)
        with suppress(OSError):  # a full disk or a closed pipe
            while text:  # not through sys.stdout, whose lock a stalled write would keep as Python exits
                text = text[os.write(self._descriptor, text) :]
