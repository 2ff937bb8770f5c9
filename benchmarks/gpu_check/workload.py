"""The data and the model that every part uses: the paper's, on a log generated in MovieLens-1M's shape."""

import time
from collections.abc import Callable, Iterator
from statistics import median

import numpy as np
import torch

from sasrec_fast import Objective, SASRec, SASRecConfig
from sasrec_fast.data import leave_one_out
from sasrec_fast.data.generated import Shape, generate, generated_like
from sasrec_fast.data.windows import epoch_windows
from sasrec_fast.model.learner import as_ragged
from sasrec_fast.ops.backend import Backend, has_bf16
from sasrec_fast.ops.step import Plan, Stepper, StepSettings
from sasrec_fast.spec.config import AdamSettings
from sasrec_fast.spec.packed import Ragged

# A name, and what works out its row: figures, and "ok".
Checks = Iterator[tuple[str, Callable[[], dict]]]

_MOST_CYCLES_A_MILLISECOND = 3e6


class Workload:
    def __init__(self, tiny: bool) -> None:
        self.tiny, self.device = tiny, torch.device("cpu" if tiny else "cuda")
        self.half = "bf16" if tiny or has_bf16(self.device) else "fp16"  # what training takes on this card
        log = generate(Shape(4, 12, 28, shortest=5, longest=9)) if tiny else generated_like("ml-1m")
        self.split = leave_one_out(log)
        items = int(log.histories.items.max())
        self.config = SASRecConfig(items, 10, 1, 1, 8) if tiny else SASRecConfig(items)
        self.batch_size, self.rate, self.rounds = (2, 0.02, 1) if tiny else (128, 0.001, 5)
        self.events = as_ragged(self.split.train).values
        self.seen = as_ragged(self.split.train.distinct())
        # One batch's numbers of tokens.
        self.lengths = (self.plan().windows.lengths[: self.batch_size] - 1).tolist()

    def plan(self, epoch: int = 0, steps: int | None = None) -> Plan:
        windows = epoch_windows(self.split.train, self.config.max_len, False, np.random.default_rng(epoch))
        users, starts, ends = map(torch.from_numpy, windows)
        count = -(-len(users) // self.batch_size)
        rates = [self.rate] * min(count, steps or count)
        return Plan(
            Ragged(self.events, starts, ends), self.seen.take(users), self.batch_size, epoch * count, rates
        )

    def stepper(self, backend: Backend, precision: str, objective: Objective | None = None) -> Stepper:
        """On a new model, the same each time."""
        torch.manual_seed(0)
        weights = SASRec(self.config).to(self.device).weights()
        settings = StepSettings(objective=objective or Objective(), adam=AdamSettings(), precision=precision)
        return backend.stepper(weights, self.config, settings, self.events)

    def milliseconds(self, work: Callable[[], object]) -> float:
        """The median over rounds, by the host's clock, after rounds that compile and warm up."""
        times = []
        for _ in range(self.rounds + (0 if self.tiny else 3)):
            self._wait()
            start = time.perf_counter()
            work()
            self._wait()
            times.append((time.perf_counter() - start) * 1e3)
        return median(times[-self.rounds :])

    def device_milliseconds(self, work: Callable[[], object]) -> float:
        """By the GPU's clock, for work that takes the host longer to launch than the GPU to do."""
        on_host = self.milliseconds(work)
        if self.device.type != "cuda":
            return on_host
        times = []
        for _ in range(4 * self.rounds):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            # The GPU spins, for longer than the launches take, and then finds them all queued.
            torch.cuda._sleep(int((2 * on_host + 1) * _MOST_CYCLES_A_MILLISECOND))
            start.record()
            work()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
        return median(times)

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()


def largest_difference(found: list[float], expected: list[float]) -> float:
    """Relative. Infinite if a run ended early or is not finite."""
    if len(found) != len(expected) or not np.isfinite([*found, *expected]).all():
        return float("inf")
    return max(abs(a - b) / abs(b) for a, b in zip(found, expected, strict=True))
