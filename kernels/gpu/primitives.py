# mypy: allow-untyped-defs, disable-error-code="assignment"
"""Device functions that every kernel is built from.

A tile is named by vectors of row and column numbers. Row -1 is no row: it reads as zeros and is not written.
"""

import triton
import triton.language as tl

INFINITY = tl.constexpr(float("inf"))


@triton.jit
def token_count(count_ptr, tokens):
    """`tokens`, or where that is negative, the count in device memory."""
    return tl.load(count_ptr, mask=tokens < 0, other=tokens)


@triton.jit
def span(start, end, SIZE: tl.constexpr):
    index = start + tl.arange(0, SIZE)
    return tl.where(index < end, index, -1)


@triton.jit
def own_rows(program, count_ptr, tokens, TILE: tl.constexpr):
    """This program's tokens, and whether it has any."""
    count = token_count(count_ptr, tokens)
    return span(program * TILE.rows, count, TILE.rows), program * TILE.rows < count


@triton.jit
def cells(ptr, rows, stride, columns, width):
    # 64 bits: a table may hold more than 2^31 numbers.
    pointers = ptr + rows.to(tl.int64)[:, None] * stride + columns[None, :]
    return pointers, (rows >= 0)[:, None] & (columns < width)[None, :]


@triton.jit
def load_part(ptr, rows, stride, columns, width):
    """In the stored type, from the first `width` columns of rows that are `stride` apart."""
    pointers, inside = cells(ptr, rows, stride, columns, width)
    return tl.load(pointers, mask=inside, other=0.0)


@triton.jit
def store_part(ptr, rows, stride, columns, width, values):
    pointers, inside = cells(ptr, rows, stride, columns, width)
    tl.store(pointers, values.to(ptr.dtype.element_ty), mask=inside)


@triton.jit
def load(ptr, rows, columns, width):
    return load_part(ptr, rows, width, columns, width).to(tl.float32)


@triton.jit
def store(ptr, rows, columns, width, values):
    store_part(ptr, rows, width, columns, width, values)


@triton.jit
def add_part(ptr, rows, stride, columns, width, values):
    pointers, inside = cells(ptr, rows, stride, columns, width)
    tl.atomic_add(pointers, values, mask=inside, sem="relaxed")


@triton.jit
def add(ptr, rows, columns, width, values):
    add_part(ptr, rows, width, columns, width, values)


@triton.jit
def aligned(ptr):
    """A number that is stored in sixteens, which shows the compiler that wide loads are safe."""
    return tl.load(ptr) * 16


@triton.jit
def lookup(ptr, index):
    return tl.load(ptr + index, mask=index >= 0, other=0)


@triton.jit
def vector(ptr, columns, width):
    """A bias or a norm's weight, as [1, columns]."""
    return tl.load(ptr + columns, mask=columns < width, other=0.0).to(tl.float32)[None, :]


@triton.jit
def add_column_sums(ptr, columns, width, values):
    tl.atomic_add(ptr + columns, tl.sum(values, 0), mask=columns < width, sem="relaxed")


@triton.jit
def only_if(condition, rows):
    return tl.where(condition, rows, -1)


@triton.jit
def in_table(ids, table_rows):
    return tl.where((ids >= 0) & (ids < table_rows), ids, -1)


@triton.jit
def zeros(TILE: tl.constexpr):
    return tl.full((TILE.rows, TILE.columns), 0.0, tl.float32)


@triton.jit
def dot(a, b, total, TILE: tl.constexpr):
    return tl.dot(a, b, total, input_precision=TILE.precision)


@triton.jit
def row_products(a_ptr, a_rows, b_ptr, b_rows, stride, width, TILE: tl.constexpr):
    """[a_rows, b_rows]: each row of a times each row of b, multiplied in a's type."""
    total = tl.full((a_rows.shape[0], b_rows.shape[0]), 0.0, tl.float32)
    for start in range(0, width, TILE.depth):
        terms = start + tl.arange(0, TILE.depth)
        a = load_part(a_ptr, a_rows, stride, terms, width)
        b = load_part(b_ptr, b_rows, stride, terms, width).to(a.dtype)
        total = dot(a, tl.trans(b), total, TILE)
    return total


