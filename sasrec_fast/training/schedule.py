"""The learning rate of each step."""

import numpy as np

from ..spec.settings import Settings


def epoch_rates(settings: Settings, epoch: int, steps: int) -> list[float]:
    """For `epoch`, counted from 1. Time is measured in epochs, as their numbers of steps may differ."""
    done = (epoch - 1 + (np.arange(steps) + 0.5) / max(steps, 1)) / settings.epochs
    factors = np.ones(steps)
    if settings.schedule != "constant" and settings.warmup < 1:
        decayed = np.clip((done - settings.warmup) / (1 - settings.warmup), 0, 1)
        factors = 1 - decayed if settings.schedule == "linear" else (1 + np.cos(np.pi * decayed)) / 2
    if settings.warmup:
        factors = np.minimum(factors, done / settings.warmup)
    return (settings.lr * settings.lr_factor * factors).tolist()
