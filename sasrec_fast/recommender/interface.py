"""Fit, recommend, save and load, in the user's own ids."""

import copy
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from ..data import Histories, Ids, ItemInfo, Log
from ..data.ids import id_text
from ..data.read import check_outside
from ..errors import InputError, check_choice
from ..evaluation.evaluator import evaluate
from ..model.attention import attention_maps
from ..model.learner import Learner, Processes
from ..model.network import SASRec
from ..model.parameters import SASRecParameters
from ..spec.packed import Packed
from ..spec.settings import COUNTING_MODELS, PROTOCOLS, Settings
from ..spec.values import positive
from ..training.events import Callback
from ..training.presets import PRESET_NAMES, check_overrides, with_code
from .adding import add_items
from .asking import Asking
from .breakdown import Breakdown
from .comparing import Comparison, compare
from .continuing import model_to_continue
from .describing import Described
from .fitting import Fitting
from .lookups import Items, known_rows
from .model import Model
from .queries import Query, answer
from .reasons import Explanation, explain
from .recommendations import Attention, Recommendations, UserLists
from .rules import Rules
from .search import Search
from .source import Source, histories_in
from .storage import check_destination, load_model, save_model
from .titles import check_item_info, matching, read_item_info
from .together import bought_together
from .unlearnt import unlearnt_cases
from .vectors import export_vectors


