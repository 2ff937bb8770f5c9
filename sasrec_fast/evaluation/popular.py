"""Negatives as BERT4Rec draws them: in proportion to their events in the whole log, and each only once."""

import numpy as np

from ..data import Histories


def popular_negatives(
    events: np.ndarray, avoided: Histories, count: int, seed: int, first: int
) -> np.ndarray:
    """[cases, count], ending in 0s where too few items remain. `first` is the number of the first case."""
    negatives, counts = np.zeros((len(avoided), count), np.int32), None
    for case, history in enumerate(avoided):
        random, barred = np.random.default_rng([seed % 2**64, first + case]), {0, *history.tolist()}
        drawn = dict.fromkeys(events[random.integers(len(events), size=3 * count)].tolist())
        items = [item for item in drawn if item not in barred][:count]
        if len(items) < count:  # most draws were wasted, so the rest come from what is left
            counts = np.bincount(events) if counts is None else counts
            left = np.setdiff1d(np.flatnonzero(counts), [*barred, *items])
            items += left[np.argsort(random.exponential(1 / counts[left]))[: count - len(items)]].tolist()
        negatives[case, : len(items)] = items
    return negatives
