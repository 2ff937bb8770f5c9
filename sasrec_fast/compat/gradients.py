"""Two autograd nodes that give the original's gradients at less than its cost."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class FixedPaddingRow(torch.autograd.Function):
    """A table as it is, with no gradient for row 0. For one op, whose gradient is a new tensor."""

    @staticmethod
    def forward(ctx: Any, table: Tensor) -> Tensor:
        return table.view_as(table)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        gradient[0] = 0
        return gradient


class Recomputed(torch.autograd.Function):
    """`quick()`, which records nothing. Only if backward is called does `slow(tensors)` build the graph."""

    @staticmethod
    def forward(
        ctx: Any, quick: Callable[[], Tensor], slow: Callable[[Sequence[Tensor]], Tensor], *tensors: Tensor
    ) -> Tensor:
        ctx.slow = slow
        ctx.save_for_backward(*tensors)
        return quick()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        with torch.enable_grad():
            # Through views, so that hooks on the parameters run once.
            views = [tensor.view_as(tensor) for tensor in ctx.saved_tensors]
            value = ctx.slow(views)
        wanted = [view for view in views if view.requires_grad]
        found = iter(torch.autograd.grad(value, wanted, upstream, create_graph=torch.is_grad_enabled()))
        return None, None, *(next(found) if view.requires_grad else None for view in views)
