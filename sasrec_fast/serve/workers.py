"""The threads that do the arithmetic, and the bounded queue before them.

The kernels release the interpreter's lock, so threads use several cores with one copy of the weights.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

if TYPE_CHECKING:
    from ..recommender import Recommender

MAX_WAIT_SECONDS = 1.0
# The queue has room for 8 full batches, or for 512 requests for one list.
MAX_WAITING, _LEAST_WEIGHT = 8_192, 16
_LISTS_IN_CALL = 64  # a larger kernel call is no quicker for each, and holds up those who wait
_FEW_LISTS = 16  # as many as fill the widest vector register

Result = TypeVar("Result")


class OverloadedError(Exception):
    pass


class _Job(NamedTuple):
    model: "Recommender | None"  # None if the work is a function
    work: Any
    weight: int
    since: float
    future: asyncio.Future[Any]


class Workers:
    """Nothing waits for a batch to fill: a thread that comes free takes the requests that have gathered."""

    def __init__(self, count: int) -> None:
        self._pool, self._count, self._idle = ThreadPoolExecutor(count, "worker"), count, count
        self._queue: deque[_Job] = deque()
        self._lock, self._weight = threading.Lock(), 0

    @property
    def waiting(self) -> int:
        return len(self._queue)

    async def call(self, function: Callable[[], Result]) -> Result:
        return await self._submit(None, [function], [_LEAST_WEIGHT])[0]

    async def recommend(self, model: "Recommender", request: dict[str, Any]) -> Any:
        """What `recommend_batch` gives for it."""
        return await self._submit(model, [request], [_LEAST_WEIGHT])[0]

    async def share(self, function: Callable[[list[Any]], list[Result]], whole: list[Any]) -> list[Result]:
        """The threads take equal parts of a long list."""
        parts = -(-len(whole) // _LISTS_IN_CALL)
        pieces = [whole[len(whole) * n // parts : len(whole) * (n + 1) // parts] for n in range(parts)]
        weights = [max(len(piece), _LEAST_WEIGHT) for piece in pieces]
        futures = self._submit(None, [partial(function, piece) for piece in pieces], weights)
        return [found for piece in await asyncio.gather(*futures) for found in piece]

    def _submit(
        self, model: "Recommender | None", works: list[Any], weights: list[int]
    ) -> list[asyncio.Future[Any]]:
        loop, now = asyncio.get_running_loop(), time.monotonic()
        jobs = [_Job(model, *pair, now, loop.create_future()) for pair in zip(works, weights, strict=True)]
        with self._lock:
            late = self._queue and now - self._queue[0].since > MAX_WAIT_SECONDS
            if late or self._weight + sum(weights) > MAX_WAITING:
                raise OverloadedError
            self._queue += jobs
            self._weight += sum(weights)
            started = min(self._idle, len(jobs))
            self._idle -= started
        for _ in range(started):
            self._pool.submit(self._drain)
        return [job.future for job in jobs]

    def _drain(self) -> None:
        while jobs := self._take():
            try:
                results, error = _run(jobs), None
            except Exception as raised:
                results, error = [None] * len(jobs), raised
            with suppress(RuntimeError):  # the loop has ended, so nobody waits
                jobs[0].future.get_loop().call_soon_threadsafe(_settle, jobs, results, error)

    def _take(self) -> list[_Job]:
        with self._lock:
            queue = self._queue
            if not queue:
                self._idle += 1
                return []
            # Only a share of a short queue, so that all threads have work while answers are being sent.
            most = min(max(_FEW_LISTS, len(queue) // (2 * self._count)), _LISTS_IN_CALL)
            jobs = [first := queue.popleft()]
            while first.model and queue and len(jobs) < most:
                if (
                    queue[0].model is not first.model
                    or queue[0].future.get_loop() is not first.future.get_loop()
                ):
                    break
                jobs.append(queue.popleft())
            self._weight -= sum(job.weight for job in jobs)
            return jobs


def _run(jobs: list[_Job]) -> list[Any]:
    if (model := jobs[0].model) is None:
        return [jobs[0].work()]
    return model.recommend_batch([job.work for job in jobs], warn=False)


def _settle(jobs: list[_Job], results: list[Any], error: Exception | None) -> None:
    for job, result in zip(jobs, results, strict=True):
        if job.future.cancelled():
            continue
        if error is None:
            job.future.set_result(result)
        else:
            job.future.set_exception(error)
