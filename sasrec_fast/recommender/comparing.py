"""Two models on the same cases, none of which either has learnt from."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..data import HeldOut, Log
from ..errors import InputError
from ..evaluation.evaluator import evaluate
from ..evaluation.significance import paired
from ..model.learner import Learner
from .breakdown import Breakdown
from .model import Model
from .source import Source, logger
from .unlearnt import is_training_log, learnt_events, learnt_when_measured, unlearnt_cases


@dataclass(frozen=True, eq=False)
class Comparison:
    """`difference` is `a` less `b`. Its 95% interval and its p-value are paired over users."""

    a: Breakdown
    b: Breakdown
    protocol: str
    metric: str
    difference: float
    low: float
    high: float
    p: float

    def to_dict(self) -> dict[str, Any]:
        ks = sorted({10, int(self.metric.partition("@")[2])})
        return vars(self) | {"a": self.a.to_dict(ks), "b": self.b.to_dict(ks)}


class _Side(NamedTuple):
    model: Model
    learner: Learner
    log: Log  # in this model's rows
    cases: HeldOut


def compare(
    a: Model,
    b: Model,
    source: Source,
    on: str,
    sample: int | None,
    protocol: str,
    metric: str,
    **options: Any,
) -> Comparison:
    """The further options are `Evaluator`'s."""
    first, second = (_Side(model, *unlearnt_cases(model, source, on, None)) for model in (a, b))
    _check_same_events(first.log, second.log)
    pairs = _shared(first, second, on), _shared(second, first, on)[::-1]
    # Of equally many cases, the later ones: the choice must not depend on which model is named first.
    pair = max(pairs, key=lambda sides: (len(sides[0].cases), sides[0].cases.places.sum()))
    if not (count := len(pair[0].cases)):
        raise InputError(
            "each held-out event of one model has been learnt by the other. Train both with the same "
            "--split, or give a log with newer events"
        )
    logger.info(f"comparing on {min(count, sample or count):,} cases that neither model has learnt")
    scored = []
    for model, learner, log, cases in pair:
        cases = cases.sample(sample or count)
        found = evaluate(learner, cases, protocols=[protocol], user_rows=model.user_rows(log), **options)
        scored.append(Breakdown.of(found, log, cases))
    ours, theirs = scored
    test = paired(ours.values(protocol, metric), theirs.values(protocol, metric), ours.case_users)
    return Comparison(ours, theirs, protocol, metric, *test)


def _check_same_events(first: Log, second: Log) -> None:
    if first.target_event != second.target_event:
        raise InputError("the two models aim at different types of event. Give --target-event here for both")
    if first.users == second.users and np.array_equal(first.histories.offsets, second.histories.offsets):
        rows = first.in_catalogue(second.items).histories.items
        if ((rows == 0) | (rows == second.histories.items)).all():
            return
    raise InputError(
        "the two models were trained with flags that filter or order this log differently, so their cases "
        "cannot be paired. Give those flags here for both, such as --split leave-one-out or "
        "--min-item-events"
    )


def _shared(leader: _Side, other: _Side, on: str) -> tuple[_Side, _Side]:
    """Both on the leader's cases, less those that the other has learnt from."""
    model, log, cases = other.model, other.log, leader.cases
    learner, new = other.learner, _among(cases, other.cases)
    if not new.all():
        learner, new = model.learner, cases.places >= learnt_events(model, log)[cases.users]
        learnt = learnt_when_measured(model, log)
        if learnt is not None and (earlier := cases.places >= learnt[cases.users]).sum() > new.sum():
            learner, new = model.measured_learner(), earlier
    if on == "test":
        new &= ~(_validated(leader, cases) | _validated(other, cases))
    cases = cases.select(new)
    moved = replace(cases, source=log.histories)
    return leader._replace(cases=cases), other._replace(learner=learner, cases=moved)


def _validated(side: _Side, cases: HeldOut) -> np.ndarray:
    """Which cases chose the model's epoch, or fitted its mixer."""
    model = side.model
    if not (model.measured and is_training_log(model, side.log)):
        return np.zeros(len(cases), bool)
    validation, test = (model.measured.held_out(side.log, part) for part in ("validation", "test"))
    # A mixer learns from every visit of a user who is only for validation.
    whole_users = np.setdiff1d(validation.users, test.users) if model.learner.signals else test.users[:0]
    return _among(cases, validation) | np.isin(cases.users, whole_users)


def _among(cases: HeldOut, others: HeldOut) -> np.ndarray:
    return np.isin(cases.users << 32 | cases.places, others.users << 32 | others.places)
