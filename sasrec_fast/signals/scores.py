"""Counts and a mixer together: what is added to a network's scores."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data import Histories
from ..ops.backend import Backend
from ..ops.definition.ranking import Extras
from ..ops.definition.signals import CONTEXT, EVIDENCE, HIDDEN, OWN, TRAITS, Mix, Mixer
from ..spec.packed import Ragged
from .counts import Counts
from .popularity import EVENTS
from .rules import NO_RULE


class Parts(NamedTuple):
    """What each signal adds to candidates' scores. [B, K] each"""

    popularity: Tensor
    own_history: Tensor
    transitions: Tensor  # given the user's own history


class Cold(NamedTuple):
    """Items with no events, whose rows come from their features. These biases replace popularity's."""

    rows: Tensor  # int64 [C], on the CPU
    biases: Tensor


_NO_COLD = Cold(
    torch.zeros(0, dtype=torch.int64, device="cpu"), torch.zeros(0, dtype=torch.float32, device="cpu")
)


class Signals:
    def __init__(self, counts: Counts, mixer: Mixer, device: torch.device, cold: Cold = _NO_COLD) -> None:
        self.counts, self.tables, self.cold, self.device = counts, counts.tables(device), cold, device
        self.mixer = Mixer(*(weights.to(device) for weights in mixer))
        bias = (self.tables.traits * self.mixer.trend).sum(1)
        usual = bias[torch.from_numpy(counts.popularity[:, EVENTS] > 0).to(device)]
        self.bias = bias - (usual if len(usual) else bias).median()  # a usual item's score is the network's
        self.bias[cold.rows.to(device)] = cold.biases.to(device)

    @classmethod
    def blank(cls, items: int, device: torch.device) -> "Signals":
        """They add nothing, but can hold cold items' biases."""
        return cls(Counts.of(Histories.from_lists([]), items), NO_RULE, device)

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor], items: int, device: torch.device) -> "Signals":
        cold = (
            Cold(state["cold_rows"].long(), state["cold_biases"].float())
            if "cold_rows" in state
            else _NO_COLD
        )
        if cold.rows.shape != cold.biases.shape or not bool(((cold.rows > 0) & (cold.rows <= items)).all()):
            raise ValueError("its cold items are of another catalogue")
        return cls(Counts.from_state(state, items), mixer_in(state), device, cold)

    @property
    def mix(self) -> Mix:
        return Mix(self.tables, self.mixer, self.bias)

    def state(self) -> dict[str, Tensor]:
        cold = {"cold_rows": self.cold.rows, "cold_biases": self.cold.biases}
        return self.counts.state() | self.mixer._asdict() | cold

    def to(self, device: torch.device) -> "Signals":
        return self._changed(self.counts, self.cold, device)

    def with_cold(self, rows: np.ndarray, bias: float) -> "Signals":
        more = torch.from_numpy(rows), self.cold.biases.new_full((len(rows),), bias)
        return self._changed(
            self.counts, Cold(*map(torch.cat, zip(self.cold, more, strict=True))), self.device
        )

    def resized(self, items: int) -> "Signals":
        """For a catalogue that has gained or lost items with no events at its end."""
        cold = Cold(*(part[self.cold.rows <= items] for part in self.cold))
        return self._changed(self.counts.resized(items), cold, self.device)

    def _changed(self, counts: Counts, cold: Cold, device: torch.device) -> "Signals":
        return Signals(counts, self.mixer, device, cold)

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
