"""From a caller's request in ids to a query in rows, and from its answer back to ids."""

import warnings
from typing import NamedTuple

import numpy as np

from ..data import Log
from ..data.ids import id_text
from ..errors import InputError
from ..spec.values import positive
from .details import joined_columns, request_columns
from .lookups import Items, as_list, known_rows
from .model import Model
from .queries import Query
from .recommendations import Recommendation, Recommendations
from .rules import Rules
from .search import Found


class Asking(NamedTuple):
    model: Model
    rules: Rules
    customers: Log | None  # for requests that name a user

    def length(self, k: int) -> int:
        return min(positive("k", k), self.model.learner.items)

    def query(
        self,
        history: Items = (),
        k: int = 10,
        user: object = None,
        exclude_seen: bool | None = None,
        allow: Items | None = None,
        deny: Items | None = None,
        categories: Items | None = None,
        warn: bool = True,
        times: Items | None = None,
        events: Items | None = None,
    ) -> Query:
        model, history = self.model, as_list(history, "history")
        rows, unknown = known_rows(model.items, history, "history", warn)
        choice = self.rules.choice(allow, deny, categories, warn)
        hide = model.learner.settings.exclude_seen if exclude_seen is None else exclude_seen
        query = Query(rows, self.length(k), hide, choice, unknown + choice.unknown)
        if times is not None or events is not None:
            known, since = model.items.rows(history) > 0, self._last_time(user)
            columns, strange = request_columns(model.learner.settings, known, times, events, warn, since)
            query = query._replace(columns=columns, unknown_events=strange)
        return query if user is None else self._for_customer(query, user, warn)

    def answered(self, query: Query, found: Found) -> Recommendations:
        model, (scores, rows) = self.model, found
        entries = map(Recommendation, model.items.texts(rows), scores)
        unknown, popular = dict.fromkeys(query.unknown), not len(query.history)
        return Recommendations(
            entries, unknown, popular, model.titles, query.unknown_user, query.unknown_events
        )

    def _for_customer(self, query: Query, user: object, warn: bool) -> Query:
        """With the user's logged events before the query's own. A new customer has only those."""
        model, log = self.model, self.customers
        if log is None:
            raise InputError(
                "a model holds no histories, so `user` needs a log: pass --data, or call use_log"
            )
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

    def _last_time(self, user: object) -> float:
        """Of the user's newest logged event, or NaN."""
        log = self.customers
        if user is None or log is None or log.times is None or (row := int(log.users.rows([user])[0])) < 0:
            return np.nan
        start, end = log.histories.offsets[row : row + 2]
        return float(log.moments(slice(end - 1, end))[0]) if end > start else np.nan
