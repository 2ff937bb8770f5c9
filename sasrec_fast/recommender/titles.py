"""An items file, for a model's ids."""

import warnings
from collections.abc import Mapping
from typing import Any

from ..data import Ids, ItemInfo, read_items
from ..data.ids import id_text


def read_item_info(items: Any, encoding: str | None) -> ItemInfo:
    """From a file, a table, or a dict of titles."""
    if isinstance(items, ItemInfo):
        return items
    if isinstance(items, Mapping):
        return ItemInfo({id_text(item): str(title) for item, title in items.items()})
    return read_items(items, encoding=encoding)


def mismatch(info: ItemInfo, catalogue: Ids) -> str | None:
    """Says so if the file is about other items altogether."""
    if not (ids := info.ids) or catalogue.rows(ids).any():
        return None
    return (
        f"no {'title' if info.titles else 'row'} belongs to an item of the model: their ids look like "
        f"{ids[0]!r}, and the model's like {catalogue.texts([1])[0]!r}. Call the column of ids item_id"
    )


def check_item_info(info: ItemInfo, catalogue: Ids) -> None:
    if message := mismatch(info, catalogue):
        warnings.warn(message, stacklevel=3)
