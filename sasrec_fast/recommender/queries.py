"""Requests for lists, once their ids are rows. Those that can share a kernel call do."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..data import Histories, Log
from ..data.histories import offsets_of
from ..data.ids import id_text
from ..errors import InputError
from .model import Model
from .rules import Choice
from .search import Found, Search

# Fewer histories than this are quicker one by one, where no tensors are made.
_FEWEST_IN_BATCH = 6


class Query(NamedTuple):
    history: np.ndarray  # int32
    k: int
    exclude_seen: bool
    choice: Choice
    unknown: list[str]  # in any of the request's lists
    user: int = -1  # the row, in a model that has one for each user
    unknown_user: bool = False

    @property
    def excluded(self) -> np.ndarray:
        seen, denied = self.history if self.exclude_seen else self.history[:0], self.choice.denied
        return np.concatenate([seen, np.array(denied, np.int32)]) if denied else seen


def for_customer(query: Query, user: object, log: Log | None, model: Model, warn: bool) -> Query:
    """With the user's events in `log` before the query's own. A new customer has only those."""
    if log is None:
        raise InputError("a model holds no histories, so `user` needs a log: pass --data, or call use_log")
    if (row := int(log.users.rows([user])[0])) < 0:
        if warn:
            warnings.warn(f"the log has no user {id_text(user)!r}", stacklevel=4)
        return query._replace(unknown_user=True)
    own_row = -1 if model.users is None else int(model.users.rows([user])[0])
    return query._replace(history=np.concatenate([log.histories[row], query.history]), user=own_row)


def answer(search: Search, query: Query) -> Found:
    history, excluded = query.history.tolist(), query.excluded.tolist()
    if not history:
        return search.popular(query.k, excluded, query.choice.allowed)
    return search.one(history, query.k, excluded, query.choice.allowed, query.user)


def answer_all(search: Search, queries: Sequence[Query]) -> list[Found]:
    groups = defaultdict(list)
    found: dict[int, Found] = {}
    for place, query in enumerate(queries):
        if len(query.history):  # a group works out its longest list for all, so k has to be alike
            groups[id(query.choice.allowed), query.k.bit_length() // 3].append(place)
    for places in groups.values():
        if len(places) >= _FEWEST_IN_BATCH:
            found.update(zip(places, _together(search, [queries[place] for place in places]), strict=True))
    return [found.get(place) or answer(search, query) for place, query in enumerate(queries)]


def _together(search: Search, queries: list[Query]) -> list[Found]:
    histories = _joined([query.history for query in queries])
    excluded = _joined([query.excluded for query in queries])
    users, k = np.array([query.user for query in queries]), max(query.k for query in queries)
    found = []
    for block, scores, rows in search.many(histories, users, k, excluded, queries[0].choice.allowed):
        sizes = np.minimum(np.count_nonzero(rows, axis=1), [query.k for query in queries[block]]).tolist()
        lists = zip(scores.tolist(), rows.tolist(), sizes, strict=True)
        found += [(own_scores[:size], own_rows[:size]) for own_scores, own_rows, size in lists]
    return found


def _joined(parts: list[np.ndarray]) -> Histories:
    return Histories(np.concatenate(parts), offsets_of(np.fromiter(map(len, parts), np.int64, len(parts))))
