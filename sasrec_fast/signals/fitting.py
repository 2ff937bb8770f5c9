"""Fits a mixer: it learns to order the items that the network and the simple rules propose."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.definition.signals import CONTEXT, EVIDENCE, HIDDEN, TRAITS, Mixer

FEWEST_CASES = 30
_STEPS, _BATCH, _RATE = 200, 96, 0.025
# The weights' squares cost as much as this many cases, so a mixer stays simple where it has few to go by.
_PRIOR = 5.0
# A likelihood below this counts for little more, so hopeless answers do not bend the top of the lists.
_HOPELESS = 0.003
_INPUTS = EVIDENCE + TRAITS + CONTEXT
_SIZES = [1, TRAITS, EVIDENCE, (_INPUTS + 1) * HIDDEN, HIDDEN + 1]


class Examples(NamedTuple):
    """N cases with K candidates each."""

    logits: Tensor  # [N, K]: the network's, or -inf for no candidate
    evidence: Tensor  # [N, K, EVIDENCE]
    traits: Tensor  # [N, K, TRAITS]
    context: Tensor  # [N, CONTEXT]
    worth: Tensor  # [N, K]: above 0 for an answer


def fit_mixer(examples: Examples, seed: int) -> Mixer:
    """In the network's units, so that the network's own part of a score stays its dot product."""
    logits, evidence, traits, context, worth = examples
    real, cases = logits.isfinite(), len(logits)
    samples = [logits[real][:, None], evidence[real], traits[real], context]
    spreads = [
        sample.std(0) + 0.01 * scale for sample, scale in zip(samples, (0.01, 0.25, 1, 1), strict=True)
    ]
    spread, mean = torch.cat(spreads[1:]), torch.cat([sample.mean(0) for sample in samples[1:]])
    logits, absent = logits.where(real, 0) / spreads[0], logits.where(~real, 0)
    worth = worth * cases / worth.sum()

    def unpacked(flat: Tensor) -> tuple[Tensor, Mixer]:
        """The weights are learnt for standardised inputs, and given for the inputs as they are."""
        log_weight, trend, direct, hidden, out = flat.split(_SIZES)
        hidden = hidden.view(_INPUTS + 1, HIDDEN)
        scaled = hidden[:-1] / spread[:, None]
        hidden = torch.cat([scaled, hidden[-1:] - mean @ scaled])
        return log_weight.exp(), Mixer(trend / spreads[2], direct / spreads[1], hidden, out)

    random = torch.Generator().manual_seed(seed)
    flat = torch.zeros(sum(_SIZES))
    flat.split(_SIZES)[3].normal_(0, 0.2, generator=random)
    # Adam by hand: making a torch optimizer imports the compiler, which takes longer than this whole fit.
    first, second, steps = torch.zeros_like(flat), torch.zeros_like(flat), min(_STEPS, 40 + cases // 2)
    for step in range(1, steps + 1):
        batch = torch.randperm(cases, generator=random)[:_BATCH]
        # index_select copies whole rows, which is several times quicker than indexing.
        *own, own_logits, own_absent, own_worth = (
            part.index_select(0, batch) for part in (evidence, traits, context, logits, absent, worth)
        )
        with torch.enable_grad():
            weight, mixer = unpacked(flat.requires_grad_())
            scores = weight * own_logits + own[1] @ mixer.trend + mixer.bonus(*own)
            likelihood = ((scores + own_absent).softmax(1) + _HOPELESS).log()
            loss = _PRIOR / cases * flat.square().sum() - (likelihood * own_worth).sum() / len(batch)
            (gradient,) = torch.autograd.grad(loss, flat)
        first.lerp_(gradient, 0.1), second.lerp_(gradient.square(), 0.01)
        move = first / (1 - 0.9**step) / ((second / (1 - 0.99**step)).sqrt() + 1e-8)
        flat = flat.detach() - _RATE * min(1, 2 * (1 - (step - 1) / steps)) * move
    weight, mixer = unpacked(flat)
    unit = spreads[0] / weight
    return Mixer(mixer.trend * unit, mixer.direct * unit, mixer.hidden, mixer.out * unit)
