"""Batches of sequences laid end to end, and the ways to and from padded tensors."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..errors import InputError
from .config import SASRecConfig


class Ragged(NamedTuple):
    """Row i is values[starts[i]:ends[i]]. Rows may overlap, so choosing or trimming them copies no values."""

    values: Tensor  # int32
    starts: Tensor  # int64 [B]
    ends: Tensor  # int64 [B]

    @classmethod
    def from_offsets(cls, values: Any, offsets: Any) -> "Ragged":
        """Shares memory with int32 values and int64 offsets, from numpy or torch."""
        bounds = torch.as_tensor(offsets, dtype=torch.int64)
        return cls(torch.as_tensor(values, dtype=torch.int32), bounds[:-1], bounds[1:])

    @classmethod
    def from_lists(cls, rows: Sequence[Sequence[int]]) -> "Ragged":
        return cls.from_offsets([item for row in rows for item in row], np.cumsum([0, *map(len, rows)]))

    @property
    def size(self) -> int:
        return self.starts.shape[0]

    @property
    def lengths(self) -> Tensor:
        return self.ends - self.starts

    def take(self, rows: slice | Tensor) -> "Ragged":
        return Ragged(self.values, self.starts[rows], self.ends[rows])

    def to(self, device: torch.device | str) -> "Ragged":
        return Ragged(*(part.to(device) for part in self))

    def entries(self) -> tuple[Tensor, Tensor]:
        """The row and the value of every entry, as int64."""
        rows, within = spread(self.lengths)
        return rows, self.values[self.starts[rows] + within].long()


class Packed(NamedTuple):
    """B sequences of T tokens in all. Tensors are int32, but for `key_bias`.

    Where padding is attended, the P pads that lead a sequence are equal, so they are one token: item 0,
    with a `key_bias` of log P.
    """

    items: Tensor  # [T]
    positions: Tensor  # [T], rows of the position table
    row_ids: Tensor  # [T], what dropout and negatives are drawn from: sequence * max_len + index in it
    offsets: Tensor  # [B + 1]
    longest: int  # no sequence is longer; a Python int, so that reading it does not wait for a device
    key_bias: Tensor | None = None  # [T], float32
    columns: Mapping[str, Tensor] = {}  # more about each event, by name: [T] each, and 0 for pads

    @classmethod
    def from_histories(cls, histories: Iterable[Iterable[int]], config: SASRecConfig) -> "Packed":
        """Keeps the last `max_len` items of each history."""
        try:
            rows = [list(history) for history in histories]
        except TypeError as error:
            raise InputError("histories must be a list of lists of ids, such as [[1, 2], [3]]") from error
        as_ids([item for row in rows for item in row], config.items, least=1)
        return pack(Ragged.from_lists(rows), config)

    @classmethod
    def from_padded(cls, padded: Any, config: SASRecConfig) -> "Packed":
        """From left-padded ids [B, n]."""
        return pack_padded(as_padded(padded, config), config)[0]

    def column(self, name: str) -> Tensor:
        """Each token's row in the small table of that name. A column that was not given is 0: not known."""
        if name == "positions":
            return self.positions
        return self.columns[name] if name in self.columns else torch.zeros_like(self.items)

    def pad(self, values: Tensor) -> Tensor:
        """[T, ...] as [B, longest, ...]. Zeros follow each sequence, where a causal mask hides them."""
        shape = (self.offsets.shape[0] - 1, self.longest)
        flat = values.new_zeros(shape[0] * shape[1], *values.shape[1:])
        return flat.index_copy(0, self._cells(), values).unflatten(0, shape)

    def unpad(self, values: Tensor) -> Tensor:
        """The way back from `pad`."""
        return values.flatten(0, 1).index_select(0, self._cells())

    def _cells(self) -> Tensor:
        rows, index = locate(self.offsets, self.items.shape[0])
        return rows * self.longest + index

    def to(self, device: torch.device | str) -> "Packed":
        return tree_map_only(Tensor, lambda part: part.to(device), self)


class Batch(NamedTuple):
    """What a loss needs. Tokens whose target is 0 carry no loss, and negatives that are 0 do not count."""

    packed: Packed
    targets: Tensor  # [T], int32
    negatives: Tensor | None  # int32 [T, K], [B, K] or [1, K], by `Objective.sharing`; None for `softmax`
    target_count: int  # what the summed loss is divided by
    seen: Ragged | None = None  # for each sequence, sorted distinct items that are no negatives of it
    log_q: Tensor | None = None  # [V + 1], float32: the log of each item's chance of being drawn

    @classmethod
    def from_padded(cls, inputs: Any, targets: Any, negatives: Any, config: SASRecConfig) -> "Batch":
        """From left-padded inputs and targets [B, n], and negatives [B, n], [B, n, K] or None."""
        inputs = as_padded(inputs, config)
        packed, cells = pack_padded(inputs, config)

        def by_token(ids: Any, what: str, axes: int) -> Tensor:
            ids = as_ids(ids, config.items).to(inputs.device)
            if ids.shape[:2] != inputs.shape or ids.ndim > axes:
                raise InputError(f"{what} have shape {tuple(ids.shape)}, but inputs {tuple(inputs.shape)}")
            return (ids.flatten(0, 1) if ids.ndim > 2 else ids.reshape(-1, 1))[cells].int()

        wanted = by_token(targets, "targets", 2)[:, 0] * (packed.items != 0)
        drawn = None if negatives is None else by_token(negatives, "negatives", 3)
        return cls(packed, wanted, drawn, int(wanted.count_nonzero()))