class Recommender:
    """A model with its catalogue. `preset` defaults to `auto`, and `settings` override it.

    Settings are those of `sasrec-fast train`, such as `dim=64` or `max_len=100`: see docs/training.md.
    `block` may be a module class of your own, and `loss` a function: see docs/research.md.

    Wherever `data` is taken, it is a file, a folder, a pandas, Polars or Arrow table, or a `Log`; further
    keywords are the fields of `ReadOptions` and `SplitOptions`, such as `user_col` or `test_from`.
    """

    def __init__(self, preset: str | None = None, **settings: Any) -> None:
        if preset is not None:
            check_choice("preset", preset, PRESET_NAMES)
        settings = with_code(settings)
        check_overrides(settings)
        self._preset, self._overrides = preset, settings
        self._stored: Model | None = None
        self._cached_search: Search | None = None
        self._cached_rules: Rules | None = None
        self._customers: Log | None = None
        self._editable = 0  # the weights' checksum when they were handed out, if they were

    @classmethod
    def load(
        cls, path: str | Path, *, backend: str = "auto", device: str = "cpu", block: Any = None
    ) -> "Recommender":
        """Opens a model folder. It holds no code, so a model that was trained with `block` needs it again."""
        loaded = cls(backend=backend, device=device, block=block)
        model = load_model(path, backend, device, block=loaded._overrides.get("block", ""))
        if block is not None and not model.learner.settings.block:
            raise InputError(f"{path} has no block of your own: leave `block` out")
        return loaded._holding(model)

    @classmethod
    def from_network(cls, network: SASRec, items: Ids | Items, counts: Any = None) -> "Recommender":
        """Wraps a network that you trained. `items` are the ids of rows 1 and up, `counts` their events."""
        return cls()._holding(Model.around(network, items if isinstance(items, Ids) else Ids(items), counts))

    def fit(
        self,
        data: Any,
        *,
        out: str | Path | None = None,
        resume: bool = False,
        start_from: "Recommender | str | Path | None" = None,
        items: Any = None,
        item_vectors: Any = None,
        force: bool = False,
        seeds: int = 1,
        callbacks: Sequence[Callback] = (),
        team: Processes | None = None,
        **options: Any,
    ) -> "Recommender":
        """Trains a new model, or continues `start_from` with its catalogue grown. `data` may be a `Split`.

        With `out` the model is saved there, and checkpoints are kept that `resume` continues from. It takes
        `force` to replace a model that is clearly better. Further `seeds` train again, for `report["seeds"]`
        alone. The model learns from `items` and `item_vectors`, which are as for `add_items`.

        `callbacks` hear the events of `sasrec_fast.training.events`. Under torchrun, `team` comes from
        `sasrec_fast.training.distributed.processes`.
        """
        if resume and out is None:
            raise InputError("resume needs `out`, beside which the checkpoint lies")
        folder = None if out is None else check_destination(out)
        check_outside(data, out)
        start = start_from._model if isinstance(start_from, Recommender) else start_from
        old = None if start is None else model_to_continue(start, data, self._overrides.get("block", ""))
        fitting = Fitting(
            source=Source.of(data, options),
            preset=self._preset,
            overrides=self._overrides,
            old=old,
            out=folder,
            resume=resume,
            seeds=positive("seeds", seeds),
            callbacks=callbacks,
            team=team,
            described=Described.read(items, item_vectors, options.get("encoding")),
            force=force,
        )
        try:
            fitting.run()
        finally:  # a full disk or a divergence must not lose what was learnt
            self._holding(fitting.model or self._stored)
        return self

    def save(self, path: str | Path) -> None:
        """Writes a model folder. An earlier model there is replaced whole or not at all."""
        save_model(self._as_edited(), path)

    def evaluate(
        self,
        data: Any,
        *,
        on: str = "test",
        protocols: Sequence[str] = PROTOCOLS,
        exclude_seen: bool | None = None,
        negatives: int = 100,
        sampling: str = "uniform",
        seed: int = 0,
        users: int | None = None,
        **options: Any,
    ) -> Breakdown:
        """Scores events of `data` that the weights have not learnt from: all, or a seeded sample of `users`.

        On the training log those are the run's own `test` or `validation` cases, and on a longer one the new.
        The `sampled` protocol ranks among `negatives` items, drawn by `sampling` with this `seed`.
        """
        check_choice("held-out set", on, ("test", "validation"))
        sample = None if users is None else positive("users", users)
        learner, log, cases = unlearnt_cases(self._as_edited(), Source.of(data, options), on, sample)
        found = evaluate(
            learner,
            cases,
            protocols=protocols,
            exclude_seen=exclude_seen,
            negatives=negatives,
            sampling=sampling,
            seed=seed,
            user_rows=self._model.user_rows(log),
        )
        return Breakdown.of(found, log, cases)

    def compare(
        self,
        other: "Recommender",
        data: Any,
        *,
        metric: str = "ndcg@10",
        protocol: str = "full",
        on: str = "test",
        exclude_seen: bool | None = None,
        negatives: int = 100,
        sampling: str = "uniform",
        seed: int = 0,
        users: int | None = None,
        **options: Any,
    ) -> Comparison:
        """This model's metric less the other's, on the same cases, which neither has learnt from."""
        check_choice("held-out set", on, ("test", "validation"))
        sample, source = None if users is None else positive("users", users), Source.of(data, options)
        ranking = {"exclude_seen": exclude_seen, "negatives": negatives, "sampling": sampling, "seed": seed}
        a, b = self._as_edited(), other._as_edited()
        return compare(a, b, source, on, sample, protocol, metric.lower(), **ranking)

    def recommend(
        self,
        history: Items = (),
        k: int = 10,
        *,
        user: object = None,
        exclude_seen: bool | None = None,
        allow: Items | None = None,
        deny: Items | None = None,
        categories: Items | None = None,
        times: Items | None = None,
        events: Items | None = None,
        warn: bool = True,
    ) -> Recommendations:
        """The next items for a history, oldest item first. `exclude_seen` defaults to the model's setting.

        With `user`, the history follows that user's events in the log that `use_log` was given. `times` and
        `events` are the history's times and types, for a model that reads them.

        The list keeps to the ids in `allow` and to `categories`, and leaves out the ids in `deny`. Unknown
        ids are skipped, with a warning unless `warn` is off. It is safe to call from several threads.
        """
        query = self._asking.query(
            history, k, user, exclude_seen, allow, deny, categories, warn, times, events
        )
        if warn and not len(query.history) and not self._model.counts.any():
            warnings.warn("an imported model does not know which items are popular", stacklevel=2)
        return self._asking.answered(query, answer(self._search, [query])[0])

    def recommend_batch(
        self, requests: Iterable[Mapping[str, Any]], *, warn: bool = True
    ) -> list[Recommendations | InputError]:
        """Each request holds arguments of `recommend`. One that is refused has its error in its place."""
        asked: list[Query | InputError] = []
        for request in requests:
            try:
                asked.append(self._asking.query(**request, warn=warn))
            except InputError as error:
                asked.append(error)
        found = iter(answer(self._search, [each for each in asked if isinstance(each, Query)]))
        return [
            self._asking.answered(each, next(found)) if isinstance(each, Query) else each for each in asked
        ]

    def rank(
        self,
        history: Items,
        candidates: Items,
        *,
        user: object = None,
        allow: Items | None = None,
        deny: Items | None = None,
        categories: Items | None = None,
        times: Items | None = None,
        events: Items | None = None,
        warn: bool = True,
    ) -> Recommendations:
        """The known and available candidates, best first, with `recommend`'s scores. Seen ones stay."""
        query = self._asking.query(history, 1, user, False, allow, deny, categories, warn, times, events)
        rows, strangers = known_rows(self.items, candidates, "candidates", warn)
        chosen = list(dict.fromkeys(query.choice.among(rows).tolist()))
        parts = self._search.parts(query.history.tolist(), chosen, query.user, query.columns)
        scores = np.sum(list(parts.values()), 0)
        order = np.argsort(-scores, kind="stable").tolist()
        found = scores[order].tolist(), [chosen[place] for place in order]
        return self._asking.answered(query._replace(unknown=query.unknown + strangers), found)

    def explain(
        self,
        history: Items,
        items: Items,
        *,
        user: object = None,
        times: Items | None = None,
        events: Items | None = None,
    ) -> list[Explanation]:
        """The parts of each known item's score after this history, and the reasons in words."""
        query = self._asking.query(history, user=user, warn=False, times=times, events=events)
        rows = known_rows(self.items, items, "items", warn=True)[0]
        return explain(self._search, query.history.tolist(), rows.tolist(), query.user, query.columns)

    def recommend_all(
        self,
        data: Any,
        k: int = 10,
        *,
        exclude_seen: bool | None = None,
        allow: Items | None = None,
        deny: Items | None = None,
        categories: Items | None = None,
        **options: Any,
    ) -> UserLists:
        """Every user's list, worked out a block at a time as the result is iterated over or written."""
        size, allowed = (
            self._asking.length(k),
            self._rules.only_mask(self._rules.choice(allow, deny, categories, True)),
        )
        log = histories_in(self._model, data, options)
        hide = self.settings.exclude_seen if exclude_seen is None else exclude_seen
        users, seen = self._model.user_rows(log), log.histories if hide else None
        blocks = partial(self._search.many, log.histories, users, size, seen, allowed)
        return UserLists(blocks, log.users, self.items, self.titles, popular=log.histories.lengths == 0)

    def similar(
        self,
        item: object,
        k: int = 10,
        *,
        together: bool = False,
        allow: Items | None = None,
        deny: Items | None = None,
        categories: Items | None = None,
        warn: bool = True,
    ) -> Recommendations:
        """The items whose vectors are nearest to this one's by cosine, or those bought `together` with it."""
        if self.settings.model in COUNTING_MODELS:
            raise InputError(f"a {self.settings.model} model has no notion of similar items")
        query = self._asking.query(
            [item], k, None, True, allow, deny, categories, warn and item in self.items
        )
        if not len(query.history):
            raise InputError(f"the model does not know the item {id_text(item)!r}")
        row, choice = int(query.history[0]), query.choice
        if together:
            return self._asking.answered(query, bought_together(self._search, row, query.k, choice))
        return self._asking.answered(query, self._search.similar(row, query.k, choice.denied, choice.allowed))

    def find_items(self, text: str, k: int = 10) -> list[str]:
        """The most popular items that have each of these words in their title or id."""
        return list(islice(matching(self._model, text), self._asking.length(k)))

    def use_log(self, data: Any, **options: Any) -> None:
        """Keeps each user's history in memory, for calls that name a `user`. It is never saved."""
        self._customers = histories_in(self._model, data, options)

    def history_of(self, user: object) -> list[str]:
        """The user's items in the log that `use_log` was given, without those that the model lacks."""
        return self.items.texts(self._asking.query(user=user, warn=False).history)

    def was_trained_on(self, user: object) -> bool:
        """Whether the model has a record of this user. Only a log with times leaves one."""
        return bool(self._model.footprint and self._model.footprint.has_user(id_text(user)))

    def attention(self, history: Items) -> Attention:
        """The weights by block and head. Where padding is attended, a row lacks the pads' share."""
        network = self.learner.network
        if not isinstance(network, SASRecParameters):
            raise InputError(f"a {self.settings.model} model has no attention")
        if self.settings.block:
            raise InputError("the attention inside a block of your own cannot be read from here")
        rows = known_rows(self.items, history, "history", warn=True)[0][-network.config.max_len :].tolist()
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
        log = None if log is None else histories_in(self._model, log, options)
        export_vectors(self._search, Path(folder), log, None if log is None else self._model.user_rows(log))

    def add_titles(self, items: Any, *, encoding: str | None = None) -> None:
        """From a file, a table or a dict. They are shown beside ids, and saved with the model."""
        self.update_items(ItemInfo(read_item_info(items, encoding).titles))

    def update_items(self, items: Any, *, encoding: str | None = None) -> None:
        """Takes titles, categories and availability from a file or a table. They are saved with the model."""
        info = read_item_info(items, encoding)
        check_item_info(info, self.items)
        self._model.describe(info)
        self._cached_rules = None

    def add_items(
        self, items: Any = None, *, item_vectors: Any = None, encoding: str | None = None
    ) -> list[str]:
        """Gives rows to the new ones among these items, with no training, and returns their ids.

        `items` is as for `update_items`, or a dict of titles. `item_vectors` is a file, a table or a dict.
        """
        before, customers = len(self.items), self._customers
        self._holding(add_items(self._model, Described.read(items, item_vectors, encoding)))
        self._customers = customers
        return self.items.texts(np.arange(before, len(self.items)) + 1)

    def copy(self) -> "Recommender":
        """It shares the weights, so it costs little, but `update_items` and `use_log` change it alone."""
        other, search = copy.copy(self), copy.copy(self._search)
        other._stored = search.model = replace(self._model)
        other._cached_search = search
        return other

    @property
    def items(self) -> Ids:
        """The catalogue. `items.tolist()` gives every id."""
        return self._model.items

    @property
    def titles(self) -> Mapping[str, str]:
        """Each title, by its item's id."""
        return self._model.titles

    @property
    def categories(self) -> list[str]:
        """The names that `categories=` may take."""
        return list(self._rules.members)

    @property
    def version(self) -> str:
        """Follows from the files that the model was last saved to or loaded from."""
        return self._model.version or "unsaved"

    @property
    def settings(self) -> Settings:
        """The settings in force, as attributes such as `settings.dim`."""
        return self.learner.settings

    @property
    def report(self) -> dict[str, Any]:
        """What `train --json` prints. Empty for an imported model."""
        return self._model.report

    @property
    def learner(self) -> Learner:
        """The model in item rows rather than ids. Its interface is internal."""
        return self._model.learner

    @property
    def network(self) -> nn.Module:
        """Its weights may be edited. So from now on recommending keeps no copies of them, and is slower."""
        self._editable = self._editable or self._model.weights_checksum()
        return self.learner.network

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cached_search": None, "_cached_rules": None}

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

    @property
    def _rules(self) -> Rules:
        rules = self._cached_rules = self._cached_rules or Rules(self._model)
        return rules

    @property
    def _asking(self) -> Asking:
        return Asking(self._model, self._rules, self._customers)

    def _as_edited(self) -> Model:
        """The weights from before the refit say nothing about a network that has been edited since."""
        model = self._model
        edited = self._editable and self._editable != model.weights_checksum()
        if edited and model.measured and model.measured.weights:
            model.measured = None
        return model

    def _holding(self, model: Model | None) -> "Recommender":
        self._editable *= model is self._stored
        self._stored, self._cached_search, self._cached_rules, self._customers = model, None, None, None
        return self
