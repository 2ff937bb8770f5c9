"""The class of pmixer/SASRec.pytorch as a face on our ops."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError, check_choice
from ..model.stock_layers import StockLayers
from ..ops.backend import Backend
from ..ops.choice import choose
from ..ops.definition.counters import fresh_key
from ..ops.items import ItemTable
from ..ops.weights import Affine, BlockWeights, Weights
from ..spec.config import BACKENDS, SASRecConfig
from .gradients import FixedPaddingRow, Recomputed
from .grid import Grid, beside, id_array, pack_grid, untraced
from .padded import PointWiseFeedForward, through_layers
from .sources import SOURCES

GENERATIONS = (2020, 2024, 2025)
_ARGUMENTS = ("hidden_units", "num_heads", "num_blocks", "maxlen", "dropout_rate")
_RATES = ("p", "dropout")
_TENSORS_A_BLOCK = 12
# Scored rows are gathered where the table has this many times as many.
_FEW_ROWS = 4


class SASRec(nn.Module):
    """Stands in for that project's `SASRec`: the same methods, parameters and answers.

    `args` has `hidden_units`, `num_heads`, `num_blocks`, `maxlen` and `dropout_rate`. `generation` is 2020,
    2024 or 2025; left out, it is 2025 if `args` has `norm_first`, and otherwise 2024, until a checkpoint of
    2020 is loaded.

    The kernels run while the layers are as built. After a hook or any other change, PyTorch calls the layers.
    """

    def __init__(
        self, user_num: int, item_num: int, args: Any, *, generation: int | None = None, backend: str = "auto"
    ) -> None:
        super().__init__()
        check_choice("back end", backend, BACKENDS)
        self._inferred = None
        if generation is None:
            generation = self._inferred = 2025 if hasattr(args, "norm_first") else 2024
        self.user_num, self.item_num = user_num, item_num
        self.dev = getattr(args, "device", "cpu")
        self.norm_first = bool(getattr(args, "norm_first", False))
        self.generation, self.requested_backend = generation, backend
        self.config = config = _config(item_num, args, generation, self.norm_first)

        # Stock layers, made in the original's order, so that a seed gives the original's initial weights.
        dim, rate, first = config.dim, config.dropout, config.first_position
        self.item_emb = nn.Embedding(config.items + 1, dim, padding_idx=0)
        self.pos_emb = nn.Embedding(config.max_len + first, dim, padding_idx=0 if first else None)
        self.emb_dropout = nn.Dropout(rate)
        self.attention_layernorms, self.attention_layers = nn.ModuleList(), nn.ModuleList()
        self.forward_layernorms, self.forward_layers = nn.ModuleList(), nn.ModuleList()
        self.last_layernorm = nn.LayerNorm(dim, eps=config.eps)
        for _ in range(config.blocks):
            self.attention_layernorms.append(nn.LayerNorm(dim, eps=config.eps))
            self.attention_layers.append(nn.MultiheadAttention(dim, config.heads, rate))
            self.forward_layernorms.append(nn.LayerNorm(dim, eps=config.eps))
            self.forward_layers.append(PointWiseFeedForward(dim, rate, residual=generation < 2025))
        self._stock = StockLayers(self, free=_RATES)
        _teach_allocator(self.item_emb.weight.nbytes)

    @property
    def backend(self) -> Backend:
        """The back end for the parameters' present device and type."""
        return choose(self.requested_backend, self.item_emb.weight)

    @untraced
    def log2feats(self, log_seqs: Any) -> Tensor:
        """Left-padded ids [B, n] to states [B, n, D], padded positions included."""
        if (rate := self._kernel_rate()) is None:
            return through_layers(self, self._id_tensor(log_seqs))
        grid, hidden = self._encode(log_seqs, self._tensors(), rate)
        return hidden.index_select(0, beside(hidden, grid.tokens())).unflatten(0, grid.shape)

    @untraced
    def forward(self, user_ids: Any, log_seqs: Any, pos_seqs: Any, neg_seqs: Any) -> tuple[Tensor, Tensor]:
        """Each position's score for its item in `pos_seqs` and in `neg_seqs`, both [B, n]."""
        if (rate := self._kernel_rate()) is None or self._has_own_encoder():
            hidden = self.log2feats(log_seqs)
            pos_rows, neg_rows = (self.item_emb(self._id_tensor(ids)) for ids in (pos_seqs, neg_seqs))
            return (hidden * pos_rows).sum(2), (hidden * neg_rows).sum(2)

        tensors = self._tensors()
        table = tensors[0]
        pos, neg = id_array(pos_seqs, len(table) - 1), id_array(neg_seqs, len(table) - 1)
        grid, hidden = self._encode(log_seqs, tensors, rate)
        shape, cells, tokens = grid.shape, grid.cells, grid.tokens()
        if not pos.shape == neg.shape == shape:
            raise InputError(f"log_seqs has shape {shape}, but pos_seqs {pos.shape} and neg_seqs {neg.shape}")

        pos_ids, neg_ids = pos.take(cells), neg.take(cells)
        if (pos_ids.take(tokens) != pos.ravel()).any() or (neg_ids.take(tokens) != neg.ravel()).any():
            # The pads of some row score different items, so they cannot share a score.
            hidden = hidden.index_select(0, beside(hidden, tokens))
            pos_ids, neg_ids, tokens = pos.ravel(), neg.ravel(), np.arange(pos.size)
        ids = np.stack([pos_ids, neg_ids], 1)
        if ids.size * _FEW_ROWS < len(table) and self.backend.name == "cpu":
            # Autograd adds this sparse gradient into the encoder's dense one, so no second table is filled.
            rows = F.embedding(beside(table, ids), table, padding_idx=0, sparse=True)
            scores = (rows * hidden[:, None]).sum(2).flatten()
        else:
            scores = self._scores(hidden, table, ids).flatten()
        pos_logits, neg_logits = (scores.index_select(0, beside(scores, 2 * tokens + i)) for i in (0, 1))
        return pos_logits.view(shape), neg_logits.view(shape)

    @untraced
    def predict(self, user_ids: Any, log_seqs: Any, item_indices: Any) -> Tensor:
        """The last position's scores [B, I] for `item_indices`, which is [I] or [B, I]."""
        if self._kernel_rate() != 0 or self._has_own_encoder():
            last = self.log2feats(log_seqs)[:, -1, :, None]
            return (self.item_emb(self._id_tensor(item_indices)) @ last)[..., 0]

        tensors = self._tensors()
        table = tensors[0]
        ids = id_array(item_indices, table.shape[0] - 1)
        backend, config = choose(self.requested_backend, table), self.config
        packed = self._pack(log_seqs, tensors).packed

        def quick() -> Tensor:
            return self._last_scores(backend.last_hidden(_arranged(tensors), config, packed), table, ids)

        def slow(leaves: Sequence[Tensor]) -> Tensor:
            hidden = backend.hidden(_arranged(leaves), config, packed, None)
            return self._last_scores(hidden[packed.offsets[1:] - 1], leaves[0], ids)

        # Scripts call this outside no_grad and almost never differentiate it.
        return Recomputed.apply(quick, slow, *tensors) if torch.is_grad_enabled() else quick()

    def _encode(self, log_seqs: Any, tensors: Sequence[Tensor], rate: float) -> tuple[Grid, Tensor]:
        grid = self._pack(log_seqs, tensors)
        config = self.config if rate in (0, self.config.dropout) else replace(self.config, dropout=rate)
        key = fresh_key(tensors[0].device) if rate else None
        return grid, self.backend.hidden(_arranged(tensors), config, grid.packed, key)

    def _pack(self, log_seqs: Any, tensors: Sequence[Tensor]) -> Grid:
        # Sizes come from the tables, which scripts may replace with larger ones.
        items, positions, first = tensors[0], tensors[1], self.config.first_position
        return pack_grid(log_seqs, items.shape[0] - 1, positions.shape[0] - first, first, items.device)

    def _scores(self, hidden: Tensor, table: Tensor, ids: np.ndarray) -> Tensor:
        if torch.is_grad_enabled():
            table = FixedPaddingRow.apply(table)
        return self.backend.sampled_scores(hidden, table, beside(table, ids))

    def _last_scores(self, last: Tensor, table: Tensor, ids: np.ndarray) -> Tensor:
        users = last.shape[0]
        if ids.ndim == 1 or (ids.ndim == 2 and len(ids) == 1):
            return F.linear(last, F.embedding(beside(table, ids.ravel()), table, padding_idx=0))
        if ids.ndim != 2 or users not in (1, len(ids)):
            raise InputError(f"item_indices must have shape [items] or [{users}, items], not {ids.shape}")
        return self._scores(last.expand(len(ids), -1).contiguous(), table, ids)

    def _kernel_rate(self) -> float | None:
        """The one dropout rate of all layers, or None if the kernels cannot stand in for the layers."""
        rewired = self.generation == 2025 and self.norm_first != (self.config.wiring == "pre")
        if rewired or self._stock.changed(self) or nn.modules.module._has_any_global_hook():
            return None
        layers: Any = self._modules
        dropouts = [layers["emb_dropout"]]
        for ffn in layers["forward_layers"]:
            dropouts += ffn._modules["dropout1"], ffn._modules["dropout2"]
        rates = {layer.p * layer.training for layer in dropouts}
        rates.update(layer.dropout * layer.training for layer in layers["attention_layers"])
        return rates.pop() if len(rates) == 1 and 1 not in rates else None

    def _id_tensor(self, ids: Any) -> Tensor:
        rows = getattr(self.item_emb, "num_embeddings", self.item_num + 1)
        return beside(next(self.parameters()), id_array(ids, rows - 1)).long()

    def _has_own_encoder(self) -> bool:
        return getattr(self.log2feats, "__func__", None) is not _OUR_ENCODER

    def _tensors(self) -> list[Tensor]:
        """The parameters in the order that `_arranged` takes, looked up afresh at each call."""
        layers: Any = self._modules
        tensors = [_parameter(layers["item_emb"], "weight"), _parameter(layers["pos_emb"], "weight")]
        affine = [layers["last_layernorm"]]
        stacks = ("attention_layernorms", "attention_layers", "forward_layernorms", "forward_layers")
        for norm, attention, ffn_norm, ffn in zip(*(layers[name] for name in stacks), strict=True):
            inner = ffn._modules
            affine += (
                norm,
                attention,
                attention._modules["out_proj"],
                ffn_norm,
                inner["conv1"],
                inner["conv2"],
            )
        for layer in affine:
            prefix = "in_proj_" if isinstance(layer, nn.MultiheadAttention) else ""
            tensors += _parameter(layer, prefix + "weight"), _parameter(layer, prefix + "bias")
        return tensors

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state, prefix, *rest)
        stored, errors = state.get(prefix + "pos_emb.weight"), rest[-1]
        one_row = 1 if self.generation == 2020 else -1
        if not isinstance(stored, Tensor) or stored.shape[:1] != (len(self.pos_emb.weight) + one_row,):
            return
        if self._inferred and self.generation == 2020:
            self._become(self._inferred)
        elif self._inferred and stored[:1].any():  # a row 0 of zeros is a later form's, with a shorter maxlen
            self._become(2020)
        else:
            other = "2024 or 2025" if self.generation == 2020 else "2020"
            errors.append(
                f"The position table is off by one row: check maxlen, or try SASRec(..., generation={other})."
            )

    def _become(self, generation: int) -> None:
        """The parameters stay the same objects, as an optimizer may hold them already."""
        as_built, before = not self._stock.changed(self), self.config
        self.generation, self.config = generation, replace(before, **_form(generation, self.norm_first))
        table, first = self.pos_emb.weight, self.config.first_position
        rows = len(table) - before.first_position + first
        resized, table.grad = table.new_zeros(rows, table.shape[1]), None
        table.data = table.new_empty(0, dtype=torch.cfloat)  # only another type makes autograd forget a shape
        table.data = resized
        self.pos_emb.num_embeddings, self.pos_emb.padding_idx = rows, 0 if first else None
        feeds: Any = self.forward_layers
        for feed in feeds:
            feed.residual = generation < 2025
        if as_built:
            self._stock = StockLayers(self, free=_RATES)


