"""Each item's strongest followers: the items that come near it in users' histories."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from ..data import Histories
from ..data.histories import blocks_of, gather_runs, offsets_of, starts_of_runs
from ..ops.choice import expected

_WINDOW = 10  # events to either side
_MOST_FOLLOWERS = 128
_MOST_ENTRIES = 16_000_000  # in all, at 20 bytes each
_MOST_SAMPLED = 16_384  # of one item's events
_BLOCK_EVENTS = 1 << 12  # so that a block's pairs stay in the cache
_NATIVE_BLOCK_EVENTS = 1 << 18

_DISTANCES = np.r_[1 : _WINDOW + 1, -1 : -_WINDOW - 1 : -1].astype(np.int8)
# Counts are summed as whole numbers of this unit, so that their order changes no bit.
_UNIT = 2.0**-14
_NEARNESS = np.rint(abs(_DISTANCES).astype(float) ** -0.5 / _UNIT).astype(np.int32)
# What a neighbour at each distance adds to the counts of coming later, coming earlier and coming next.
_WEIGHTS = np.stack([_DISTANCES > 0, _DISTANCES < 0, _DISTANCES == 1]) * _NEARNESS
LATER, EARLIER, NEXT, COSINE = range(4)


class Followers(NamedTuple):
    offsets: np.ndarray  # [items + 2] int64
    items: np.ndarray  # [E + 1] int32, whose last is 0
    strengths: np.ndarray  # [E + 1, 4] float16


class Earlier(NamedTuple):
    """Of the events that a continued model has counted already."""

    followers: Followers
    events: np.ndarray  # of each item


class _Block(NamedTuple):
    """A range of items, with the places of their events in the log."""

    rows: slice
    events: np.ndarray  # the whole log's items
    places: np.ndarray
    before: np.ndarray  # each place's neighbours, up to the window
    after: np.ndarray
    bounds: np.ndarray  # of each item's places
    scales: np.ndarray  # from an item's whole numbers to its counts, which makes up for sampling


# How many followers each item of a block keeps, those followers, and their sums [3, followers].
_Strongest = tuple[np.ndarray, np.ndarray, np.ndarray]


def count_followers(histories: Histories, events: np.ndarray, earlier: Earlier | None = None) -> Followers:
    """`events` is each item's count, with the earlier ones. In a large log, rare items keep fewer."""
    roots = np.sqrt(events)
    limits = np.minimum(_MOST_FOLLOWERS, roots * (_MOST_ENTRIES / max(1.0, roots.sum())) + 1).astype(np.int64)
    # A little against best-sellers, which come near everything and which the bias knows already.
    discounts = ((events + 5) ** -0.25).astype(np.float32)
    lengths, kept_items, kept_strengths = [], [], []
    kernel = expected("auto", torch.device("cpu")).followers if earlier is None else None
    for block in _blocks(histories, len(events), earlier, _NATIVE_BLOCK_EVENTS if kernel else _BLOCK_EVENTS):
        if kernel:
            kept, targets, sums = _strongest_by(kernel, block, limits[block.rows], discounts)
        else:
            kept, targets, sums = _strongest(block, limits[block.rows], discounts, earlier)
        lengths.append(kept)
        kept_items.append(targets)
        kept_strengths.append(_strengths(sums, np.repeat(events[block.rows], kept), events[targets]))
    return Followers(
        offsets_of(np.concatenate(lengths)),
        np.concatenate([*kept_items, np.zeros(1, np.int32)]),
        np.concatenate([*kept_strengths, np.zeros((1, 4), np.float16)]),
    )


def _strongest(
    block: _Block, limits: np.ndarray, discounts: np.ndarray, earlier: Earlier | None
) -> _Strongest:
    first, last = block.rows.start, block.rows.stop
    pairs, sums = _pairs(block)
    if earlier is not None:
        pairs, sums = _with_earlier(pairs, sums, earlier, first, last)
    bounds = np.searchsorted(pairs, np.arange(first, last + 1) << 32)
    lengths = np.minimum(np.diff(bounds), limits)
    merit = (sums[LATER] + sums[EARLIER] / 2) * discounts[pairs.astype(np.int32)]
    # An item's place in the block, then falling merit, then the index: sorting is quicker than argsort.
    keys = ((pairs >> 32) - first << 19 | ~merit.view(np.int32) >> 12 & 0x7FFFF) << 26
    keys |= np.arange(len(keys))
    keys.sort()
    best = gather_runs(keys, bounds[:-1], lengths)[0] & (1 << 26) - 1
    return lengths, pairs[best].astype(np.int32), sums[:, best]


def _strongest_by(kernel: Callable, block: _Block, limits: np.ndarray, discounts: np.ndarray) -> _Strongest:
    room = offsets_of(np.minimum(limits, len(_DISTANCES) * np.diff(block.bounds)))
    events = block.events, block.places, block.before, block.after, block.bounds
    lengths, targets, sums = kernel(*events, _NEARNESS[:_WINDOW], block.scales, discounts, room=room)
    filled = gather_runs(np.arange(room[-1]), room[:-1], lengths)[0]
    return lengths, targets[filled], sums[filled].T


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


def _blocks(histories: Histories, rows: int, earlier: Earlier | None, size: int) -> Iterator[_Block]:
    events, counts = np.ascontiguousarray(histories.items, np.int32), histories.item_counts(rows - 1)
    by_item, starts = events.astype(np.int64) << 32, offsets_of(counts)
    by_item |= np.arange(len(events), dtype=np.uint32)
    by_item.sort()
    before, after = _room(histories)
    strides = np.maximum(1, -(-counts // _MOST_SAMPLED))
    sampled = -(-counts // strides)
    work = sampled + (1 if earlier is None else _MOST_FOLLOWERS // _WINDOW)
    for first, last in blocks_of(offsets_of(work), size):
        block, keys = slice(first, last), by_item[starts[first] : starts[last]]
        if strides[block].max() > 1:
            keys = keys[
                (np.arange(starts[first], starts[last]) - starts[keys >> 32]) % strides[keys >> 32] == 0
            ]
        places, scales = keys & 0xFFFFFFFF, (strides[block] * _UNIT).astype(np.float32)
        reach = before[places].astype(np.int32), after[places].astype(np.int32)
        yield _Block(block, events, places, *reach, offsets_of(sampled[block]), scales)


def _pairs(block: _Block) -> tuple[np.ndarray, np.ndarray]:
    """Sorted pairs (item << 32 | neighbour), and their sums [3, pairs]."""
    first, events, places = block.rows.start, block.events, block.places[:, None]
    keys = (events[places].astype(np.int64) - first << 37) + np.arange(len(_DISTANCES))
    keys += events.take(places + _DISTANCES, mode="clip").astype(np.int64) << 5
    keys = keys[(block.after[:, None] >= _DISTANCES) & (block.before[:, None] >= -_DISTANCES)]
    keys.sort()
    starts = np.flatnonzero(starts_of_runs(keys >> 5))
    pairs, terms = keys[starts] >> 5, _WEIGHTS.take(keys & 31, 1)
    sums = np.add.reduceat(terms, starts, 1) if len(keys) else terms
    return pairs + (first << 32), sums.astype(np.float32) * block.scales[pairs >> 32]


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
