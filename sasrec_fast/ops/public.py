"""The three fused ops as functions for anyone's model. Dropout applies whenever its rate is above 0."""

import torch
from torch import Tensor

from ..errors import InputError, check_choice
from ..spec.config import ACTIVATIONS, WHOLE_SPAN, WIRINGS
from ..spec.values import checked
from .checks import check_ids, check_offsets, check_shape, check_type
from .choice import choose
from .definition.counters import Dropout, fresh_key
from .definition.layers import FfnForm, Sequences
from .weights import Affine, FfnWeights


def causal_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    *,
    longest: int | None = None,
    dropout: float = 0.0,
    key_bias: Tensor | None = None,
    span: int | None = None,
    backend: str = "auto",
) -> Tensor:
    """Causal attention within each of the sequences that `offsets` [B + 1] marks in q, k, v [T, H, D/H].

    `key_bias` [T] is a constant added to a key's logits. A bias of log P makes one key stand for P equal
    ones, so keys with a positive bias are exempt from dropout.

    With a `span` of W, each token attends only to itself and the W - 1 before it, whatever their biases, so
    time and memory are linear in the length.
    """
    check_type("q", q)
    if q.ndim != 3 or not q.shape[1] or not q.shape[2]:
        raise InputError(f"q must have shape [tokens, heads, head size], not {tuple(q.shape)}")
    check_shape("k", k, *q.shape)
    check_shape("v", v, *q.shape)
    _check_alike(q, k, v)
    if key_bias is not None:
        check_shape("key_bias", key_bias, q.shape[0])
        if key_bias.requires_grad and torch.is_grad_enabled():
            raise InputError("key_bias gets no gradient: pass key_bias.detach()")
        key_bias = key_bias.to(q.device, torch.promote_types(q.dtype, torch.float32))
    offsets, longest = check_offsets(offsets, q.shape[0], longest)
    sequences = Sequences(offsets.to(q.device), longest, key_bias, _span(span))
    return choose(backend, q).causal_attention(q, k, v, sequences, _dropout(dropout, q))


def ffn(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    w1: Tensor,
    b1: Tensor,
    w2: Tensor,
    b2: Tensor,
    *,
    wiring: str = "pre",
    activation: str = "relu",
    dropout: float = 0.0,
    eps: float = 1e-8,
    backend: str = "auto",
) -> Tensor:
    """A block's feed-forward half with its norm and residual. x is [..., D]; weights are as nn.Linear's."""
    check_choice("wiring", wiring, WIRINGS)
    check_choice("activation", activation, ACTIVATIONS)
    if not eps > 0:
        raise InputError(f"eps must be above 0, not {eps}")
    check_type("x", x)
    check_type("w1", w1)
    if not x.ndim or not x.shape[-1] or w1.ndim != 2 or not w1.shape[0]:
        raise InputError(f"x must be [..., D] and w1 [hidden, D], not {tuple(x.shape)} and {tuple(w1.shape)}")
    dim, hidden = x.shape[-1], w1.shape[0]
    check_shape("norm_weight", norm_weight, dim)
    check_shape("norm_bias", norm_bias, dim)
    check_shape("w1", w1, hidden, dim)
    check_shape("b1", b1, hidden)
    check_shape("w2", w2, dim, hidden)
    check_shape("b2", b2, dim)
    _check_alike(x, norm_weight, norm_bias, w1, b1, w2, b2)
    tokens = x.reshape(-1, dim)
    weights = FfnWeights(Affine(norm_weight, norm_bias), Affine(w1, b1), Affine(w2, b2))
    inner = _dropout(dropout, tokens)
    outer = Dropout(inner.rate, inner.site + 1, inner.key, inner.row_ids)
    form = FfnForm(wiring, activation, True, eps)
    return choose(backend, x).ffn(tokens, weights, form, inner, outer).reshape(x.shape)


def sampled_scores(hidden: Tensor, table: Tensor, ids: Tensor, *, backend: str = "auto") -> Tensor:
    """hidden [T, D] . table[ids] as [T, K], for ids [T, K] or [K], without gathering [T, K, D]."""
    check_type("hidden", hidden)
    check_type("table", table)
    if hidden.ndim != 2 or table.ndim != 2 or hidden.shape[1] != table.shape[1] or not table.shape[1]:
        raise InputError(
            f"hidden must be [T, D] and table [V, D], not {tuple(hidden.shape)} and {tuple(table.shape)}"
        )
    _check_alike(hidden, table)
    ids = check_ids(ids, table.shape[0] - 1).to(hidden.device)
    if ids.ndim != 1 and (ids.ndim != 2 or ids.shape[0] != hidden.shape[0]):
        raise InputError(f"ids must be [{hidden.shape[0]}, K] or [K], not {tuple(ids.shape)}")
    return choose(backend, hidden).sampled_scores(hidden, table, ids)


def _check_alike(first: Tensor, *others: Tensor) -> None:
    for tensor in (first, *others):
        if not tensor.is_floating_point():
            raise InputError(f"tensors must be floating point, not {tensor.dtype}")
        if tensor.device != first.device:
            raise InputError(f"tensors must be on one device, not on {first.device} and {tensor.device}")
        if tensor.dtype != first.dtype and not torch.is_autocast_enabled(first.device.type):
            raise InputError(f"tensors must have one type, not {first.dtype} and {tensor.dtype}")


def _span(span: int | None) -> int:
    if span is None:
        return WHOLE_SPAN
    if (span := checked("span", span, int)) < 1:
        raise InputError(f"span must be at least 1, or None for the whole sequence, not {span}")
    return min(span, WHOLE_SPAN)


def _dropout(rate: float, like: Tensor) -> Dropout:
    if not 0 <= rate < 1:
        raise InputError(f"dropout must be at least 0 and below 1, not {rate}")
    row_ids = torch.arange(like.shape[0], dtype=torch.int32, device=like.device)
    return Dropout(rate, 0, fresh_key(like.device) if rate else None, row_ids)
