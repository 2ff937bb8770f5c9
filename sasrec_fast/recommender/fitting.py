"""From data to a stored model: splitting, settling the settings, training, measuring and refitting."""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from copy import copy
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..data import Histories, Split
from ..data.footprint import Footprint
from ..data.future import split_within
from ..data.gaps import with_gaps
from ..data.outliers import popularity
from ..data.read import split_log
from ..errors import InputError
from ..model.learner import Processes, parted
from ..ops.definition.signals import Mixer
from ..signals.fitting import FEWEST_CASES
from ..signals.scores import mixer_in
from ..spec.settings import Settings
from ..training import loop, presets
from ..training.capacity import check_disk, check_memory
from ..training.checkpoint import fingerprint, input_checksum
from ..training.distributed import processes_sharing
from ..training.events import Callback
from ..training.guidance import Guidance
from ..training.mixing import Mixing
from ..training.models import make_learner
from ..training.outcome import DivergedError
from .adding import with_described
from .continuing import (
    RUN_LENGTH,
    TimeShares,
    continued_settings,
    inherit_weights,
    inherited_values,
    recent_events,
    refit_settings,
    resumed_settings,
)
from .describing import Described, agreed
from .model import Measured, Model, State
from .replacing import Replacement
from .seeds import over_seeds
from .source import Source, check_numbering, logger, without_learnt
from .storage import is_model, load_model, save_model
from .titles import check_item_info
from .unlearnt import is_training_log, learnt_events, unrecorded_events
from .workspace import Workspace


