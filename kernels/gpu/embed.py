# mypy: allow-untyped-defs
"""Item and position lookup, with its optional norm and dropout."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from .counters import dropout_rows, dropped
from .launch import Drop, Pair, Run, kernel, op, paired, sums_for, typed_like
from .layer_norm import norm_backward_stage, normed_tile, statistics
from .primitives import add, clear_pads, in_table, load, lookup, only_if, own_rows, store


@kernel
def embed_kernel(
    count_ptr, tokens, key_ptr, row_ids_ptr, items_ptr, positions_ptr, table_ptr, position_table_ptr,
    norm_weight_ptr, norm_bias_ptr, summed_ptr, out_ptr, table_rows, position_rows, table_width, width, dim,
    item_scale, has_norm, eps, zero_pads, site, threshold, scale, TILE: tl.constexpr,
):  # fmt: skip
    rows, idle = own_rows(count_ptr, tokens, TILE)
    if idle:
        return
    items = only_if(rows >= 0, in_table(lookup(items_ptr, rows), table_rows))
    positions = only_if(rows >= 0, in_table(lookup(positions_ptr, rows), position_rows))
    bits = dropout_rows(key_ptr, row_ids_ptr, rows, site, threshold)
    for start in range(0, width, TILE.columns):
        columns = start + tl.arange(0, TILE.columns)
        x = load(table_ptr, items, columns, table_width) * item_scale
        x += load(position_table_ptr, positions, columns, width)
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


@kernel
def embed_backward_kernel(
    count_ptr, tokens, key_ptr, row_ids_ptr, items_ptr, positions_ptr, dy_ptr, summed_ptr, norm_weight_ptr,
    d_normed_ptr, d_summed_ptr, d_table_ptr, d_position_table_ptr, d_norm_weight_ptr, d_norm_bias_ptr,
    table_rows, position_rows, table_width, width, dim,
    item_scale, has_norm, eps, zero_pads, site, threshold, scale, TILE: tl.constexpr,
):  # fmt: skip
    rows, idle = own_rows(count_ptr, tokens, TILE)
    if idle:
        return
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
    positions = only_if(items != 0, in_table(lookup(positions_ptr, rows), position_rows))
    items = only_if(items != 0, in_table(items, table_rows))
    for start in range(0, width, TILE.columns):
        columns = start + tl.arange(0, TILE.columns)
        dx = dropped(
            load(d_summed_ptr, rows, columns, width), bits, columns, threshold * (1 - has_norm), scale
        )
        add(d_table_ptr, items, columns, table_width, dx * item_scale)
        add(d_position_table_ptr, positions, columns, width, dx)


class Tables(NamedTuple):
    """The parameters, or their gradients."""

    items: Tensor
    positions: Tensor | None
    norm: Pair | None


class Embed:
    def __init__(
        self, run: Run, tables: Tables, scale: float, eps: float, drop: Drop, zero_pads: bool = False
    ) -> None:
        self.run, self.tables = run, tables
        self.options = (scale, int(tables.norm is not None), eps, int(zero_pads), *drop)

    def forward(self, items: Tensor, positions: Tensor, width: int) -> Tensor:
        run, tables = self.run, self.tables
        out = run.new(run.tokens, width)
        self.summed = out if tables.norm is None else run.like(out)
        run.over_tokens(
            embed_kernel, run.tile("rows"), *run.counters, items, positions, tables.items,
            run.optional(tables.positions), *run.pair(tables.norm), self.summed, out,
            *self._sizes(tables, width), *self.options,
        )  # fmt: skip
        return out

    def backward(self, dy: Tensor, items: Tensor, positions: Tensor, sums: Tables) -> None:
        run, norm = self.run, self.tables.norm
        summed, d_normed, d_summed = (dy,) * 3 if norm is None else (self.summed, run.like(dy), run.like(dy))
        run.over_tokens(
            embed_backward_kernel, run.tile("rows"), *run.counters, items, positions, dy, summed,
            run.pair(norm)[0], d_normed, d_summed, sums.items, run.optional(sums.positions),
            *run.pair(sums.norm), *self._sizes(sums, dy.shape[1]), *self.options,
        )  # fmt: skip

    def _sizes(self, tables: Tables, width: int) -> tuple[int, ...]:
        positions = 0 if tables.positions is None else len(tables.positions)
        return len(tables.items), positions, self.run.dim, width, self.run.dim


def _layer(table, position_table, weight, bias, items, positions, row_ids, key, *, scale, eps, rate, site):
    run = Run(table, len(items), table.shape[1], row_ids, key)
    return Embed(run, Tables(table, position_table, paired(weight, bias)), scale, eps, Drop.at(site, rate))


@op
def embed_forward(*tensors, **options):
    return [_layer(*tensors, **options).forward(tensors[4], tensors[5], tensors[0].shape[1])]


@op
def embed_backward(upstream, saved, *tensors, **options):
    layer, parameters, (items, positions) = _layer(*tensors, **options), tensors[:4], tensors[4:6]
    if layer.tables.norm is not None:
        layer.forward(items, positions, layer.run.dim)
    sums = sums_for(*parameters)
    layer.backward(upstream[0], items, positions, Tables(sums[0], sums[1], paired(*sums[2:])))
    return typed_like(sums, *parameters)
