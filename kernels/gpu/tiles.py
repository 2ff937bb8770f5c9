"""The tile shapes on offer. The first of each list is the default, and the others are for the tuner to try.

A default product has at most 32 result rows and is not pipelined. That keeps Hopper's wgmma instructions,
which some Triton and ptxas releases miscompile, out of all but Muon's plain products.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch


@dataclass(frozen=True)
class Tile:
    """A program's piece of a result is `rows` by `columns`; products advance `depth` terms at a time.

    Kernels that score pairs meet `others` keys or items at a time, and keep `parts` such pieces side by side.
    """

    rows: int
    columns: int
    depth: int
    others: int = 32
    warps: int = 4
    stages: int = 1  # of a pipelined loop
    parts: int = 1
    precision: str = "ieee"  # of float32 products

    @property
    def whole(self) -> bool:
        """Whether one load holds whole rows, and one product scores them."""
        return self.parts == 1 and self.depth == self.columns

    @property
    def name(self) -> str:
        """As it is offered. Not `__str__`, by which Triton's disk cache tells compiled kernels apart."""
        sizes = f"{self.rows}x{self.columns}x{self.depth}x{self.others}"
        return f"{sizes}, {self.warps} warps, {self.stages} stages"


# For some kinds of kernel, the place of a tile in its list.
Choice = Mapping[str, int]

_SCALAR = [Tile(32, 64, 16), Tile(64, 64, 16, warps=8), Tile(128, 64, 16, warps=8, stages=2)]
_USUAL = {"scalar half": _SCALAR, "tf32": [Tile(32, 64, 32)], "fp32": _SCALAR[:1], "odd": [Tile(32, 32, 16)]}
_SCALAR_RANKING = [Tile(32, 16, 16), Tile(64, 16, 16, stages=2), Tile(128, 16, 16, 64, warps=8, stages=3)]

# By kind of kernel, then arithmetic. "half" is on tensor cores, which Triton does not use before compute
# capability 8.0. Rows that are no multiple of 16 long ("odd") are read a number at a time, in more registers.
OFFERS: dict[str, dict[str, list[Tile]]] = {
    "attention": {
        "half": [
            Tile(32, 128, 128, 16),
            Tile(64, 128, 128, 32, stages=2),
            Tile(32, 128, 128, 32, stages=3),
            Tile(128, 128, 128, 64, warps=8, stages=2),
        ],
        # Backward's products run over the rows, and without tensor cores all their terms are in registers.
        "scalar half": [Tile(16, 64, 16, 16, warps=8), Tile(32, 64, 16, 16, warps=8)],
        "tf32": [Tile(32, 64, 32, 16, warps=8)],
        "fp32": [Tile(16, 64, 16, 16, warps=8)],
        "odd": [Tile(16, 32, 16, 16)],
    },
    "linear": _USUAL
    | {"half": [Tile(32, 64, 64), Tile(64, 64, 64, stages=2), Tile(128, 64, 64, warps=8, stages=3)]},
    "loss": {
        "half": [
            Tile(32, 128, 128, 32, warps=8),
            Tile(64, 128, 128, 32, stages=3),
            Tile(128, 128, 128, 32, warps=8, stages=3),
        ],
        "scalar half": [Tile(32, 64, 16, 16, warps=8), Tile(64, 64, 16, 16, warps=8)],
        "tf32": [Tile(32, 64, 32, warps=8)],
        "fp32": [Tile(32, 64, 16, 16, warps=8)],
        "odd": [Tile(32, 32, 16, warps=8)],
    },
    "weight_gradient": _USUAL
    | {"half": [Tile(32, 64, 64), Tile(64, 64, 64, stages=3), Tile(128, 128, 32, warps=8, stages=3)]},
    # Outside its products it takes `others` rows at a time.
    "muon": _USUAL
    | {"half": [Tile(128, 128, 32, warps=8, stages=3), Tile(32, 64, 64), Tile(64, 64, 64, stages=3)]},
    "ranking": {
        "scalar half": [Tile(32, 16, 16, 16), *_SCALAR_RANKING[1:]],
        "fp32": _SCALAR_RANKING,
        "odd": _SCALAR_RANKING,
        "half": [
            Tile(32, 128, 128, 32),
            Tile(64, 128, 128, 32, stages=2),
            Tile(128, 128, 128, 32, warps=8, stages=3),
        ],
    },
}
SMALL_MUON: Choice = {"muon": 1}  # with no wgmma
# For kernels that only walk along rows, and for the products of weights with weights.
ROWS, FOLD = Tile(16, 64, 16), Tile(32, 32, 16)

# Kernels that gather table rows hold them whole, this many numbers at a time.
GATHERED = 512
WIDEST = 1024
# Running sums that a thread has registers for.
_SUMS_A_THREAD = 64
# Tokens that one program sums a weight's gradient over before it adds to the total.
TOKENS_PER_SUM = 512
# A grid that may be cut freely aims for this many programs: several for each multiprocessor.
PROGRAMS = 1024
# Entries per program, in kernels with no tile.
BLOCK = 256


def has_tensor_cores(device: torch.device) -> bool:
    """That Triton uses."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def arithmetic_of(dtype: torch.dtype, tf32: bool, device: torch.device) -> str:
    if has_tensor_cores(device):
        return "half" if dtype.itemsize == 2 else "tf32" if tf32 else "fp32"
    return "scalar half" if dtype.itemsize == 2 else "fp32"


def offers_for(kind: str, arithmetic: str, aligned: bool) -> list[Tile]:
    tiles = OFFERS[kind][arithmetic if aligned else "odd"]
    return [replace(tile, precision="tf32") for tile in tiles] if arithmetic == "tf32" else tiles


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def across(tile: Tile, width: int) -> Tile:
    """With as many parts as cover `width`, and no more columns than that needs."""
    columns = min(tile.columns, max(16, power_of_two(width)))
    return replace(tile, columns=columns, depth=min(tile.depth, columns), parts=-(-width // columns))


def with_room(tile: Tile, sums_a_row: int) -> Tile:
    """With more warps, and then fewer rows, until the rows' running sums fit in registers."""
    while tile.rows * sums_a_row > _SUMS_A_THREAD * 32 * tile.warps and (tile.warps < 8 or tile.rows > 16):
        tile = replace(tile, warps=8) if tile.warps < 8 else replace(tile, rows=tile.rows // 2)
    return tile


def gather_tile(dim: int, ids_per_token: int) -> Tile:
    """`rows` tokens with `depth` ids of each, and `columns` features."""
    columns = max(64, power_of_two(dim))
    together = max(1, GATHERED // columns)
    depth = min(together, 8 if ids_per_token >= 8 else 1)
    return Tile(together // depth, columns, depth)
