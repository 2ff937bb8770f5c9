"""From what the user says about items, in their own ids, to the features that a model learns from."""

import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..data import Ids, ItemInfo, Log
from ..data.items import ItemVectors, read_item_vectors
from ..errors import InputError
from ..features.catalogue import Features
from ..features.encoders import Descriptions, sentence_vectors
from ..model.learner import Processes
from ..spec.settings import SASREC_MODELS, Settings
from ..training.models import stock_modes
from .model import Model
from .titles import read_item_info


@dataclass(frozen=True, eq=False)
class Described:
    info: ItemInfo = field(default_factory=ItemInfo)
    vectors: ItemVectors | None = None

    @classmethod
    def read(cls, items: Any, item_vectors: Any, encoding: str | None) -> "Described":
        info = ItemInfo() if items is None else read_item_info(items, encoding)
        return cls(
            info, None if item_vectors is None else read_item_vectors(item_vectors, info.ids, encoding)
        )

    def with_own(self, log: Log) -> "Described":
        """With the texts in the log's own columns. An item that a filter dropped stays out."""
        titles, categories = (
            log.items.keyed(log.descriptions.get(role, {})) for role in ("title", "category")
        )
        lists = {
            item: tuple(filter(None, map(str.strip, text.split("|")))) for item, text in categories.items()
        }
        return Described(ItemInfo(titles, lists, self.info.available))

    def features(self, settings: Settings, catalogue: Ids, old: Model | None) -> Features | None:
        """A model that has features keeps their kind and their encoder, which its rows were fitted to."""
        if settings.features == "none" or settings.model not in SASREC_MODELS:
            if self.vectors or settings.text_model:
                raise InputError("item vectors and text models need a SASRec, with --features auto")
            return None
        before, texts = old and old.features, self._texts(old)
        if self.vectors and (settings.text_model or (before and before.from_words)):
            raise InputError("this model learns from items' text, so it cannot take item vectors too")
        if settings.text_model and not (texts or before):
            raise InputError("--text-model needs titles or categories to read: give --items")
        if before and not (self.vectors or (texts and (before.from_words or settings.text_model))):
            return before
        items, descriptions = self.vectors or _from_text(texts, settings)
        if self.vectors and not before and not catalogue.rows(items).any():
            raise InputError(
                f"no vector belongs to an item of the log: their ids look like {items.texts([1])[0]!r}, and "
                f"the log's like {catalogue.texts([1])[0]!r}"
            )
        with stock_modes():
            return (
                before.updated(items, descriptions)
                if before
                else Features.fitted(items, descriptions, catalogue)
            )

    def checksum(self) -> int:
        """0 if nothing is described."""
        total = zlib.crc32("".join(map("".join, sorted(self.info.texts().items()))).encode(errors="replace"))
        return zlib.crc32(np.ascontiguousarray(self.vectors.vectors).data, total) if self.vectors else total

    def _texts(self, old: Model | None) -> dict[str, str]:
        """With what the old model says of these items, and of all its own if it has no features yet."""
        if old is None:
            return self.info.texts()
        given = ItemInfo(*(_spelt_as(old.items, part) for part in (self.info.titles, self.info.categories)))
        texts = ItemInfo(old.titles | given.titles, old.categories | given.categories).texts()
        return {item: texts[item] for item in given.ids} if old.features else texts


def _spelt_as(catalogue: Ids, values: dict[str, Any]) -> dict[str, Any]:
    new = (item for item, row in zip(values, catalogue.rows(values), strict=True) if not row)
    return catalogue.keyed(values) | {item: values[item] for item in new}


def _from_text(texts: dict[str, str], settings: Settings) -> tuple[Ids, Descriptions]:
    # Sorted, so that the order of a file's rows changes no model.
    items = sorted(texts, key=lambda item: (len(item), item))
    words = [texts[item] for item in items]
    return Ids(items), sentence_vectors(
        words, settings.text_model, settings.device
    ) if settings.text_model else words


def agreed(vectors: torch.Tensor, team: Processes | None) -> torch.Tensor:
    """The first rank's. Another machine may find other directions of equal merit, and so other weights."""
    if team is None:
        return vectors
    own = vectors.float().numpy().ravel()
    return torch.from_numpy(team.join(own[: 0 if team.rank else None])).view(len(vectors), -1).half()
