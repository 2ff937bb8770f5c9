"""The host's side of a launch: what the kernels of one call or step share, and where their buffers live."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .fusion import Call, Job, fused
from .tiles import Choice, Tile, arithmetic_of, offers_for

# A linear layer's or a norm's weight and bias.
Pair = tuple[Tensor, Tensor]


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


class Drop(NamedTuple):
    """A dropout site, as kernels take it."""

    site: int = 0
    threshold: int = False  # a boolean where there is no dropout, so that a step's code can leave it out
    scale: float = 1.0

    @classmethod
    def at(cls, site: int, rate: float) -> "Drop":
        return cls(site, round(rate * 2**24) or False, 1 / (1 - rate))


class Run:
    """`tokens` rows of activations of one type. This one serves a single op; `Workspace` serves a step.

    Rows may be stored wider than `dim`. The extra columns are zero, in weights too, and stay zero.
    """

    tf32 = False
    # int32 [1]: how many of the rows are in use, where only the device knows.
    count: Tensor | None = None

    def __init__(
        self, like: Tensor, tokens: int, dim: int, row_ids: Tensor | None = None, key: Tensor | None = None
    ) -> None:
        self.dtype, self.device, self.tokens, self.dim = like.dtype, like.device, tokens, dim
        self.row_ids, self.key = row_ids, key
        self.tiles: Choice = {}

    def new(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def like(self, tensor: Tensor) -> Tensor:
        return self.new(*tensor.shape)

    def offers(self, kind: str, *widths: int) -> list[Tile]:
        aligned = not any(width % 16 for width in widths)
        return offers_for(kind, arithmetic_of(self.dtype, self.tf32, self.device), aligned)

    def tile(self, kind: str, *widths: int) -> Tile:
        offers = self.offers(kind, *widths)
        return offers[min(self.tiles.get(kind, 0), len(offers) - 1)]

    def optional(self, tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> Tensor:
        """An empty tensor stands for a missing one, as None would compile another variant."""
        return _nothing(self.device, dtype) if tensor is None else tensor

    def pair(self, layer: Pair | None) -> Pair:
        return (self.optional(None), self.optional(None)) if layer is None else layer

    @property
    def extent(self) -> tuple[Tensor, int]:
        """The arguments of `primitives.token_count`."""
        return self.optional(self.count, torch.int32), self.tokens if self.count is None else -1

    @property
    def counters(self) -> Pair:
        return self.optional(self.key, torch.int64), self.optional(self.row_ids, torch.int32)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        """Alone, after all that came before."""
        self.close()
        self.add(Job([Call(kernel, arguments)], grid, constants))
        self.close()

    def over_tokens(self, kernel: Any, tile: Tile, *arguments: Any) -> None:
        """A program for each tile of tokens. It may read what earlier kernels gave for its own tokens."""
        self.add(Job([Call(kernel, arguments)], (cdiv(self.tokens, tile.rows),), {"TILE": tile}, self.extent))

    def beside(self, kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
        """A job that may share a launch with all others until the next `launch` or `close`."""
        self.add(Job([Call(kernel, arguments)], (programs,), constants))

    def add(self, job: Job) -> None:
        fused([job], self.device, fixes_options=False).start()

    def close(self) -> None:
        """What is added next may need all that was added so far."""


@functools.cache
def _nothing(device: torch.device, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=device)


def tidy(tensor: Any) -> Any:
    """Contiguous and on a 16-byte boundary, as every checked variant assumes. Also for a list of them."""
    if isinstance(tensor, list | tuple):
        return [*map(tidy, tensor)]
    if not isinstance(tensor, Tensor):
        return tensor
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def op(function: Callable[..., Any]) -> Callable[..., Any]:
    """For functions that are handed the user's tensors, alone or in lists."""

    @functools.wraps(function)
    def tidied(*arguments: Any, **options: Any) -> Any:
        return function(*tidy(arguments), **options)

    return tidied


def paired(weight: Tensor | None, bias: Tensor | None) -> Pair | None:
    return None if weight is None or bias is None else (weight, bias)


def sums_for(*parameters: Tensor | None) -> list[Any]:
    """Float32 zeros for kernels to add each parameter's gradient to."""
    return [None if each is None else torch.zeros_like(each, dtype=torch.float32) for each in parameters]


def typed_like(sums: list[Any], *parameters: Tensor | None) -> list[Tensor | None]:
    both = zip(sums, parameters, strict=True)
    return [None if each is None else total.to(each.dtype) for total, each in both]