@dataclass(eq=False, kw_only=True)
class Fitting:
    """One call of `Recommender.fit`. `model` is its result, or a diverged run's last good weights."""

    source: Source
    preset: str | None
    overrides: dict[str, Any]
    old: Model | None = None
    out: Path | None = None
    resume: bool = False
    callbacks: Sequence[Callback] = ()
    team: Processes | None = None
    described: Described = field(default_factory=Described)
    force: bool = False
    seeds: int = 1
    model: Model | None = None
    split: Split = field(init=False)

    def run(self) -> None:
        self.writes = self.team is None or self.team.rank == 0
        self.workspace = Workspace(self.out, self.writes) if self.out else None
        with self.workspace.locked() if self.workspace else nullcontext():
            unfinished = self._prepare()
            if self.seeds > 1 and not self._is_measured():
                raise InputError("several seeds need held-out events to score, and this run scores none")
            try:
                if unfinished:
                    self._train()
                    self._describe()
                    if self.replacement and self.model:
                        self.replacement.make_way(self.model)
                    self._save(self.out)
            except (KeyboardInterrupt, OSError) as stop:
                if self.workspace and self.workspace.can_resume():
                    stop.add_note("Repeat the command with --resume to continue.")
                raise
            except DivergedError as error:
                self._keep_last_good(error)
                raise
            if self._lacks_seeds():
                self._add_seeds()

    def _lacks_seeds(self) -> bool:
        done = self.model.report.get("seeds", {}).get("seeds", ()) if self.model else ()
        return self.seeds not in (1, len(done))

    def _is_measured(self) -> bool:
        return bool(self.settings.eval_every and len(self.split.validation) + len(self.split.test))

    def _add_seeds(self) -> None:
        """The first seed's model stays: keeping the best would be choosing on the test."""
        assert self.model is not None
        reports = [self.model.report]
        for step in range(1, self.seeds):
            other = copy(self)
            other.settings = self.settings.changed(seed=(self.settings.seed + step) % 2**63)
            other.workspace = None
            other._train(only_measure=True)
            assert other.model is not None
            reports.append(other.model.report)
        self.model.report["seeds"] = over_seeds(reports)
        if self.out and self.writes:
            save_model(self.model, self.out)

    def _prepare(self) -> bool:
        """Reads the data and settles the settings. False if the first seed's run has finished already."""
        workspace = self.workspace
        stored = workspace.stored_settings() if workspace and self.resume else None
        finished = self._model_at_out() if self.resume and not stored else None
        self._read(stored or (finished.learner.settings.to_dict() if finished else None))
        if stored:
            self.settings = resumed_settings(stored, self.preset, self.overrides)
        elif finished and self._has_made(finished):
            before = finished.learner.settings
            self.settings = resumed_settings(before.to_dict(), self.preset, self.overrides)
            if all(getattr(self.settings, name) == getattr(before, name) for name in RUN_LENGTH):
                self.model = finished
                if not self._lacks_seeds():
                    warnings.warn(f"{self.out} is finished: there is nothing to resume", stacklevel=4)
                    return False
        elif self.old is not None:
            self.settings = continued_settings(self.old, self.split, self.preset, self.overrides)
        elif finished:
            raise InputError(
                f"{self.out} is a finished model of other data. Leave --resume out to replace it"
            )
        else:
            self.settings = presets.resolve(
                self.split, self.preset or "auto", **self._named_types() | self.overrides
            )
        if self.settings.times:
            if not (self.split.log.has_clock or self.old):
                raise InputError("--times needs a log with times. Name their column with --time-col")
            self.split = self.split.with_log(with_gaps(self.split.log))
        self._take_own_descriptions()
        if self.model:
            self.features = self.described.features(self.settings, self.split.log.items, self.old)
            if bool(self.features) != bool(self.model.features):
                raise InputError("the first seed had other descriptions of its items. Repeat its command")
            return False
        self.replacement = None
        if self.out and self.writes:
            self.replacement = Replacement.checked(self.out, self.split, self.old, self.settings, self.force)
        items = len(self.split.log.items)
        check_memory(
            self.settings, items, self.split.train, processes_sharing(self.team, self.settings.device)
        )
        run: dict[str, Any] = {"data": fingerprint(self.split), "settings": self.settings.to_dict()}
        run["from"] = self.old.version if self.old else ""
        self.features = self.described.features(self.settings, self.split.log.items, self.old)
        run["features"] = self.described.checksum() if self.features else 0
        run["features"] += input_checksum(self.split, self.settings)
        if workspace and stored:
            workspace.check_features(run["features"])
        if workspace and not stored:
            if (self.settings.block or self.settings.own_loss) and workspace.holds(run):
                raise InputError(
                    f"{workspace.folder} holds an unfinished run, and your code may have changed since. "
                    "Pass resume=True to continue it, or delete that folder"
                )
            workspace.take_up(run)
        if self.team is not None:
            self.team.join(np.zeros(0))  # no rank allocates until all have measured what is free
        self.resuming = bool(stored or (workspace and workspace.holds(run)))
        if self.out and self.writes and not self.resuming:
            check_disk(self.settings, items, self.out)
            if self.resume:
                warnings.warn(
                    "there is no checkpoint to resume from: starting from the beginning", stacklevel=4
                )
        return True

    def _named_types(self) -> dict[str, Any]:
        """Types that are only found stay out of the input, as they have not paid on validation data."""
        named = "event_col" in self.source.reading and self.overrides.get("model", Settings.model) == "sasrec"
        return {"event_types": presets.input_types(self.split.log)} if named else {}

    def _take_own_descriptions(self) -> None:
        log, given = self.split.log, self.described
        if self.settings.preset == "auto" and not (given.info.texts() or given.vectors):
            self.described = given.with_own(log)
            if self.described.info.texts():
                logger.info(
                    f"the log's own {' and '.join(log.descriptions)} of each item serves as an items file"
                )

    def _has_made(self, finished: Model) -> bool:
        if self.old and self.old.version == finished.version:  # having learnt the log, it splits it otherwise
            return is_training_log(finished, self.split.log)
        return finished.report.get("data", {}).get("fingerprint") == fingerprint(self.split)

    def _read(self, stored: dict[str, Any] | None) -> None:
        old, given = self.old, self.source.data
        if isinstance(given, Split):
            log = given.log
            if old:
                check_numbering(given, old.items.grown(log.items))
        else:
            self.source = self.source.as_read_for(old) if old else self.source
            values = stored or (old and inherited_values(old, self.preset))
            values = values or (presets.FOR_USE if self.preset in (None, "auto") else {})
            options = self.source.split_options((values | self.overrides).get("visits", False))
            log, cuts = self.source.parts(options)
            log = log.in_catalogue(old.items.grown(log.items)) if old else log
        self.learnt = learnt_events(old, log) if old else np.zeros(len(log.users), np.int64)
        if isinstance(given, Split):
            self.split = without_learnt(given, self.learnt)
        else:
            self.split = split_log(log, cuts, options, self.source.date_order, self.learnt)
            logger.info(f"split: {self.split.description}")
            logger.info(
                f"{log.histories.events:,} events, {len(log.users):,} users, {len(log.items):,} items"
            )
        if old:
            logger.info(f"continuing the old model, with {len(log.items) - len(old.items):,} new items")
        check_item_info(self.described.info, log.items)

    def _train(self, only_measure: bool = False) -> None:
        workspace, settings, split = self.workspace, self.settings, self.split
        first_weights = self.old.learner.network.state_dict() if self.old else {}
        measured: State = {}
        fits_mixer = settings.signals == "auto" and len(split.validation)
        has_first = bool(not settings.refit or self._is_measured() or fits_mixer)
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
        rehearsal = copy(self)
        rehearsal.callbacks, rehearsal.workspace = (), None
        short = settings.changed(epochs=-(-settings.epochs // 3), eval_every=0)
        learner = rehearsal._stage(
            Mixing(inner), short, first_weights, self.shares.rehearsal, refit=False
        ).learner
        return learner.signals.mixer if learner.signals else None

    def _mixing(self, split: Split, mixer: Mixer | None = None) -> Mixing:
        return Mixing(split, self.old.learner.signals if self.old else None, self.learnt, mixer)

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
            data_options=self.source.to_remember(),
        )
        if diverged:
            self._describe()
            self.model.footprint = self._footprint(split)
            raise diverged
        return self.model

    def _describe(self) -> None:
        """Adds the described items that have no events, and keeps what is said of all."""
        assert self.model is not None
        if self.features:
            self.model = with_described(self.model, self.features)
            if self.model.added:
                logger.info(f"added {self.model.added:,} items that have no events, from their descriptions")
        for info in (*([self.old.item_info] if self.old else []), self.described.info):
            self.model.describe(info)

    def _counts(self, split: Split) -> np.ndarray:
        items = len(split.log.items)
        if self.old is None:
            return popularity(split.train, items)
        before = np.pad(self.old.counts, (0, items - len(self.old.items)))
        if self.old.footprint is None:  # right if the log holds the old events too, and near enough otherwise
            return np.maximum(before, popularity(split.train, items))
        return before + popularity(split.train.after(self.learnt), items)

    def _footprint(self, split: Split) -> Footprint:
        own = Footprint.of(split.log, np.maximum(split.train.lengths, self.learnt))
        return own if self.old is None or self.old.footprint is None else self.old.footprint.joined(own)

    def _save(self, out: Path | None) -> None:
        if out and self.model and self.writes:
            save_model(self.model, out)
        if self.workspace:
            self.workspace.clear()

    def _keep_last_good(self, error: DivergedError) -> None:
        out = self.out
        if out and is_model(out):  # a failed run never replaces a model
            out = out.with_name(f"{out.name}.diverged")
        self._save(out)
        if out and self.model:
            error.args = (f"{error}. The last good weights are in {out}",)

    def _model_at_out(self) -> Model | None:
        if self.out is None or not is_model(self.out):
            return None
        machine = {
            name: self.overrides[name] for name in ("backend", "device", "block") if name in self.overrides
        }
        model = load_model(self.out, **machine)
        return None if model.report.get("stopped") == "divergence" else model
