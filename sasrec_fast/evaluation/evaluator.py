"""Where held-out targets rank: in the whole catalogue (`full`), or among drawn negatives (`sampled`)."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data import HeldOut, Histories
from ..data.histories import blocks_of, offsets_of
from ..errors import InputError, check_choice
from ..model.learner import Learner, Processes, as_ragged
from ..ops.definition.counters import step_keys
from ..ops.definition.ranking import MISS
from ..spec.config import Objective, SASRecConfig
from ..spec.packed import Packed
from ..spec.settings import PROTOCOLS, TEST_SAMPLINGS, checked
from .metrics import COVERAGE_AT, Evaluation
from .popular import popular_negatives

# A block holds about this many input events and candidates in all.
_BLOCK_ENTRIES = 1 << 18


class _Block(NamedTuple):
    inputs: Histories
    users: np.ndarray
    owners: np.ndarray  # [M]: each answer's case
    answers: Tensor  # [M]
    seen: np.ndarray  # [M]
    candidates: Tensor | None  # [M, 1 + negatives]: the answer first


class Evaluator:
    """Scores one held-out set again and again, keeping its inputs and negatives between calls.

    The negatives follow from `seed` and the case alone. `uniform` ones are drawn with replacement. None is
    a target or, with `exclude_seen`, an item of the input. `exclude_seen` defaults to the model's.
    `user_rows` maps the log's users to the model's, where those differ.
    """

    def __init__(
        self,
        held_out: HeldOut,
        *,
        protocols: Sequence[str] = PROTOCOLS,
        exclude_seen: bool | None = None,
        negatives: int = 100,
        sampling: str = "uniform",
        seed: int = 0,
        user_rows: np.ndarray | None = None,
        team: Processes | None = None,
        keep: bool = True,
        coverage: bool = True,
    ) -> None:
        for protocol in protocols:
            check_choice("protocol", protocol, PROTOCOLS)
        check_choice("sampling of negatives", sampling, TEST_SAMPLINGS)
        if not 1 <= checked("negatives", negatives, int) <= 100_000:
            raise InputError(f"sampled evaluation takes 1 to 100,000 negatives, not {negatives}")
        if not len(held_out):
            raise InputError("no events are held out to score: leave one out needs users with 3 or more")
        self.held_out, self.protocols, self.exclude_seen = held_out, tuple(protocols), exclude_seen
        self.negatives, self.sampling, self.seed, self.user_rows = negatives, sampling, seed, user_rows
        self.team, self.keep, self.coverage = team, keep, coverage and "full" in protocols
        self._kept: dict[tuple[int, bool, torch.device], list[_Block]] = {}

    @torch.no_grad()
    def __call__(self, learner: Learner) -> Evaluation:
        exclude_seen = learner.settings.exclude_seen if self.exclude_seen is None else self.exclude_seen
        key = (learner.items, exclude_seen, learner.device)
        if self.keep and key not in self._kept:
            self._kept[key] = list(self._blocks(learner, exclude_seen))
        learner.network.eval()
        table = learner.item_vectors().detach()
        parts: dict[str, list[np.ndarray]] = {name: [] for name in (*self.protocols, "seen", "listed")}
        for block in self._kept[key] if self.keep else self._blocks(learner, exclude_seen):
            for name, found in self._scored(learner, table, block, exclude_seen):
                parts[name].append(found)
        joined = {name: self._joined(found) for name, found in parts.items()}
        listed, answers = joined.pop("listed"), self.held_out.answers.items
        return Evaluation(
            answers=self.held_out.answers,
            seen=joined.pop("seen").astype(bool),
            cold=None if learner.warm is None else ~learner.warm[answers],
            coverage=len(np.unique(listed[listed > 0])) / learner.items if self.coverage else math.nan,
            answer_ranks=joined,
            case_users=self.held_out.users,
            exclude_seen=exclude_seen,
            negatives=self.negatives,
            by_popularity=self.sampling == "popularity",
        )

    def _scored(
        self, learner: Learner, table: Tensor, block: _Block, exclude_seen: bool
    ) -> Iterator[tuple[str, np.ndarray]]:
        backend, signals = learner.backend, learner.signals
        owners = torch.from_numpy(block.owners).to(learner.device)
        inputs = as_ragged(block.inputs).to(learner.device)
        vectors = learner.user_vectors(block.inputs, block.users)
        # A history of unknown items alone says nothing, so whatever it ranks first is no prediction.
        missed = (block.seen & exclude_seen) | (block.inputs.lengths == 0)[block.owners]
        yield "seen", block.seen
        if "full" in self.protocols:
            exclude = inputs if exclude_seen else None
            extras = signals.extras(backend, inputs) if signals else None
            of_answers = exclude and exclude.take(owners), extras and extras.take(owners)
            asked = vectors[owners], table, block.answers
            if self.coverage:
                ranks, lists = backend.rank_and_top(*asked, COVERAGE_AT, *of_answers)
                yield "listed", np.unique(lists.cpu().numpy())
            else:
                ranks = backend.rank(*asked, *of_answers)
            yield "full", np.where(missed, MISS, ranks.cpu().numpy())
        if (candidates := block.candidates) is not None:
            scores = backend.sampled_scores(vectors[owners], table, candidates)
            if signals:
                scores = scores + signals.at(backend, inputs.take(owners), candidates)
            ranks = _rank_first(scores, candidates)
            yield "sampled", _among_fellows(np.where(missed, MISS, ranks.cpu().numpy()), block.owners)

    def _joined(self, parts: list[np.ndarray]) -> np.ndarray:
        own = np.concatenate([np.zeros(0, np.int32), *parts]).astype(np.int32)
        return own if self.team is None else self.team.join(own)

    def _blocks(self, learner: Learner, exclude_seen: bool) -> Iterator[_Block]:
        rank, size = (0, 1) if self.team is None else (self.team.rank, self.team.size)
        low, high = (len(self.held_out) * part // size for part in (rank, rank + 1))
        answer_counts = self.held_out.answers.lengths[low:high]
        sizes = (self.held_out.places[low:high] + max(100, self.negatives)) * answer_counts
        for start, end in blocks_of(offsets_of(sizes), _BLOCK_ENTRIES):
            cases = self.held_out.select(slice(low + start, low + end))
            inputs, answers = cases.inputs, cases.answers
            inputs.check(learner.items)
            answers.check(learner.items, lowest=0)
            users = cases.users if self.user_rows is None else self.user_rows[cases.users]
            owners, wanted = (
                answers.owners().astype(np.int64),
                torch.tensor(answers.items, device=learner.device),
            )
            candidates = None
            if "sampled" in self.protocols:
                avoided = _followed(inputs if exclude_seen else inputs.head(0), answers)
                drawn = self._draw(learner, avoided, low + start)
                candidates = torch.cat([wanted[:, None], drawn[torch.from_numpy(owners).to(drawn.device)]], 1)
            yield _Block(inputs, users, owners, wanted, answers.among(inputs), candidates)

    def _draw(self, learner: Learner, avoided: Histories, first_case: int) -> Tensor:
        if self.sampling == "popularity":
            drawn = popular_negatives(
                self.held_out.source.items, avoided, self.negatives, self.seed, first_case
            )
            return torch.from_numpy(drawn).to(learner.device)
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


def _followed(inputs: Histories, answers: Histories) -> Histories:
    items = np.insert(inputs.items, inputs.offsets[1:][answers.owners()], answers.items)
    return Histories(items, inputs.offsets + answers.offsets).known()


def _among_fellows(ranks: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """From ranks among the negatives alone: a case's better answers go ahead too."""
    order, ahead = np.lexsort((ranks, owners)), np.empty(len(ranks), np.int64)
    ahead[order] = np.arange(len(ranks)) - np.searchsorted(owners, owners)
    return np.minimum(ranks + ahead, MISS)


def _rank_first(scores: Tensor, candidates: Tensor) -> Tensor:
    rivals = ((scores[:, 1:] >= scores[:, :1]) & (candidates[:, 1:] != 0)).sum(1)
    return torch.where((candidates[:, 0] != 0) & (scores[:, 0] > -torch.inf), rivals, MISS)
