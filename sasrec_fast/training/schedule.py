"""The learning rate of each step, by the epochs that are done or by the clock."""

from dataclasses import dataclass

import numpy as np

from ..spec.settings import Settings


def epoch_rates(settings: Settings, epoch: int, steps: int) -> list[float]:
    """For `epoch`, counted from 1. Time is measured in epochs, as their numbers of steps may differ."""
    return _rates(settings, _shares_done(settings, epoch, steps))


@dataclass
class TimeLimit:
    """Where the clock is further on than the epochs, the schedule follows the clock."""

    seconds: float
    spent: float = 0.0
    step_seconds: float = 0.0  # as last measured

    @property
    def reached(self) -> bool:
        return self.spent >= self.seconds

    def rates(self, settings: Settings, epoch: int, steps: int, piece: slice) -> list[float]:
        """For as many of that piece of the epoch's steps as there is time for, and at least one."""
        done = _shares_done(settings, epoch, steps)[piece]
        starts = self.spent + np.arange(len(done)) * self.step_seconds
        by_clock = (starts + self.step_seconds / 2) / self.seconds
        return _rates(settings, np.maximum(done, by_clock))[: max(1, int((starts < self.seconds).sum()))]


def _shares_done(settings: Settings, epoch: int, steps: int) -> np.ndarray:
    return (epoch - 1 + (np.arange(steps) + 0.5) / max(steps, 1)) / settings.epochs


def _rates(settings: Settings, done: np.ndarray) -> list[float]:
    factors = np.ones(len(done))
    if settings.schedule != "constant" and settings.warmup < 1:
        decayed = np.clip((done - settings.warmup) / (1 - settings.warmup), 0, 1)
        factors = 1 - decayed if settings.schedule == "linear" else (1 + np.cos(np.pi * decayed)) / 2
    if settings.warmup:
        factors = np.minimum(factors, done / settings.warmup)
    return (settings.lr * settings.lr_factor * factors).tolist()
