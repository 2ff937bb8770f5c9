"""Which items a list may hold: those that are available, and that the caller's filters leave."""

import difflib
from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from .lookups import Items, as_list, known_rows
from .model import Model

_KEPT_MASK_BYTES = 32 << 20


class Choice(NamedTuple):
    """Requests that differ only in `denied` have the same `allowed` object, and so can share a batch."""

    allowed: Tensor | None  # bool [items + 1] on the model's device, or None where all are
    denied: list[int]
    unknown: list[str]  # in the allow and deny lists

    def among(self, rows: np.ndarray) -> np.ndarray:
        rows = rows[~np.isin(rows, self.denied)]
        return rows if self.allowed is None else rows[self.allowed.cpu().numpy()[rows]]


class Rules:
    """Safe to use from several threads."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._masks: dict[frozenset[str], Tensor | None] = {}

    def choice(self, allow: Items | None, deny: Items | None, categories: Items | None, warn: bool) -> Choice:
        """An item has to be in any one of the categories."""
        if allow is None and deny is None and categories is None:
            return Choice(self._available, [], [])
        names = () if categories is None else as_list(categories, "categories", "names")
        allowed, denied = self._mask(frozenset(map(str, names))), []
        unknown: list[str] = []
        if allow is not None:
            rows, unknown = known_rows(self.model.items, allow, "allow list", warn)
            listed = self._marked(rows)
            allowed = listed if allowed is None else listed & allowed
        if deny is not None:
            rows, strangers = known_rows(self.model.items, deny, "deny list", warn)
            denied, unknown = rows.tolist(), unknown + strangers
        return Choice(allowed, denied, unknown)

    def only_mask(self, choice: Choice) -> Tensor | None:
        """For many lists with the same denied items."""
        if not choice.denied:
            return choice.allowed
        rest = ~self._marked(np.array(choice.denied))
        return rest if choice.allowed is None else rest & choice.allowed

    @cached_property
    def members(self) -> dict[str, np.ndarray]:
        """Each category's rows."""
        categories, found = self.model.categories, defaultdict(list)
        for row, names in zip(self.model.items.rows(categories).tolist(), categories.values(), strict=True):
            for name in names:
                found[name].append(row)
        return {name: np.array(found[name], np.int32) for name in sorted(found)}

    @cached_property
    def _available(self) -> Tensor | None:
        gone = [item for item, available in self.model.available.items() if not available]
        return ~self._marked(self.model.items.rows(gone)) if gone else None

    def _mask(self, categories: frozenset[str]) -> Tensor | None:
        if not categories:
            return self._available
        if (mask := self._masks.get(categories)) is None:
            mask = self._marked(np.concatenate([self._rows_in(name) for name in sorted(categories)]))
            mask = mask if self._available is None else mask & self._available
            if len(self._masks) * (len(mask) + 100 * len(categories) + 1000) > _KEPT_MASK_BYTES:
                self._masks = {}
            self._masks[categories] = mask
        return mask

    def _rows_in(self, category: str) -> np.ndarray:
        if not self.members:
            raise InputError("no item has a category: give an items file with a column called category")
        if category not in self.members:
            nearest = difflib.get_close_matches(category[:100], self.members, n=1)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else f"One is {next(iter(self.members))!r}"
            raise InputError(f"no item has the category {category[:100]!r}. {hint}")
        return self.members[category]

    def _marked(self, rows: np.ndarray) -> Tensor:
        mask = np.zeros(len(self.model.items) + 1, bool)
        mask[rows] = True
        return torch.from_numpy(mask).to(self.model.learner.device)
