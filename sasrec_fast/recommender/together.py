"""For a product's page: the items that come with one item in users' histories."""

from ..signals.transitions import COSINE
from .rules import Choice
from .search import Found, Search


def bought_together(search: Search, row: int, k: int, choice: Choice) -> Found:
    """Where the counts give too few, as for a new item, the nearest vectors fill the list, with score 0."""
    if search.signals is None:
        return search.similar(row, k, choice.denied, choice.allowed)
    offsets, followers, strengths = search.signals.counts.followers
    own = slice(offsets[row], offsets[row + 1])
    strength = dict(zip(followers[own].tolist(), strengths[own, COSINE].tolist(), strict=True))
    candidates = choice.among(followers[own][followers[own] != row]).tolist()
    rows = sorted(candidates, key=strength.__getitem__, reverse=True)[:k]
    more = (
        search.similar(row, k - len(rows), rows + choice.denied, choice.allowed)[1] if len(rows) < k else []
    )
    return [strength[each] for each in rows] + [0.0] * len(more), rows + more
