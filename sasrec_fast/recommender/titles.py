"""An items file, for a model's ids."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..data import Ids, ItemInfo, read_items
from ..data.ids import id_text
from .model import Model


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


def matching(model: Model, text: str) -> Iterator[str]:
    """The item with this id, then those that have each of the words in their title or id, by popularity."""
    words, own = text.casefold().split(), model.items.rows([text])
    yield from model.items.texts(own[own > 0])
    order = np.argsort(-model.counts[1:], kind="stable") + 1
    order = order[order != own[0]]
    for start in range(0, len(order), 4096):
        for item in model.items.texts(order[start : start + 4096]):
            searched = f"{item} {model.titles.get(item, '')}".casefold()
            if all(word in searched for word in words):
                yield item
