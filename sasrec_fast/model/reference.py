"""SASRec as the paper gives it: padded, in stock PyTorch. The oracle for tests, and the speed baseline."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..spec.packed import as_padded, history_cells, position_rows
from .parameters import SASRecParameters


class ReferenceSASRec(SASRecParameters):
    """SASRec in plain padded PyTorch, with the same config and state_dict as `SASRec`."""

    def forward(self, batch: Any, columns: Mapping[str, Tensor] | None = None) -> Tensor:
        """Left-padded ids [B, n], and any of the config's columns likewise, to states [B, n, D]."""
        config = self.config
        ids = self._ids(batch)
        real = (ids != 0)[..., None]
        visible = torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool, device=ids.device).tril()
        if config.padding == "masked":
            # A pad sees itself, so that its softmax is defined.
            itself = torch.eye(ids.shape[1], dtype=torch.bool, device=ids.device)
            visible = visible & (real.mT | itself)
            if config.attention_span:
                events = real.cumsum(1)  # a masked zero takes up none of the span
                visible = visible & (events.mT > events - config.attention_span)
            visible = visible[:, None]

        cells = history_cells(ids, config)
        positions = position_rows(cells.cumsum(1) - 1, cells.sum(1, keepdim=True), config) * (ids != 0)
        x = self._embed(ids, {**(columns or {}), "positions": positions})
        for block in self.blocks:
            x = x * real if config.padding == "zeroed" else x
            x = self._feed_forward(block, self._attend(block, x, visible, positions))
        x = x * real if config.padding == "zeroed" else x
        x = x if self.final_norm is None else self.final_norm(x)
        return x * real if config.padding == "masked" else x

    def user_vectors(self, batch: Any, columns: Mapping[str, Tensor] | None = None) -> Tensor:
        """[B, D], to be multiplied by `item_vectors`."""
        ids = self._ids(batch)
        last = history_cells(ids, self.config).cumsum(1).argmax(1)
        return self._for_scoring(self(ids, columns)[torch.arange(ids.shape[0], device=ids.device), last])

    def _ids(self, batch: Any) -> Tensor:
        ids = batch if torch.compiler.is_compiling() else as_padded(batch, self.config)
        return ids.to(self.device)

    def _embed(self, ids: Tensor, columns: Mapping[str, Tensor]) -> Tensor:
        x = self.item_table.rows(ids) * self.config.embedding_scale
        for name, table in self.column_tables().items():
            rows = F.embedding(columns[name] if name in columns else torch.zeros_like(ids), table)
            # Other padding is hidden or zeroed, and so has no gradient anyway.
            constant = self.config.padding == "constant"
            x = x + (torch.where(ids[..., None] != 0, rows, rows.detach()) if constant else rows)
        return self._drop(x if self.embedding_norm is None else self.embedding_norm(x), "e")

    def _attend(self, block: Any, x: Tensor, visible: Tensor, positions: Tensor) -> Tensor:
        wiring = self.config.wiring
        normed = x if wiring == "post" else block.attention_norm(x)
        sources = (normed, x, x) if wiring == "paper" else (normed, normed, normed)
        q, k, v = (
            F.linear(source, weight, bias).unflatten(-1, (self.config.heads, -1)).transpose(1, 2)
            for source, weight, bias in zip(
                sources, block.qkv.weight.chunk(3), block.qkv.bias.chunk(3), strict=True
            )
        )
        if self.config.positions == "rotary":
            q, k = rotated(q, positions[:, None]), rotated(k, positions[:, None])
        rate = self.config.dropout_at("p") * self.training
        y = F.scaled_dot_product_attention(q, k, v, visible, rate).transpose(1, 2).flatten(2)
        y = self._drop(y if block.out is None else block.out(y), "a")
        return self._join(block.attention_norm, x, normed, y)

    def _feed_forward(self, block: Any, x: Tensor) -> Tensor:
        normed = x if self.config.wiring == "post" else block.ffn_norm(x)
        activation = F.relu if self.config.activation == "relu" else F.gelu
        y = self._drop(block.down(self._drop(activation(block.up(normed)), "h")), "f")
        return self._join(block.ffn_norm, x, normed, y)

    def _join(self, norm: Any, x: Tensor, normed: Tensor, y: Tensor) -> Tensor:
        if self.config.residuals:
            y = y + (normed if self.config.wiring == "paper" else x)
        return norm(y) if self.config.wiring == "post" else y

    def _drop(self, x: Tensor, site: str) -> Tensor:
        return F.dropout(x, self.config.dropout_at(site), self.training)


def rotated(x: Tensor, positions: Tensor) -> Tensor:
    """RoFormer's rotation of [..., size] by positions [...]. A last feature with no partner stays."""
    size = x.shape[-1]
    feature = torch.arange(size, device=x.device)
    pair = (feature - feature % 2).to(torch.promote_types(x.dtype, torch.float32))
    angles = positions[..., None] * 10_000 ** (-pair / size) * (feature < size - size % 2)
    sign = feature % 2 * 2 - 1
    partners = x[..., (feature - sign).clamp(max=size - 1)] * sign
    return (x * angles.cos() + partners * angles.sin()).to(x.dtype)
