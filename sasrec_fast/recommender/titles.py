"""Titles to show beside a model's ids."""

import warnings
from collections.abc import Mapping
from typing import Any

from ..data import Ids, read_items
from ..data.ids import id_text


def read_titles(items: Any, encoding: str | None) -> dict[str, str]:
    if isinstance(items, Mapping):
        return {id_text(item): str(title) for item, title in items.items()}
    return read_items(items, encoding=encoding).titles


def check_titles(titles: Mapping[str, str], catalogue: Ids) -> None:
    if titles and not catalogue.rows(titles).any():
        warnings.warn(
            f"no title belongs to an item of the model: their ids look like {next(iter(titles))!r}, and the "
            f"model's like {catalogue.texts([1])[0]!r}. Call the column of ids item_id",
            stacklevel=3,
        )
