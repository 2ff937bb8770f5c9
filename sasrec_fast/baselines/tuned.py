"""SASRec as an expert would write it in stock PyTorch: little padding, cheap dropout, a tiled loss."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data import Histories
from ..data.histories import blocks_of, offsets_of
from ..errors import InputError
from ..model.learner import as_ragged
from ..model.reference import ReferenceSASRec, rotated
from ..ops.definition.band import Band
from ..ops.native import IMPLEMENTED
from ..spec.config import WHOLE_SPAN
from ..spec.packed import Ragged, position_rows, spread
from ..spec.settings import Settings
from ..spec.values import first_lacking
from .batching import cheap_dropout, last_states, rows_of
from .reference import ReferenceLearner

# One more bucket costs about as much as this many padded tokens.
_TOKENS_PER_BUCKET = 120
_TOKENS_PER_BLOCK = 1 << 14
_CELLS_TO_FOLD = 3  # for each feature
_IMPLEMENTED = {**IMPLEMENTED, "positions": ("learned", "sinusoidal", "rotary", "none"), "columns": [()]}


class Buckets(NamedTuple):
    """Sequences of like length, padded on the right to the same width, and all laid end to end."""

    shapes: list[tuple[int, int]]  # each bucket's sequences and width
    rows: Tensor  # for each cell, its sequence
    places: Tensor  # and its place in that sequence, which for padding is past the end

    @classmethod
    def of(cls, lengths: Tensor) -> "Buckets":
        ordered, order = lengths.sort(descending=True)
        shapes = list(_bucket_shapes(ordered.cpu().numpy()))
        widths = np.repeat([width for _, width in shapes], [count for count, _ in shapes])
        slots, index = spread(torch.as_tensor(widths, device=lengths.device))
        return cls(shapes, order[slots], index)


def _bucket_shapes(lengths: np.ndarray) -> Iterator[tuple[int, int]]:
    """Cuts falling lengths where that saves the most padding, for as long as it pays."""
    saved = (lengths[0] - lengths) * np.arange(len(lengths), 0, -1)
    cut = int(saved.argmax())
    if saved[cut] <= _TOKENS_PER_BUCKET:
        yield len(lengths), int(lengths[0])
    else:
        yield from _bucket_shapes(lengths[:cut])
        yield from _bucket_shapes(lengths[cut:])


def bucketed_attention(
    q: Tensor, k: Tensor, v: Tensor, shapes: list[tuple[int, int]], dropout: float, span: int = WHOLE_SPAN
) -> Tensor:
    """Causal attention on [cells, H, D/H]. Padding is on the right, so the causal mask hides it too."""
    heads, size = q.shape[1:]
    later = q.new_full((min(span, shapes[0][1]),) * 2, -torch.inf).triu_(1) if dropout else q
    cells = [count * width for count, width in shapes]
    results = []
    for (count, width), *parts in zip(shapes, q.split(cells), k.split(cells), v.split(cells), strict=True):
        query, key, value = (part.view(count, width, heads, size).transpose(1, 2) for part in parts)
        if span < width:
            y = _banded_attention(query, key, value, Band.of(width, span), dropout)[:, :, :width]
        elif dropout and q.device.type == "cpu":  # where PyTorch's fused attention has no dropout
            query, key, value = (part.flatten(0, 1) for part in (query, key, value))
            probs = torch.baddbmm(later[:width, :width], query, key.mT, alpha=size**-0.5).softmax(2)
            y = torch.bmm(cheap_dropout(probs, dropout), value).view(count, heads, width, size)
        else:
            y = _fused_attention(query, key, value, dropout)
        results.append(y.transpose(1, 2).flatten(0, 1))
    return torch.cat(results)


def _fused_attention(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
    size = q.shape[3]
    if size % 8 and q.device.type != "cpu":  # or a card without flash attention would leave it unfused
        q, k, v = (F.pad(part, (0, -size % 8)) for part in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, None, dropout, is_causal=True, scale=size**-0.5)[
        ..., :size
    ]


def _banded_attention(q: Tensor, k: Tensor, v: Tensor, band: Band, dropout: float) -> Tensor:
    """On [B, H, width, D/H]. The result is filled up to a whole number of the band's blocks."""
    query, key, value = band.queries(q.flatten(0, 1)), *(band.keys(part.flatten(0, 1)) for part in (k, v))
    visible = band.visible(q.device)
    if dropout and q.device.type == "cpu":
        logits = (query * q.shape[3] ** -0.5 @ key.mT).masked_fill_(~visible, -torch.inf)
        y = cheap_dropout(logits.softmax(3), dropout) @ value
    else:
        y = F.scaled_dot_product_attention(query, key, value, visible[None], dropout)
    return y.flatten(1, 2).unflatten(0, q.shape[:2])


