"""Range checks on what users pass, made before any kernel sees it.

Under torch.compile values cannot be read, so there the kernels' own bounds checks are the only ones.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError, check_choice
from ..spec.config import Objective, SASRecConfig
from ..spec.packed import Batch, Packed, Ragged, as_ids


def check_ids(ids: Tensor, largest: int) -> Tensor:
    return (ids if torch.compiler.is_compiling() else as_ids(ids, largest)).int()


def check_offsets(offsets: Tensor, tokens: int, longest: int | None) -> tuple[Tensor, int]:
    """The offsets as int32, and a bound on the longest sequence."""
    if torch.compiler.is_compiling():
        return offsets.int(), tokens if longest is None else longest
    offsets = offsets if isinstance(offsets, Tensor) else torch.from_numpy(np.array(offsets))
    if offsets.ndim != 1 or not offsets.numel() or offsets.is_floating_point():
        raise InputError("offsets must be integers of shape [sequences + 1]")
    lengths = offsets.long().diff()
    if int(offsets[0]) != 0 or int(offsets[-1]) != tokens or bool((lengths < 0).any()):
        raise InputError(f"offsets must rise from 0 to the number of tokens, {tokens}")
    found = int(lengths.max()) if lengths.numel() else 0
    if longest is not None and longest < found:
        raise InputError(f"longest is {longest}, but a sequence has {found} tokens")
    return offsets.int(), found


def check_type(what: str, value: object, kind: type = Tensor) -> None:
    if not isinstance(value, kind):
        raise InputError(f"{what} must be of type {kind.__name__}, not {type(value).__name__}")


def check_shape(what: str, tensor: Tensor, *shape: int) -> None:
    check_type(what, tensor)
    if tuple(tensor.shape) != shape:
        raise InputError(f"{what} has shape {tuple(tensor.shape)}, but must have {shape}")


def check_packed(packed: Packed, config: SASRecConfig, device: torch.device) -> Packed:
    tokens = packed.items.numel()
    rows = config.column_rows()
    for name in packed.columns:
        check_choice("column", name, dict(config.columns))
        check_shape(name, packed.columns[name], tokens)
    for name in ("items", "positions", "row_ids", "key_bias"):
        if getattr(packed, name) is not None:
            check_shape(name, getattr(packed, name), tokens)
    offsets, longest = check_offsets(packed.offsets, tokens, packed.longest)
    return Packed(
        items=check_ids(packed.items, config.items).to(device),
        positions=check_ids(packed.positions, rows["positions"] - 1).to(device),
        row_ids=packed.row_ids.to(device, torch.int32),
        offsets=offsets.to(device),
        longest=longest,
        key_bias=None if packed.key_bias is None else packed.key_bias.to(device, torch.float32),
        columns={name: check_ids(ids, rows[name] - 1).to(device) for name, ids in packed.columns.items()},
    )


def check_batch(batch: Batch, config: SASRecConfig, objective: Objective, device: torch.device) -> Batch:
    check_type("the batch (see Batch.from_padded)", batch, Batch)
    check_type("the objective", objective, Objective)
    packed = check_packed(batch.packed, config, device)
    tokens, sequences = packed.items.shape[0], packed.offsets.shape[0] - 1
    check_shape("targets", batch.targets, tokens)
    negatives, seen, log_q = None, batch.seen, batch.log_q
    if objective.loss != "softmax":
        if batch.negatives is None:
            raise InputError(f"the {objective.loss} loss needs a batch with negatives")
        rows = objective.negative_rows(tokens, sequences)
        check_shape(f"negatives (shared by {objective.sharing})", batch.negatives, rows, objective.negatives)
        negatives = check_ids(batch.negatives, config.items).to(device)
    if seen is not None:
        seen = _check_seen(seen, sequences, config.items).to(device)
    if log_q is not None:
        check_shape("log_q", log_q, config.items + 1)
        # Padding is never drawn, so its entry may well be -inf; the kernels read it for their idle lanes.
        log_q = F.pad(log_q[1:], (1, 0)).to(device, torch.float32)
    targets = check_ids(batch.targets, config.items).to(device)
    return Batch(packed, targets, negatives, batch.target_count, seen, log_q)


def _check_seen(seen: Ragged, sequences: int, largest: int) -> Ragged:
    for bounds in (seen.starts, seen.ends):
        check_shape("seen", bounds, sequences)
        check_ids(bounds, seen.values.shape[0])
    if not torch.compiler.is_compiling():
        if bool((seen.lengths < 0).any()):
            raise InputError("a row of seen ends before it starts")
        rows, items = seen.entries()
        if bool(((rows << 32 | as_ids(items, largest)).diff() <= 0).any()):
            raise InputError("each row of seen must be sorted, with no repeats")
    return Ragged(seen.values.int(), seen.starts.long(), seen.ends.long())
