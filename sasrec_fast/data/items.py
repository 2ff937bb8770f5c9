"""What an items file says: titles, categories, and whether each item may be recommended."""

import os
from dataclasses import dataclass, field
from typing import Any

from . import downloads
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


def read_items(source: Any, *, encoding: str | None = None) -> ItemInfo:
    """Reads a file or table, in any format that a log may have, with a column of item ids."""
    from .reading.catalogue import read_catalogue

    if download := downloads.by_name(source):
        source, encoding = downloads.fetch(download) / download.items, "latin-1"  # as GroupLens wrote them
    if isinstance(source, str | os.PathLike):
        source = local_path(source)
    return ItemInfo(*read_catalogue(source, encoding))
