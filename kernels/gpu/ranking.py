# mypy: allow-untyped-defs
"""Top-k and rank over the catalogue, in tiles. Scores never reach memory; exclusions are one bit an item."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Run, cdiv, kernel, tidy
from .primitives import INFINITY, has_bit, in_table, lookup, only_if, row_products, span
from .tiles import BLOCK, PROGRAMS

Sets = tuple[Tensor, Tensor, Tensor]  # values, starts and ends

MISS = 2**31 - 1
KEPT = 16  # items that one pass over the catalogue finds
_KEPT = tl.constexpr(KEPT)
_BLOCK = tl.constexpr(BLOCK)
_MOST_WORDS = 1 << 26  # of exclusion bits at one time
# A key orders items by score, then by lower id. These lie outside every item's.
_LOWEST, _HIGHEST = -(2**63) + 2**32, 2**63 - 1
_NOTHING = tl.constexpr(_LOWEST)


@kernel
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
def _scores(users_ptr, users, table_ptr, items, bits_ptr, words, width, TILE: tl.constexpr):
    """-inf for item 0, for excluded items, and in place of NaN."""
    scores = row_products(users_ptr, users, table_ptr, items, width, width, TILE)
    fit = (users >= 0)[:, None] & (items > 0)[None, :] & (scores == scores)
    fit &= ~has_bit(bits_ptr, users[:, None], words, items[None, :])
    return tl.where(fit, scores, -INFINITY)


@kernel
def rank_kernel(
    users_ptr, table_ptr, bits_ptr, user_count, table_rows, words, width, targets_ptr, counts_ptr,
    TILE: tl.constexpr,
):  # fmt: skip
    """Counts the items that score at least as high as the target, itself included; none for a miss."""
    users = span(tl.program_id(0) * TILE.rows, user_count, TILE.rows)
    targets = in_table(lookup(targets_ptr, users), table_rows)
    # By the same arithmetic as its rivals, so that equal rows tie exactly.
    scores = _scores(users_ptr, users, table_ptr, targets, bits_ptr, words, width, TILE)
    own = tl.max(tl.where(users[:, None] == users[None, :], scores, -INFINITY), 1)
    counts = tl.full((TILE.rows, TILE.rows), 0, tl.int32)
    for start in range(tl.program_id(1) * TILE.rows, table_rows, tl.num_programs(1) * TILE.rows):
        items = span(start, table_rows, TILE.rows)
        scores = _scores(users_ptr, users, table_ptr, items, bits_ptr, words, width, TILE)
        counts += ((scores >= own[:, None]) | (items[None, :] == targets[:, None])).to(tl.int32)
    tl.atomic_add(counts_ptr + users, tl.sum(counts, 1), mask=own > -INFINITY, sem="relaxed")


@kernel
def best_kernel(
    users_ptr, table_ptr, bits_ptr, user_count, table_rows, words, width,
    allowed_ptr, has_allowed, ceilings_ptr, keys_ptr, TILE: tl.constexpr,
):  # fmt: skip
    """The best keys below each user's ceiling, among this program's share of the items, in no order."""
    users = span(tl.program_id(0) * TILE.rows, user_count, TILE.rows)
    ceilings = lookup(ceilings_ptr, users)[:, None]
    places = tl.arange(0, _KEPT)[None, :]
    # Empty places differ, so that just one of them is the worst.
    best = tl.full((TILE.rows, _KEPT), _NOTHING, tl.int64) + places
    worst = tl.min(best, 1)
    for start in range(tl.program_id(1) * TILE.rows, table_rows, tl.num_programs(1) * TILE.rows):
        items = span(start, table_rows, TILE.rows)
        allowed = (has_allowed == 0) | (lookup(allowed_ptr, only_if(has_allowed != 0, items)) != 0)
        scores = _scores(users_ptr, users, table_ptr, only_if(allowed, items), bits_ptr, words, width, TILE)
        bits = scores.to(tl.int32, bitcast=True)
        order = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
        keys = (order.to(tl.int64) << 32) + (0x7FFFFFFF - tl.maximum(items, 0))[None, :]
        keys = tl.where((scores > -INFINITY) & (keys < ceilings), keys, _NOTHING)
        top = tl.max(keys, 1)
        while tl.max((top > worst).to(tl.int32)) > 0:
            best = tl.where((best == worst[:, None]) & (top > worst)[:, None], top[:, None], best)
            keys = tl.where(keys == top[:, None], _NOTHING, keys)
            worst = tl.min(best, 1)
            top = tl.max(keys, 1)
    pointers = (
        keys_ptr + (users.to(tl.int64)[:, None] * tl.num_programs(1) + tl.program_id(1)) * _KEPT + places
    )
    tl.store(pointers, best, mask=(users >= 0)[:, None])


def _groups(users: Tensor, table: Tensor, exclude: Sets | None) -> Iterator[tuple[slice, Run, tuple, tuple]]:
    """As many users at a time as there is room to mark exclusions for, with a grid and leading arguments."""
    table, words = tidy(table), 0 if exclude is None else cdiv(len(table), 32)
    size = max(1, _MOST_WORDS // max(words, 64))
    for start in range(0, len(users), size):
        part = slice(start, start + size)
        group = tidy(users[part])
        run = Run(group, *group.shape)
        bits = run.new(len(group) * words, dtype=torch.int32).zero_()
        if exclude is not None:
            sets = map(tidy, (exclude[0], exclude[1][part], exclude[2][part]))
            run.launch(exclusion_kernel, (len(group),), *sets, bits, words, len(table))
        rows = run.tile("pairs", run.dim).rows
        down = cdiv(len(group), rows)
        grid = (down, min(cdiv(PROGRAMS, down), cdiv(len(table), 8 * rows)))
        yield part, run, grid, (group, table, bits, len(group), len(table), words, run.dim)


def rank(users: Tensor, table: Tensor, targets: Tensor, exclude: Sets | None) -> Tensor:
    ranks = torch.empty_like(targets, dtype=torch.int32)
    for part, run, grid, leading in _groups(users, table, exclude):
        counts = run.new(run.tokens, dtype=torch.int32).zero_()
        run.launch(
            rank_kernel, grid, *leading, tidy(targets[part].int()), counts, TILE=run.tile("pairs", run.dim)
        )
        ranks[part] = torch.where(counts > 0, counts - 1, MISS)
    return ranks


def top_k(
    users: Tensor, table: Tensor, k: int, exclude: Sets | None, allowed: Tensor | None
) -> tuple[Tensor, Tensor]:
    found = torch.full((len(users), k), _LOWEST, device=users.device)
    flags = None if allowed is None else tidy(allowed).view(torch.uint8)
    for part, run, grid, leading in _groups(users, table, exclude):
        ceilings = torch.full((run.tokens,), _HIGHEST, device=users.device)
        keys = run.new(run.tokens, grid[1] * KEPT, dtype=torch.int64)
        for start in range(0, min(k, len(table)), KEPT):
            rest = (run.optional(flags, torch.uint8), int(flags is not None), ceilings, keys)
            run.launch(best_kernel, grid, *leading, *rest, TILE=run.tile("pairs", run.dim))
            best = keys.topk(min(KEPT, k - start)).values
            found[part, start : start + KEPT] = best
            ceilings = tidy(best[:, -1])
    order, real = (found >> 32).int(), found >= _LOWEST + KEPT
    scores = order.abs().view(torch.float32).copysign(order)
    items = 0x7FFFFFFF - (found & 0x7FFFFFFF)
    return torch.where(real, scores, -torch.inf).to(users.dtype), (items * real).int()