@triton.jit
def part_columns(PART: tl.constexpr, TILE: tl.constexpr):
    return PART * TILE.columns + tl.arange(0, TILE.columns)


@triton.jit
def held(ptr, rows, stride, width, TILE: tl.constexpr):
    """Rows that a loop scores again and again: their values if one tile holds them, or else their place."""
    return load_part(ptr, rows, stride, part_columns(0, TILE), width) if TILE.whole else ptr


@triton.jit
def held_part(own, rows, stride, width, PART: tl.constexpr, TILE: tl.constexpr):
    return own if TILE.whole else load_part(own, rows, stride, part_columns(PART, TILE), width)


@triton.jit
def held_products(own, rows, b_ptr, b_rows, stride, width, TILE: tl.constexpr):
    """`row_products`, for what `held` gave."""
    if TILE.whole:
        b = load_part(b_ptr, b_rows, stride, part_columns(0, TILE), width).to(own.dtype)
        total = dot(own, tl.trans(b), tl.full((rows.shape[0], b_rows.shape[0]), 0.0, tl.float32), TILE)
    else:
        total = row_products(own, rows, b_ptr, b_rows, stride, width, TILE)
    return total


@triton.jit
def zero_parts(TILE: tl.constexpr):
    """Running sums for whole rows, so that no score is computed again for further columns."""
    parts = ()
    for _ in tl.static_range(tl.constexpr(TILE.parts)):
        parts += (zeros(TILE),)
    return parts


@triton.jit
def add_weighted(parts, fade, weights, ptr, rows, stride, width, TILE: tl.constexpr):
    """`parts` times `fade`, plus `weights` times these rows."""
    summed = ()
    for part in tl.static_range(tl.constexpr(TILE.parts)):
        values = load_part(ptr, rows, stride, part_columns(part, TILE), width)
        summed += (dot(weights.to(values.dtype), values, parts[part] * fade, TILE),)
    return summed


@triton.jit
def count_up_to(sorted_ptr, start, length, longest, wanted, slope):
    """How many of `length` entries from `start`, each less `slope` times its index, are at most `wanted`."""
    low = wanted.to(tl.int32) * 0
    high = low + length
    while longest > 0:
        middle = low + (high - low) // 2
        searching = low < high
        entry = tl.load(sorted_ptr + start + middle, mask=searching, other=0)
        passed = entry - slope * middle <= wanted
        low = tl.where(searching & passed, middle + 1, low)
        high = tl.where(searching & ~passed, middle, high)
        longest = longest // 2
    return low


@triton.jit
def owners_of(offsets_ptr, sequences, rows):
    """The sequence that each token is in, or -1."""
    owners = count_up_to(offsets_ptr, 1, sequences, sequences, rows, 0)
    return tl.where((rows >= 0) & (owners < sequences), owners, -1)


@triton.jit
def set_bounds(starts_ptr, ends_ptr, owners):
    """Where each owner's sorted set starts, its size, and the largest of those sizes."""
    start = lookup(starts_ptr, owners)
    length = (lookup(ends_ptr, owners) - start).to(tl.int32)
    return start, length, tl.max(length)


@triton.jit
def is_member(sorted_ptr, start, length, longest, wanted):
    found = count_up_to(sorted_ptr, start, length, longest, wanted, 0)
    return (found > 0) & (tl.load(sorted_ptr + start + found - 1, mask=found > 0, other=0) == wanted)


@triton.jit
def has_bit(bits_ptr, rows, words, index):
    """Bit `index` of rows of `words` 32-bit words, if there are any. `rows` and `index` broadcast."""
    pointers = bits_ptr + rows.to(tl.int64) * words + (index >> 5)
    return (
        tl.load(pointers, mask=(words > 0) & (rows >= 0) & (index >= 0), other=0) >> (index & 31)
    ) & 1 != 0


@triton.jit
def clear_pads(x_ptr, items_ptr, rows, width, TILE: tl.constexpr):
    """Zeroes the rows whose item is 0, in order with the loads and stores on either side."""
    pads = only_if(lookup(items_ptr, rows) == 0, rows)
    tl.debug_barrier()
    for start in range(0, width, TILE.columns):
        store(x_ptr, pads, start + tl.arange(0, TILE.columns), width, zeros(TILE))
    tl.debug_barrier()