def spread(lengths: Tensor) -> tuple[Tensor, Tensor]:
    """For rows of these lengths laid end to end: each entry's row, and its index within that row."""
    rows = torch.repeat_interleave(lengths)
    return rows, torch.arange(rows.shape[0], device=lengths.device) - (lengths.cumsum(0) - lengths)[rows]


def locate(offsets: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """As `spread`, from offsets and a known count, so that no device is waited for."""
    index = torch.arange(tokens, device=offsets.device)
    rows = torch.bucketize(index, offsets[1:].long(), right=True)
    return rows, index - offsets[rows]


def position_rows(index: Tensor, length: Tensor, config: SASRecConfig) -> Tensor:
    """The position table's row for item `index` (from the oldest) of a history of `length`."""
    if config.position_order == "end":
        index = config.max_len - length + index
    elif config.position_order == "reversed":
        index = length - 1 - index
    return index + config.first_position


def pack(histories: Ragged, config: SASRecConfig, first_row: int = 0) -> Packed:
    """Each history's last `max_len` items. `first_row` is the first history's index in the global batch."""
    return _pack(histories, config, first_row, config.max_len)


def _pack(histories: Ragged, config: SASRecConfig, first_row: int, width: int) -> Packed:
    """As if left-padded to `width`."""
    lengths = histories.lengths.clamp(max=config.max_len)
    pads = (width - lengths) * (config.padding != "masked")
    has_pad = (pads > 0).long()
    rows, within = spread(lengths + has_pad)
    index = within - has_pad[rows]
    real = index >= 0
    items = torch.zeros_like(index, dtype=torch.int32)
    items[real] = histories.values[((histories.ends - lengths)[rows] + index)[real]]
    return Packed(
        items=items,
        positions=(position_rows(index, lengths[rows], config) * (items != 0)).int(),
        row_ids=((rows + first_row) * config.max_len + within).int(),
        offsets=torch.cat([lengths.new_zeros(1), (lengths + has_pad).cumsum(0)]).int(),
        longest=int((lengths + has_pad).max()) if histories.size else 0,
        key_bias=None if config.padding == "masked" else torch.where(real, 1, pads[rows]).float().log(),
    )


def history_cells(padded: Tensor, config: SASRecConfig) -> Tensor:
    """Which cells of [B, n] belong to a history. An attended zero after the first item is a token too."""
    real = padded != 0
    return real if config.padding == "masked" else real.cumsum(1) > 0


def pack_padded(padded: Tensor, config: SASRecConfig) -> tuple[Packed, Tensor]:
    """Also gives each token's cell in the flattened input: for leading pads, the last of theirs."""
    kept = history_cells(padded, config)
    lengths = kept.sum(1)
    ends = lengths.cumsum(0)
    packed = _pack(Ragged(padded[kept].int(), ends - lengths, ends), config, 0, padded.shape[1])
    if config.padding != "masked":
        kept = torch.cat([kept[:, 1:], torch.ones_like(kept[:, :1])], 1)
    return packed, kept.flatten().nonzero()[:, 0]


def unpack_padded(values: Tensor, cells: Tensor, shape: Sequence[int], config: SASRecConfig) -> Tensor:
    """[T, D] back to [B, n, D]. Masked pads are zero; attended ones take their token's value."""
    count = shape[0] * shape[1]
    if config.padding == "masked":
        flat = values.new_zeros(count, values.shape[1]).index_copy_(0, cells, values)
    else:
        flat = values.index_select(0, torch.bucketize(torch.arange(count, device=cells.device), cells))
    return flat.view(*shape, values.shape[1])


def as_ids(ids: Any, largest: int, least: int = 0) -> Tensor:
    """Checks a tensor, array or list of any integer type or stride, and gives it as int64."""
    if isinstance(ids, Tensor):
        whole = not (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool)
    else:
        try:
            ids = np.asarray(ids)
        except ValueError as error:
            raise InputError("rows of ids differ in length: pad them on the left with 0") from error
        whole = ids.dtype.kind in "iu" or not ids.size
    if not whole:
        raise InputError(f"ids must be integers, not {ids.dtype}")
    checked = ids.long() if isinstance(ids, Tensor) else torch.from_numpy(ids.astype(np.int64, order="C"))
    if checked.numel():
        low, high = (int(bound) for bound in checked.aminmax())
        if low < least or high > largest:
            raise InputError(f"id {low if low < least else high} is out of range: {least} to {largest}")
    return checked


def as_padded(padded: Any, config: SASRecConfig) -> Tensor:
    ids = as_ids(padded, config.items)
    if ids.ndim != 2:
        raise InputError(f"a padded batch has shape [sequences, length], not {tuple(ids.shape)}")
    if ids.shape[1] > config.max_len:
        raise InputError(f"the batch is {ids.shape[1]} items long, but max_len is {config.max_len}")
    return ids
