"""Seeded, made-up logs of any size, with structure that a model can learn. They need only NumPy."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..errors import InputError, check_choice
from .histories import Histories, blocks_of, offsets_of, starts_of_runs
from .ids import Ids
from .log import Log, Report

_FOLLOW_SHARE = 0.55  # of events, which follow from the item before
_FOLLOWERS = (0.6, 0.25, 0.15)  # the odds of each item's usual next items
_TASTES = (0.65, 0.25, 0.1)  # for the rest, the odds of the user's first genre, second genre, or any
_START = 1_700_000_000


@dataclass(frozen=True)
class Shape:
    """Lengths are `shortest` plus a log-normal tail whose logarithm has the deviation `spread`."""

    users: int
    items: int
    events: int
    shortest: int = 3
    longest: int = 2000
    spread: float = 1.1
    repeats: bool = False  # whether a user may have an item twice


SHAPES = {
    "ml-1m": Shape(6_040, 3_416, 999_611, shortest=18, longest=2_277, spread=1.15),
    "games": Shape(31_013, 23_715, 287_107, shortest=4, longest=860, spread=1.3),
    "large": Shape(1_000_000, 1_000_000, 20_000_000, shortest=3, longest=5_000, spread=1.3, repeats=True),
}


def generated_like(name: str, scale: float = 1.0, seed: int = 0, *, items: int | None = None) -> Log:
    """A log shaped like "ml-1m", "games" or "large", with `scale` times its users and events.

    The catalogue keeps its size, unless `items` is given or it would outnumber a quarter of the events.
    """
    check_choice("generated log", name, SHAPES)
    shape = SHAPES[name]
    users = max(round(shape.users * scale), 1)
    events = round(shape.events * users / shape.users)
    items = items or min(shape.items, max(events // 4, 2 * events // users))
    log = generate(replace(shape, users=users, events=events, items=items), seed)
    return replace(log, report=replace(log.report, source=f"generated like {name}"))


def generate(shape: Shape, seed: int = 0) -> Log:
    """Exactly the users, items and events of `shape`. Popularity follows Zipf's law."""
    longest = shape.longest if shape.repeats else min(shape.longest, shape.items)
    if min(shape.users, shape.items, shape.shortest) < 1 or not (
        shape.users * shape.shortest <= shape.events <= shape.users * longest
    ):
        raise InputError(
            f"{shape.users:,} users of {shape.shortest} to {longest:,} events cannot have {shape.events:,}"
        )
    random = np.random.default_rng(seed)
    offsets = offsets_of(_lengths(shape, longest, random))
    market = _Market(shape.items, random)
    items, times = np.empty(shape.events, np.int32), np.empty(shape.events, np.int64)
    for first, last in blocks_of(offsets):
        block, events = offsets[first : last + 1] - offsets[first], slice(offsets[first], offsets[last])
        items[events] = market.walk(block, shape.repeats)
        times[events] = _times(block, random)
    _use_every_item(items, shape.items, random)
    report = Report("generated", "made-up events", time_unit="s", generated=True)
    users, catalogue = Ids.numbered(shape.users, "u", first=0), Ids.numbered(shape.items, "i")
    return Log(Histories(items, offsets), users, catalogue, times, report)


