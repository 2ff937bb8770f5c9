"""64-bit hashes that are the same in every process and release, as stored models hold them."""

import numpy as np

from .histories import blocks_of
from .ids import Ids


def mixed(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    bits = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))


def id_hashes(ids: Ids) -> np.ndarray:
    """By row, from each id's text alone. Padding gets 0."""
    hashes = np.zeros(len(ids) + ids.first, np.uint64)
    for first, last in blocks_of(ids.offsets):
        bounds = ids.offsets[first : last + 1]
        places = np.arange(bounds[0], bounds[-1]) - np.repeat(bounds[:-1], np.diff(bounds))
        sums = np.zeros(len(places) + 1, np.uint64)
        np.cumsum(mixed(places << 8 | ids.utf8[bounds[0] : bounds[-1]]), out=sums[1:])
        hashes[first + ids.first : last + ids.first] = mixed(np.diff(sums[bounds - bounds[0]]))
    return hashes
