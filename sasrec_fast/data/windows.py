"""The stretches of history that an epoch trains on."""

from typing import NamedTuple

import numpy as np

from .histories import Histories


class Windows(NamedTuple):
    """Window i is `train.items[starts[i]:ends[i]]`: 2 to max_len + 1 events, all but the first targets."""

    users: np.ndarray
    starts: np.ndarray
    ends: np.ndarray


def epoch_windows(train: Histories, max_len: int, whole: bool, random: np.random.Generator) -> Windows:
    """Shuffled: each user's newest events or, with `whole`, every event but the first as a target once.

    A history that needs several windows is cut afresh each time, so no target is always short of context.
    """
    users = np.flatnonzero(train.lengths >= 2)
    first, end = train.offsets[users], train.offsets[users + 1]
    if whole:
        targets = end - first - 1
        # How far the newest window sticks out past the end of the history.
        overhang = random.integers(max_len, size=len(users)) * (targets > max_len)
        counts = -(-(targets + overhang) // max_len)
        back = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        users, first, end, overhang = (np.repeat(column, counts) for column in (users, first, end, overhang))
        cut = end + overhang - back * max_len
    else:
        cut = end
    order = random.permutation(len(users))
    return Windows(users[order], np.maximum(first, cut - max_len - 1)[order], np.minimum(end, cut)[order])
