"""What a model trains on, and what it is scored on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from .hashing import id_hashes
from .histories import Histories, blocks_of, offsets_of, starts_of_runs
from .log import Log
from .types import AIMED
from .visits import last_before, one_for_each, visits_between


@dataclass(frozen=True, eq=False)
class HeldOut:
    """N cases, each some targets and the same user's events before them. Only `inputs` copies those."""

    source: Histories
    users: np.ndarray  # [N] int64: indices of `source`, of Split.train and of Log.users
    places: np.ndarray  # [N] int64: the first target's place in its user's history
    sizes: np.ndarray | None = None  # [N] int64: how many events are targets, where a case is a whole visit

    @classmethod
    def empty(cls, source: Histories) -> "HeldOut":
        return cls(source, np.zeros(0, np.int64), np.zeros(0, np.int64))

    def __len__(self) -> int:
        return len(self.users)

    @cached_property
    def inputs(self) -> Histories:
        """Everything before each target, uncut. Empty only where the catalogue knows none of it."""
        return self.source.spans(self.source.offsets[self.users], self.places).known()

    @cached_property
    def targets(self) -> np.ndarray:
        """Each case's first. [N] int32; 0 for an item that the catalogue lacks."""
        return self.source.items[self.source.offsets[self.users] + self.places]

    @cached_property
    def answers(self) -> Histories:
        """Each case's right items, once each, and a 0 for each event whose item the catalogue lacks."""
        sizes = np.ones(len(self), np.int64) if self.sizes is None else self.sizes
        events = self.source.spans(self.source.offsets[self.users] + self.places, sizes)
        events = events.where(events.columns[AIMED]) if AIMED in events.columns else events
        keep = events.items == 0
        keep[np.unique(events.pairs(), return_index=True)[1]] = True
        return events.where(keep)

    def select(self, cases: Any) -> "HeldOut":
        """The cases picked by indices, a mask or a slice."""
        sizes = None if self.sizes is None else self.sizes[cases]
        return replace(self, users=self.users[cases], places=self.places[cases], sizes=sizes)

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
    every_validation: HeldOut | None = None  # all visits of the validation users, where it has one of each

    def refit(self) -> "Split":
        """Every event as training data, for the final model."""
        return everything(self.log)

    def with_log(self, log: Log) -> "Split":
        """For the same events with more columns."""
        validation, test = (replace(cases, source=log.histories) for cases in (self.validation, self.test))
        every = self.every_validation and replace(self.every_validation, source=log.histories)
        return Split(
            log, log.histories.known().head(self.train.lengths), validation, test, self.description, every
        )


def everything(log: Log) -> Split:
    """Holds nothing out."""
    nothing = HeldOut.empty(log.histories)
    return Split(log, log.histories.known(), nothing, nothing, "nothing held out")


def training_lengths(histories: Histories) -> np.ndarray:
    """How many of each user's events leave one out trains on."""
    return histories.lengths - 2 * (histories.lengths >= 3)


def leave_one_out(log: Log, learnt: np.ndarray | int = 0) -> Split:
    """Each user's last event is the test target, the one before it validation. Shorter users only train.

    Here and in every split, `learnt` is how many of each user's events a model has been trained on already.
    Those are never targets.
    """
    if log.target_event:
        return split_at(log, _before_last_targets(log), "last", f"leave one {log.target_event} out", learnt)
    trained = training_lengths(log.histories)
    test_from = np.minimum(trained + 1, log.histories.lengths)
    return split_at(log, (trained, test_from), "last", "leave one out", learnt, log.stored_train)


def _before_last_targets(log: Log) -> tuple[np.ndarray, np.ndarray]:
    """Of users with under three targets, a tenth validate and a tenth test, so that most are learnt."""
    histories, ends = log.histories, log.histories.lengths
    aimed = np.flatnonzero(histories.columns[AIMED])
    last = last_before(histories, aimed, ends)
    several, tenth = (
        histories.count_where(histories.columns[AIMED]) >= 3,
        id_hashes(log.users) % np.uint64(10),
    )
    test_from = np.where((last > 0) & (several | (tenth == 0)), last, ends)
    validation_from = np.where(several, last_before(histories, aimed, last), last * (tenth == 1))
    return np.where(validation_from > 0, validation_from, test_from), test_from


def split_at(
    log: Log,
    cuts: Sequence[np.ndarray],
    targets: str,
    description: str,
    learnt: np.ndarray | int = 0,
    train: Histories | None = None,
) -> Split:
    """Cuts each history in two places. `train` is the part before the first, if it is at hand."""
    validation_from, test_from = cuts
    return Split(
        log,
        log.histories.head(validation_from).known() if train is None else train,
        held_out(log, np.maximum(validation_from, learnt), test_from, targets),
        held_out(log, np.maximum(test_from, learnt), log.histories.lengths, targets),
        description,
    )


def held_out(log: Log, starts: np.ndarray, ends: np.ndarray, targets: str) -> HeldOut:
    """The cases among each user's events from place `starts` up to `ends`."""
    histories = log.histories
    starts = np.maximum(starts, 1)  # a user's very first event has nothing to be predicted from
    if targets == "visit":
        visits = HeldOut(histories, *visits_between(histories, starts, ends))
        return visits.select(one_for_each(visits.users))
    users = np.flatnonzero(ends > starts)
    starts, ends = starts[users], ends[users]
    if targets != "every" and AIMED not in histories.columns:
        return HeldOut(histories, users, starts if targets == "first" else ends - 1)
    counts = ends - starts
    places = np.arange(counts.sum()) + np.repeat(starts - offsets_of(counts)[:-1], counts)
    cases = HeldOut(histories, np.repeat(users, counts), places)
    if AIMED in histories.columns:
        cases = cases.select(histories.columns[AIMED][histories.offsets[cases.users] + places])
    if targets == "every":
        return cases
    firsts = starts_of_runs(cases.users)
    return cases.select(firsts if targets == "first" else np.roll(firsts, -1))
