"""The definition of each layer op, in plain PyTorch. Activations are [T, D]; q, k and v are [T, H, D/H]."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...spec.config import WHOLE_SPAN, SASRecConfig
from ...spec.packed import Packed, locate
from ..weights import Affine, BlockWeights, FfnWeights, Weights
from .band import Band
from .counters import HEAD_STRIDE, Dropout


class Sequences(NamedTuple):
    """What attention needs of a `Packed`, and the most tokens that a query sees, itself among them."""

    offsets: Tensor
    longest: int
    key_bias: Tensor | None
    span: int = WHOLE_SPAN


class FfnForm(NamedTuple):
    wiring: str
    activation: str
    residual: bool
    eps: float


class Layers:
    def block(
        self,
        x: Tensor,
        weights: BlockWeights,
        config: SASRecConfig,
        packed: Packed,
        dropouts: Sequence[Dropout],
        last: Tensor | None,
    ) -> Tensor:
        """One block, made of the ops below. With `last`, each sequence's last token, it gives only those."""
        probs, out, inner, outer = dropouts
        sequences = Sequences(packed.offsets, packed.longest, packed.key_bias, config.span)
        *qkv, residual = self.qkv(x, weights.attention_norm, weights.qkv, config.wiring, config.eps)
        q, k, v = (part.unflatten(1, (config.heads, -1)) for part in qkv)
        if config.positions == "rotary":
            q, k = _rotated(q, packed.positions), _rotated(k, packed.positions)
        if last is None:
            x = self.causal_attention(q, k, v, sequences, probs)
        else:
            x, residual = self.last_query_attention(q[last], k, v, sequences), residual[last]
        norm = weights.attention_norm if config.wiring == "post" else None
        kept = residual if config.residuals else None
        x = self.attention_out(x.flatten(1), kept, weights.out, norm, config.eps, out)
        form = FfnForm(config.wiring, config.activation, config.residuals, config.eps)
        return self.ffn(x, weights.ffn, form, inner, outer)

    def embed(self, weights: Weights, config: SASRecConfig, packed: Packed, dropout: Dropout) -> Tensor:
        x = weights.items.rows(packed.items) * config.embedding_scale
        for name, table in weights.columns.items():
            x = x + F.embedding(packed.column(name), table)
        x = torch.where((packed.items != 0)[:, None], x, x.detach())  # pads teach the tables nothing
        return dropout.apply(_norm(x, weights.embedding_norm, config.eps))

    def qkv(self, x: Tensor, norm: Affine, qkv: Affine, wiring: str, eps: float) -> tuple[Tensor, ...]:
        """q, k and v, each [T, D], and the residual that the wiring selects."""
        normed = x if wiring == "post" else _norm(x, norm, eps)
        source, residual = (x, normed) if wiring == "paper" else (normed, x)
        dim = x.shape[1]
        k, v = F.linear(source, qkv.weight[dim:], qkv.bias[dim:]).chunk(2, 1)
        return F.linear(normed, qkv.weight[:dim], qkv.bias[:dim]), k, v, residual

    def causal_attention(
        self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, dropout: Dropout
    ) -> Tensor:
        rows, index = locate(sequences.offsets, q.shape[0])
        band = Band.of(sequences.longest, sequences.span)
        probs = _probabilities(q, k, sequences, band)
        if dropout.rate:
            heads, keys = (torch.arange(size, device=q.device) for size in (q.shape[1], probs.shape[4]))
            kept = dropout.keep(heads[:, None] * HEAD_STRIDE + keys, band.first_keys(index))
            factor = band.queries(_by_head(kept, rows, index, sequences)).to(probs.dtype) / (1 - dropout.rate)
            if sequences.key_bias is not None:
                # Such a key stands for many equal ones, whose own masks would average out.
                factor = torch.where(_by_key(sequences.key_bias, rows, index, sequences, band) > 0, 1, factor)
            probs = probs * factor
        mixed = probs @ band.keys(_by_head(v, rows, index, sequences))
        return mixed.flatten(2, 3).transpose(1, 2)[rows, index]

    def last_query_attention(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences) -> Tensor:
        """For inference: q is [B, H, D/H], each sequence's last query. An empty sequence gives zeros."""
        rows, index = locate(sequences.offsets, k.shape[0])
        logits = (q[rows] * k).sum(2) * q.shape[2] ** -0.5
        if sequences.key_bias is not None:
            logits = logits + sequences.key_bias[:, None].to(logits.dtype)
        too_old = index < sequences.offsets.diff()[rows] - sequences.span
        logits = logits.masked_fill(too_old[:, None], -torch.inf)
        probs = _padded(logits, rows, index, sequences, -torch.inf).softmax(1)[rows, index]
        return torch.zeros_like(q).index_add_(0, rows, (probs[..., None] * v).to(q.dtype))

    def attention_out(
        self,
        x: Tensor,
        residual: Tensor | None,
        projection: Affine | None,
        norm: Affine | None,
        eps: float,
        dropout: Dropout,
    ) -> Tensor:
        x = dropout.apply(x if projection is None else F.linear(x, *projection))
        return _norm(x if residual is None else residual + x, norm, eps)

    def ffn(self, x: Tensor, weights: FfnWeights, form: FfnForm, inner: Dropout, outer: Dropout) -> Tensor:
        normed = x if form.wiring == "post" else _norm(x, weights.norm, form.eps)
        activation = F.relu if form.activation == "relu" else F.gelu
        y = outer.apply(F.linear(inner.apply(activation(F.linear(normed, *weights.up))), *weights.down))
        if form.residual:
            y = y + (normed if form.wiring == "paper" else x)
        return _norm(y, weights.norm, form.eps) if form.wiring == "post" else y

    def layer_norm(self, x: Tensor, norm: Affine, eps: float) -> Tensor:
        return _norm(x, norm, eps)

    def sampled_scores(self, hidden: Tensor, table: Tensor, ids: Tensor) -> Tensor:
        """hidden . table[ids] as [T, K], for ids [T, K] or [K]."""
        rows = F.embedding(ids, table)
        return hidden @ rows.T if ids.ndim == 1 else (rows @ hidden[..., None])[..., 0]


