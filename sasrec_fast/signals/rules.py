"""The three simple rules, each as a few mixers among which validation chooses. The first is the default."""

import torch

from ..ops.definition.signals import CONTEXT, EVIDENCE, OWN, STRENGTHS, TRAITS, Mixer
from .popularity import EVENTS
from .transitions import COSINE, LATER, NEXT

# Recent popularity orders the items that a rule cannot tell apart.
_TIE_BREAK, _LATELY = 1e-3, 1


def _rule(trend: dict[int, float], direct: dict[int, float]) -> Mixer:
    def weights(chosen: dict[int, float], size: int) -> torch.Tensor:
        return torch.tensor(
            [chosen.get(index, 0.0) for index in range(size)], dtype=torch.float32, device="cpu"
        )

    no_units = weights({}, 0).view(EVIDENCE + TRAITS + CONTEXT + 1, 0)
    return Mixer(weights(trend, TRAITS), weights(direct, EVIDENCE), no_units, weights({}, 1))


NO_RULE = _rule({}, {})
RULES: dict[str, list[Mixer]] = {
    "recent-popularity": [_rule({column: 1}, {}) for column in (_LATELY, 0, 2, EVENTS)],
    # The plain count keeps every own item ahead of the rest, however long ago it was.
    "own-history": [_rule({_LATELY: _TIE_BREAK}, {0: 1} | {column: 100}) for column in (1, 0, 2, 3)],
    "transitions": [
        _rule({_LATELY: _TIE_BREAK}, {OWN + decay * STRENGTHS + strength: 100})
        for strength in (LATER, NEXT, COSINE)
        for decay in (1, 0, 2)
    ],
}
