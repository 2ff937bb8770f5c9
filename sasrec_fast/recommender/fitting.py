"""From data to a stored model: splitting, settling the settings, resuming and saving."""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..data import Split
from ..data.gaps import with_gaps
from ..data.read import split_log
from ..errors import InputError
from ..model.learner import Processes
from ..spec.settings import Settings
from ..training import presets
from ..training.capacity import check_disk, check_memory
from ..training.checkpoint import fingerprint, input_checksum
from ..training.distributed import processes_sharing
from ..training.events import Callback
from ..training.outcome import DivergedError
from .continuing import (
    RUN_LENGTH,
    continued_settings,
    inherited_values,
    moved_settings,
    resumed_settings,
)
from .describing import Described
from .model import Model
from .placing import Placing
from .replacing import Replacement
from .seeds import over_seeds
from .source import Source, check_numbering, logger, without_learnt
from .stages import Stages, is_measured
from .storage import is_model, load_model, save_model
from .titles import check_item_info
from .unlearnt import is_training_log, learnt_events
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
        self.workspace = workspace = Workspace(self.out, self.writes) if self.out else None
        self.placing = Placing(self.overrides, self.team)
        with workspace.locked() if workspace else nullcontext():
            self.has_items_file = bool(self.described.info.ids)
            stored = workspace.stored_settings() if workspace and self.resume else None
            finished = self._model_at_out() if self.resume and not stored else None
            self._read(stored or (finished.learner.settings.to_dict() if finished else None))
            try:
                while not self._device_held(stored, finished):
                    pass  # the CPU takes over
            finally:
                self.placing.give_back(self.model)

    def _device_held(self, stored: dict[str, Any] | None, finished: Model | None) -> bool:
        try:
            self._complete(self._prepare(stored, finished))
        except RuntimeError as error:
            if not self.placing.gives_way(error):
                raise
            self.model = None
            return False
        return True

    def _complete(self, unfinished: bool) -> None:
        if self.seeds > 1 and not is_measured(self.settings, self.split):
            raise InputError("several seeds need held-out events to score, and this run scores none")
        try:
            if unfinished:
                self._train()
                if self.replacement and self.model:
                    self.replacement.make_way(self.model, self.has_items_file)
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

    def _add_seeds(self) -> None:
        """The first seed's model stays: keeping the best would be choosing on the test."""
        assert self.model is not None
        reports = [self.model.report]
        for step in range(1, self.seeds):
            other = self._stages(self.settings.changed(seed=(self.settings.seed + step) % 2**63), None)
            other.train(only_measure=True)
            assert other.model is not None
            reports.append(other.model.report)
        self.model.report["seeds"] = over_seeds(reports)
        if self.out and self.writes:
            save_model(self.model, self.out)

    def _prepare(self, stored: dict[str, Any] | None, finished: Model | None) -> bool:
        """Settles the settings. False if the first seed's run has finished already."""
        workspace, begun = self.workspace, None
        if stored:
            self.settings = self._resumed(stored)
        elif finished and self._has_made(finished):
            before = finished.learner.settings
            self.settings = self._resumed(before.to_dict() | finished.trained_with)
            if all(getattr(self.settings, name) == getattr(before, name) for name in RUN_LENGTH):
                self.model = finished
                if not self._lacks_seeds():
                    warnings.warn(f"{self.out} is finished: there is nothing to resume", stacklevel=5)
                    return False
        elif finished and self.old is None:
            raise InputError(
                f"{self.out} is a finished model of other data. Leave --resume out to replace it"
            )
        elif begun := self._begun_by_this_command():
            self.settings = self.placing.settings(partial(moved_settings, begun), self.split, begun["device"])
        else:
            self.settings = self.placing.settings(self._new_settings, self.split)
        if self.settings.times:
            if not (self.split.log.has_clock or self.old):
                raise InputError("--times needs a log with times. Name their column with --time-col")
            self.split = self.split.with_log(with_gaps(self.split.log))
        self._take_own_descriptions()
        if self.model:
            self.features = self.described.features(self.settings, self.split.log.items, self.old)
            if bool(self.features or (self.old and self.old.features)) != bool(self.model.features):
                raise InputError("the first seed had other descriptions of its items. Repeat its command")
            return False
        self.replacement = None
        if self.out and self.writes:
            self.replacement = Replacement.checked(
                self.out, self.source, self.split, self.old, self.settings, self.force
            )
        items = len(self.split.log.items)
        check_memory(
            self.settings, items, self.split.train, processes_sharing(self.team, self.settings.device)
        )
        run: dict[str, Any] = {"data": fingerprint(self.split), "settings": begun or self.settings.to_dict()}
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
                    "there is no checkpoint to resume from: starting from the beginning", stacklevel=5
                )
        return True

    def _new_settings(self, overrides: dict[str, Any]) -> Settings:
        if self.old is not None:
            return continued_settings(self.old, self.split, self.preset, overrides)
        return presets.resolve(self.split, self.preset or "auto", **self._named_types() | overrides)

    def _resumed(self, values: dict[str, Any]) -> Settings:
        recipe = partial(resumed_settings, values, self.preset)
        return self.placing.settings(recipe, self.split, begun_on=values.get("device", "cpu"))

    def _begun_by_this_command(self) -> dict[str, Any] | None:
        """The settings of an unfinished run, which may differ from today's in what `auto` found then."""
        begun = self.workspace.begun_settings(fingerprint(self.split)) if self.workspace else None
        if begun is None:
            return None
        of_preset = presets.PRESETS.get(begun["preset"], {"precision": "auto"})
        asked = {"device": "auto"} | of_preset | self.overrides
        then = {name: begun[name] for name in ("device", "precision") if asked.get(name) == "auto"}
        return begun if self._new_settings(self.overrides | then).to_dict() == begun else None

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

    def _stages(self, settings: Settings, workspace: Workspace | None) -> Stages:
        return Stages(
            split=self.split,
            settings=settings,
            old=self.old,
            learnt=self.learnt,
            described=self.described,
            features=self.features,
            data_options=self.source.to_remember(),
            workspace=workspace,
            resuming=workspace is not None and self.resuming,
            callbacks=self.callbacks,
            team=self.team,
        )

    def _train(self) -> None:
        stages = self._stages(self.settings, self.workspace)
        try:
            stages.train()
            stages.describe()
        finally:
            self.model = stages.model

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
        model = load_model(self.out, **{name: value for name, value in machine.items() if value != "auto"})
        return None if model.report.get("stopped") == "divergence" else model
