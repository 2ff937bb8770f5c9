"""Where held-out targets rank: in the whole catalogue (`full`), or among drawn negatives (`sampled`)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .config import Objective, SASRecConfig
from .data import HeldOut, Histories
from .data.histories import blocks_of, offsets_of
from .errors import InputError, check_choice
from .learner import Learner, Processes, as_ragged
from .ops.counters import step_keys
from .ops.ranking import MISS
from .packed import Packed
from .settings import PROTOCOLS, checked

METRICS = ("hr", "ndcg", "mrr")
# A block holds about this many input events and candidates in all.
_BLOCK_ENTRIES = 1 << 18


@dataclass(frozen=True, eq=False)
class Evaluation:
    """`ranks[protocol]` has, for each case, how many rivals scored at least as high as its target."""

    ranks: dict[str, np.ndarray]
    users: int
    cases: int  # more than `users` only where a user has several targets
    exclude_seen: bool
    negatives: int
    unknown_targets: int  # misses, as the model lacks the item
    seen_targets: int  # misses too, where seen items are removed

    def values(self, protocol: str, metric: str) -> np.ndarray:
        """A metric such as "ndcg@10" for each case."""
        check_choice("protocol", protocol, self.ranks)
        name, _, k = metric.partition("@")
        check_choice("metric", name, METRICS)
        if not k.isdecimal() or int(k) < 1:
            raise InputError(f"a metric needs a cut-off of 1 or more, as in {name}@10, not {metric!r}")
        ranks = self.ranks[protocol].astype(np.float64)
        gain = 1 / np.log2(ranks + 2) if name == "ndcg" else 1 / (ranks + 1) if name == "mrr" else 1.0
        return (ranks < min(int(k), MISS)) * gain

    def metric(self, protocol: str, metric: str) -> float:
        return float(self.values(protocol, metric).mean())

    def to_dict(self, ks: Sequence[int] = (10,)) -> dict[str, Any]:
        names = [f"{metric}@{k}" for k in ks for metric in METRICS]
        return {
            "users": self.users,
            "cases": self.cases,
            "exclude_seen": self.exclude_seen,
            "negatives": self.negatives,
            "unknown_targets": self.unknown_targets,
            "seen_targets": self.seen_targets,
            **{protocol: {name: self.metric(protocol, name) for name in names} for protocol in self.ranks},
        }


class _Block(NamedTuple):
    inputs: Histories
    users: np.ndarray
    targets: Tensor
    seen: np.ndarray  # whether each target is among its inputs
    candidates: Tensor | None  # [N, 1 + negatives]: the target first


class Evaluator:
    """Scores one held-out set again and again, keeping its inputs and negatives between calls.

    The negatives follow from `seed` and the case alone. They are drawn uniformly, with replacement, and are
    never the target or, with `exclude_seen`, an item of the input. `exclude_seen` defaults to the model's.
    `user_rows` maps the log's users to the model's, where those differ.
    """

    def __init__(
        self,
        held_out: HeldOut,
        *,
        protocols: Sequence[str] = PROTOCOLS,
        exclude_seen: bool | None = None,
        negatives: int = 100,
        seed: int = 0,
        user_rows: np.ndarray | None = None,
        team: Processes | None = None,
        keep: bool = True,
    ) -> None:
        for protocol in protocols:
            check_choice("protocol", protocol, PROTOCOLS)
        if not 1 <= checked("negatives", negatives, int) <= 100_000:
            raise InputError(f"sampled evaluation takes 1 to 100,000 negatives, not {negatives}")
        if not len(held_out):
            raise InputError("no events are held out to score: leave one out needs users with 3 or more")
        self.held_out, self.protocols, self.exclude_seen = held_out, tuple(protocols), exclude_seen
        self.negatives, self.seed, self.user_rows = negatives, seed, user_rows
        self.team, self.keep = team, keep
        self._kept: dict[tuple[int, bool, torch.device], list[_Block]] = {}
        self._users = int(np.count_nonzero(np.bincount(held_out.users)))

    @torch.no_grad()
    def __call__(self, learner: Learner) -> Evaluation:
        exclude_seen = learner.settings.exclude_seen if self.exclude_seen is None else self.exclude_seen
        key = (learner.items, exclude_seen, learner.device)
        if self.keep and key not in self._kept:
            self._kept[key] = list(self._blocks(learner, exclude_seen))
        learner.network.eval()
        backend, table = learner.backend, learner.item_vectors().detach()
        parts: dict[str, list[np.ndarray]] = {name: [] for name in (*self.protocols, "seen")}
        for block in self._kept[key] if self.keep else self._blocks(learner, exclude_seen):
            vectors = learner.user_vectors(block.inputs, block.users)
            parts["seen"].append(block.seen)
            # A history of unknown items alone says nothing, so whatever it ranks first is no prediction.
            missed = (block.seen & exclude_seen) | (block.inputs.lengths == 0)
            for protocol in self.protocols:
                if protocol == "full":
                    exclude = as_ragged(block.inputs).to(learner.device) if exclude_seen else None
                    ranks = backend.rank(vectors, table, block.targets, exclude)
                else:
                    assert block.candidates is not None
                    ranks = _rank_first(
                        backend.sampled_scores(vectors, table, block.candidates), block.candidates
                    )
                parts[protocol].append(np.where(missed, MISS, ranks.cpu().numpy()))
        joined = {name: self._joined(found) for name, found in parts.items()}
        return Evaluation(
            seen_targets=int(joined.pop("seen").sum()),
            ranks=joined,
            users=self._users,
            cases=len(self.held_out),
            exclude_seen=exclude_seen,
            negatives=self.negatives,
            unknown_targets=int((self.held_out.targets == 0).sum()),
        )

    def _joined(self, parts: list[np.ndarray]) -> np.ndarray:
        own = np.concatenate([np.zeros(0, np.int32), *parts]).astype(np.int32)
        return own if self.team is None else self.team.join(own)

    def _blocks(self, learner: Learner, exclude_seen: bool) -> Iterator[_Block]:
        rank, size = (0, 1) if self.team is None else (self.team.rank, self.team.size)
        low, high = (len(self.held_out) * part // size for part in (rank, rank + 1))
        sizes = self.held_out.places[low:high] + max(100, self.negatives)
        for start, end in blocks_of(offsets_of(sizes), _BLOCK_ENTRIES):
            cases = self.held_out.select(slice(low + start, low + end))
            inputs, targets = cases.inputs, cases.targets
            inputs.check(learner.items)
            Histories(targets, np.array([0, len(targets)])).check(learner.items, lowest=0)
            seen = inputs.count_where(inputs.items == np.repeat(targets, inputs.lengths)) > 0
            users = cases.users if self.user_rows is None else self.user_rows[cases.users]
            wanted = torch.tensor(targets, device=learner.device)
            candidates = None
            if "sampled" in self.protocols:
                avoided = _with_targets(inputs if exclude_seen else inputs.head(0), targets)
                candidates = torch.cat([wanted[:, None], self._draw(learner, avoided, low + start)], 1)
            yield _Block(inputs, users, wanted, seen, candidates)

    def _draw(self, learner: Learner, avoided: Histories, first_case: int) -> Tensor:
        index = torch.arange(len(avoided) + 1, dtype=torch.int32, device=learner.device)
        one_token_each = Packed(index[1:], index[1:], index[1:], index, longest=1)
        return learner.backend.negatives(
            one_token_each,
            SASRecConfig(learner.items),
            Objective(negatives=self.negatives, sharing="sequence"),
            step_keys(self.seed, -1, 1).to(learner.device),  # a step that no training run takes
            seen=as_ragged(avoided.distinct()).to(learner.device),
            first_row=first_case,
        )


def evaluate(learner: Learner, held_out: HeldOut, **options: Any) -> Evaluation:
    """Scores once, a block at a time. The options are `Evaluator`'s."""
    return Evaluator(held_out, keep=False, **options)(learner)


def _with_targets(inputs: Histories, targets: np.ndarray) -> Histories:
    items = np.insert(inputs.items, inputs.offsets[1:], targets)
    return Histories(items, inputs.offsets + np.arange(len(inputs) + 1)).known()


def _rank_first(scores: Tensor, candidates: Tensor) -> Tensor:
    rivals = ((scores[:, 1:] >= scores[:, :1]) & (candidates[:, 1:] != 0)).sum(1)
    return torch.where((candidates[:, 0] != 0) & (scores[:, 0] > -torch.inf), rivals, MISS)
