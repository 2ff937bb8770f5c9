"""Keeps a bot, or any other user who is far longer than the rest, from deciding things for them."""

import numpy as np

from .histories import Histories

_TIMES_USUAL, _ALWAYS_ORDINARY = 10, 200


def usual_length(lengths: np.ndarray) -> int:
    """What 99 users in 100 stay within. Of several users, the longest never sets it."""
    active = lengths[lengths > 0]
    return int(np.quantile(active, 0.99, method="lower")) if len(active) else 0


def longest_ordinary(lengths: np.ndarray) -> int:
    return max(_ALWAYS_ORDINARY, _TIMES_USUAL * usual_length(lengths))


def ordinary_events(histories: Histories) -> np.ndarray:
    lengths = histories.lengths
    return np.repeat(lengths <= longest_ordinary(lengths), lengths)


def popularity(histories: Histories, catalogue: int) -> np.ndarray:
    """As `item_counts`, but an outlier counts once for each item."""
    outliers = histories.select(histories.lengths > longest_ordinary(histories.lengths))
    excess = outliers.item_counts(catalogue) - outliers.distinct().item_counts(catalogue)
    return histories.item_counts(catalogue) - excess
