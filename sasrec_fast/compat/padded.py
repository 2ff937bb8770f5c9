"""The original's own way: a padded batch through each layer in turn. For models whose layers were changed."""

from typing import Any

import torch
from torch import Tensor, nn


class PointWiseFeedForward(nn.Module):
    def __init__(self, dim: int, dropout: float, residual: bool) -> None:
        super().__init__()
        self.conv1, self.dropout1, self.relu = nn.Conv1d(dim, dim, 1), nn.Dropout(dropout), nn.ReLU()
        self.conv2, self.dropout2 = nn.Conv1d(dim, dim, 1), nn.Dropout(dropout)
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        y = self.dropout2(self.conv2(self.relu(self.dropout1(self.conv1(x.mT))))).mT
        return x + y if self.residual else y


def through_layers(model: Any, ids: Tensor) -> Tensor:
    """Ids [B, n] to states [B, n, D]. Each layer sees the shape that it does in the original."""
    real, columns = ids != 0, torch.arange(ids.shape[1], device=ids.device)
    zeroed, later = model.generation == 2020, columns > columns[:, None]
    x = model.item_emb(ids)
    x = x * x.shape[2] ** 0.5 + model.pos_emb(columns.expand_as(ids) if zeroed else (columns + 1) * real)
    x, kept = model.emb_dropout(x), real[..., None] if zeroed else 1
    for block, attend in enumerate(model.attention_layers):
        first, second = model.attention_layernorms[block], model.forward_layernorms[block]
        feed, x = model.forward_layers[block], (x * kept).transpose(0, 1)
        if model.generation < 2025:
            normed = first(x)
            x = feed(second((normed + attend(normed, x, x, attn_mask=later)[0]).transpose(0, 1)))
        elif model.norm_first:
            normed = first(x)
            x = (x + attend(normed, normed, normed, attn_mask=later)[0]).transpose(0, 1)
            x = x + feed(second(x))
        else:
            x = first(x + attend(x, x, x, attn_mask=later)[0]).transpose(0, 1)
            x = second(x + feed(x))
    return model.last_layernorm(x * kept)
