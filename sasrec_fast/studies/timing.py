"""Seconds an epoch, measured apart from any training and with no evaluation."""

import math
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..data import Histories
from ..training.models import own_randomness
from .lab import Lab
from .runs import DONE, Job, failure

_ROUNDS = 3


class Lap(NamedTuple):
    seconds: float  # for a whole epoch
    steps: int  # in a whole epoch
    share: float  # of them that ran


class Stopwatch:
    """A learner ready to step. Every epoch has the same order, so every SASRec gets the same batches."""

    def __init__(self, job: Job, train: Histories, items: int) -> None:
        self.learner, self.rate, self.step = job.learner(items, len(train)), job.settings.lr, 0
        self.learner.begin(train)
        self.learner.network.train()

    def plan(self) -> float:
        """Seconds to order an epoch, which then has `steps`."""
        started = time.perf_counter()
        self.steps = self.learner.plan_epoch(np.random.default_rng(0))
        return time.perf_counter() - started

    def run(self, count: int = 1, start: int = 0) -> float:
        """Seconds for `count` of the planned steps, which leave their `losses`."""
        started = time.perf_counter()
        self.losses = self.learner.run_steps(start, [self.rate] * count, self.step)
        if not math.isfinite(self.losses[-1]):
            raise FloatingPointError
        self.step += count
        return time.perf_counter() - started

    def lap(self, limit: float) -> Lap:
        """Plans an epoch, and runs at least one of its steps, until they end or take `limit` seconds."""
        planning, done, spent, piece = self.plan(), 0, 0.0, 1
        while done < self.steps and (not done or spent < limit):
            spent, done = spent + self.run(piece, done), done + piece
            piece = int(max(1, min(8 * done, (limit - spent) * done / spent + 1, self.steps - done)))
        share = done / self.steps if self.steps else 1.0
        return Lap(planning + spent / share, self.steps, share)


class Timing(NamedTuple):
    status: str
    laps: Sequence[Lap] = ()

    @property
    def seconds(self) -> float | None:
        return statistics.median(lap.seconds for lap in self.laps) if self.laps else None


def time_epochs(lab: Lab, jobs: Sequence[Job], limit: float) -> list[Timing]:
    """All in one run, taking turns, so that a drift in the machine's speed falls on all alike."""

    def measure() -> dict[str, Any]:
        lab.tell(f"timing {len(jobs)} models on {_ROUNDS} epochs each: keep the machine quiet")
        with own_randomness():
            return {"timings": _take_turns(jobs, lab.split.train, len(lab.split.log.items), limit)}

    if lab.options.timing == "skip":
        return [Timing("not timed")] * len(jobs)
    limit = math.inf if lab.options.full else limit / 8 if lab.options.quick else limit
    # When a run stops does not change what its epochs cost.
    keys = [job.changed(epochs=1, patience=0).key() for job in jobs]
    facts = lab.timed({"epochs": keys, "limit": str(limit)}, measure)
    return [Timing(status, [Lap(*lap) for lap in laps]) for status, laps in facts["timings"]]


def _take_turns(jobs: Sequence[Job], train: Histories, items: int, limit: float) -> list[Timing]:
    watches: dict[int, Stopwatch] = {}
    timings = [Timing(DONE)] * len(jobs)
    for _ in range(_ROUNDS):
        for index, job in enumerate(jobs):
            if timings[index].status != DONE:
                continue
            try:
                if index not in watches:
                    watches[index] = Stopwatch(job, train, items)
                    watches[index].lap(min(limit, 0.2))  # a warm-up
                timings[index] = Timing(DONE, [*timings[index].laps, watches[index].lap(limit)])
            except (FloatingPointError, MemoryError, RuntimeError) as error:
                timings[index] = Timing(failure(error))
                watches.pop(index, None)
    return timings
