"""Requests for lists, once their ids are rows. Those that can share a kernel call do."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .details import NO_COLUMNS, Columns, joined_columns
from .rules import Choice
from .search import Found, Search

_MOST_IN_CALL = 256  # which bounds the memory


class Query(NamedTuple):
    history: np.ndarray  # int32
    k: int
    exclude_seen: bool
    choice: Choice
    unknown: list[str]  # in any of the request's lists
    user: int = -1  # the row, in a model that has one for each user
    unknown_user: bool = False
    unknown_events: Sequence[str] = ()
    columns: Columns = NO_COLUMNS  # beside `history`: its types and gaps, if the model reads them

    @property
    def excluded(self) -> np.ndarray:
        seen, denied = self.history if self.exclude_seen else self.history[:0], self.choice.denied
        return np.concatenate([seen, np.array(denied, np.int32)]) if denied else seen


def answer(search: Search, queries: Sequence[Query]) -> list[Found]:
    groups = defaultdict(list)
    found: dict[int, Found] = {}
    for place, query in enumerate(queries):
        if len(query.history):  # a group works out its longest list for all, so k has to be alike
            groups[id(query.choice.allowed), query.k.bit_length() // 3].append(place)
        else:
            found[place] = search.popular(query.k, query.choice.denied, query.choice.allowed)
    for group in groups.values():
        for start in range(0, len(group), _MOST_IN_CALL):
            places = group[start : start + _MOST_IN_CALL]
            found.update(zip(places, _together(search, [queries[place] for place in places]), strict=True))
    return [found[place] for place in range(len(queries))]


def _together(search: Search, queries: list[Query]) -> Iterator[Found]:
    histories, excluded = [query.history for query in queries], [query.excluded for query in queries]
    users, k = [query.user for query in queries], max([query.k for query in queries])
    columns = joined_columns([(len(query.history), query.columns) for query in queries])
    scores, rows = search.few(histories, users, k, excluded, queries[0].choice.allowed, columns)
    for query, own_scores, own_rows in zip(queries, scores.tolist(), rows.tolist(), strict=True):
        size = query.k if own_rows[-1] else min(query.k, own_rows.index(0))
        yield own_scores[:size], own_rows[:size]
