"""From what describes an item, its terms or a vector, to its main directions among the catalogue's."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data import Histories
from ..errors import InputError, require
from .words import terms_of

_MOST_TERMS = 20_000
_BLOCK_ITEMS = 1 << 14

Descriptions = Sequence[str] | np.ndarray  # texts, or vectors [N, F]


class Encoder(NamedTuple):
    terms: Tensor  # [F] int32, sorted. Empty for an encoder of vectors
    scales: Tensor  # [F]: each term's rarity, or each number's inverse spread
    directions: Tensor  # [F, K] float16
    centre: Tensor  # [K]

    @classmethod
    def fitted(cls, descriptions: Descriptions, size: int) -> "Encoder":
        """With at most `size` directions."""
        if isinstance(descriptions, np.ndarray):
            rows = torch.from_numpy(descriptions)
            spread = rows.std(0, correction=0)
            scales = torch.where(spread > 1e-6 * rows.abs().amax(0), 1 / spread, 0)
            directions = _directions_of(centred := (rows - rows.mean(0)) * scales, centred.T, size)
            centre = rows.mean(0) * scales @ directions.float()
            return cls(torch.zeros(0, dtype=torch.int32), scales, directions, centre)
        found = terms_of(descriptions)
        terms, counts = np.unique(found.items, return_counts=True)
        kept = np.sort(np.argsort(-counts, kind="stable")[: min(_MOST_TERMS, int((counts > 1).sum()))])
        scales = torch.from_numpy(np.log((len(found) + 1) / counts[kept])).float()
        rows = _weighted(found, torch.from_numpy(terms[kept]), scales)
        with warnings.catch_warnings(action="ignore"):  # that this layout is in beta
            directions = _directions_of(rows.to_sparse_csr(), rows.T.to_sparse_csr(), size)
        return cls(torch.from_numpy(terms[kept]), scales, directions, (rows @ directions.float()).mean(0))

    @property
    def size(self) -> int:
        return self.directions.shape[1]

    def __call__(self, descriptions: Descriptions) -> Tensor:
        """[N, K] float16, of length 1. A text with no known term gets zeros."""
        directions, parts = self.directions.float(), [self.directions[:0]]
        for start in range(0, len(descriptions), _BLOCK_ITEMS):
            block = descriptions[start : start + _BLOCK_ITEMS]
            if not isinstance(block, np.ndarray):
                placed = _weighted(terms_of(block), self.terms, self.scales) @ directions
            elif block.shape[1] == len(directions):
                placed = torch.from_numpy(block) * self.scales @ directions
            else:
                raise InputError(
                    f"the item vectors have {block.shape[1]} numbers each, and the model's {len(directions)}"
                )
            parts.append((F.normalize(placed - self.centre) * placed.any(1, keepdim=True)).half())
        return torch.cat(parts)


def sentence_vectors(texts: Sequence[str], model: str, device: str) -> np.ndarray:
    library = require("sentence_transformers", "text")
    try:
        encoder = library.SentenceTransformer(model, device=device, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the text model {model!r}: {str(error).splitlines()[0]}") from error
    return np.asarray(encoder.encode(list(texts), show_progress_bar=False), np.float32)


def _weighted(found: Histories, terms: Tensor, scales: Tensor) -> Tensor:
    """Sparse [N, F], with rows of length 1."""
    known = found.where(np.isin(found.items, terms.numpy()))
    rows, columns = (
        torch.from_numpy(known.owners()).long(),
        torch.searchsorted(terms, torch.tensor(known.items)),
    )
    values = scales[columns]
    values = values / torch.zeros(len(found)).index_add_(0, rows, values.square()).sqrt()[rows]
    cells, shape = torch.stack([rows, columns]), (len(found), len(terms))
    return torch.sparse_coo_tensor(cells, values, shape, is_coalesced=True, check_invariants=True)


def _directions_of(rows: Tensor, transposed: Tensor, size: int) -> Tensor:
    """The first right singular vectors, by two rounds of subspace iteration (Halko et al., 2011)."""
    basis = torch.randn(len(rows), min(size, *rows.shape), generator=torch.Generator().manual_seed(0))
    for _ in range(2):
        basis = torch.linalg.qr(rows @ (transposed @ basis)).Q
    spanning = transposed @ basis
    squares, turn = (part.flip(-1) for part in torch.linalg.eigh(spanning.T @ spanning))
    real = squares > 1e-5 * squares[:1].sum()
    return (spanning @ (turn[:, real] / squares[real].sqrt())).half()
