"""Fit, recommend, save and load, in the user's own ids."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data import Histories, Ids, Log
from ..data.ids import id_text
from ..data.read import check_outside
from ..errors import InputError, check_choice
from ..evaluation.evaluator import evaluate
from ..evaluation.metrics import Evaluation
from ..model.attention import attention_maps
from ..model.learner import Learner, Processes
from ..model.network import SASRec
from ..model.parameters import SASRecParameters
from ..spec.packed import Packed
from ..spec.settings import COUNTING_MODELS, PROTOCOLS, Settings, checked
from ..training.events import Callback
from ..training.presets import PRESET_NAMES, check_overrides
from .fitting import Fitting
from .lookups import Items, allowed_rows, denied_rows, known_rows
from .model import Model
from .reasons import Explanation, explain
from .recommendations import Attention, Recommendation, Recommendations, UserLists
from .search import Search
from .source import Source
from .storage import check_destination, load_model, save_model
from .titles import check_titles, read_titles
from .unlearnt import unlearnt_cases
from .vectors import export_vectors


class Recommender:
    """A model with its catalogue. `preset` defaults to `auto`, and `settings` (see `Settings`) override it.

    Wherever `data` is taken, it is a file, a folder, a pandas, Polars or Arrow table, or a `Log`; further
    keywords are the fields of `ReadOptions` and `SplitOptions`, such as `user_col` or `test_from`.
    """

    def __init__(self, preset: str | None = None, **settings: Any) -> None:
        if preset is not None:
            check_choice("preset", preset, PRESET_NAMES)
        check_overrides(settings)
        self._preset, self._overrides = preset, settings
        self._stored: Model | None = None
        self._cached_search: Search | None = None
        self._editable = False

    @classmethod
    def load(cls, path: str | Path, *, backend: str = "auto", device: str = "cpu") -> "Recommender":
        return cls(backend=backend, device=device)._holding(load_model(path, backend, device))

    @classmethod
    def from_network(cls, network: SASRec, items: Ids | Items, counts: Any = None) -> "Recommender":
        """Around a network trained elsewhere. `items` are the ids of rows 1 and up, `counts` their events."""
        return cls()._holding(Model.around(network, items if isinstance(items, Ids) else Ids(items), counts))

    def fit(
        self,
        data: Any,
        *,
        out: str | Path | None = None,
        resume: bool = False,
        start_from: "Recommender | str | Path | None" = None,
        items: Any = None,
        callbacks: Sequence[Callback] = (),
        team: Processes | None = None,
        **options: Any,
    ) -> "Recommender":
        """Trains a new model, or continues `start_from` with its catalogue grown. `data` may be a `Split`.

        With `out` the model is saved there, and checkpoints are kept that `resume` continues from. `items` is
        a file, table or dict of titles.
        """
        if resume and out is None:
            raise InputError("resume needs `out`, beside which the checkpoint lies")
        folder = None if out is None else check_destination(out)
        check_outside(data, out)
        old = None
        if start_from is not None:
            old = start_from._model if isinstance(start_from, Recommender) else load_model(start_from)
        fitting = Fitting(
            source=Source.of(data, options),
            preset=self._preset,
            overrides=self._overrides,
            old=old,
            out=folder,
            resume=resume,
            callbacks=callbacks,
            team=team,
            titles={} if items is None else read_titles(items, options.get("encoding")),
        )
        try:
            fitting.run()
        finally:  # a full disk or a divergence must not lose what was learnt
            self._holding(fitting.model or self._stored)
        return self

    def save(self, path: str | Path) -> None:
        save_model(self._model, path)

    def evaluate(
        self,
        data: Any,
        *,
        on: str = "test",
        protocols: Sequence[str] = PROTOCOLS,
        exclude_seen: bool | None = None,
        negatives: int = 100,
        seed: int = 0,
        users: int | None = None,
        **options: Any,
    ) -> Evaluation:
        """Scores events of `data` that the weights have not learnt from: all, or a seeded sample of `users`.

        On the training log those are the run's own `test` or `validation` cases, and on a longer one the new.
        """
        check_choice("held-out set", on, ("test", "validation"))
        sample = None if users is None else _positive("users", users)
        learner, log, cases = unlearnt_cases(self._model, Source.of(data, options), on, sample)
        return evaluate(
            learner,
            cases,
            protocols=protocols,
            exclude_seen=exclude_seen,
            negatives=negatives,
            seed=seed,
            user_rows=self._model.user_rows(log),
        )

    def recommend(
        self,
        history: Items,
        k: int = 10,
        *,
        exclude_seen: bool | None = None,
        allow: Items | None = None,
        deny: Items | None = None,
        warn: bool = True,
    ) -> Recommendations:
        """The next items for a history, oldest item first. `exclude_seen` defaults to the model's setting."""
        model, search = self._model, self._search
        rows, unknown = known_rows(self.items, history, "history", warn)
        k = self._k(k)
        denied = [] if deny is None else denied_rows(self.items, deny, warn)
        allowed = self._allowed(allow, None, warn)
        if rows:
            hide = model.learner.settings.exclude_seen if exclude_seen is None else exclude_seen
            found = search.one(rows, k, rows + denied if hide else denied, allowed)
        else:
            found = search.popular(k, denied, allowed)
            if warn and not model.counts.any():
                warnings.warn("an imported model does not know which items are popular", stacklevel=2)
        return self._named(*found, unknown, popular=not rows)

    def rank(self, history: Items, candidates: Items, *, warn: bool = True) -> Recommendations:
        """The known candidates, best first, with the scores that `recommend` gives them. Seen ones stay."""
        rows, unknown = known_rows(self.items, history, "history", warn)
        chosen, strangers = known_rows(self.items, candidates, "candidates", warn)
        chosen = list(dict.fromkeys(chosen))
        scores = np.sum(list(self._search.parts(rows, chosen).values()), 0)
        order = np.argsort(-scores, kind="stable")
        unknown = list(dict.fromkeys(unknown + strangers))
        return self._named(scores[order].tolist(), np.array(chosen, np.int64)[order], unknown, not rows)

    def explain(self, history: Items, items: Items) -> list[Explanation]:
        """The parts of each known item's score after this history, and the reasons in words."""
        rows = known_rows(self.items, history, "history", warn=False)[0]
        return explain(self._search, rows, known_rows(self.items, items, "items", warn=True)[0])

    def recommend_all(
        self,
        data: Any,
        k: int = 10,
        *,
        exclude_seen: bool | None = None,
        allow: Items | None = None,
        deny: Items | None = None,
        **options: Any,
    ) -> UserLists:
        """Every user's list, worked out a block at a time as the result is iterated over or written."""
        log, size, allowed = self._log(data, options), self._k(k), self._allowed(allow, deny)
        hide = self.settings.exclude_seen if exclude_seen is None else exclude_seen
        blocks = partial(self._search.many, log.histories, self._model.user_rows(log), size, hide, allowed)
        return UserLists(blocks, log.users, self.items, self.titles, popular=log.histories.lengths == 0)

    def similar(
        self, item: object, k: int = 10, *, allow: Items | None = None, deny: Items | None = None
    ) -> Recommendations:
        """The items whose vectors have the highest cosine with this one's."""
        if self.settings.model in COUNTING_MODELS:
            raise InputError(f"a {self.settings.model} model has no notion of similar items")
        rows = known_rows(self.items, [item], "item", warn=False)[0]
        if not rows:
            raise InputError(f"the model does not know the item {id_text(item)!r}")
        return self._named(*self._search.similar(rows[0], self._k(k), [], self._allowed(allow, deny)))

    def attention(self, history: Items) -> Attention:
        """The weights by block and head. Where padding is attended, a row lacks the pads' share."""
        network = self.learner.network
        if not isinstance(network, SASRecParameters):
            raise InputError(f"a {self.settings.model} model has no attention")
        rows = known_rows(self.items, history, "history", warn=True)[0][-network.config.max_len :]
        maps = attention_maps(network, Packed.from_histories([rows], network.config))[:, 0]
        first = maps.shape[-1] - len(rows)
        return Attention(self.items.texts(rows), maps[..., first:, first:].cpu().numpy())

    def item_vectors(self) -> np.ndarray:
        """[items, D] in the order of `items`. Its dot product with a user's is the network's score."""
        return self._search.table[1:].cpu().numpy().copy()

    def user_vectors(self, histories: Iterable[Items]) -> np.ndarray:
        """[histories, D]. Unknown items are skipped."""
        rows = Histories.from_lists(
            known_rows(self.items, history, "history", warn=True)[0] for history in histories
        )
        return self._search.learner.user_vectors(rows).cpu().numpy()

    def export_vectors(self, folder: str | Path, log: Any = None, **options: Any) -> None:
        """Writes item_vectors.npy and item_ids.json; with a log, user_vectors.npy and user_ids.json too."""
        log = None if log is None else self._log(log, options)
        export_vectors(self._search, Path(folder), log, None if log is None else self._model.user_rows(log))

    def add_titles(self, items: Any, *, encoding: str | None = None) -> None:
        """From a file, a table or a dict. They are shown beside ids, and saved with the model."""
        titles = read_titles(items, encoding)
        check_titles(titles, self.items)
        self._model.titles |= self.items.keyed(titles)

    @property
    def items(self) -> Ids:
        return self._model.items

    @property
    def titles(self) -> Mapping[str, str]:
        return self._model.titles

    @property
    def settings(self) -> Settings:
        return self.learner.settings

    @property
    def report(self) -> dict[str, Any]:
        """What `train --json` prints. Empty for an imported model."""
        return self._model.report

    @property
    def learner(self) -> Learner:
        return self._model.learner

    @property
    def network(self) -> nn.Module:
        """Its weights may be edited. So from now on recommending keeps no copies of them, and is slower."""
        self._editable = True
        return self.learner.network

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cached_search": None}

    @property
    def _model(self) -> Model:
        if self._stored is None:
            raise InputError("this Recommender has no model yet: call fit, or use Recommender.load")
        return self._stored

    @property
    def _search(self) -> Search:
        search = self._cached_search
        if search is None or self._editable or search.is_stale():
            search = self._cached_search = Search(self._model)
        return search

    def _holding(self, model: Model | None) -> "Recommender":
        self._editable &= model is self._stored
        self._stored, self._cached_search = model, None
        return self

    def _k(self, k: int) -> int:
        return min(_positive("k", k), self._model.learner.items)

    def _allowed(self, allow: Items | None, deny: Items | None, warn: bool = True) -> Tensor | None:
        mask = allowed_rows(self.items, allow, deny, warn)
        return None if mask is None else torch.from_numpy(mask).to(self.learner.device)

    def _named(
        self, scores: list[float], rows: Any, unknown: Iterable[str] = (), popular: bool = False
    ) -> Recommendations:
        model = self._model
        return Recommendations(
            map(Recommendation, model.items.texts(rows), scores), unknown, popular, model.titles
        )

    def _log(self, data: Any, options: dict[str, Any]) -> Log:
        """In the model's rows, without guests, and without the events whose items it lacks."""
        log = Source.of(data, options, splits=False).log_for(self._model).without_guests()
        return replace(log, histories=log.histories.known(), times=None)


def _positive(name: str, value: int) -> int:
    if (value if type(value) is int else checked(name, value, int)) < 1:
        raise InputError(f"{name} must be at least 1, not {value}")
    return int(value)
