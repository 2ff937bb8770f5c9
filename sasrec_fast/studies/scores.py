"""Test scores over users and over seeds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..evaluation.significance import standard_error
from .lab import Lab
from .result import OMITTED
from .runs import Run

_Z_95 = 1.96


class Score(NamedTuple):
    """All None where no run finished."""

    mean: float | None = None
    margin: float | None = None  # half the 95% interval over users
    spread: float | None = None  # the standard deviation over seeds
    change: float | None = None  # from the baseline, on the same cases
    change_margin: float | None = None  # over users and, where there are several, over seeds


class Difference(NamedTuple):
    change: float
    margin: float
    name: str

    @property
    def sign(self) -> int:
        """0 within the interval."""
        return (self.change > self.margin) - (self.change < -self.margin)


def differences(names: Sequence[str], scores: Sequence[Score]) -> list[Difference]:
    """From the baseline, worst first."""
    named = zip(names, scores, strict=True)
    return sorted(
        Difference(s.change, s.change_margin or 0, name) for name, s in named if s.change is not None
    )


def score(runs: Sequence[Run], baseline: Sequence[Run], protocol: str, metric: str) -> Score:
    """`runs` are one model's seeds."""
    values, others = (_values(group, protocol, metric) for group in (runs, baseline))
    if not len(values):
        return Score()
    cases = values.mean(0)
    users = next(run.test.case_users for run in runs if run.test is not None)
    spread = float(values.mean(1).std(ddof=1)) if len(values) > 1 else None
    found = Score(float(cases.mean()), margin(cases, users), spread)
    if runs is baseline or not len(others):
        return found
    changes = cases - others.mean(0)
    over_users = margin(changes, users)
    # Each seed's own luck moves all of its users together, so the interval over users misses it.
    luck = sum(group.mean(1).var(ddof=1) / len(group) for group in (values, others) if len(group) > 1)
    both = None if over_users is None else float(np.hypot(over_users, _Z_95 * np.sqrt(luck)))
    return found._replace(change=float(changes.mean()), change_margin=both)


def margin(values: np.ndarray, users: np.ndarray) -> float | None:
    """Half the 95% interval of the mean."""
    error = standard_error(values, users)
    return None if error is None else _Z_95 * error


def endings(runs: Sequence[Run]) -> str:
    return "; ".join(dict.fromkeys(run.ending() for run in runs))


def spread_column(lab: Lab, heading: str = "seed spread") -> dict[str, str]:
    return {heading: "metric" if lab.options.seeds > 1 else OMITTED}


def protocol_notes(lab: Lab) -> list[str]:
    seen = (
        "that the user has not had" if lab.base.exclude_seen else "(seen ones too, as this log has repeats)"
    )
    return [
        f"Sampled ranks the target among 100 random items {seen}, as the paper does. Full ranks it among all "
        "such items. Every model meets the same cases and the same random items.",
        f"The epoch that is kept has the best {lab.base.select} NDCG@10 on validation; test is scored once, "
        "with it. '(limit)' marks a run that reached its last epoch before its patience ran out.",
    ]


def _values(runs: Sequence[Run], protocol: str, metric: str) -> np.ndarray:
    return np.array([run.test.values(protocol, metric) for run in runs if run.test is not None])
