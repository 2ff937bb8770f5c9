# mypy: allow-untyped-defs
"""Top-k and rank, in one pass over the catalogue. Scores never reach memory; exclusions are one bit an item.

A program takes a tile of users through a run of items. Each user's bonuses are sorted by item, so a cursor
that only moves forward finds those of the next tile.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Run, cdiv, tidy
from .primitives import (
    INFINITY,
    count_up_to,
    has_bit,
    held,
    held_products,
    in_table,
    lookup,
    only_if,
    set_bounds,
    span,
)
from .tiles import BLOCK, PROGRAMS, Choice, Tile, across, with_room

Sets = tuple[Tensor, Tensor, Tensor]  # values, starts and ends

MISS = 2**31 - 1
KEPT = (16, 128, 256)  # how many items a program may keep for each user; each is another compiled kernel
_BLOCK = tl.constexpr(BLOCK)
_MOST_WORDS = 1 << 26  # of exclusion bits or kept keys at one time
# A key orders items by score, then by lower id. This lies below every item's.
_LOWEST = -(2**63) + 2**32
_NOTHING = tl.constexpr(_LOWEST)
_NO_ITEM = tl.constexpr(2**31 - 1)


class Bonuses(NamedTuple):
    """Float32 additions to scores. User u's are entries `bounds[u]` up to `bounds[u + 1]`, sorted by item."""

    bias: Tensor  # for each item
    items: Tensor
    values: Tensor
    bounds: Tensor


@triton.jit
def exclusion_kernel(values_ptr, starts_ptr, ends_ptr, bits_ptr, words, table_rows):
    user = tl.program_id(0)
    first = tl.load(starts_ptr + user)
    size = (tl.load(ends_ptr + user) - first).to(tl.int32)
    for start in range(0, size, _BLOCK):
        index = span(start, size, _BLOCK)
        items = in_table(lookup(values_ptr + first, index), table_rows)
        pointers = bits_ptr + user.to(tl.int64) * words + (items >> 5)
        tl.atomic_or(pointers, 1 << (items & 31), mask=items > 0, sem="relaxed")


@triton.jit
def _own_items(table_rows, TILE: tl.constexpr):
    share = tl.cdiv(tl.cdiv(table_rows, TILE.others), tl.num_programs(1)) * TILE.others
    begin = tl.program_id(1) * share
    return begin, begin + tl.minimum(share, table_rows - begin)


@triton.jit
def _cursors(favoured_ptr, bounds_ptr, users, first, BONUSES: tl.constexpr):
    """Each user's first bonus for an item from `first` on, and the end of their bonuses."""
    cursors, ends = users, users
    if BONUSES:
        start, length, longest = set_bounds(bounds_ptr, bounds_ptr + 1, users)
        cursors = start + count_up_to(favoured_ptr, start, length, longest, users * 0 + first - 1, 0)
        ends = start + length
    return cursors, ends


