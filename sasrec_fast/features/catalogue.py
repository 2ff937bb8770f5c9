"""A short vector for each described item, and what makes the same for items that come later."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..data import Ids
from .encoders import Descriptions, Encoder

_SIZE, _SIZE_IF_LARGE, _LARGE_FROM = 384, 128, 100_000
_MOST_FITTED = 30_000  # items


@dataclass(frozen=True, eq=False)
class Features:
    items: Ids
    vectors: Tensor  # [items + 1, K] float16; zeros where nothing is known
    encoder: Encoder

    @classmethod
    def fitted(cls, items: Ids, descriptions: Descriptions, catalogue: Ids) -> "Features | None":
        """Only the catalogue's items shape the encoder. None if their descriptions have nothing in common."""
        inside = np.flatnonzero(catalogue.rows(items))
        if len(inside) < 2:
            return None
        sample = inside[:: -(-len(inside) // _MOST_FITTED)]
        chosen = (
            descriptions[sample]
            if isinstance(descriptions, np.ndarray)
            else [descriptions[i] for i in sample]
        )
        encoder = Encoder.fitted(chosen, _SIZE if len(catalogue) < _LARGE_FROM else _SIZE_IF_LARGE)
        nothing = cls(Ids(), torch.zeros(1, encoder.size, dtype=torch.float16), encoder)
        return nothing.updated(items, descriptions) if encoder.size else None

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor], items: Ids) -> "Features":
        """Raises ValueError for tensors that do not fit each other or the catalogue."""
        terms, scales, directions, centre = (state[name].clone() for name in Encoder._fields)
        inputs, size = directions.shape
        shapes = state["vectors"].shape, scales.shape, centre.shape
        if shapes != ((len(items) + 1, size), (inputs,), (size,)) or terms.shape not in ((0,), (inputs,)):
            raise ValueError("its features are of another catalogue")
        encoder = Encoder(terms.int(), scales.float(), directions.half(), centre.float())
        return cls(items, state["vectors"].to(torch.float16, copy=True), encoder)

    def state(self, catalogue: Ids) -> dict[str, Tensor]:
        return self.encoder._asdict() | {"vectors": self.of(catalogue)}

    @property
    def from_words(self) -> bool:
        return bool(len(self.encoder.terms))

    def of(self, catalogue: Ids) -> Tensor:
        """[catalogue + 1, K]"""
        return self.vectors[torch.from_numpy(np.r_[0, self.items.rows(catalogue)])]

    def updated(self, items: Ids, descriptions: Descriptions) -> "Features":
        grown = self.items.grown(items)
        vectors = torch.cat(
            [self.vectors, self.vectors.new_zeros(len(grown) - len(self.items), self.encoder.size)]
        )
        if len(items):
            vectors[torch.from_numpy(grown.rows(items)).long()] = self.encoder(descriptions)
        return Features(grown, vectors, self.encoder)
