"""What a model trains on, and what it is scored on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from .histories import Histories, blocks_of, offsets_of
from .log import Log


@dataclass(frozen=True, eq=False)
class HeldOut:
    """N cases, each a target and the same user's events before it. Only reading `inputs` copies them."""

    source: Histories
    users: np.ndarray  # [N] int64: indices of `source`, of Split.train and of Log.users
    places: np.ndarray  # [N] int64: the target's place in its user's history

    def __len__(self) -> int:
        return len(self.users)

    @cached_property
    def inputs(self) -> Histories:
        """Everything before each target, uncut. Empty only where the catalogue knows none of it."""
        return self.source.spans(self.source.offsets[self.users], self.places).known()

    @cached_property
    def targets(self) -> np.ndarray:
        """[N] int32; 0 for an item that the catalogue lacks."""
        return self.source.items[self.source.offsets[self.users] + self.places]

    def select(self, cases: Any) -> "HeldOut":
        """The cases picked by indices, a mask or a slice."""
        return replace(self, users=self.users[cases], places=self.places[cases])

    def sample(self, count: int, seed: int = 0) -> "HeldOut":
        """At most `count` cases, in their old order."""
        if count >= len(self):
            return self
        return self.select(np.sort(np.random.default_rng(seed).choice(len(self), count, replace=False)))

    def blocks(self, events: int | None = None) -> Iterator["HeldOut"]:
        """All cases in order, in pieces whose inputs hold about `events` events."""
        return (self.select(slice(*block)) for block in blocks_of(offsets_of(self.places), events))


@dataclass(frozen=True, eq=False)
class Split:
    """`train` has one history for each user of `log`, however short. A held-out set may be empty."""

    log: Log
    train: Histories
    validation: HeldOut
    test: HeldOut
    description: str

    def refit(self) -> "Split":
        """Every event as training data, for the final model."""
        return everything(self.log)


def everything(log: Log) -> Split:
    """Holds nothing out."""
    nothing = HeldOut(log.histories, np.zeros(0, np.int64), np.zeros(0, np.int64))
    return Split(log, log.histories.known(), nothing, nothing, "nothing held out")


def training_lengths(histories: Histories) -> np.ndarray:
    """How many of each user's events leave one out trains on."""
    return histories.lengths - 2 * (histories.lengths >= 3)


def leave_one_out(log: Log) -> Split:
    """Each user's last event is the test target, the one before it validation. Shorter users only train."""
    trained = training_lengths(log.histories)
    test_from = np.minimum(trained + 1, log.histories.lengths)
    return split_at(log, trained, test_from, "last", "leave one out", log.stored_train)


def split_at(
    log: Log,
    validation_from: np.ndarray,
    test_from: np.ndarray,
    targets: str,
    description: str,
    train: Histories | None = None,
) -> Split:
    """Cuts each history at the given places. `train` is the part before the first cut, if it is at hand."""
    histories = log.histories
    return Split(
        log,
        histories.head(validation_from).known() if train is None else train,
        _held_out(histories, validation_from, test_from, targets),
        _held_out(histories, test_from, histories.lengths, targets),
        description,
    )


def _held_out(histories: Histories, starts: np.ndarray, ends: np.ndarray, targets: str) -> HeldOut:
    starts = np.maximum(starts, 1)  # a user's very first event has nothing to be predicted from
    users = np.flatnonzero(ends > starts)
    starts, ends = starts[users], ends[users]
    if targets != "every":
        return HeldOut(histories, users, starts if targets == "first" else ends - 1)
    counts = ends - starts
    places = np.arange(counts.sum()) + np.repeat(starts - offsets_of(counts)[:-1], counts)
    return HeldOut(histories, np.repeat(users, counts), places)
