"""What an items file says: titles, categories, and whether each item may be recommended."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError
from . import downloads
from .ids import Ids
from .read import local_path


@dataclass(frozen=True)
class ItemInfo:
    """By item id. An item with an empty cell is left out of that dict."""

    titles: dict[str, str] = field(default_factory=dict)
    categories: dict[str, tuple[str, ...]] = field(default_factory=dict)
    available: dict[str, bool] = field(default_factory=dict)

    @property
    def ids(self) -> list[str]:
        return list({**self.titles, **self.categories, **self.available})

    def texts(self) -> dict[str, str]:
        """Each item's title and categories as one text."""
        described = self.titles | self.categories
        return {
            item: " ".join([self.titles.get(item, ""), *self.categories.get(item, ())]) for item in described
        }


class ItemVectors(NamedTuple):
    items: Ids
    vectors: np.ndarray  # [items, F] float32


def read_items(source: Any, *, encoding: str | None = None) -> ItemInfo:
    """Reads a file or table, in any format that a log may have, with a column of item ids."""
    from .reading.catalogue import read_catalogue

    if download := downloads.by_name(source):
        if not download.items:
            raise InputError(f"{source} comes with no titles: its items are only numbers")
        source, encoding = downloads.fetch(source) / download.items, "latin-1"  # as GroupLens wrote them
    if isinstance(source, str | os.PathLike):
        source = local_path(source)
    return ItemInfo(*read_catalogue(source, encoding))


def read_item_vectors(source: Any, listed: Sequence[str] = (), encoding: str | None = None) -> ItemVectors:
    """Reads a file, a table or a dict. `listed` are the ids of a bare matrix's rows."""
    from .reading.vectors import read_arrays, read_table

    source = local_path(source) if isinstance(source, str | os.PathLike) else source
    vectors: Any
    if isinstance(source, Mapping):
        ids, vectors = list(source), list(source.values())
    elif isinstance(source, np.ndarray):
        ids, vectors = list(listed), source
    elif isinstance(source, Path) and source.suffix.lower() in (".npy", ".npz"):
        ids, vectors = read_arrays(source, listed)
    else:
        ids, vectors = read_table(source, encoding)
    try:
        vectors = np.array(vectors, np.float32)
    except (ValueError, TypeError) as error:
        raise InputError("the item vectors must be lists of numbers, all of one length") from error
    if vectors.ndim != 2 or len(vectors) != len(ids) or not vectors.size:
        raise InputError(
            f"the item vectors have shape {vectors.shape}, but there are {len(ids):,} ids. A bare matrix "
            "needs a row for each item of the items file, in its order"
        )
    if not (finite := np.isfinite(vectors).all(1)).all():
        raise InputError(
            f"the vector of the item {ids[finite.argmin()]!r} holds something that is not a number"
        )
    return ItemVectors(Ids(ids), vectors)
