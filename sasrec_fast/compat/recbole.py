"""RecBole's SASRec on our kernels. Its data, losses, trainer and checkpoints stay RecBole's."""

from typing import Any
from unittest.mock import patch

import torch
from recbole.model.sequential_recommender import sasrec
from torch import Tensor

from ..model.stock_layers import StockLayers
from ..ops.choice import choose
from ..ops.definition.counters import fresh_key
from ..spec.config import ACTIVATIONS, SASRecConfig
from ..spec.packed import Ragged, as_ids
from .hosted import warn_of_own_layers, weights_in
from .sources import SOURCES

_SOURCE = SOURCES["recbole"]


class SASRec(sasrec.SASRec):
    """Has RecBole's name, by which RecBole finds the default settings."""

    def __init__(self, config: Any, dataset: Any) -> None:
        super().__init__(config, dataset)
        self._stock, self._form = StockLayers(self), None
        if self.hidden_act not in ACTIVATIONS:
            warn_of_own_layers("RecBole", f"the activation {self.hidden_act}")
        elif self.attn_dropout_prob != self.hidden_dropout_prob:
            warn_of_own_layers("RecBole", "a separate attn_dropout_prob")
        elif self.n_layers:
            form = _SOURCE.form | {"activation": self.hidden_act, "eps": self.layer_norm_eps}
            sizes = self.hidden_size, self.n_heads, self.n_layers - 1, self.max_seq_length
            self._form = SASRecConfig(
                self.n_items - 1, *sizes, self.hidden_dropout_prob, ffn_dim=self.inner_size, **form
            )

    def forward(self, item_seq: Tensor, item_seq_len: Tensor) -> Tensor:
        """Each right-padded history's last state."""
        form, (rows, width) = self._form, item_seq.shape
        real = torch.arange(width, device=item_seq.device) < item_seq_len[:, None]
        plain = rows and torch.equal(item_seq != 0, real) and bool(real[:, 0].all())
        if form is None or not plain or width > form.max_len or self._stock.changed(self):
            return super().forward(item_seq, item_seq_len)
        table, starts = self.item_embedding.weight, torch.arange(rows, device=item_seq.device) * width
        backend, ids = choose("auto", table, form), as_ids(item_seq, len(table) - 1).int().flatten()
        packed = backend.pack(Ragged(ids, starts, starts + real.sum(1)), form)
        weights = weights_in(self, _SOURCE.keys, form.blocks, table, self.position_embedding.weight)
        key = fresh_key(table.device) if self.training and form.dropout else None
        states = backend.hidden(weights, form, packed, key)
        last = states.index_select(0, packed.offsets[1:] - 1)
        return self._last_block(last, packed.pad(states), real[:, : packed.longest])

    def _last_block(self, last: Tensor, states: Tensor, real: Tensor) -> Tensor:
        """For the last position alone, whose query and result are projected in place of keys and values."""
        block = self.trm_encoder.layer[-1]
        layer, heads = block.multi_head_attention, (self.n_heads, -1)
        query = layer.query(last).unflatten(1, heads) / layer.sqrt_attention_head_size
        logits = torch.einsum("bhe,hed->bhd", query, layer.key.weight.unflatten(0, heads)) @ states.mT
        logits = logits + (query * layer.key.bias.view(heads)).sum(2, keepdim=True)
        attention = layer.attn_dropout(logits.masked_fill(~real[:, None], -torch.inf).softmax(2))
        mixed = torch.einsum("bhd,hed->bhe", attention @ states, layer.value.weight.unflatten(0, heads))
        mixed = mixed + attention.sum(2, keepdim=True) * layer.value.bias.view(heads)
        return block.feed_forward(layer.LayerNorm(layer.out_dropout(layer.dense(mixed.flatten(1))) + last))


def run_recbole(*arguments: Any, **keywords: Any) -> Any:
    """RecBole's function of this name, in which the model "SASRec" is the class above."""
    from recbole.quick_start import quick_start

    def get_model(name: str, theirs: Any = quick_start.get_model) -> Any:
        return SASRec if name == "SASRec" else theirs(name)

    with patch.object(quick_start, "get_model", get_model):  # it takes a model only by its name
        return quick_start.run_recbole(*arguments, **keywords)
