# mypy: allow-untyped-defs
"""An item's row plus one row of each small table, with an optional norm and dropout.

A kernel handles one small table, and a step chains as many as it has.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .counters import dropout_rows, dropped
from .launch import Drop, Pair, Run, op, paired, sums_for, typed_like
from .layer_norm import norm_backward_stage, normed_tile, statistics
from .primitives import add, clear_pads, in_table, load, lookup, only_if, store


@triton.jit
def embed_kernel(
    rows, key_ptr, row_ids_ptr, items_ptr, column_ptr, table_ptr, column_table_ptr, earlier_ptr,
    norm_weight_ptr, norm_bias_ptr, summed_ptr, out_ptr, has_earlier, table_rows, column_rows, table_width,
    width, dim, item_scale, has_norm, eps, zero_pads, site, threshold, scale, TILE: tl.constexpr,
):  # fmt: skip
    items = only_if(rows >= 0, in_table(lookup(items_ptr, rows), table_rows))
    values = only_if(rows >= 0, in_table(lookup(column_ptr, rows), column_rows))
    bits = dropout_rows(key_ptr, row_ids_ptr, rows, site, threshold)
    for start in range(0, width, TILE.columns):
        columns = start + tl.arange(0, TILE.columns)
        x = load(table_ptr, items, columns, table_width) * item_scale
        x += load(column_table_ptr, values, columns, width)
        x += load(earlier_ptr, only_if(has_earlier != 0, rows), columns, width)
        store(summed_ptr, rows, columns, width, dropped(x, bits, columns, threshold * (1 - has_norm), scale))
    if has_norm:
        tl.debug_barrier()
        mean, rstd = statistics(summed_ptr, rows, width, dim, eps, TILE)
        for start in range(0, width, TILE.columns):
            columns = start + tl.arange(0, TILE.columns)
            x = normed_tile(summed_ptr, norm_weight_ptr, norm_bias_ptr, rows, columns, width, dim, mean, rstd)
            store(out_ptr, rows, columns, width, dropped(x, bits, columns, threshold, scale))
    if zero_pads:
        clear_pads(out_ptr, items_ptr, rows, width, TILE)


@triton.jit
def embed_backward_kernel(
    rows, key_ptr, row_ids_ptr, items_ptr, column_ptr, dy_ptr, summed_ptr, norm_weight_ptr,
    d_normed_ptr, d_summed_ptr, d_table_ptr, d_column_table_ptr, d_norm_weight_ptr, d_norm_bias_ptr,
    table_rows, column_rows, table_width, width, dim,
    item_scale, has_norm, eps, zero_pads, site, threshold, scale, TILE: tl.constexpr,
):  # fmt: skip
    if zero_pads:
        clear_pads(dy_ptr, items_ptr, rows, width, TILE)
    bits = dropout_rows(key_ptr, row_ids_ptr, rows, site, threshold)
    if has_norm:
        for start in range(0, width, TILE.columns):
            columns = start + tl.arange(0, TILE.columns)
            dy = dropped(load(dy_ptr, rows, columns, width), bits, columns, threshold, scale)
            store(d_normed_ptr, rows, columns, width, dy)
        tl.debug_barrier()
        norm_backward_stage(
            d_normed_ptr, summed_ptr, norm_weight_ptr, d_summed_ptr, d_norm_weight_ptr, d_norm_bias_ptr,
            dy_ptr, tl.full((TILE.rows,), -1, tl.int32), rows, width, dim, eps, TILE,
        )  # fmt: skip
        tl.debug_barrier()
    items = lookup(items_ptr, rows)
    # Pads teach the tables nothing.
    values = only_if(items != 0, in_table(lookup(column_ptr, rows), column_rows))
    items = only_if(items != 0, in_table(items, table_rows))
    for start in range(0, width, TILE.columns):
        columns = start + tl.arange(0, TILE.columns)
        dx = dropped(
            load(d_summed_ptr, rows, columns, width), bits, columns, threshold * (1 - has_norm), scale
        )
        add(d_table_ptr, items, columns, table_width, dx * item_scale)
        add(d_column_table_ptr, values, columns, width, dx)


class Tables(NamedTuple):
    """The parameters, or their gradients, among which a fixed table has None."""

    items: Tensor
    columns: Sequence[Tensor | None]
    norm: Pair | None


class Embed:
    def __init__(
        self, run: Run, tables: Tables, scale: float, eps: float, drop: Drop, zero_pads: bool = False
    ) -> None:
        self.run, self.tables, self.drop = run, tables, drop
        self.options = (scale, tables.norm is not None, eps, zero_pads, *drop)
        self.sum_only = (scale, False, eps, False)

    def forward(self, items: Tensor, columns: Sequence[Tensor], width: int) -> Tensor:
        run, tables, earlier = self.run, self.tables, None

        def launch(table, column, summed, out, item_rows, options):
            run.over_tokens(
                embed_kernel, run.tile("linear", width), *run.counters, items, column, tables.items,
                run.optional(table), run.optional(earlier, run.dtype), *run.pair(tables.norm), summed, out,
                earlier is not None, item_rows, *self._sizes(table, width), *options,
            )  # fmt: skip
            return out

        first, *others = _lookups(tables, columns, items)
        for lookups in others:
            partial = run.new(run.tokens, width)
            earlier = launch(*lookups, partial, partial, 0, (*self.sum_only, *Drop()))
        out = run.new(run.tokens, width)
        self.summed = out if tables.norm is None else run.like(out)
        return launch(*first, self.summed, out, len(tables.items), self.options)

    def backward(self, dy: Tensor, items: Tensor, columns: Sequence[Tensor], sums: Tables) -> None:
        run, norm = self.run, self.tables.norm
        summed, d_normed, d_summed = (dy,) * 3 if norm is None else (self.summed, run.like(dy), run.like(dy))

        def launch(table, column, item_rows, options):
            run.over_tokens(
                embed_backward_kernel, run.tile("linear", dy.shape[1]), *run.counters, items, column, dy,
                summed, run.pair(norm)[0], d_normed, d_summed, sums.items, run.optional(table),
                *run.pair(sums.norm), item_rows, *self._sizes(table, dy.shape[1]), *options,
            )  # fmt: skip

        first, *others = _lookups(sums, columns, items)
        launch(*first, len(sums.items), self.options)
        for lookups in others:  # where there is a norm, the first launch has left `d_summed` past the dropout
            launch(*lookups, 0, (*self.sum_only, *(self.drop if norm is None else Drop())))

    def _sizes(self, table: Tensor | None, width: int) -> tuple[int, ...]:
        return 0 if table is None else len(table), self.run.dim, width, self.run.dim


def _lookups(tables: Tables, columns: Sequence[Tensor], items: Tensor) -> list[tuple[Tensor | None, Tensor]]:
    return [*zip(tables.columns, columns, strict=True)] or [(None, items)]


def _tables(items, *rest):
    return Tables(items, rest[:-2], paired(*rest[-2:]))


def _layer(tensors, *, scale, eps, rate, site):
    """The first half of `tensors` are the item table, the small tables and a norm."""
    parameters, (row_ids, key, items, *columns) = tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]
    run = Run(parameters[0], len(items), parameters[0].shape[1], row_ids, key)
    return Embed(run, _tables(*parameters), scale, eps, Drop.at(site, rate)), parameters, (items, columns)


@op
def embed_forward(*tensors, **options):
    layer, _, ids = _layer(tensors, **options)
    return [layer.forward(*ids, layer.run.dim)]


@op
def embed_backward(upstream, saved, *tensors, **options):
    layer, parameters, ids = _layer(tensors, **options)
    if layer.tables.norm is not None:
        layer.forward(*ids, layer.run.dim)
    sums = sums_for(*parameters)
    layer.backward(upstream[0], *ids, _tables(*sums))
    return typed_like(sums, *parameters)
