"""Tile sizes. They are fixed: an autotuner would run kernels that add in place more than once.

No matrix product has more than 32 result rows, which keeps Hopper's wgmma instructions out of the machine
code; several Triton and ptxas releases miscompile them. The sizes were chosen to compile without spills,
not by timing.
"""

from dataclasses import dataclass, replace

import torch


@dataclass(frozen=True)
class Tile:
    """A program's piece of a result is `rows` by `columns`; products advance `depth` terms at a time."""

    rows: int
    columns: int
    depth: int
    warps: int = 4
    precision: str = "ieee"  # of float32 products


# By kind of kernel, then arithmetic. Kernels walk along rows a tile at a time, so width enters only in that
# rows which are no multiple of 16 long ("odd") are read a number at a time, which takes more registers.
TILES = {
    "linear": {
        "half": Tile(32, 64, 64),
        "tf32": Tile(32, 64, 32),
        "fp32": Tile(32, 64, 16),
        "odd": Tile(32, 32, 16),
    },
    # `rows` by `rows` scores, and `columns` of what they weigh.
    "pairs": {
        "half": Tile(32, 64, 64),
        "tf32": Tile(32, 64, 32),
        "fp32": Tile(32, 64, 16),
        "odd": Tile(32, 32, 16),
    },
    # As "pairs", with more running sums for each row: on sm_80 four warps have too few registers when odd.
    "token_loss": {
        "half": Tile(32, 64, 64),
        "tf32": Tile(32, 64, 32),
        "fp32": Tile(32, 64, 16),
        "odd": Tile(32, 32, 16, warps=8),
    },
    "weight_gradient": {"half": Tile(32, 64, 64), "tf32": Tile(32, 64, 32), "fp32": Tile(32, 64, 16)},
    "rows": {"half": Tile(16, 64, 16), "fp32": Tile(16, 64, 16)},
}

# Kernels that gather table rows hold them whole, this many numbers at a time.
GATHERED = 512
WIDEST = 1024
# Tokens that one program sums a weight's gradient over before it adds to the total.
TOKENS_PER_SUM = 512
# A grid that may be cut freely aims for this many programs: several for each multiprocessor.
PROGRAMS = 1024
# Entries per program, in kernels with no tile.
BLOCK = 256


def tile_for(kind: str, dtype: torch.dtype, tf32: bool, aligned: bool) -> Tile:
    tiles = TILES[kind]
    arithmetic = "half" if dtype != torch.float32 else "tf32" if tf32 and "tf32" in tiles else "fp32"
    tile = tiles[arithmetic if aligned or "odd" not in tiles else "odd"]
    return replace(tile, precision="tf32") if arithmetic == "tf32" else tile


def gather_tile(dim: int, ids_per_token: int) -> Tile:
    """`rows` tokens with `depth` ids of each, and `columns` features."""
    columns = max(64, 1 << (dim - 1).bit_length())
    together = max(1, GATHERED // columns)
    depth = min(together, 8 if ids_per_token >= 8 else 1)
    return Tile(together // depth, columns, depth)
