"""Each item's strongest followers: the items that come near it in users' histories."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..data import Histories
from ..data.histories import blocks_of, gather_runs, offsets_of, starts_of_runs

_WINDOW = 10  # events to either side
_MOST_FOLLOWERS = 128
_MOST_ENTRIES = 16_000_000  # in all, at 20 bytes each
_MOST_SAMPLED = 16_384  # of one item's events
_BLOCK_EVENTS = 1 << 12  # so that a block's pairs stay in the cache

_DISTANCES = np.r_[1 : _WINDOW + 1, -1 : -_WINDOW - 1 : -1].astype(np.int8)
# What a neighbour at each distance adds to the counts of coming later, coming earlier and coming next.
_WEIGHTS = np.stack([_DISTANCES > 0, _DISTANCES < 0, _DISTANCES == 1]) / np.sqrt(
    abs(_DISTANCES), dtype=np.float32
)
LATER, EARLIER, NEXT, COSINE = range(4)


class Followers(NamedTuple):
    offsets: np.ndarray  # [items + 2] int64
    items: np.ndarray  # [E + 1] int32, whose last is 0
    strengths: np.ndarray  # [E + 1, 4] float16


class Earlier(NamedTuple):
    """Of the events that a continued model has counted already."""

    followers: Followers
    events: np.ndarray  # of each item


def count_followers(histories: Histories, events: np.ndarray, earlier: Earlier | None = None) -> Followers:
    """`events` is each item's count, with the earlier ones. In a large log, rare items keep fewer."""
    roots = np.sqrt(events)
    limits = np.minimum(_MOST_FOLLOWERS, roots * (_MOST_ENTRIES / max(1.0, roots.sum())) + 1).astype(np.int64)
    lengths, kept_items, kept_strengths = np.zeros(len(events), np.int64), [], []
    # A little against best-sellers, which come near everything and which the bias knows already.
    discounts = ((events + 5) ** -0.25).astype(np.float32)
    for rows, pairs, sums in _neighbours(histories, len(events), earlier):
        bounds = np.searchsorted(pairs, np.arange(rows.start, rows.stop + 1) << 32)
        lengths[rows] = np.minimum(np.diff(bounds), limits[rows])
        merit = (sums[LATER] + sums[EARLIER] / 2) * discounts[pairs.astype(np.int32)]
        # An item's place in the block, then falling merit, then the index: sorting is quicker than argsort.
        keys = ((pairs >> 32) - rows.start << 19 | ~merit.view(np.int32) >> 12 & 0x7FFFF) << 26
        keys |= np.arange(len(keys))
        keys.sort()
        best = gather_runs(keys, bounds[:-1], lengths[rows])[0] & (1 << 26) - 1
        sources, targets = pairs[best] >> 32, pairs[best].astype(np.int32)
        kept_items.append(targets)
        kept_strengths.append(_strengths(sums[:, best], events[sources], events[targets]))
    return Followers(
        offsets_of(lengths),
        np.concatenate([*kept_items, np.zeros(1, np.int32)]),
        np.concatenate([*kept_strengths, np.zeros((1, 4), np.float16)]),
    )


def _strengths(sums: np.ndarray, of_source: np.ndarray, of_target: np.ndarray) -> np.ndarray:
    later, earlier, following = sums
    cosine = 10 * (later + earlier) / np.sqrt((of_source + 3) * (of_target + 3))
    return np.stack([np.log1p(later), np.log1p(earlier), 10 * following / (of_source + 3), cosine], 1).astype(
        np.float16
    )


def _sums(strengths: np.ndarray, of_source: np.ndarray) -> np.ndarray:
    """The inverse of `_strengths`."""
    later, earlier, following, _ = strengths.T.astype(np.float64)
    return np.stack([np.expm1(later), np.expm1(earlier), following * (of_source + 3) / 10])


def _neighbours(
    histories: Histories, rows: int, earlier: Earlier | None
) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """For each range of items: sorted pairs (item << 32 | neighbour), and their sums [3, pairs]."""
    items, counts = histories.items, histories.item_counts(rows - 1)
    by_item, starts = items.astype(np.int64) << 32, offsets_of(counts)
    by_item |= np.arange(len(items), dtype=np.uint32)
    by_item.sort()
    before, after = _room(histories)
    strides = -(-counts // _MOST_SAMPLED)
    work = np.minimum(counts, _MOST_SAMPLED) + (1 if earlier is None else _MOST_FOLLOWERS // _WINDOW)
    for first, last in blocks_of(offsets_of(work), _BLOCK_EVENTS):
        places = by_item[starts[first] : starts[last]] & 0xFFFFFFFF
        places = places[np.arange(len(places)) % strides[items[places]] == 0]
        own = items[places].astype(np.int64)
        keys = (own[:, None] - first << 37) + np.arange(len(_DISTANCES))
        keys += items.take(places[:, None] + _DISTANCES, mode="clip").astype(np.int64) << 5
        keys = keys[(after[places, None] >= _DISTANCES) & (before[places, None] >= -_DISTANCES)]
        keys.sort()
        starts_of_pairs = np.flatnonzero(starts_of_runs(keys >> 5))
        pairs, terms = (keys[starts_of_pairs] >> 5) + (first << 32), _WEIGHTS.take(keys & 31, 1)
        sums = np.add.reduceat(terms, starts_of_pairs, 1) if len(keys) else terms
        if strides[first:last].max() > 1:
            sums *= strides[pairs >> 32]
        if earlier is not None:
            pairs, sums = _with_earlier(pairs, sums, earlier, first, last)
        yield slice(first, last), pairs, sums


def _room(histories: Histories) -> np.ndarray:
    """How many events of the same user come before each event, and after it, up to the window. [2, events]"""
    room, lengths = np.full((2, histories.events), _WINDOW, np.int8), histories.lengths
    for place in range(_WINDOW):
        room[0, histories.offsets[:-1][lengths > place] + place] = place
        room[1, histories.offsets[1:][lengths > place] - 1 - place] = place
    return room


def _with_earlier(
    pairs: np.ndarray, sums: np.ndarray, earlier: Earlier, first: int, last: int
) -> tuple[np.ndarray, np.ndarray]:
    offsets, items, strengths = earlier.followers
    bounds = offsets[min(first, len(offsets) - 1) : last + 1]
    sources, entries = (
        first + np.repeat(np.arange(len(bounds) - 1), np.diff(bounds)),
        slice(bounds[0], bounds[-1]),
    )
    pairs, index = np.unique(np.r_[pairs, sources << 32 | items[entries]], return_inverse=True)
    terms = np.concatenate([sums, _sums(strengths[entries], earlier.events[sources])], 1)
    return pairs, np.stack([np.bincount(index, term) for term in terms]).astype(np.float32)
