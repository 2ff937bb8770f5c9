# mypy: allow-untyped-defs
"""Every loss as a term for each negative and a term for the target, and what the loss kernels are given."""

from enum import IntEnum
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Run
from .primitives import INFINITY, lookup, only_if

BCE, BPR, SOFTMAX = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_Kind = IntEnum("_Kind", {"bce": 0, "gbce": 0, "bpr": 1, "sampled-softmax": 2, "softmax": 2})


class Loss(NamedTuple):
    name: str
    sharing: str
    negatives: int
    beta: float
    temperature: float
    cosine: bool

    @property
    def arguments(self) -> tuple[int, float, float, float, bool]:
        """Kind, the target's weight, a negative's weight, what scores are multiplied by, and cosine."""
        share = 1 / self.negatives if self.name == "bpr" else 1.0
        return _Kind[self.name], float(self.beta), share, 1 / self.temperature, self.cosine


class Examples(NamedTuple):
    offsets: Tensor
    targets: Tensor
    negatives: Tensor | None  # None for the whole catalogue
    seen: tuple[Tensor, Tensor, Tensor] | None  # values, starts and ends
    log_q: Tensor | None


def seen_arguments(
    run: Run, seen: tuple[Tensor, Tensor, Tensor] | None
) -> tuple[Tensor, Tensor, Tensor, bool]:
    if seen is None:
        none = run.optional(None, torch.int64)
        return run.optional(None, torch.int32), none, none, False
    return *seen, True


@triton.jit
def _softplus(x):
    """The value and the slope."""
    small = tl.exp(-tl.abs(x))
    # 1 + small would round a small one away.
    tail = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return tl.where(x < 0, 0.0, x) + tail, tl.where(x < 0, small, 1.0) / (1 + small)


@triton.jit
def inverse_length(squares, cosine):
    return tl.where(cosine != 0, 1 / tl.maximum(tl.sqrt_rn(squares), 1e-12), 1.0)


@triton.jit
def correction(log_q_ptr, has_log_q, ids):
    return lookup(log_q_ptr, only_if(has_log_q != 0, ids))


@triton.jit
def first_anchor(kind, positive):
    """What a negative's score is measured from. For a softmax it rises to the log-sum-exp."""
    return tl.where(kind == BCE, 0.0, positive)


@triton.jit
def negative_terms(kind, scores, counted, anchor, share):
    """Each negative's loss and its slope. A softmax has no loss here: it is all in the target's term."""
    margin = tl.where(counted, scores - anchor, -INFINITY)
    if kind == SOFTMAX:
        loss = tl.zeros_like(margin)
        slope = tl.exp(margin)
    else:
        loss, slope = _softplus(margin)
    return loss * share, slope * share


@triton.jit
def target_terms(kind, positive, anchor, negative_slopes, beta):
    loss, slope = _softplus(-positive)
    loss = tl.where(kind == BCE, beta * loss, anchor - positive)
    # The other losses depend on differences of scores alone, so their slopes sum to zero.
    return loss, tl.where(kind == BCE, -beta * slope, -negative_slopes)