@triton.jit
def _scores(
    own, users, table_ptr, items, before, bits_ptr, words, width, bias_ptr, favoured_ptr, bonuses_ptr,
    cursors, ends, BONUSES: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """-inf for item 0, for excluded items, and in place of NaN. The cursors move on to the item `before`."""
    scores = held_products(own, users, table_ptr, items, width, width, TILE)
    if BONUSES:
        scores += lookup(bias_ptr, items)[None, :]
        favoured = tl.load(favoured_ptr + cursors, mask=cursors < ends, other=_NO_ITEM)
        while tl.max((favoured < before).to(tl.int32)) > 0:
            due = favoured < before
            bonus = tl.load(bonuses_ptr + cursors, mask=due, other=0.0)
            scores += tl.where(items[None, :] == favoured[:, None], bonus[:, None], 0.0)
            cursors += due.to(tl.int64)
            favoured = tl.load(favoured_ptr + cursors, mask=cursors < ends, other=_NO_ITEM)
    fit = (users >= 0)[:, None] & (items > 0)[None, :] & (scores == scores)
    fit &= ~has_bit(bits_ptr, users[:, None], words, items[None, :])
    return tl.where(fit, scores, -INFINITY), cursors


@triton.jit
def rank_kernel(
    users_ptr, table_ptr, bits_ptr, bias_ptr, favoured_ptr, bonuses_ptr, bounds_ptr, user_count, table_rows,
    words, width, targets_ptr, counts_ptr, BONUSES: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Counts the items that score at least as high as the target, itself included; none for a miss."""
    users = span(tl.program_id(0) * TILE.rows, user_count, TILE.rows)
    vectors = held(users_ptr, users, width, width, TILE)
    targets = in_table(lookup(targets_ptr, users), table_rows)
    # By the same arithmetic as its rivals, so that equal rows tie exactly.
    own = tl.full((TILE.rows,), -INFINITY, tl.float32)
    first_cursors, ends = _cursors(favoured_ptr, bounds_ptr, users, targets, BONUSES)
    for start in range(0, TILE.rows, TILE.others):
        owners = span(tl.program_id(0) * TILE.rows + start, user_count, TILE.others)
        scores, _ = _scores(
            vectors, users, table_ptr, in_table(lookup(targets_ptr, owners), table_rows), targets + 1,
            bits_ptr, words, width, bias_ptr, favoured_ptr, bonuses_ptr, first_cursors, ends, BONUSES, TILE,
        )  # fmt: skip
        own = tl.maximum(own, tl.max(tl.where(users[:, None] == owners[None, :], scores, -INFINITY), 1))
    begin, end = _own_items(table_rows, TILE)
    cursors, ends = _cursors(favoured_ptr, bounds_ptr, users, begin, BONUSES)
    counts = tl.full((TILE.rows, TILE.others), 0, tl.int32)
    for start in range(begin, end, TILE.others):
        items = span(start, end, TILE.others)
        scores, cursors = _scores(
            vectors, users, table_ptr, items, start + TILE.others, bits_ptr, words, width, bias_ptr,
            favoured_ptr, bonuses_ptr, cursors, ends, BONUSES, TILE,
        )  # fmt: skip
        counts += ((scores >= own[:, None]) | (items[None, :] == targets[:, None])).to(tl.int32)
    tl.atomic_add(counts_ptr + users, tl.sum(counts, 1), mask=own > -INFINITY, sem="relaxed")


@triton.jit
def best_kernel(
    users_ptr, table_ptr, bits_ptr, bias_ptr, favoured_ptr, bonuses_ptr, bounds_ptr, user_count, table_rows,
    words, width, allowed_ptr, has_allowed, keys_ptr, k,
    KEPT: tl.constexpr, BONUSES: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """The `k` best keys among this program's share of the items, in no order."""
    users = span(tl.program_id(0) * TILE.rows, user_count, TILE.rows)
    vectors = held(users_ptr, users, width, width, TILE)
    places = tl.arange(0, KEPT)[None, :]
    # Empty places differ, so that just one of them is the worst. Those past `k` never are.
    best = tl.where(places < k, tl.full((TILE.rows, KEPT), _NOTHING, tl.int64) + places, -_NOTHING)
    worst = tl.min(best, 1)
    begin, end = _own_items(table_rows, TILE)
    cursors, ends = _cursors(favoured_ptr, bounds_ptr, users, begin, BONUSES)
    for start in range(begin, end, TILE.others):
        items = span(start, end, TILE.others)
        allowed = (has_allowed == 0) | (lookup(allowed_ptr, only_if(has_allowed != 0, items)) != 0)
        scores, cursors = _scores(
            vectors, users, table_ptr, only_if(allowed, items), start + TILE.others, bits_ptr, words, width,
            bias_ptr, favoured_ptr, bonuses_ptr, cursors, ends, BONUSES, TILE,
        )  # fmt: skip
        bits = scores.to(tl.int32, bitcast=True)
        order = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
        keys = (order.to(tl.int64) << 32) + (0x7FFFFFFF - tl.maximum(items, 0))[None, :]
        keys = tl.where(scores > -INFINITY, keys, _NOTHING)
        top = tl.max(keys, 1)
        while tl.max((top > worst).to(tl.int32)) > 0:
            best = tl.where((best == worst[:, None]) & (top > worst)[:, None], top[:, None], best)
            keys = tl.where(keys == top[:, None], _NOTHING, keys)
            worst = tl.min(best, 1)
            top = tl.max(keys, 1)
    pointers = keys_ptr + (users.to(tl.int64)[:, None] * tl.num_programs(1) + tl.program_id(1)) * k + places
    tl.store(pointers, best, mask=(users >= 0)[:, None] & (places < k))


def kept_for(k: int) -> int:
    """0 if `k` is too many."""
    return next((kept for kept in KEPT if kept >= k), 0)


class _Group(NamedTuple):
    users: slice
    run: Run
    tile: Tile
    grid: tuple[int, int]
    leading: tuple  # arguments


def _groups(
    users: Tensor, table: Tensor, exclude: Sets | None, bonuses: Bonuses | None, tiles: Choice, kept: int = 0
) -> Iterator[_Group]:
    """As many users at a time as there is room for."""
    table, words = tidy(table), 0 if exclude is None else cdiv(len(table), 32)
    size = max(1, _MOST_WORDS // max(words, 64, 2 * kept))
    for start in range(0, len(users), size):
        part = slice(start, start + size)
        group = tidy(users[part])
        run = Run(group, *group.shape)
        run.tiles = tiles
        bits = run.new(len(group) * words, dtype=torch.int32).zero_()
        if exclude is not None:
            sets = map(tidy, (exclude[0], exclude[1][part], exclude[2][part]))
            run.launch(exclusion_kernel, (len(group),), *sets, bits, words, len(table))
        added = [run.optional(None)] * 4 if bonuses is None else tidy([*bonuses[:3], bonuses.bounds[start:]])
        tile = across(run.tile("ranking", run.dim), run.dim)
        # A key is two registers, and is compared in two more. Scoring needs no count of parts.
        tile = replace(with_room(tile, 4 * kept), parts=min(tile.parts, 2))
        down = cdiv(len(group), tile.rows)
        grid = (down, min(cdiv(PROGRAMS, down), cdiv(len(table), 8 * max(tile.others, kept))))
        yield _Group(
            part, run, tile, grid, (group, table, bits, *added, len(group), len(table), words, run.dim)
        )


def rank(
    users: Tensor,
    table: Tensor,
    targets: Tensor,
    exclude: Sets | None,
    bonuses: Bonuses | None,
    tiles: Choice,
) -> Tensor:
    ranks = torch.empty_like(targets, dtype=torch.int32)
    for part, run, tile, grid, leading in _groups(users, table, exclude, bonuses, tiles):
        counts = run.new(run.tokens, dtype=torch.int32).zero_()
        own = tidy(targets[part].int())
        run.launch(rank_kernel, grid, *leading, own, counts, BONUSES=bonuses is not None, TILE=tile)
        ranks[part] = torch.where(counts > 0, counts - 1, MISS)
    return ranks


def top_k(
    users: Tensor,
    table: Tensor,
    k: int,
    exclude: Sets | None,
    allowed: Tensor | None,
    bonuses: Bonuses | None,
    tiles: Choice,
) -> tuple[Tensor, Tensor]:
    found, k = torch.full((len(users), k), _LOWEST, device=users.device), min(k, len(table))
    flags = None if allowed is None else tidy(allowed).view(torch.uint8)
    for part, run, tile, grid, leading in _groups(users, table, exclude, bonuses, tiles, kept_for(k)):
        keys = run.new(run.tokens, grid[1] * k, dtype=torch.int64)
        run.launch(
            best_kernel, grid, *leading, run.optional(flags, torch.uint8), flags is not None, keys, k,
            KEPT=kept_for(k), BONUSES=bonuses is not None, TILE=tile,
        )  # fmt: skip
        found[part, :k] = keys.topk(k).values
    order, real = (found >> 32).int(), found >= _LOWEST + KEPT[-1]
    scores = order.abs().view(torch.float32).copysign(order)
    items = 0x7FFFFFFF - (found & 0x7FFFFFFF)
    return torch.where(real, scores, -torch.inf).to(users.dtype), (items * real).int()
