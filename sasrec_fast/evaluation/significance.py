"""Whether a difference between two models is more than the luck of which users were scored."""

import math
from bisect import bisect_left
from functools import cache
from typing import NamedTuple

import numpy as np

from ..errors import InputError


class Difference(NamedTuple):
    difference: float
    low: float  # of the 95% interval
    high: float
    p: float  # two-sided


def paired(first: np.ndarray, second: np.ndarray, users: np.ndarray) -> Difference:
    """Student's paired test of the mean of `first - second`. Each has a value for each case."""
    changes = first - second
    mean, error = float(changes.mean()), standard_error(changes, users)
    if error is None:
        raise InputError("a comparison needs the cases of two users or more")
    if not error:
        return Difference(mean, mean, mean, float(not mean))
    freedom = len(np.unique(users)) - 1
    margin = _critical(freedom) * error
    return Difference(mean, mean - margin, mean + margin, _tails(mean / error, freedom))


def standard_error(values: np.ndarray, users: np.ndarray) -> float | None:
    """Of the mean. One user's cases are not independent, so they count together."""
    owners = np.unique(users, return_inverse=True)[1]
    totals = np.bincount(owners, values - values.mean())
    return None if len(totals) < 2 else float(np.sqrt(len(totals) * totals.var(ddof=1)) / len(values))


@cache
def _critical(freedom: int) -> float:
    """The T whose tails are 5%, to six decimals."""
    return bisect_left(range(13 * 10**6), True, key=lambda t: _tails(t / 10**6, freedom) <= 0.05) / 10**6


def _tails(t: float, freedom: int) -> float:
    """The chance that Student's T is farther from 0, integrated over the angle atan(T / sqrt(freedom))."""
    start = math.atan(abs(t) / math.sqrt(freedom))
    step = (min(math.pi / 2, start + 10 / math.sqrt(freedom)) - start) / 2000
    area = step * float((np.cos(start + step * np.arange(0.5, 2000)) ** (freedom - 1)).sum())
    whole = math.sqrt(math.pi) / 2 * math.exp(math.lgamma(freedom / 2) - math.lgamma((freedom + 1) / 2))
    return min(1.0, area / whole)
