"""A trained learner's signals. Counts come from training events alone, and all choices from validation."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ..data import HeldOut, Histories, Split
from ..evaluation.evaluator import Evaluator
from ..model.learner import Learner, Processes, as_ragged
from ..ops.definition.signals import Mixer
from ..signals.counts import Counts
from ..signals.fitting import FEWEST_CASES, Examples, fit_mixer
from ..signals.popularity import EVENTS, TIME
from ..signals.rules import RULES
from ..signals.scores import Signals
from ..spec.settings import COUNTING_MODELS, Settings
from .models import make_learner

_MIXER_CASES, _RULE_CASES = 8_000, 2_000
_PROPOSED, _DRAWN = 24, 8  # candidates from the network and from each rule, and at random
_SHORT = 3  # events
_KEPT_CASES = 50_000  # up to here, the baselines share one draw of negatives


@dataclass(eq=False)
class Mixing:
    split: Split
    old: Signals | None = None  # of the model that is continued
    learnt: np.ndarray | None = None  # how many of each user's events that has counted
    mixer: Mixer | None = None  # where an earlier stage has chosen one

    def signals(self, learner: Learner) -> Signals | None:
        settings, mixer = learner.settings, self.mixer
        if settings.model in RULES:
            mixer = mixer or self._tuned_rule(learner)
        elif settings.signals == "none":
            return None
        elif mixer is None:
            # A file of new events alone has stumps of histories, unlike those that the model will be given.
            fitted = None if self._lacks_old_events else self._fitted_mixer(learner)
            mixer = fitted or (self.old.mixer if self.old else None)
        return mixer and Signals(self.counts, mixer, learner.device)

    def baselines(
        self, settings: Settings, team: Processes | None, warm: np.ndarray | None
    ) -> dict[str, dict[str, Any]]:
        """The test figures that a model has to beat, on its own cases and negatives."""
        log, cases = self.split.log, self.split.test.sample(settings.test_users or len(self.split.test))
        if not (settings.eval_every and len(cases)):
            return {}
        kept = {name: getattr(settings, name) for name in ("exclude_seen", "backend", "device")}
        evaluator, figures = Evaluator(cases, team=team, keep=len(cases) <= _KEPT_CASES), {}
        for name in COUNTING_MODELS:
            if name != settings.model:
                learner = make_learner(Settings(model=name, **kept), len(log.items), len(log.users))
                learner.begin(self.split.train)
                learner.signals, learner.warm = self.signals(learner), warm
                figures[name] = evaluator(learner).to_dict()
        return figures

    @cached_property
    def counts(self) -> Counts:
        log, train = self.split.log, self.split.train
        if log.times is not None and log.has_clock:
            timed = log.histories.with_columns(**{TIME: log.times})
            train = timed.known().head(train.lengths)
        if self.old and self.learnt is not None and self._lacks_old_events:
            return Counts.of(train.after(self.learnt), len(log.items), self.old.counts)
        return Counts.of(train, len(log.items))

    @property
    def _lacks_old_events(self) -> bool:
        if self.old is None or self.learnt is None:
            return False
        return bool(self.learnt.sum() < 0.9 * self.old.counts.popularity[:, EVENTS].sum())

    def _tuned_rule(self, learner: Learner) -> Mixer:
        choices, cases = RULES[learner.settings.model], self.split.validation.sample(_RULE_CASES)
        if not len(cases):
            return choices[0]
        evaluator = Evaluator(cases, protocols=["full"], coverage=False)

        def score(mixer: Mixer) -> float:
            learner.signals = Signals(self.counts, mixer, learner.device)
            return evaluator(learner).metric("full", "ndcg@10")

        return max(choices, key=score)

    def _fitted_mixer(self, learner: Learner) -> Mixer | None:
        cases = self.split.every_validation or self.split.validation
        cases = cases.sample(min(_MIXER_CASES, 2 * learner.settings.validation_users or _MIXER_CASES))
        if len(cases) < FEWEST_CASES:
            return None
        random, table = np.random.default_rng(learner.settings.seed), learner.item_vectors().detach()
        visits = np.bincount(cases.users)
        parts = [
            self._examples(learner, table, block, block.inputs, visits, random) for block in cases.blocks()
        ]
        # Callers also ask about a basket of two items, where every user of the log may have had dozens.
        if (shortest := np.quantile(cases.places, 0.05)) > _SHORT:
            for block in cases.sample(len(cases) // 4).blocks():
                stumps = block.inputs.tail((shortest ** random.random(len(block))).astype(np.int64))
                parts.append(self._examples(learner, table, block, stumps, visits, random))
        examples = Examples(*map(torch.cat, zip(*parts, strict=True)))
        return fit_mixer(examples, learner.settings.seed) if len(examples.worth) >= FEWEST_CASES else None

    @torch.no_grad()
    def _examples(
        self,
        learner: Learner,
        table: torch.Tensor,
        cases: HeldOut,
        inputs: Histories,
        visits: np.ndarray,
        random: np.random.Generator,
    ) -> Examples:
        """The cases that have an answer among their candidates. No mixer could put the others right."""
        backend, device = learner.backend, learner.device
        histories, vectors = as_ragged(inputs).to(device), learner.user_vectors(inputs, cases.users)
        exclude = histories if learner.settings.exclude_seen else None
        proposed = [backend.top_k(vectors, table, _PROPOSED, exclude)[1]]
        nothing = vectors.new_zeros(len(vectors), 1), table.new_zeros(len(table), 1)
        for choices in RULES.values():
            extras = Signals(self.counts, choices[0], device).extras(backend, histories)
            proposed.append(backend.top_k(*nothing, _PROPOSED, exclude, extras=extras)[1])
        drawn = random.integers(1, len(table), (len(cases), _DRAWN), np.int32)
        items = np.sort(np.concatenate([drawn, *(part.cpu().numpy() for part in proposed)], 1))
        items[:, 1:] *= items[:, 1:] != items[:, :-1]
        # An item with no training event is in the catalogue only because it is some case's answer.
        items *= self.counts.popularity[items, EVENTS] > 0
        flat = Histories(items.ravel(), np.arange(len(items) + 1) * items.shape[1])
        if exclude is not None:
            items = items * ~flat.among(inputs).reshape(items.shape)
        right = flat.among(cases.answers).reshape(items.shape) & (items > 0) & (inputs.lengths > 0)[:, None]
        # A large basket counts for somewhat more than a small one, and so does a user with many visits.
        worth = (right / np.sqrt(cases.answers.lengths * visits[cases.users])[:, None]).astype(np.float32)
        usable = torch.from_numpy(np.flatnonzero(right.any(1))).to(device)
        candidates, tables = torch.from_numpy(items).to(device)[usable], self.counts.tables(device)
        logits = backend.sampled_scores(vectors[usable], table, candidates).masked_fill(
            candidates == 0, -torch.inf
        )
        evidence, context = backend.evidence(histories.take(usable), tables, candidates)
        found = logits, evidence, tables.traits[candidates], context, torch.from_numpy(worth[right.any(1)])
        return Examples(*(part.cpu() for part in found))