class TunedSASRec(ReferenceSASRec):
    """Only attention goes bucket by bucket. Every other layer takes all cells in one call."""

    def states(self, inputs: Ragged) -> tuple[Tensor, Tensor, Tensor]:
        """As `WindowBaseline.states`, for sequences of 1 to `max_len` events."""
        buckets = Buckets.of(inputs.lengths)
        x, events = self.cell_states(inputs, buckets)
        real = (buckets.places < inputs.lengths[buckets.rows]).nonzero()[:, 0]
        x = x.index_select(0, real)
        return x if self.final_norm is None else self.final_norm(x), buckets.rows[real], events[real]

    def cell_states(self, inputs: Ragged, buckets: Buckets) -> tuple[Tensor, Tensor]:
        """Before the final norm, and each cell's event. No shape depends on a value."""
        config, lengths = self.config, inputs.lengths[buckets.rows]
        index = torch.minimum(buckets.places, lengths - 1)  # padding repeats the last event
        events = inputs.starts[buckets.rows] + index
        positions = position_rows(index, lengths, config)
        x = rows_of(self.item_table.inputs, inputs.values[events].long()) * config.embedding_scale
        if (table := self.column_tables().get("positions")) is not None:
            x = x + rows_of(table, positions)
        x = self._drop(x if self.embedding_norm is None else self.embedding_norm(x), "e")
        for block in self.blocks:
            x = self._feed_forward(block, self._attend_buckets(block, x, buckets, positions))
        return x, events

    def _attend_buckets(self, block: Any, x: Tensor, buckets: Buckets, positions: Tensor) -> Tensor:
        config, rotary = self.config, self.config.positions == "rotary"
        normed = x if config.wiring == "post" else block.attention_norm(x)
        source = x if config.wiring == "paper" else normed
        (wq, wk, wv), (bq, bk, bv), out = block.qkv.weight.chunk(3), block.qkv.bias.chunk(3), block.out

        def attend(*qkv: Tensor) -> Tensor:
            q, k, v = (part.unflatten(1, (config.heads, -1)) for part in qkv)
            if rotary:
                q, k = rotated(q, positions[:, None]), rotated(k, positions[:, None])
            dropout = config.dropout_at("p") * self.training
            return bucketed_attention(q, k, v, buckets.shapes, dropout, config.span).flatten(1)

        if config.heads == 1 and not rotary and out is not None and len(x) >= _CELLS_TO_FOLD * config.dim:
            # The algebra that the cpu back end uses, in fold.h: four layers become two.
            q, v = F.linear(normed, wk.T @ wq, bq @ wk), F.linear(source, out.weight @ wv, out.weight @ bv)
            y = attend(q, source, v) + out.bias
        else:
            y = attend(F.linear(normed, wq, bq), F.linear(source, wk, bk), F.linear(source, wv, bv))
            y = y if out is None else out(y)
        return self._join(block.attention_norm, x, normed, self._drop(y, "a"))

    def _drop(self, x: Tensor, site: str) -> Tensor:
        return cheap_dropout(x, self.config.dropout_at(site) * self.training)


class TunedLearner(ReferenceLearner):
    """Takes the settings of `sasrec` or `reference`. For benchmarks and studies, so it has no model name."""

    network_class = TunedSASRec
    network: TunedSASRec

    def __init__(self, settings: Settings, items: int, users: int) -> None:
        if settings.padding != "masked":
            raise InputError(f"tuned PyTorch drops padding, so it cannot be {settings.padding}: use masked")
        if setting := first_lacking(_IMPLEMENTED, settings.config(items)):
            raise InputError(f"tuned PyTorch does not implement {setting}")
        super().__init__(settings, items, users)

    def states(self, inputs: Ragged) -> tuple[Tensor, Tensor, Tensor]:
        return self.network.states(inputs)

    def encode(self, histories: Histories, users: np.ndarray) -> Tensor:
        states = last_states(self.network.states, as_ragged(histories).to(self.device), self.settings)
        return F.normalize(states) if self.settings.scores == "cosine" else states

    def blocks(self, histories: Histories) -> list[tuple[int, int]]:
        offsets = offsets_of(np.minimum(histories.lengths, self.settings.max_len))
        return list(blocks_of(offsets, _TOKENS_PER_BLOCK))
