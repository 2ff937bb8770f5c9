"""Which events a model was trained on, in a form that finds them again in another export of the log."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from .hashing import id_hashes, mixed
from .histories import Histories, blocks_of, starts_of_runs
from .ids import Ids
from .log import Log

_ZONE_STEP, _FARTHEST_ZONE = 900, 14 * 3600  # seconds


@dataclass(frozen=True, eq=False)
class Footprint:
    """With a clock: each user's last time, and their items at it. Without: every step from item to item.

    Ids are kept only as hashes, and all arrays are sorted by those.
    """

    users: np.ndarray  # uint64; only those whose events had a clock
    last: np.ndarray  # float64, beside `users`, as `Log.moments` gives it
    last_items: np.ndarray  # uint64, of user and item
    steps: np.ndarray  # uint64, of user, item before, item, and how often the user took that step before

    @classmethod
    def of(cls, log: Log, lengths: np.ndarray) -> "Footprint":
        """Of each user's first `lengths` events."""
        none, users, items = np.zeros(0, np.uint64), id_hashes(log.users), id_hashes(log.items)
        if not log.has_clock:
            blocks = _blocks(log.histories, users)
            steps = [_steps(block.head(lengths[at]), own, items) for at, block, own in blocks]
            return cls(none, np.zeros(0), none, _sorted(steps))
        last, pairs = np.full(len(users), -np.inf), []
        for at, block, own in _blocks(log.histories, users):
            block = block.with_columns(time=_moments(log, at)).head(lengths[at])
            owners, times = block.owners(), block.columns["time"]
            np.maximum.at(last[at], owners, times)
            newest = times == last[at][owners]
            pairs.append(mixed(mixed(own[owners[newest]]) ^ items[block.items[newest]]))
        order = np.argsort(users)
        order = order[lengths[order] > 0]
        return cls(users[order], last[order], _sorted(pairs), none)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> "Footprint":
        kinds = {field.name: np.float64 if field.name == "last" else np.uint64 for field in fields(cls)}
        footprint = cls(**{name: np.asarray(arrays[name]).view(kind).ravel() for name, kind in kinds.items()})
        if len(footprint.users) != len(footprint.last):
            raise ValueError("its users and their times differ in number")
        return footprint

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: array.view(np.int64) for name, array in vars(self).items()}

    def joined(self, other: "Footprint") -> "Footprint":
        users, last = np.r_[self.users, other.users], np.r_[self.last, other.last]
        order = np.lexsort((-last, users))
        order = order[starts_of_runs(users[order])]
        last_items, steps = _sorted([self.last_items, other.last_items]), _sorted([self.steps, other.steps])
        return Footprint(users[order], last[order], last_items, steps)

    def has_user(self, user: str) -> bool:
        """Known only for a log with a clock."""
        return bool(_find(self.users, id_hashes(Ids([user], first=0)))[1][0])

    def covered(self, log: Log) -> np.ndarray:
        """For each user of `log`, how many events there are up to the last that may have been trained on."""
        users, items = id_hashes(log.users), id_hashes(log.items)
        places, known = _find(self.users, users)
        covered = log.histories.lengths * known * (log.times is None)  # with no times, nothing says otherwise
        for at, block, own in _blocks(log.histories, users):
            if log.times is not None and known[at].any():
                owners = block.owners()
                since = _moments(log, at) - self.last[places[at]][owners]
                # The last visit again, perhaps in an export that was made in another time zone.
                again = (since == 0) | (
                    (log.report.time_unit is not None) & (since <= _FARTHEST_ZONE) & (since % _ZONE_STEP == 0)
                )
                again[again] = _find(
                    self.last_items, mixed(mixed(own[owners[again]]) ^ items[block.items[again]])
                )[1]
                covered[at] = _through_last(block, known[at][owners] & ((since < 0) | again))
            if len(self.steps):
                found = _find(self.steps, _steps(block, own, items))[1]
                through = _through_last(block, found)
                # A stretch that was trained on matches nearly everywhere, and a habit only here and there.
                covered[at] = np.maximum(covered[at], through * (2 * block.count_where(found) >= through))
        return covered


def _blocks(histories: Histories, users: np.ndarray) -> Iterator[tuple[slice, Histories, np.ndarray]]:
    for bounds in blocks_of(histories.offsets):
        yield (at := slice(*bounds)), histories.select(at), users[at]


def _moments(log: Log, users: slice) -> np.ndarray:
    return log.moments(slice(log.histories.offsets[users.start], log.histories.offsets[users.stop]))


def _steps(histories: Histories, users: np.ndarray, items: np.ndarray) -> np.ndarray:
    before = np.roll(histories.items, 1)
    before[histories.offsets[:-1][histories.lengths > 0]] = 0
    keys = mixed(mixed(mixed(users[histories.owners()]) ^ items[before]) ^ items[histories.items])
    ordered = np.sort(keys)
    twice = np.flatnonzero(_find(ordered[~starts_of_runs(ordered)], keys)[1])
    twice = twice[np.argsort(keys[twice], kind="stable")]
    places = np.arange(len(twice))
    keys[twice] += (places - np.maximum.accumulate(places * starts_of_runs(keys[twice]))).astype(np.uint64)
    return keys


def _through_last(histories: Histories, chosen: np.ndarray) -> np.ndarray:
    events, through = np.flatnonzero(chosen), np.zeros(len(histories), np.int64)
    owners = histories.owners()[events]
    np.maximum.at(through, owners, events - histories.offsets[owners] + 1)
    return through


def _sorted(parts: list[np.ndarray]) -> np.ndarray:
    keys = np.concatenate([np.zeros(0, np.uint64), *parts])
    keys.sort()
    distinct = starts_of_runs(keys)
    return keys if distinct.all() else keys[distinct]


def _find(ordered: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each key is, and whether it is there."""
    if not len(ordered):
        return np.zeros(len(keys), np.int64), np.zeros(len(keys), bool)
    places = np.minimum(np.searchsorted(ordered, keys), len(ordered) - 1)
    return places, ordered[places] == keys
