"""How often each item is had: lately, in all, by how many users, and by how many more than once.

With a target event, the last is by how many as such an event.
"""

import numpy as np

from ..data import Histories
from ..data.histories import blocks_of
from ..data.types import AIMED

TIME = "time"
# With a clock, ages are counted in the log's later events, so that no stray date or unit can upset them.
_HALF_LIVES_AS_SHARES = np.array([0.005, 0.025, 0.125])
# Without one, the best guess at what is recent is what ends a history.
_HALF_LIVES_IN_PLACES = np.array([0.5, 2.0, 8.0])
RECENT, EVENTS, USERS, REPEATERS = slice(0, 3), 3, 4, 5


def count_popularity(histories: Histories, items: int, before: np.ndarray | None = None) -> np.ndarray:
    """[items + 1, 6] float32. `before` has the same for earlier events, and for fewer items perhaps."""
    counts = np.zeros((items + 1, 6))
    if before is not None:
        counts[: len(before)] = before
    total = max(1.0, counts[:, EVENTS].sum() + histories.events)
    counts[:, RECENT] *= 0.5 ** (histories.events / (_HALF_LIVES_AS_SHARES * total))
    clock = np.sort(histories.columns[TIME]) if TIME in histories.columns else None
    for first, last in blocks_of(histories.offsets):
        block = histories.select(slice(first, last))
        if clock is None:
            ages = np.repeat(block.offsets[1:] - 1, block.lengths) - np.arange(block.events)
        else:
            ages = len(clock) - np.searchsorted(clock, block.columns[TIME], "right")
        for column, life in enumerate(
            _HALF_LIVES_IN_PLACES if clock is None else _HALF_LIVES_AS_SHARES * total
        ):
            counts[:, column] += np.bincount(block.items, np.exp2(-ages / life), items + 1)
        pairs, times = np.unique(block.pairs(), return_counts=True)
        keen = np.isin(pairs, block.pairs()[block.columns[AIMED]]) if AIMED in block.columns else times > 1
        for column, weights in ((EVENTS, times), (USERS, None), (REPEATERS, keen)):
            counts[:, column] += np.bincount(pairs.astype(np.int32), weights, items + 1)
    return counts.astype(np.float32)


def traits_of(counts: np.ndarray) -> np.ndarray:
    """What the mixer sees: smoothed logarithms, of which the last is of the share of users who repeat."""
    traits = np.log(counts + np.array([0.1, 0.1, 0.1, 0.5, 0.5, 0.3], np.float32))
    traits[:, REPEATERS] -= np.log(counts[:, USERS] + 3)
    return traits
