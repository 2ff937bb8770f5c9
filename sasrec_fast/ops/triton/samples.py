"""Seeded calls of each op, which between them take every branch of its kernels.

The first-use check, the compile check and the GPU check all run these, at different sizes.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...spec.config import WHOLE_SPAN, WIRINGS, AdamSettings, Objective, SASRecConfig
from ...spec.packed import Batch, Ragged, pack
from ..definition.adam import Gradients
from ..definition.counters import Dropout
from ..definition.layers import FfnForm, Sequences
from ..definition.ranking import Extras
from ..items import ItemTable
from ..step import Plan
from ..weights import Affine, BlockWeights, FfnWeights, Weights

# No multiple of a tile, and short enough for a sample's last tiles to leave whole tiles of keys out.
SHORT_SPAN = 19


class Call(NamedTuple):
    method: str  # of a back end
    arguments: tuple[Any, ...]
    options: dict[str, Any] | None = None


class Samples:
    """Tensors on the host. Activations have `dtype` and parameters `learned`; both require gradients.

    `size` is the heads of attention, the hidden width of a feed-forward layer, the ids for each token, or the
    items that top-k keeps.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        learned: torch.dtype,
        dim: int,
        size: int,
        lengths: Sequence[int],
        items: int,
    ) -> None:
        self.dtype, self.learned, self.dim, self.size, self.lengths = dtype, learned, dim, size, list(lengths)
        self.random = torch.Generator().manual_seed(0)
        self.config = SASRecConfig(items, dim, max_len=max(lengths))
        self.histories = self._sets(self.lengths)
        self.packed = pack(self.histories, self.config)
        self.tokens = len(self.packed.items)
        self.key = torch.tensor([0x1234_5678_9ABC_DEF0])

    def calls(self, op: str) -> Iterator[Call]:
        return getattr(self, f"_{op}")()

    def weights(self, config: SASRecConfig) -> Weights:
        def block() -> BlockWeights:
            made = BlockWeights.made(config, self._norm, self._linear)
            return made._replace(up=self._ffn_weights(config.hidden_dim).up)

        columns = config.column_rows()
        if config.positions == "none":
            del columns["positions"]
        return Weights(
            ItemTable(*(self._table(config.items + 1) for _ in range(1 if config.tied_output else 2))),
            {name: self._table(rows) for name, rows in columns.items()},
            self._norm() if config.embedding_norm else None,
            [block() for _ in range(config.blocks)],
            self._norm() if config.final_norm else None,
        )

    def plan(self, batch_size: int, columns: Sequence[tuple[str, int]] = ()) -> Plan:
        windows = self._sets([length + 1 for length in self.lengths if length])
        steps = -(-windows.size // batch_size)
        given = {name: windows.values % rows for name, rows in columns}
        return Plan(windows, _distinct(windows), batch_size, 0, [0.05] * steps, given)

    def direction(self, size: int) -> Tensor:
        """Of a length near 1."""
        return self._normal(size) * size**-0.5

    def _embed(self) -> Iterator[Call]:
        packed = self.packed._replace(columns={"kind": self.packed.items % 3})
        tables: Any = [{"positions": "none"}, {"columns": (("kind", 3),)}]
        for norm, changes in itertools.product((False, True), tables):
            config = replace(self.config, blocks=0, embedding_norm=norm, final_norm=False, **changes)
            yield Call("embed", (self.weights(config), config, packed, self._dropout()))

    def _qkv(self) -> Iterator[Call]:
        for wiring in WIRINGS:
            projections = self._linear(self.dim, 3 * self.dim)
            yield Call("qkv", (self._states(), self._norm(), projections, wiring, 1e-5))

    def _causal_attention(self) -> Iterator[Call]:
        for bias, rate, span in ((False, 0.0, WHOLE_SPAN), (False, 0.2, SHORT_SPAN), (True, 0.2, WHOLE_SPAN)):
            qkv = [self._heads(self.tokens) for _ in "qkv"]
            yield Call("causal_attention", (*qkv, self._sequences(bias, span), self._dropout(rate)))

    def _last_query_attention(self) -> Iterator[Call]:
        qkv = [self._heads(rows) for rows in (len(self.lengths), self.tokens, self.tokens)]
        for span in (SHORT_SPAN, WHOLE_SPAN):
            yield Call("last_query_attention", (*qkv, self._sequences(True, span)))

    def _attention_out(self) -> Iterator[Call]:
        projection = self._linear(self.dim, self.dim)
        for parts in (
            (self._states(), projection, self._norm()),
            (None, None, self._norm()),
            (None, projection, None),
        ):
            yield Call("attention_out", (self._states(), *parts, 1e-5, self._dropout()))

    def _ffn(self) -> Iterator[Call]:
        for wiring, activation in zip(WIRINGS, ("relu", "gelu", "relu"), strict=True):
            form, inner = FfnForm(wiring, activation, True, 1e-5), self._dropout()
            outer = inner._replace(site=inner.site + 1)
            yield Call("ffn", (self._states(), self._ffn_weights(self.size), form, inner, outer))

    def _layer_norm(self) -> Iterator[Call]:
        yield Call("layer_norm", (self._states(), self._norm(), 1e-5))

    def _sampled_scores(self) -> Iterator[Call]:
        table = self._table(self.config.items + 1)
        yield Call("sampled_scores", (self._states(), table, self._ids(self.tokens, self.size)))

    def _gathered_loss(self) -> Iterator[Call]:
        for loss in ("gbce", "bpr", "sampled-softmax"):
            yield self._loss(Objective(loss, self.size, temperature=0.5), self.tokens, cosine=loss != "gbce")

    def _shared_loss(self) -> Iterator[Call]:
        yield self._loss(Objective("softmax"), 0, cosine=False)
        yield self._loss(Objective("sampled-softmax", 40, sharing="batch", temperature=0.5), 1, cosine=True)
        yield self._loss(Objective("bce", 20, sharing="sequence"), len(self.lengths), cosine=False)

    def _top_k(self, bonuses: bool = False) -> Iterator[Call]:
        users, table, seen, extras = self._ranked(bonuses)
        allowed = self._normal(self.config.items + 1) < 1
        yield Call("top_k", (users, table, max(1, self.size * 3 // 4), seen, allowed, extras))

    def _top_k_with_bonuses(self) -> Iterator[Call]:
        return self._top_k(bonuses=True)

    def _rank(self, bonuses: bool = False) -> Iterator[Call]:
        users, table, seen, extras = self._ranked(bonuses)
        yield Call("rank", (users, table, self._ids(len(users)), seen, extras))

    def _rank_with_bonuses(self) -> Iterator[Call]:
        return self._rank(bonuses=True)

    def _pack(self) -> Iterator[Call]:
        yield Call("pack", (self.histories, self.config, 3))
        yield Call(
            "pack", (self.histories, replace(self.config, padding="constant", position_order="reversed"))
        )

    def _negatives(self) -> Iterator[Call]:
        for sharing, pool in (("position", None), ("sequence", self.histories.values), ("batch", None)):
            arguments = (self.packed, self.config, Objective("bce", 5, sharing=sharing), self.key)
            yield Call(
                "negatives", arguments, {"seen": _distinct(self.histories), "pool": pool, "first_row": 3}
            )

    def _adam(self, muon: float = 0.0) -> Iterator[Call]:
        config = replace(self.config, blocks=int(muon), ffn_dim=self.size, tied_output=False)
        for lazy in (False, True):
            weights = self.weights(config)
            rows = torch.arange(1, 2 * config.items, 7, dtype=torch.int32)
            dense = self._normal(sum(tensor.numel() for tensor in weights.dense(config)))
            gradients = Gradients(1.0, dense.requires_grad_(), rows, self._table(len(rows)))
            settings = AdamSettings(weight_decay=0.1, clip=1.0, lazy=lazy, muon=muon)
            yield Call("adam", (weights, config, settings, gradients))

    def _muon(self) -> Iterator[Call]:
        return self._adam(muon=1.0)

    def _loss(self, objective: Objective, rows: int, cosine: bool) -> Call:
        negatives = self._ids(rows, objective.negatives) if rows else None
        log_q = self._normal(self.config.items + 1)
        batch = Batch(self.packed, self._ids(self.tokens), negatives, 4, _distinct(self.histories), log_q)
        return Call(
            "scoring_loss", (self._states(), self._table(self.config.items + 1), batch, objective, cosine)
        )

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.random, dtype=torch.float32)

    def _ids(self, *shape: int, least: int = 0) -> Tensor:
        return torch.randint(least, self.config.items + 1, shape, generator=self.random, dtype=torch.int32)

    def _sets(self, lengths: list[int]) -> Ragged:
        return Ragged.from_offsets(self._ids(sum(lengths), least=1), torch.tensor([0, *lengths]).cumsum(0))

    def _states(self) -> Tensor:
        return self._normal(self.tokens, self.dim).to(self.dtype).requires_grad_()

    def _heads(self, rows: int) -> Tensor:
        return self._normal(rows, self.size, self.dim // self.size).to(self.dtype).requires_grad_()

    def _ranked(self, bonuses: bool) -> tuple[Tensor, Tensor, Ragged, Extras | None]:
        """Users, a table, exclusions and bonuses. Scores are exact in every type, with many ties."""
        count, items = max(len(self.lengths), min(self.tokens // 2, 200)), self.config.items + 1
        users, table = (self._normal(rows, self.dim).trunc().clamp(-1, 1) for rows in (count, items))
        favoured = self._sets([user % 7 * (items // 20 + 1) % 97 for user in range(count)])
        extras = Extras(
            self._normal(items).round(), favoured, (4 * self._normal(len(favoured.values))).round()
        )
        seen = self.histories.take(torch.arange(count) % len(self.lengths))
        return (
            users.to(self.dtype).requires_grad_(),
            self._parameter(table),
            seen,
            extras if bonuses else None,
        )

    def _parameter(self, values: Tensor) -> Tensor:
        return values.to(self.learned).requires_grad_()

    def _table(self, rows: int) -> Tensor:
        return self._parameter(self._normal(rows, self.dim) * self.dim**-0.5)

    def _norm(self) -> Affine:
        return Affine(*(self._parameter(mean + 0.2 * self._normal(self.dim)) for mean in (1, 0)))

    def _linear(self, inputs: int, outputs: int, gain: float = 1.0) -> Affine:
        weight = self._normal(outputs, inputs) * gain * inputs**-0.5
        return Affine(self._parameter(weight), self._parameter(0.2 * self._normal(outputs)))

    def _ffn_weights(self, hidden: int) -> FfnWeights:
        # No unit comes near ReLU's corner, where rounding alone would switch it and change its gradient.
        up = self._linear(self.dim, hidden, 0.15)._replace(
            bias=self._parameter((-1.0) ** torch.arange(hidden))
        )
        return FfnWeights(self._norm(), up, self._linear(hidden, self.dim))

    def _dropout(self, rate: float = 0.2) -> Dropout:
        return Dropout(rate, 4, self.key if rate else None, self.packed.row_ids)

    def _sequences(self, bias: bool, span: int) -> Sequences:
        key_bias = (self._normal(self.tokens) - 1).clamp(min=0) if bias else None
        return Sequences(self.packed.offsets, self.packed.longest, key_bias, span)


def _distinct(sets: Ragged) -> Ragged:
    rows = zip(sets.starts.tolist(), sets.ends.tolist(), strict=True)
    return Ragged.from_lists([sorted(set(sets.values[start:end].tolist())) for start, end in rows])
