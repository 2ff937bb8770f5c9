"""The parameters of a SASRec. Both models inherit them, so their state_dicts are the same."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.items import ItemTable
from ..ops.weights import BlockWeights
from ..spec.config import SASRecConfig
from .stock_layers import StockLayers


class Block(nn.Module):
    def __init__(self, config: SASRecConfig) -> None:
        super().__init__()
        layers = BlockWeights.made(config, lambda: nn.LayerNorm(config.dim, eps=config.eps), nn.Linear)
        for name, layer in layers._asdict().items():
            setattr(self, name, layer)


class SASRecParameters(nn.Module):
    sinusoids: Tensor | None

    def __init__(self, config: SASRecConfig) -> None:
        super().__init__()
        self.config = config
        positions = config.max_len + config.first_position
        self.items = _table(config.items + 1, config.dim, padded=True)
        self.positions = None
        if config.positions == "learned":
            self.positions = _table(positions, config.dim, padded=config.padding == "constant")
        fixed = _sinusoids(positions, config.dim) if config.positions == "sinusoidal" else None
        self.register_buffer("sinusoids", fixed, persistent=False)
        self.embedding_norm = nn.LayerNorm(config.dim, eps=config.eps) if config.embedding_norm else None
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.blocks))
        self.final_norm = nn.LayerNorm(config.dim, eps=config.last_eps) if config.final_norm else None
        self.output = None if config.tied_output else _table(config.items + 1, config.dim, padded=True)
        self.columns = nn.ModuleList(_table(rows, config.dim, padded=False) for _, rows in config.columns)
        self.stock_layers = StockLayers(self, free=("padding_idx",))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Xavier's initialisation, as in the paper, with q, k and v each taken as its own matrix."""
        for name, module in self.named_modules():
            if isinstance(module, nn.LayerNorm):
                module.reset_parameters()
            elif isinstance(module, nn.Linear):
                for matrix in module.weight.chunk(3 if name.endswith("qkv") else 1):
                    nn.init.xavier_uniform_(matrix)
                module.bias.zero_()
            elif isinstance(module, nn.Embedding):
                nn.init.xavier_uniform_(module.weight)
                if module.padding_idx is not None:
                    module.weight[module.padding_idx] = 0

    @property
    def item_table(self) -> ItemTable:
        return ItemTable(self.items.weight, None if self.output is None else self.output.weight)

    @property
    def device(self) -> torch.device:
        return self.items.weight.device

    def column_tables(self) -> dict[str, Tensor]:
        """The small tables, by the column that indexes each."""
        positions = self.sinusoids if self.positions is None else self.positions.weight
        tables: Any = zip(self.config.columns, self.columns, strict=True)
        own = {name: table.weight for (name, _), table in tables}
        return own if positions is None else {"positions": positions, **own}

    def item_vectors(self) -> Tensor:
        """[V + 1, D]. An item's score is the dot product of its row with a user's vector."""
        return self._for_scoring(self.item_table.scored)

    def _for_scoring(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors, dim=-1) if self.config.scores == "cosine" else vectors


def _table(rows: int, dim: int, padded: bool) -> nn.Embedding:
    # Given a weight, nn.Embedding skips its own initialisation, which takes a second for a million rows.
    return nn.Embedding(rows, dim, padding_idx=0 if padded else None, _weight=torch.empty(rows, dim))


def _sinusoids(rows: int, dim: int) -> Tensor:
    feature = torch.arange(dim)
    angles = torch.arange(rows, dtype=torch.float64)[:, None] / 10_000 ** (feature // 2 * 2 / dim)
    return torch.where(feature % 2 == 0, angles.sin(), angles.cos()).to(torch.get_default_dtype())
