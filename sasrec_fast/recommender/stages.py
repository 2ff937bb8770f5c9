"""The stages of a run: a rehearsal for the mixer if need be, the training that is measured, and the refit."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch

from ..data import Histories, Split
from ..data.footprint import Footprint
from ..data.future import split_within
from ..data.outliers import popularity
from ..errors import InputError
from ..features.catalogue import Features
from ..model.learner import Processes, parted
from ..ops.definition.signals import Mixer
from ..signals.fitting import FEWEST_CASES
from ..signals.scores import mixer_in
from ..spec.settings import Settings
from ..training import loop
from ..training.checkpoint import fingerprint
from ..training.events import Callback
from ..training.guidance import Guidance
from ..training.mixing import Mixing
from ..training.models import make_learner
from ..training.outcome import DivergedError
from .adding import with_described
from .continuing import (
    TimeShares,
    inherit_weights,
    recent_events,
    refit_settings,
)
from .describing import Described, agreed
from .model import Measured, Model, State
from .source import logger
from .unlearnt import unrecorded_events
from .workspace import Workspace


def is_measured(settings: Settings, split: Split) -> bool:
    return bool(settings.eval_every and len(split.validation) + len(split.test))


@dataclass(eq=False, kw_only=True)
class Stages:
    """`model` is the result of `train`, or a diverged run's last good weights."""

    split: Split
    settings: Settings
    old: Model | None
    learnt: np.ndarray  # how many of each user's events `old` has been trained on
    described: Described
    features: Features | None
    data_options: dict[str, Any]
    workspace: Workspace | None
    resuming: bool
    callbacks: Sequence[Callback]
    team: Processes | None
    model: Model | None = None

    def train(self, only_measure: bool = False) -> None:
        workspace, settings, split = self.workspace, self.settings, self.split
        first_weights = self.old.learner.network.state_dict() if self.old else {}
        measured: State = {}
        fits_mixer = settings.signals == "auto" and len(split.validation)
        has_first = bool(not settings.refit or is_measured(settings, split) or fits_mixer)
        self.shares = shares = TimeShares.of(settings, split, has_first)
        if workspace and self.resuming and (selection := workspace.selection()):
            report, epochs, measured = selection["report"], selection["epochs"], workspace.measured_weights()
            if report["data"]["fingerprint"] != fingerprint(split):
                raise InputError("the unfinished run had other data. Leave --resume out to start again")
        elif not has_first:
            report, epochs = {}, []
        else:
            mixing = self._mixing(split, self._rehearsed_mixer(first_weights))
            first = self._stage(mixing, settings, first_weights, shares.first, refit=False)
            first.report["baselines"] = mixing.baselines(settings, self.team, first.learner.warm)
            first.report["popularity"] = first.report["baselines"].get("popularity")
            if only_measure or not settings.refit:
                first.footprint, first.measured = self._footprint(split), Measured.of(split, {}, None)
                return
            report, epochs, self.model = first.report, first.epochs, None
            measured = first.learner.whole_state()
            del first, mixing
            if workspace:
                workspace.keep_selection(report, epochs, measured)
        weights, signals = parted(measured)
        mixer = mixer_in(signals) if signals else None if measured else self._rehearsed_mixer(first_weights)
        whole = self._mixing(split.refit(), mixer)
        if measured and settings.refit_share:
            short, recent = (
                refit_settings(settings, report["best_epoch"], split),
                recent_events(split, settings.max_len),
            )
            final = self._stage(whole, short, weights, shares.refit, refit=True, train=recent)
        else:
            final = self._stage(
                whole, settings, first_weights, shares.refit, refit=True, last_epoch=report.get("best_epoch")
            )
        refit = {key: final.report[key] for key in ("epochs", "loss", "train_seconds")}
        data = (report or final.report)["data"] | {"fingerprint": fingerprint(split)}
        final.report = (
            {"baselines": {}, "popularity": None} | (report or final.report) | {"refit": refit, "data": data}
        )
        final.epochs = epochs + [epoch | {"refit": True} for epoch in final.epochs]
        final.footprint = self._footprint(whole.split)
        if measured:
            final.measured = Measured.of(
                split, measured, self._footprint(split) if split.log.has_clock else None
            )

    def _rehearsed_mixer(self, first_weights: State) -> Mixer | None:
        """Where the split has no validation cases, a short run holds some training events out to fit one."""
        settings, has_one = self.settings, self.old and self.old.learner.signals
        if settings.signals == "none" or len(self.split.validation) or has_one:
            return None
        inner = split_within(self.split, self.learnt)
        if len(inner.every_validation or inner.validation) < FEWEST_CASES or inner.train.lengths.max() < 2:
            return None
        logger.info("a short run on the older events fits the signals' mixer first")
        rehearsal = replace(self, callbacks=(), workspace=None)
        short = settings.changed(epochs=-(-settings.epochs // 3), eval_every=0)
        learner = rehearsal._stage(
            Mixing(inner), short, first_weights, self.shares.rehearsal, refit=False
        ).learner
        return learner.signals.mixer if learner.signals else None

    def _mixing(self, split: Split, mixer: Mixer | None = None) -> Mixing:
        return Mixing(split, self.old.learner.signals if self.old else None, self._counted, mixer)

    def _stage(
        self,
        mixing: Mixing,
        settings: Settings,
        weights: State,
        time_share: float,
        *,
        refit: bool,
        last_epoch: int | None = None,
        train: Histories | None = None,
    ) -> Model:
        workspace, split, log = self.workspace, mixing.split, mixing.split.log
        learner = make_learner(settings, len(log.items), len(log.users))
        inherit_weights(learner, weights)
        counts, train, guidance = self._counts(split), split.train if train is None else train, None
        learner.warm = counts > 0
        if self.features:
            vectors = agreed(self.features.of(log.items), self.team)
            guidance = Guidance(
                learner, vectors, counts, train, inherited=len(weights.get("items.weight", ()))
            )
        try:
            outcome = loop.train(
                learner,
                replace(split, train=train),
                callbacks=[*([workspace.log] if workspace else []), *self.callbacks],
                team=self.team,
                checkpoint=workspace.checkpoint(refit, self.resuming) if workspace else None,
                last_epoch=last_epoch,
                mixing=mixing,
                guidance=guidance,
                inherited=bool(weights),
                time_share=time_share,
            )
            diverged = None
        except DivergedError as error:
            if not error.usable:
                raise
            outcome, diverged = error.outcome, error
        learner.settings = self.settings
        data = {
            "events": log.histories.events,
            "users": len(log.users),
            "items": len(log.items),
            "training_events": split.train.events,
            "split": split.description,
            "log": log.fingerprint,
            "fingerprint": fingerprint(split),
        }
        if self.old and (unrecorded := unrecorded_events(self.old, log)):
            data["unrecorded"] = unrecorded
        if settings.model == "popularity" and self.old:  # its learner has counted this log alone
            learner.item_vectors().copy_(torch.as_tensor(counts)[:, None])
        self.model = Model(
            learner,
            log.items,
            counts,
            users=log.users if learner.knows_users else None,
            report=outcome.to_dict() | {"data": data},
            epochs=[asdict(epoch) for epoch in outcome.epochs],
            data_options=self.data_options,
        )
        if diverged:
            self.describe()
            self.model.footprint = self._footprint(split)
            raise diverged
        return self.model

    def describe(self) -> None:
        """Adds the described items that have no events, and keeps what is said of all."""
        assert self.model is not None
        # A run that learns from no features still keeps the items that were added to the old model.
        if features := self.features or (self.old and self.old.features):
            self.model = with_described(self.model, features)
            if self.model.added:
                logger.info(f"added {self.model.added:,} items that have no events, from their descriptions")
        for info in (*([self.old.item_info] if self.old else []), self.described.info):
            self.model.describe(info)

    @property
    def _counted(self) -> np.ndarray:
        """As `learnt`, but a log that has lost its times cannot say what is new: a small one all counts."""
        old, log = self.old, self.split.log
        if old and old.footprint and len(old.footprint.users) and log.times is None:
            return self.learnt * (2 * log.histories.events >= old.counts.sum())
        return self.learnt

    def _counts(self, split: Split) -> np.ndarray:
        items = len(split.log.items)
        if self.old is None:
            return popularity(split.train, items)
        before = np.pad(self.old.counts, (0, items - len(self.old.items)))
        if self.old.footprint is None:  # right if the log holds the old events too, and near enough otherwise
            return np.maximum(before, popularity(split.train, items))
        return before + popularity(split.train.after(self._counted), items)

    def _footprint(self, split: Split) -> Footprint:
        own = Footprint.of(split.log, np.maximum(split.train.lengths, self.learnt))
        return own if self.old is None or self.old.footprint is None else self.old.footprint.joined(own)
