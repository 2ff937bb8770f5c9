"""The package's own types, as the C++ kernels take them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...kernels.cpu.arrays import NO_FLOATS, NO_IDS, floats, ids, ragged
from ...kernels.cpu.loader import native
from ...spec.config import DROPOUT_SITES, Objective, SASRecConfig
from ...spec.packed import Batch, Packed
from ..weights import Weights

_LOSS_KINDS = {"bce": "bce", "gbce": "bce", "bpr": "bpr", "sampled-softmax": "softmax", "softmax": "softmax"}
# By the model's config object, to go when it does. A weak reference to a parameter would break swap_tensors.
_KEPT = WeakIdKeyDictionary()


class Borrower:
    """Keeps what `make` builds on these tensors' memory, and builds it again once any of them has moved.

    `share_memory_`, and so sending a tensor to another process, frees the memory under its numpy views.
    """

    def __init__(self, tensors: list[Tensor], make: Callable[[], Any]) -> None:
        self._tensors, self._make = tensors, make
        self._kept = self._addresses(), make()

    def __call__(self) -> Any:
        if (addresses := self._addresses()) != self._kept[0]:
            self._kept = addresses, self._make()
        return self._kept[1]

    def _addresses(self) -> list[int]:
        return [*map(Tensor.data_ptr, self._tensors)]


def network(weights: Weights, config: SASRecConfig) -> Any:
    """It reads contiguous float32 parameters where they lie, so it sees every change to them."""
    tables = [(floats(weights.columns.get(name)), config.learns(name)) for name in config.column_rows()]
    layers = [(block, name, *map(floats, layer)) for block, name, layer in weights.layers() if layer]
    return native().Network(
        (floats(weights.items.inputs), floats(weights.items.scored), tables, layers),
        tied=weights.items.outputs is None,
        dim=config.dim,
        heads=config.heads,
        span=config.span,
        blocks=len(weights.blocks),
        scale=config.embedding_scale,
        eps=config.eps,
        final_eps=config.last_eps,
        wiring=config.wiring,
        activation=config.activation,
        residuals=config.residuals,
        zero_pads=config.padding == "zeroed",
    )


def kept_network(weights: Weights, config: SASRecConfig) -> Any:
    """`network`, made again only when a parameter has moved: making one takes longer than a short history."""
    tensors = weights.tensors()
    if not all([tensor.dtype is torch.float32 and tensor.is_contiguous() for tensor in tensors]):
        return network(weights, config)  # of copies, which would go stale
    key = (native(), [*map(Tensor.data_ptr, tensors)], [*map(Tensor.numel, tensors)])
    kept = _KEPT.get(config)
    if kept is None or kept[0] != key:
        kept = _KEPT[config] = key, network(weights, config)
    return kept[1]


def dropout_rates(config: SASRecConfig, training: bool) -> list[float]:
    return [config.dropout_at(site) * training for site in DROPOUT_SITES]


def loss_form(objective: Objective, count: int, items: int, cosine: bool) -> Any:
    """`count` is the number of negatives in a row."""
    sharing = "catalogue" if objective.loss == "softmax" else objective.sharing
    factor = 1 / count if objective.loss == "bpr" else objective.beta(items)
    return native().LossForm(
        _LOSS_KINDS[objective.loss], sharing, count, cosine, objective.temperature, factor
    )


def packed_arrays(packed: Packed, config: SASRecConfig) -> tuple[Any, ...]:
    columns = [ids(packed.column(name)) for name in config.column_rows()]
    return ids(packed.items), columns, ids(packed.row_ids), ids(packed.offsets), floats(packed.key_bias)


def target_arrays(batch: Batch, objective: Objective) -> tuple[Any, ...]:
    log_q = batch.log_q if objective.loss == "sampled-softmax" else None
    return ids(batch.targets), ids(batch.negatives), ragged(batch.seen), floats(log_q), batch.target_count


def table_touches(objective: Objective, tokens: int, negatives: int, rows: int) -> int:
    """A bound on the table rows that a batch with so many tokens and negatives gives a gradient."""
    return rows if objective.loss == "softmax" else min(rows, 2 * tokens + negatives)


class Packer:
    """Packs histories into arrays of its own, with room for `tokens` and `sequences`."""

    def __init__(self, config: SASRecConfig, tokens: int, sequences: int, with_targets: bool = False) -> None:
        self.attended, self.with_targets = config.padding != "masked", with_targets
        self.form = (config.max_len, config.position_order, self.attended, config.first_position)
        room = tokens + sequences * self.attended
        self.arrays = (
            *np.empty((3, room), np.int32),
            np.empty(sequences + 1, np.int32),
            np.empty(room, np.float32) if self.attended else NO_FLOATS,
            np.empty(room, np.int32) if with_targets else NO_IDS,
        )

    def __call__(
        self, histories: tuple[Any, Any, Any], first_row: int = 0, columns: Sequence[Any] = ()
    ) -> tuple[tuple[Any, ...], Any, int]:
        """What `packed_arrays` gives, the targets, and the longest sequence.

        `columns` lie beside the histories' values, and are packed like them.
        """
        others = [self((column, *histories[1:]))[0][0].copy() for column in columns]
        tokens, longest = native().pack(histories, self.form, self.with_targets, first_row, self.arrays)
        items, positions, row_ids, offsets, key_bias, targets = self.arrays
        offsets = offsets[: len(histories[1]) + 1]
        packed = (items[:tokens], [positions[:tokens], *others], row_ids[:tokens], offsets, key_bias[:tokens])
        return packed, targets[:tokens], longest


def negatives(row_ids: Any, offsets: Any, objective: Objective, items: int, *source: Any) -> Any:
    """`source` is the key, the seen items, the pool and the first row."""
    drawn = np.empty((objective.negative_rows(len(row_ids), len(offsets) - 1), objective.negatives), np.int32)
    form = (objective.sharing, objective.negatives, items)
    native().negatives(row_ids, offsets, *form, *source, drawn, threads())
    return drawn


def key_value(key: Tensor | None) -> int:
    return 0 if key is None else int(key)


def threads() -> int:
    return torch.get_num_threads()
