"""RecTools' SASRecModel on our kernels. Its data, item features, trainer and ranking stay RecTools'."""

from typing import Any

import torch
import torch.nn.functional as F
from rectools.models.nn.transformers import sasrec
from rectools.models.nn.transformers.lightning import TransformerLightningModule
from rectools.models.nn.transformers.net_blocks import LearnableInversePositionalEncoding
from rectools.models.nn.transformers.similarity import DistanceSimilarityModule
from rectools.models.nn.transformers.torch_backbone import TransformerTorchBackbone
from rectools.models.rank import Distance
from torch import Tensor

from ..model.stock_layers import StockLayers
from ..ops.choice import choose
from ..ops.definition.counters import fresh_key
from ..spec.config import Objective, SASRecConfig
from ..spec.packed import Batch, Packed, as_ids, pack_padded, unpack_padded
from .hosted import warn_of_own_layers, weights_in
from .sources import SOURCES


class FusedBackbone(TransformerTorchBackbone):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        layers, encoding = self.transformer_layers, self.pos_encoding_layer
        self._stock, self._form = StockLayers(self), None
        kinds = sasrec.SASRecTransformerLayers, LearnableInversePositionalEncoding
        if (type(layers), type(encoding)) != kinds or not self.use_causal_attn or encoding.pos_emb is None:
            warn_of_own_layers("RecTools", "any but SASRec's causal layers with learned positions")
            return
        form = SOURCES["rectools-masked" if self.use_key_padding_mask else "rectools"].form
        form = form | {"scale_embedding": encoding.use_scale_factor}
        length, dim = encoding.pos_emb.weight.shape
        sizes = dim, self.n_heads, layers.n_blocks, length, self.emb_dropout.p
        self._form = SASRecConfig(self.item_model.n_items - 1, *sizes, **form)

    def encode_sessions(self, batch: dict[str, Tensor], item_embs: Tensor) -> Tensor:
        sessions = batch["x"]
        if self._form is None or not self.can_fuse(sessions):
            return super().encode_sessions(batch, item_embs)
        states, _, cells = self.packed_states(sessions, item_embs)
        padded = unpack_padded(states, cells, sessions.shape, self._form)
        return torch.where(sessions[..., None] != 0, padded, self.transformer_layers.last_layernorm.bias)

    def can_fuse(self, sessions: Tensor) -> bool:
        if self._form is None or sessions.shape[1] > self._form.max_len or self._stock.changed(self):
            return False
        real = sessions != 0
        return bool((real[:, 1:] >= real[:, :-1]).all())  # pads only on the left

    def packed_states(self, sessions: Tensor, table: Tensor) -> tuple[Tensor, Packed, Tensor]:
        """States [T, D], their batch, and each one's cell in the flattened sessions."""
        form = self._form
        assert form is not None
        packed, cells = pack_padded(as_ids(sessions, len(table) - 1), form)
        positions = self.pos_encoding_layer.pos_emb.weight
        weights = weights_in(self, SOURCES["rectools"].keys, form.blocks, table, positions)
        key = fresh_key(table.device) if self.training and form.dropout else None
        return choose("auto", table, form).hidden(weights, form, packed, key), packed, cells


class FusedLightningModule(TransformerLightningModule):
    """Scores real positions alone, and never stores a softmax's logits."""

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        model = self.torch_model
        stock = type(model) is FusedBackbone and type(model.similarity_module) is DistanceSimilarityModule
        if not stock or self.loss_calculator is None or not model.can_fuse(batch["x"]):
            return super().training_step(batch, batch_idx)
        table = model.item_model.get_all_embeddings()
        states, packed, cells = model.packed_states(batch["x"], table)
        if model.similarity_module.distance == Distance.COSINE:
            states, table = map(model.similarity_module._get_embeddings_norm, (states, table))
        states, backend = states / self.logits_t, choose("auto", table)
        targets, weights = (batch[name].flatten()[cells, None] for name in ("y", "yw"))
        targets, real = as_ids(targets, len(table) - 1), targets != 0
        if self._requires_negatives:
            ids = torch.cat([targets, as_ids(batch["negatives"].flatten(0, 1)[cells], len(table) - 1)], 1)
            logits = backend.sampled_scores(states, table, ids.int())
            loss = self.loss_calculator(logits[None], targets.T, weights.T)
        elif (weights[real] == 1).all():
            # RecTools' softmax takes in the padding's row, and ours leaves row 0 out, so rows move up one.
            moved = Batch(packed, ((targets + 1) * real).flatten().int(), None, int(real.sum()))
            loss = backend.scoring_loss(
                states, F.pad(table, (0, 0, 1, 0)), moved, Objective("softmax"), False
            )
        else:
            loss = self.loss_calculator((states @ table.T)[:, None], targets, weights)
        self.log(self.train_loss_name, loss, on_step=False, on_epoch=True, prog_bar=self.verbose > 0)
        return loss


class SASRecModel(sasrec.SASRecModel):
    """Takes RecTools' arguments. A backbone or a Lightning module of the user's own stays in place."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        ours = {TransformerTorchBackbone: FusedBackbone, TransformerLightningModule: FusedLightningModule}
        for name in ("backbone_type", "lightning_module_type"):
            setattr(self, name, ours.get(kind := getattr(self, name), kind))