_OUR_ENCODER = SASRec.log2feats


def _config(item_num: int, args: Any, generation: int, norm_first: bool) -> SASRecConfig:
    if generation not in GENERATIONS:
        raise InputError(f"generation must be 2020, 2024 or 2025, not {generation!r}")
    if missing := [name for name in _ARGUMENTS if not hasattr(args, name)]:
        raise InputError(f"args lacks {', '.join(missing)}: pass the script's parsed arguments")
    sizes = (getattr(args, name) for name in _ARGUMENTS)
    return SASRecConfig(item_num, *sizes, **_form(generation, norm_first))


def _form(generation: int, norm_first: bool) -> dict[str, Any]:
    wiring = ("-pre" if norm_first else "-post") if generation == 2025 else ""
    return {"wiring": "paper"} | SOURCES[f"pmixer-{generation}{wiring}"].form


def _teach_allocator(table_bytes: int) -> None:
    """Frees one untouched block, larger than the table. glibc then keeps blocks of that size for reuse.

    Otherwise it hands torch.optim's table-sized temporaries back to the system at each step, and faults them
    in again: with 23,715 items of width 50, a step on two cores takes 18.8 ms instead of 12.3 ms.
    It never keeps blocks over 32 MiB.
    """
    np.empty(min(3 * table_bytes, 30 << 20), np.uint8)


def _parameter(layer: Any, name: str) -> Tensor:
    # nn.Module's own look-up would be a third of a one-user `predict`. A parametrised layer still needs it.
    found = layer._parameters.get(name)
    return getattr(layer, name) if found is None else found


def _arranged(tensors: Sequence[Tensor]) -> Weights:
    blocks = []
    for start in range(4, len(tensors), _TENSORS_A_BLOCK):
        own = tensors[start : start + _TENSORS_A_BLOCK]
        block = BlockWeights(
            attention_norm=Affine(own[0], own[1]),
            qkv=Affine(own[2], own[3]),
            out=Affine(own[4], own[5]),
            ffn_norm=Affine(own[6], own[7]),
            up=Affine(own[8].squeeze(2), own[9]),
            down=Affine(own[10].squeeze(2), own[11]),
        )
        blocks.append(block)
    return Weights(ItemTable(tensors[0]), {"positions": tensors[1]}, None, blocks, Affine(*tensors[2:4]))
