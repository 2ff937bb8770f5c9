"""Counts and a mixer together: what is added to a network's scores."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.backend import Backend
from ..ops.definition.ranking import Extras
from ..ops.definition.signals import CONTEXT, EVIDENCE, HIDDEN, OWN, TRAITS, Mix, Mixer
from ..spec.packed import Ragged
from .counts import Counts


class Parts(NamedTuple):
    """What each signal adds to candidates' scores. [B, K] each"""

    popularity: Tensor
    own_history: Tensor
    transitions: Tensor  # given the user's own history


class Signals:
    def __init__(self, counts: Counts, mixer: Mixer, device: torch.device) -> None:
        self.counts, self.tables = counts, counts.tables(device)
        self.mixer = Mixer(*(weights.to(device) for weights in mixer))
        bias = self.tables.traits @ self.mixer.trend
        self.bias = bias - bias.median()  # so that a usual item's score is the network's

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor], items: int, device: torch.device) -> "Signals":
        return cls(Counts.from_state(state, items), mixer_in(state), device)

    @property
    def mix(self) -> Mix:
        return Mix(self.tables, self.mixer, self.bias)

    def state(self) -> dict[str, Tensor]:
        return self.counts.state() | self.mixer._asdict()

    def extras(self, backend: Backend, histories: Ragged) -> Extras:
        """For ranking the whole catalogue."""
        return Extras(self.bias, *backend.bonuses(histories, self.tables, self.mixer))

    def at(self, backend: Backend, histories: Ragged, candidates: Tensor) -> Tensor:
        """What is added to the scores of candidates [B, K]."""
        evidence, context = backend.evidence(histories, self.tables, candidates)
        return self.bias[candidates] + self.mixer.bonus(evidence, self.tables.traits[candidates], context)

    def parts(self, backend: Backend, histories: Ragged, candidates: Tensor) -> Parts:
        """These add up to `at`."""
        evidence, context = backend.evidence(histories, self.tables, candidates)
        alone = evidence * (torch.arange(EVIDENCE, device=evidence.device) < OWN)
        own, both = (
            self.mixer.bonus(each, self.tables.traits[candidates], context) for each in (alone, evidence)
        )
        return Parts(self.bias[candidates], own, both - own)


def mixer_in(state: Mapping[str, Tensor]) -> Mixer:
    mixer = Mixer(*(state[name].float() for name in Mixer._fields))
    units = HIDDEN * bool(mixer.hidden.numel())
    shapes = [(TRAITS,), (EVIDENCE,), (EVIDENCE + TRAITS + CONTEXT + 1, units), (units + 1,)]
    if [weights.shape for weights in mixer] != shapes:
        raise ValueError("its mixer has another shape")
    return mixer
