"""The ranks that an evaluation found, and the metrics that follow from them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data import Histories
from ..errors import InputError, check_choice
from ..ops.definition.ranking import MISS
from ..spec.settings import PROTOCOLS

METRICS = ("hr", "ndcg", "mrr")
COVERAGE_AT = 10


@dataclass(frozen=True, eq=False)
class Evaluation:
    """`answer_ranks[protocol]` has, for each right item, how many rivals scored at least as high."""

    answers: Histories  # each case's right items; 0 where the model lacks one, which is a miss
    answer_ranks: dict[str, np.ndarray]
    seen: np.ndarray  # whether each answer is in its case's input: a miss too, where seen items are removed
    case_users: np.ndarray
    exclude_seen: bool
    negatives: int
    coverage: float = math.nan  # the share of the catalogue that is in some case's top 10
    by_popularity: bool = False  # how the negatives were drawn
    cold: np.ndarray | None = None  # whether each answer had no training events; None if only unknown ones

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "Evaluation":
        parts: dict[str, Any] = {
            name: np.array(t.numpy()) if t.ndim else t.item() for name, t in tensors.items()
        }
        ranks = {protocol: parts.pop(protocol) for protocol in PROTOCOLS if protocol in parts}
        return cls(Histories(parts.pop("items"), parts.pop("offsets")), ranks, **parts)

    def to_tensors(self) -> dict[str, Tensor]:
        parts = {field.name: getattr(self, field.name) for field in fields(self)[2:]} | self.answer_ranks
        parts |= {"items": self.answers.items, "offsets": self.answers.offsets, "cold": self._is_cold}
        return {name: torch.from_numpy(np.array(part)) for name, part in parts.items()}

    @property
    def cases(self) -> int:
        return len(self.answers)

    @property
    def users(self) -> int:
        return len(np.unique(self.case_users))

    @property
    def unknown_targets(self) -> int:
        """How many targets the model does not know. They are misses."""
        return int((self.answers.items == 0).sum())

    @property
    def seen_targets(self) -> int:
        """How many targets their user had before. They are misses where seen items are removed."""
        return int(self.seen.sum())

    @property
    def _is_cold(self) -> np.ndarray:
        return self.answers.items == 0 if self.cold is None else self.cold

    @cached_property
    def ranks(self) -> dict[str, np.ndarray]:
        """By protocol, each case's best place, counted from 0. A miss is 2^31 - 1."""
        starts = self.answers.offsets[:-1]
        return {name: np.minimum.reduceat(ranks, starts) for name, ranks in self.answer_ranks.items()}

    def values(self, protocol: str, metric: str) -> np.ndarray:
        """A metric such as "ndcg@10" for each case."""
        check_choice("protocol", protocol, self.answer_ranks)
        name, _, cut_off = metric.partition("@")
        check_choice("metric", name, METRICS)
        if not cut_off.isdecimal() or int(cut_off) < 1:
            raise InputError(f"a metric needs a cut-off of 1 or more, as in {name}@10, not {metric!r}")
        k = min(int(cut_off), MISS)
        if name != "ndcg":
            best = self.ranks[protocol].astype(np.float64)
            return (best < k) / (best + 1 if name == "mrr" else 1.0)
        ranks, sizes = self.answer_ranks[protocol].astype(np.float64), np.minimum(self.answers.lengths, k)
        ideal = np.cumsum(1 / np.log2(np.arange(sizes.max()) + 2))[sizes - 1]
        return np.add.reduceat((ranks < k) / np.log2(ranks + 2), self.answers.offsets[:-1]) / ideal

    def metric(self, protocol: str, metric: str) -> float:
        """One figure at any cut-off, as in `metric("full", "ndcg@10")`."""
        return float(self.values(protocol, metric).mean())

    def where(self, chosen: np.ndarray) -> "Evaluation":
        """As if only the answers that a mask picks were right. Cases that are left with none are dropped."""
        answers = self.answers.where(chosen)
        ranks = {protocol: found[chosen] for protocol, found in self.answer_ranks.items()}
        kept = answers.lengths > 0
        picked: dict[str, Any] = {
            "seen": self.seen[chosen],
            "cold": self._is_cold[chosen],
            "case_users": self.case_users[kept],
        }
        return replace(self, answers=answers.select(kept), answer_ranks=ranks, coverage=math.nan, **picked)

    def figures(self, ks: Sequence[int] = (10,)) -> dict[str, dict[str, float]]:
        """By protocol. There are none without cases."""
        names = [f"{metric}@{k}" for k in ks for metric in METRICS]
        protocols = self.answer_ranks if self.cases else ()
        found = {protocol: {name: self.metric(protocol, name) for name in names} for protocol in protocols}
        if not math.isnan(self.coverage):
            found["full"][f"coverage@{COVERAGE_AT}"] = self.coverage
        return found

    def to_dict(self, ks: Sequence[int] = (10,)) -> dict[str, Any]:
        """Targets are `repeated` or `new` to their user, and `warm` or, with no training events, `cold`."""
        kinds = {"repeated": self.where(self.seen), "new": self.where(~self.seen)}
        kinds |= {"warm": self.where(~self._is_cold), "cold": self.where(self._is_cold)}
        return {
            "users": self.users,
            "cases": self.cases,
            "exclude_seen": self.exclude_seen,
            "negatives": self.negatives,
            "sampling": "popularity" if self.by_popularity else "uniform",
            "unknown_targets": self.unknown_targets,
            "seen_targets": self.seen_targets,
            **self.figures(ks),
            **{name: {"cases": part.cases, **part.figures(ks)} for name, part in kinds.items()},
        }
