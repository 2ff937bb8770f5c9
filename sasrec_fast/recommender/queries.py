"""Requests for lists, once their ids are rows. Those that can share a kernel call do."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..data import Log
from ..data.ids import id_text
from ..errors import InputError
from .details import NO_COLUMNS, Columns, joined_columns
from .model import Model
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


def for_customer(query: Query, user: object, log: Log | None, model: Model, warn: bool) -> Query:
    """With the user's events in `log` before the query's own. A new customer has only those."""
    if log is None:
        raise InputError("a model holds no histories, so `user` needs a log: pass --data, or call use_log")
    if (row := int(log.users.rows([user])[0])) < 0:
        if warn:
            warnings.warn(f"the log has no user {id_text(user)!r}", stacklevel=4)
        return query._replace(unknown_user=True)
    own_row = -1 if model.users is None else int(model.users.rows([user])[0])
    past, logged = log.histories[row], log.histories.columns
    events = slice(*log.histories.offsets[row : row + 2])
    own = {name: logged[name][events] for name, _ in model.learner.settings.columns() if name in logged}
    columns = joined_columns([(len(past), own), (len(query.history), query.columns)])
    return query._replace(history=np.concatenate([past, query.history]), user=own_row, columns=columns)


def last_time(log: Log | None, user: object) -> float:
    """Of the user's newest event in `log`, or NaN."""
    if user is None or log is None or log.times is None or (row := int(log.users.rows([user])[0])) < 0:
        return np.nan
    start, end = log.histories.offsets[row : row + 2]
    return float(log.moments(slice(end - 1, end))[0]) if end > start else np.nan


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
