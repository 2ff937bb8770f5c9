"""From a split to a stored model: settling the settings, resuming, continuing an old model, refitting."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ..data import Split
from ..errors import InputError
from ..learner import Learner, Processes
from ..settings import MACHINE_SETTINGS, NETWORK_SETTINGS, Settings
from ..training import loop, presets
from ..training.capacity import check_disk, check_memory
from ..training.checkpoint import Checkpoint, fingerprint
from ..training.distributed import processes_sharing
from ..training.events import Callback
from ..training.models import make_learner, settings_from
from ..training.outcome import DivergedError, Outcome
from .leaks import warn_of_leak
from .storage import Model, is_model, load_model, save_model
from .workspace import Workspace

# A trained model is near a good optimum, which the rate that trained it from nothing would leave.
_CONTINUED_LR_FACTOR = 0.25
_FIXED_BY_WEIGHTS = ("model", *(name for name in NETWORK_SETTINGS if not name.startswith("dropout")))
_FREE_ON_RESUME = ("epochs", "patience", *MACHINE_SETTINGS)


@dataclass(eq=False, kw_only=True)
class Fitting:
    """One call of `Recommender.fit`. `model` is its result, or a diverged run's last good weights."""

    split: Split
    preset: str | None
    overrides: dict[str, Any]
    old: Model | None = None
    out: Path | None = None
    resume: bool = False
    callbacks: Sequence[Callback] = ()
    team: Processes | None = None
    titles: dict[str, str] = field(default_factory=dict)
    model: Model | None = None

    def run(self) -> None:
        self.writes = self.team is None or self.team.rank == 0
        self.workspace = Workspace(self.out, self.resume, self.writes) if self.out else None
        stored = self.workspace and self.workspace.stored_settings()
        if self.resume and not stored and (finished := self._finished_run()):
            before = finished.learner.settings
            self.settings = self._resumed_settings(before.to_dict())
            if (self.settings.epochs, self.settings.patience) == (before.epochs, before.patience):
                warnings.warn(f"{self.out} is finished: there is nothing to resume", stacklevel=3)
                self.model = finished
                return
        else:
            self.settings = self._resumed_settings(stored) if stored else self._new_settings()
        sharing = processes_sharing(self.team, self.settings.device)
        check_memory(self.settings, len(self.split.log.items), self.split.train, sharing)
        if self.team is not None:
            self.team.join(np.zeros(0))  # no rank allocates until all have measured what is free
        if self.out and self.workspace and self.writes and not stored:
            check_disk(self.settings, len(self.split.log.items), self.out)
            if self.resume:
                warnings.warn(
                    "there is no checkpoint to resume from: starting from the beginning", stacklevel=3
                )
            elif self.workspace.can_resume():
                warnings.warn(
                    "starting again; --resume would have continued the unfinished run", stacklevel=3
                )
        try:
            self._train(fresh=not stored)
            self._save(self.out)
        except (KeyboardInterrupt, OSError) as stop:
            if self.workspace and self.workspace.can_resume():
                stop.add_note("Repeat the command with --resume to continue.")
            raise
        except DivergedError as error:
            self._keep_last_good(error)
            raise

    def _train(self, fresh: bool) -> None:
        workspace, settings, split = self.workspace, self.settings, self.split
        if workspace and fresh:
            workspace.clear()
        selection = workspace and not fresh and workspace.selection()
        if selection:
            report, epochs = selection["report"], selection["epochs"]
            if report["data"]["fingerprint"] != fingerprint(split):
                raise InputError("the unfinished run had other data. Leave --resume out to start again")
        elif settings.refit and not (settings.eval_every and len(split.validation) + len(split.test)):
            report, epochs = {}, []
        else:
            first = self._stage(split, workspace.checkpoint if workspace else None, None)
            if not settings.refit:
                return
            report, epochs, self.model = first.report, first.epochs, None
            del first
            if workspace:
                workspace.keep_selection(report, epochs)
        final = self._stage(
            split.refit(), workspace.refit_checkpoint if workspace else None, report.get("best_epoch")
        )
        refit = {key: final.report[key] for key in ("epochs", "loss", "train_seconds")}
        data = final.report["data"] | {"fingerprint": fingerprint(split)}
        final.report = (report or final.report) | {"refit": refit, "data": data}
        final.epochs = epochs + [epoch | {"refit": True} for epoch in final.epochs]

    def _stage(self, split: Split, checkpoint: Checkpoint | None, last_epoch: int | None) -> Model:
        learner = make_learner(self.settings, len(split.log.items), len(split.log.users))
        if self.old is not None:
            _inherit_weights(learner, self.old.learner)
        callbacks = [*([self.workspace.log] if self.workspace else []), *self.callbacks]
        try:
            outcome = loop.train(
                learner,
                split,
                callbacks=callbacks,
                team=self.team,
                checkpoint=checkpoint,
                last_epoch=last_epoch,
            )
        except DivergedError as error:
            self.model = self._model(learner, split, error.outcome) if error.usable else None
            raise
        self.model = self._model(learner, split, outcome)
        return self.model

    def _model(self, learner: Learner, split: Split, outcome: Outcome) -> Model:
        log, old = split.log, self.old
        counts = split.train.item_counts(learner.items)
        # Right if the log holds the old events too, and near enough if it has only new ones.
        if old is not None:
            np.maximum(counts[: len(old.counts)], old.counts, out=counts[: len(old.counts)])
        titles = (old.titles if old else {}) | self.titles
        known = (log.items.rows(titles) > 0).tolist()
        data = {
            "events": log.histories.events,
            "users": len(log.users),
            "items": len(log.items),
            "training_events": split.train.events,
            "split": split.description,
            "log": log.fingerprint,
            "fingerprint": fingerprint(split),
        }
        return Model(
            learner,
            log.items,
            counts,
            users=log.users if learner.knows_users else None,
            titles={item: title for (item, title), kept in zip(titles.items(), known, strict=True) if kept},
            report=outcome.to_dict() | {"data": data},
            epochs=[asdict(epoch) for epoch in outcome.epochs],
        )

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

    def _new_settings(self) -> Settings:
        if self.old is None:
            return presets.resolve(self.split, self.preset or "auto", **self.overrides)
        old = self.old.learner.settings.to_dict()
        if self.old.learner.knows_users:
            raise InputError(f"a {old['model']} model has a row for each user, and cannot be continued")
        _refuse_changes(old, self.overrides, _FIXED_BY_WEIGHTS, "the model that --from continues")
        if self.preset or old["preset"] == "imported":
            values = {name: old[name] for name in _FIXED_BY_WEIGHTS} | self.overrides
            values = presets.resolve(self.split, self.preset or "auto", **values).to_dict()
        else:
            values = {name: value for name, value in old.items() if name not in MACHINE_SETTINGS}
            values |= presets.sample_sizes(self.split) | self.overrides
        if not self.overrides.keys() & {"lr", "lr_factor"}:
            # Adam moves as far in a step on few events as on many, and would forget what they leave out.
            share = min(1.0, max(1, self.split.train.events) / max(1, int(self.old.counts.sum())))
            values["lr_factor"] = _CONTINUED_LR_FACTOR * math.sqrt(share)
        elif "lr_factor" not in self.overrides:
            values["lr_factor"] = 1.0  # a rate that is asked for is not cut by an earlier continuation
        if "seed" not in self.overrides:
            # The old seed would repeat negatives and dropout masks that the model has learnt by heart.
            values["seed"] = (old["seed"] + 1) % 2**63
        if values["eval_every"]:
            warn_of_leak(self.old.report, self.split, "the old model")
        return settings_from(values)

    def _resumed_settings(self, stored: dict[str, Any]) -> Settings:
        asked = self.overrides | ({"preset": self.preset} if self.preset else {})
        fixed = [name for name in stored if name not in _FREE_ON_RESUME]
        _refuse_changes(stored, asked, fixed, "the run that --resume continues")
        return settings_from(stored | self.overrides)

    def _finished_run(self) -> Model | None:
        """The model at `out`, if this run made it. `resume` replaces no other but one that it continues."""
        if self.out is None or not is_model(self.out):
            return None
        machine = {name: self.overrides[name] for name in ("backend", "device") if name in self.overrides}
        model = load_model(self.out, **machine)
        if model.report.get("stopped") == "divergence":
            return None
        if model.report.get("data", {}).get("fingerprint") == fingerprint(self.split):
            return model
        if self.old is None:
            raise InputError(
                f"{self.out} is a finished model of other data. Leave --resume out to replace it"
            )
        return None


def _refuse_changes(old: dict[str, Any], asked: dict[str, Any], names: Sequence[str], whose: str) -> None:
    for name in names:
        if name in asked and asked[name] != old[name]:
            raise InputError(f"{whose} has {name} {old[name]!r}, which cannot become {asked[name]!r}")


def _inherit_weights(learner: Learner, old: Learner) -> None:
    """Old items keep their rows. New ones keep their fresh, small values."""
    state = learner.network.state_dict()
    for name, tensor in old.network.state_dict().items():
        state[name][tuple(map(slice, tensor.shape))] = tensor
