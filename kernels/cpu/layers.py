"""Forward and backward of each layer op. Backward replays what it needs of forward, so nothing is saved."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .arrays import NO_FLOATS, NO_IDS, GradientBuffers, empty, floats, ids
from .loader import native

Maybe = Tensor | None


class _Call(NamedTuple):
    """An op's arguments, which forward and backward share."""

    name: str
    inputs: Sequence[Tensor]  # each [T, D], or shaped to the same numbers
    weights: Sequence[Maybe]
    options: tuple[Any, ...]
    output_shapes: Sequence[Sequence[int]]
    dim: int
    row_ids: Maybe = None
    key: Maybe = None
    table_touches: int | None = None  # where the first weight is an item table: a bound on the rows touched

    def forward(self) -> list[Tensor]:
        outputs = [empty(*shape) for shape in self.output_shapes]
        self._run([], outputs, (NO_FLOATS, NO_IDS, NO_FLOATS))
        return outputs

    def backward(self, upstream: Sequence[Tensor]) -> list[Tensor]:
        table = None if self.table_touches is None else self.weights[0]
        dense = self.weights if table is None else self.weights[1:]
        rows = 0 if table is None else min(table.shape[0], self.table_touches or 0)
        buffers = GradientBuffers(
            sum(weight.numel() for weight in dense if weight is not None), rows, self.dim
        )
        results = [empty(*tensor.shape) for tensor in self.inputs]
        written = self._run(upstream, results, buffers.arrays)
        tables = [] if table is None else [buffers.whole_table(written, table.shape[0])]
        # Compiled graphs refuse results that share memory.
        return results + tables + [piece.clone() for piece in buffers.split(dense)]

    def _run(self, upstream: Sequence[Tensor], results: Sequence[Tensor], gradients: Any) -> Any:
        arrays = ([floats(tensor) for tensor in group] for group in (self.inputs, upstream, results))
        counters = (ids(self.row_ids), 0 if self.key is None else int(self.key))
        call = (*arrays, gradients, *counters, self.output_shapes[0][0], self.dim, torch.get_num_threads())
        return getattr(native(), self.name)(call, [floats(weight) for weight in self.weights], *self.options)


def _both_ways(describe: Callable[..., _Call]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def forward(*tensors: Maybe, **options: Any) -> list[Tensor]:
        return describe(*tensors, **options).forward()

    def backward(upstream: Sequence[Tensor], saved: Any, *tensors: Maybe, **options: Any) -> list[Tensor]:
        return describe(*tensors, **options).backward(upstream)

    return forward, backward


def _embed(table: Tensor, *rest: Any, scale: float, eps: float, rate: float, site: int) -> _Call:
    """`rest` is the small tables and a norm, the dropout's counters, the items, and each table's column."""
    weights, (row_ids, key, items, *columns) = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    options = (ids(items), [*map(ids, columns)], scale, eps, rate, site)
    tokens, dim = items.shape[0], table.shape[1]
    return _Call("embed", [], [table, *weights], options, [(tokens, dim)], dim, row_ids, key, tokens)


def _qkv(x: Tensor, *weights: Maybe, wiring: str, eps: float) -> _Call:
    return _Call("qkv", [x], weights, (wiring, eps), [x.shape] * (4 if wiring == "paper" else 3), x.shape[1])


def _attention(q: Tensor, k: Tensor, v: Tensor, *rest: Maybe, span: int, rate: float, site: int) -> _Call:
    offsets, key_bias, row_ids, key = rest
    options = (ids(offsets), floats(key_bias), q.shape[1], span, rate, site)
    return _Call("attention", [q, k, v], [], options, [q.shape], math.prod(q.shape[1:]), row_ids, key)


def _attention_out(x: Tensor, residual: Maybe, *rest: Maybe, eps: float, rate: float, site: int) -> _Call:
    *weights, row_ids, key = rest
    inputs = [x] if residual is None else [x, residual]
    return _Call("attention_out", inputs, weights, (eps, rate, site), [x.shape], x.shape[1], row_ids, key)


def _ffn(x: Tensor, *rest: Maybe, wiring: str, activation: str, residual: bool, **numbers: float) -> _Call:
    *weights, row_ids, key = rest
    options = (
        wiring,
        activation,
        bool(residual),
        *map(numbers.get, ("eps", "inner_rate", "outer_rate", "site")),
    )
    return _Call("ffn", [x], weights, options, [x.shape], x.shape[1], row_ids, key)


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, *, eps: float) -> _Call:
    return _Call("layer_norm", [x], [weight, bias], (eps,), [x.shape], x.shape[1])


def _sampled_scores(hidden: Tensor, table: Tensor, rows: Tensor) -> _Call:
    options = (ids(rows), rows.shape[1])
    return _Call(
        "sampled_scores", [hidden], [table], options, [rows.shape], table.shape[1], None, None, rows.numel()
    )


embed_forward, embed_backward = _both_ways(_embed)
qkv_forward, qkv_backward = _both_ways(_qkv)
attention_forward, attention_backward = _both_ways(_attention)
attention_out_forward, attention_out_backward = _both_ways(_attention_out)
ffn_forward, ffn_backward = _both_ways(_ffn)
layer_norm_forward, layer_norm_backward = _both_ways(_layer_norm)
sampled_scores_forward, sampled_scores_backward = _both_ways(_sampled_scores)
