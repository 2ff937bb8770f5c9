"""Chooses the kernels for a loss."""

import torch
from torch import Tensor

from .launch import Run, tidy
from .loss_terms import Examples, Loss
from .sampled_scores import gathered_loss
from .shared_loss import shared_loss


def add_loss(
    run: Run, hidden: Tensor, table: Tensor, examples: Examples, loss: Loss, total: Tensor, d_table: Tensor
) -> Tensor:
    """Adds the summed loss to `total` and its gradient to `d_table`, and gives the states' gradient."""
    gathered = examples.negatives is not None and loss.sharing == "position"
    return (gathered_loss if gathered else shared_loss)(run, hidden, table, examples, loss, total, d_table)


def summed_loss(hidden: Tensor, table: Tensor, examples: Examples, loss: Loss) -> list[Tensor]:
    """The loss, and its gradients for the states and the table."""
    hidden, table, examples = tidy(hidden), tidy(table), Examples(*map(tidy, examples))
    total, d_table = (hidden.new_zeros(shape, dtype=torch.float32) for shape in ((), table.shape))
    if not len(hidden):
        return [total, torch.zeros_like(hidden), d_table]
    return [
        total,
        add_loss(Run(hidden, *hidden.shape), hidden, table, examples, loss, total, d_table),
        d_table,
    ]