def write_csv(log: Log, path: str | Path) -> None:
    """Writes user, item and time, with all users' events mixed in time order as a real export has them."""
    import pyarrow as pa
    import pyarrow.csv

    users, items = (
        pa.LargeStringArray.from_buffers(len(ids), pa.py_buffer(ids.offsets), pa.py_buffer(ids.utf8))
        for ids in (log.users, log.items)
    )
    times = np.arange(log.histories.events) if log.times is None else log.times
    order, owners = np.argsort(times, kind="stable"), log.histories.owners()
    schema = pa.schema({"user": pa.large_string(), "item": pa.large_string(), "time": pa.int64()})
    plain = not any(np.isin(ids.utf8, list(b',"\r\n')).any() for ids in (log.users, log.items))
    options = pyarrow.csv.WriteOptions(quoting_style="none" if plain else "needed", batch_size=1 << 16)
    with pyarrow.csv.CSVWriter(str(path), schema, write_options=options) as writer:
        for rows in np.array_split(order, len(order) // 2**20 + 1):
            columns = [users.take(owners[rows]), items.take(log.histories.items[rows] - 1), times[rows]]
            writer.write(pa.record_batch(columns, schema=schema))


class _Market:
    """Items in genres of equal size, each with a few items of its genre that tend to come next."""

    def __init__(self, items: int, random: np.random.Generator) -> None:
        self.random, self.items = random, items
        self.genres = max(round(items**0.5 / 4), 1)
        self.genre_size = -(-items // self.genres)
        own_genre = np.minimum(np.arange(items) // self.genre_size, self.genres - 1)
        self.followers = np.stack([self.popular_in(own_genre) for _ in _FOLLOWERS], axis=1)
        self.rows = random.permutation(items).astype(np.int32) + 1  # so that a row tells nothing

    def popular_in(self, genres: np.ndarray) -> np.ndarray:
        """An item of each genre, with odds of about 1 / (rank + 5)."""
        ranks = 5 * (1 + self.genre_size / 5) ** self.random.random(len(genres)) - 5
        return (genres * self.genre_size + ranks.astype(np.int64)) % self.items

    def walk(self, offsets: np.ndarray, repeats: bool) -> np.ndarray:
        random, events = self.random, int(offsets[-1])
        owners = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        tastes = ((self.genres + 1) ** random.random((len(offsets) - 1, 2))).astype(np.int64) - 1
        taste = random.choice(len(_TASTES), events, p=_TASTES)
        genres = np.where(taste < 2, tastes[owners, taste % 2], random.integers(self.genres, size=events))
        items = self.popular_in(genres)
        follows = random.random(events + 1) < _FOLLOW_SHARE
        follows[offsets] = False
        due = np.flatnonzero(follows[1:] & ~follows[:-1]) + 1
        while len(due):  # one round for each step along the runs of follow-ups, all runs at once
            items[due] = self.followers[
                items[due - 1], random.choice(len(_FOLLOWERS), len(due), p=_FOLLOWERS)
            ]
            due = due[follows[due + 1]] + 1
        return self.rows[items if repeats else self.without_repeats(items, owners, offsets, genres)]

    def without_repeats(
        self, items: np.ndarray, owners: np.ndarray, offsets: np.ndarray, genres: np.ndarray
    ) -> np.ndarray:
        base = owners * (2 * self.items)
        for _ in range(2):
            order = np.argsort(base + items, kind="stable")
            again = order[~starts_of_runs((base + items)[order])]
            items[again] = self.popular_in(genres[again])
        # Repeats that are left move up to the next free item, so there is no retrying without end.
        order = np.argsort(base + items, kind="stable")
        rank = np.arange(len(items)) - offsets[owners]
        moved = np.maximum.accumulate(base + items[order] - rank) - base
        items[order] = np.minimum(moved, self.items - np.diff(offsets)[owners]) + rank
        return items


def _lengths(shape: Shape, longest: int, random: np.random.Generator) -> np.ndarray:
    tail = random.lognormal(0, shape.spread, shape.users)
    room, extra = longest - shape.shortest, shape.events - shape.users * shape.shortest
    low, high = 0.0, (room + 1) / tail.min()
    for _ in range(60):  # the largest stretch of the tail that does not overshoot
        middle = (low + high) / 2
        low, high = (middle, high) if np.minimum(tail * middle // 1, room).sum() <= extra else (low, middle)
    lengths = np.minimum(tail * low // 1, room).astype(np.int64)
    lengths[np.flatnonzero(lengths < room)[: extra - lengths.sum()]] += 1
    return lengths + shape.shortest


def _times(offsets: np.ndarray, random: np.random.Generator) -> np.ndarray:
    clock = np.cumsum(random.integers(1, 3600, offsets[-1]))
    arrivals = _START + random.integers(0, 365 * 86400, len(offsets) - 1)
    return clock + np.repeat(arrivals - clock[offsets[:-1]], np.diff(offsets))


def _use_every_item(items: np.ndarray, catalogue: int, random: np.random.Generator) -> None:
    """Gives each item that was never drawn one event, taken from an item that has others."""
    keeper = np.full(catalogue + 1, -1)
    keeper[items] = np.arange(len(items), dtype=np.int32)
    missing = np.flatnonzero(keeper[1:] < 0) + 1
    spare = np.ones(len(items), bool)
    spare[keeper[keeper >= 0]] = False
    places = random.choice(np.flatnonzero(spare), min(len(missing), spare.sum()), replace=False)
    items[places] = missing[: len(places)]
