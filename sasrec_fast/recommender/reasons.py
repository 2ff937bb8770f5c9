"""Why an item has its score."""

from dataclasses import dataclass

import numpy as np

from ..ops.definition.signals import RECENT_DECAYS, RECENT_EVENTS
from ..signals.counts import Counts
from ..signals.popularity import EVENTS
from ..signals.transitions import COSINE
from .details import Columns
from .search import Search

_BEST_SELLERS = 0.05  # the share of the catalogue that is called popular
_RISING = 1.5  # times an item's usual share of events


@dataclass(frozen=True)
class Explanation:
    """`score` is the sum of `parts`: `network`, and any `popularity`, `own_history` and `transitions`."""

    item: str
    score: float
    parts: dict[str, float]
    reasons: list[str]  # in words, for the parts that raise the score, the largest first


def explain(
    search: Search, history: list[int], rows: list[int], user: int, columns: Columns
) -> list[Explanation]:
    model, signals = search.model, search.learner.signals
    parts = search.parts(history, rows, user, columns)

    def name(row: int) -> str:
        return model.titles.get(item := model.items.texts([row])[0], item)

    found = []
    for index, (row, item) in enumerate(zip(rows, model.items.texts(rows), strict=True)):
        own = {part: values[index] for part, values in parts.items()}
        words = {"network": "fits this history"} if history else {"popularity": "popular"}
        if signals and history:
            if times := history.count(row):
                words["own_history"] = "had once before" if times == 1 else f"had {times} times before"
            if leader := _leader(signals.counts, history, row):
                words["transitions"] = f"often {leader[1]} {name(leader[0])}"
            if standing := _standing(signals.counts, row):
                words["popularity"] = standing
        reasons = [words[part] for part in sorted(words, key=lambda part: -own[part]) if own[part] > 0]
        found.append(Explanation(item, sum(own.values()), own, reasons))
    return found


def _leader(counts: Counts, history: list[int], row: int) -> tuple[int, str] | None:
    """The recent item with which `row` goes most strongly, and how."""
    offsets, items, strengths = counts.followers
    found = []
    for age, item in enumerate(history[: -RECENT_EVENTS - 1 : -1]):
        for entry in offsets[item] + np.flatnonzero(items[offsets[item] : offsets[item + 1]] == row):
            later, earlier = np.expm1(strengths[entry, :2].astype(float))
            if item != row and later + earlier > 1.01:  # once is not often
                strength = float(strengths[entry, COSINE]) * RECENT_DECAYS[1] ** age
                found.append((strength, item, "follows" if later >= earlier else "goes with"))
    return max(found)[1:] if found else None


def _standing(counts: Counts, row: int) -> str | None:
    lately, always = counts.popularity[:, 1], counts.popularity[:, EVENTS]
    if (lately > lately[row]).mean() > _BEST_SELLERS:
        return None
    return "selling now" if lately[row] * always.sum() >= _RISING * always[row] * lately.sum() else "popular"