def attention_weights(q: Tensor, k: Tensor, sequences: Sequences) -> Tensor:
    """[B, H, longest, longest], each sequence from the left. Rows past a sequence's end mean nothing."""
    return _probabilities(q, k, sequences, Band.square(sequences.longest, sequences.span))[:, :, 0]


def _probabilities(q: Tensor, k: Tensor, sequences: Sequences, band: Band) -> Tensor:
    """[B, H, blocks, queries, keys]"""
    rows, index = locate(sequences.offsets, q.shape[0])
    q, k = (_by_head(part, rows, index, sequences) for part in (q * q.shape[2] ** -0.5, k))
    logits = band.queries(q) @ band.keys(k).mT
    if sequences.key_bias is not None:
        logits = logits + _by_key(sequences.key_bias.to(logits.dtype), rows, index, sequences, band)
    return logits.masked_fill(~band.visible(q.device), -torch.inf).softmax(4)


def _rotated(x: Tensor, positions: Tensor) -> Tensor:
    """Turns features 2i and 2i + 1 of each head by position / 10,000^(2i / size). An odd one out stays."""
    size, wide = x.shape[2], torch.promote_types(x.dtype, torch.float32)
    paired = size - size % 2
    angles = positions[:, None, None] / 10_000 ** (torch.arange(0, paired, 2, dtype=wide).to(x.device) / size)
    even, odd, cos, sin = x[..., 0:paired:2], x[..., 1:paired:2], angles.cos(), angles.sin()
    turned = torch.stack([even * cos - odd * sin, even * sin + odd * cos], 3).flatten(2)
    return torch.cat([turned.to(x.dtype), x[..., paired:]], 2)


def _norm(x: Tensor, norm: Affine | None, eps: float) -> Tensor:
    return x if norm is None else F.layer_norm(x, x.shape[1:], norm.weight, norm.bias, eps)


def _padded(x: Tensor, rows: Tensor, index: Tensor, sequences: Sequences, fill: float = 0) -> Tensor:
    shape = (sequences.offsets.shape[0] - 1, sequences.longest, *x.shape[1:])
    return x.new_full(shape, fill).index_put((rows, index), x)


def _by_head(x: Tensor, rows: Tensor, index: Tensor, sequences: Sequences) -> Tensor:
    return _padded(x, rows, index, sequences).transpose(1, 2)


def _by_key(x: Tensor, rows: Tensor, index: Tensor, sequences: Sequences, band: Band) -> Tensor:
    """A number for each token, as [B, 1, blocks, 1, keys]."""
    return band.keys(_by_head(x[:, None, None], rows, index, sequences)).mT
