"""The least that a step needs, from the model's own sizes. It knows nothing about tiles or padding."""

from collections.abc import Sequence

from sasrec_fast.ops.definition.muon import ROUNDS
from sasrec_fast.ops.step import Stepper


def least_operations(stepper: Stepper, lengths: Sequence[int], multiple: int = 1) -> dict[str, int]:
    """Each matrix product once, and twice more for its gradients, with one head folded.

    Attention meets only the keys that a query sees. A token's own few negatives are no matrix product.
    With a `multiple`, it is the least for a model whose widths are rounded up to that.
    """
    config, objective = stepper.config, stepper.objective
    dim, hidden = (size + -size % multiple for size in (config.dim, config.hidden_dim))
    folded = config.heads == 1 and config.output_projection
    squares = 2 if folded else 3 + config.output_projection
    pairs = sum(min(index + 1, config.span) for length in lengths for index in range(length))
    shared = 0 if objective.sharing == "position" else objective.negatives
    forward = {
        "layers": config.blocks * sum(lengths) * dim * (squares * dim + 2 * hidden),
        "attention": config.blocks * pairs * 2 * dim,
        "loss": sum(lengths) * (config.items if objective.loss == "softmax" else shared) * dim,
        "folding": config.blocks * 2 * dim**3 * folded,
    }
    shapes = [
        (kind.stacked, *sorted(side + -side % multiple for side in kind[1:]))
        for kind in stepper.adam.matrices
        if kind
    ]
    muon = ROUNDS * sum(count * short**2 * (2 * long + short) for count, short, long in shapes)
    return {part: 2 * 3 * products for part, products in forward.items()} | {"Muon": 2 * muon}


def least_bytes(stepper: Stepper, lengths: Sequence[int]) -> int:
    """Each weight and moment read and written once, and so are the 16-bit inputs of each product.

    Gradients never leave the chip. For a dense Adam.
    """
    config, adam = stepper.config, stepper.adam
    kinds = [*zip(adam.dense, adam.matrices, strict=True), *((table, None) for table in adam.tables)]
    state = sum(tensor.numel() * (2 if muon else 3) for tensor, muon in kinds)  # Muon has one moment
    # The block's input, the queries, attention's result, and the inputs of both feed-forward layers.
    kept = sum(lengths) * config.blocks * (4 * config.dim + config.hidden_dim)
    return 2 * (4 * state + 2 * kept)
