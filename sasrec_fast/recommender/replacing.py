"""What happens before a run replaces a model: the two are compared, and the old one is kept."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..data import HeldOut, ItemInfo, Split
from ..disk.atomic import is_fixed, replacing_folder
from ..errors import InputError
from ..evaluation.evaluator import evaluate
from ..model.learner import Learner
from ..spec.settings import Settings
from .model import Model
from .source import Source, logger
from .storage import (
    MANIFEST,
    OWN_FILES,
    check_destination,
    copy_files,
    is_model,
    is_whole,
    load_model,
    own_block_version,
    save_model,
)
from .unlearnt import is_training_log, learnt_events, learnt_when_measured

# These mark a break, not a bad night: seeds and a day's events move a model's NDCG by a few percent.
_LEAST_OVERLAP, _LEAST_EVENTS, _LEAST_NDCG, _LEAST_OF_REPORTED = 0.5, 0.5, 0.7, 1 / 3
_STANDARD_ERRORS = 3
_FEWEST_USERS, _MOST_CASES = 30, 8_000


class WorseModelError(InputError):
    """A model was not replaced, because the new one or its data is clearly worse."""


@dataclass(frozen=True, eq=False)
class Replacement:
    folder: Path
    split: Split
    continued: str | None  # the version of the model that the run starts from
    force: bool

    @classmethod
    def checked(
        cls, folder: Path, source: Source, split: Split, start: Model | None, settings: Settings, force: bool
    ) -> "Replacement | None":
        """Refuses broken data before any training. None where there is nothing to replace."""
        if not is_model(folder):
            return None
        for name in ("previous", "refused"):
            check_destination(beside(folder, name))
        replacement = cls(folder, split, start.version if start else None, force)
        old = None if force else _intact(folder, settings)
        if old and (fault := replacement._fault_in_ids(old) or replacement._fault_in_size(old, source)):
            raise WorseModelError(f"{folder} was not replaced: {fault}. Check the log, or pass --force")
        return replacement

    def make_way(self, new: Model, has_items_file: bool) -> None:
        """Keeps the old model for `roll_back`, or sets the new one aside and raises."""
        if (old := _intact(self.folder, new.learner.settings)) is None:
            warnings.warn(f"{self.folder} cannot be loaded, so it is replaced unchecked", stacklevel=4)
        else:
            if not (has_items_file or self.continued or self._fault_in_ids(old)):
                _keep_rules(old, new)
            if not self.force:
                self._compare(old, new)
        if old or is_whole(self.folder):
            _keep_as_previous(self.folder)

    def _compare(self, old: Model, new: Model) -> None:
        if not (fault := self._fault_in_ranking(old, new) or self._fault_in_report(old, new)):
            return
        if is_training_log(old, self.split.log):  # no export broke: this is an experiment with settings
            warnings.warn(f"{self.folder} is replaced by a worse model: {fault}", stacklevel=5)
            return
        save_model(new, refused := beside(self.folder, "refused"))
        raise WorseModelError(
            f"{self.folder} was not replaced: {fault}. The new model is in {refused}. "
            "Check the log, or pass --force"
        )

    def _fault_in_ids(self, old: Model) -> str | None:
        log = self.split.log
        events, rows = log.histories.item_counts(len(log.items))[1:], old.items.rows(log.items)
        # Either share may be low for a good reason: a catalogue that has grown, or a log of one day.
        known = events[rows > 0].sum() / max(1, events.sum())
        kept = old.counts[rows[events > 0]].sum() / max(1, old.counts.sum())
        if max(known, kept) < _LEAST_OVERLAP:
            stranger = log.items.texts([1 + np.argmax(events * (rows == 0))])[0]
            return (
                f"it knows the items of only {known:.0%} of the log's events. The log's ids look like "
                f"{stranger!r}, and the model's like {old.items.texts([1 + old.counts[1:].argmax()])[0]!r}"
            )
        return None

    def _fault_in_size(self, old: Model, source: Source) -> str | None:
        before, now = old.report.get("data", {}).get("events", 0), self.split.log.histories.events
        if self.continued is None and source.filters_like(old) and now < _LEAST_EVENTS * before:
            return f"it was trained on {before:,} events, and this log has only {now:,}"
        return None

    def _fault_in_ranking(self, old: Model, new: Model) -> str | None:
        if (fair := self._fair_cases(old)) is None:
            logger.info("too few validation cases are new to the old model to compare the two on them")
            return None
        learner, cases = fair
        log, hide = self.split.log, new.learner.settings.exclude_seen
        in_old_rows = HeldOut(log.in_catalogue(old.items).histories, cases.users, cases.places, cases.sizes)
        before = _ndcg(learner, in_old_rows, hide, old.user_rows(log))
        after = _ndcg(new.measured_learner(), cases, hide, new.user_rows(log))
        figures = (
            f"on {len(cases):,} validation cases, NDCG@10 is {after.mean():.4f} for the new model "
            f"and {before.mean():.4f} for the old"
        )
        # By user, as one user's cases are not independent.
        losses = np.bincount(np.unique(cases.users, return_inverse=True)[1], before - after)
        beyond_chance = losses.mean() > _STANDARD_ERRORS * losses.std() / np.sqrt(len(losses))
        if beyond_chance and after.mean() < _LEAST_NDCG * before.mean():
            return figures
        logger.info(figures)
        return None

    def _fair_cases(self, old: Model) -> tuple[Learner, HeldOut] | None:
        """Old weights, and validation cases that they have not learnt by heart."""
        log, cases = self.split.log, self.split.validation
        if old.footprint is None and not is_training_log(old, log):
            return None
        # The new weights are from before the refit too, unless they started from the old final ones.
        learnt = None if self.continued == old.version else learnt_when_measured(old, log)
        learner = old.learner if learnt is None else old.measured_learner()
        learnt = learnt_events(old, log) if learnt is None else learnt
        cases = cases.select(cases.places >= learnt[cases.users]).sample(_MOST_CASES)
        return (learner, cases) if len(np.unique(cases.users)) >= _FEWEST_USERS else None

    def _fault_in_report(self, old: Model, new: Model) -> str | None:
        """A log with jumbled users or times defeats both models alike, so the comparison shows nothing."""
        before, after = (model.report.get("validation") or {} for model in (old, new))
        protocols = [
            (m.data_options, m.learner.settings.visits, m.learner.settings.exclude_seen) for m in (old, new)
        ]
        if protocols[0] != protocols[1] or not all("full" in report for report in (before, after)):
            return None
        was, now = before["full"]["ndcg@10"], after["full"]["ndcg@10"]
        # No figure between 0 and 1 has a variance above its mean.
        error = np.sqrt(was / before["users"] + was / after["users"])
        if now < _LEAST_OF_REPORTED * was and was - now > _STANDARD_ERRORS * error:
            return f"validation NDCG@10 has fallen from {was:.4f} in its run to {now:.4f}"
        return None


def beside(folder: Path, name: str) -> Path:
    return folder / f".{name}" if is_fixed(folder) else folder.with_name(f"{folder.name}.{name}")


def keep_for_roll_back(path: str | Path) -> None:
    """The model at `path`, if any, before one that no run has checked takes its place."""
    if not is_model(folder := check_destination(path)):
        return
    if is_whole(folder) or _intact(folder, Settings(device="cpu")):
        _keep_as_previous(folder)
    else:
        warnings.warn(f"{folder} is damaged, so it is not kept for `rollback`", stacklevel=2)


def _keep_as_previous(folder: Path) -> None:
    check_destination(previous := beside(folder, "previous"))
    with replacing_folder(previous, OWN_FILES, last=MANIFEST) as draft:
        copy_files(folder, draft)
    logger.info(f"the old model is kept in {previous}")


def roll_back(path: str | Path) -> str:
    """A model and the one that it replaced change places. Gives the version that is now at `path`."""
    folder = check_destination(path)
    if not is_model(previous := beside(folder, "previous")):
        raise InputError(
            f"there is no earlier model in {previous}: `train` and `import` keep one when they replace {path}"
        )
    version = own_block_version(previous) or load_model(previous, recorded=False).version
    if not is_model(folder):
        with replacing_folder(folder, OWN_FILES, last=MANIFEST) as restored:
            copy_files(previous, restored)
        return version
    with (
        replacing_folder(previous, OWN_FILES, last=MANIFEST) as withdrawn,
        replacing_folder(folder, OWN_FILES, last=MANIFEST) as restored,
    ):
        copy_files(folder, withdrawn)
        copy_files(previous, restored)
    return version


def _keep_rules(old: Model, new: Model) -> None:
    if old.available or old.categories.keys() - new.categories.keys():
        new.describe(ItemInfo({}, old.categories | new.categories, old.available))
        logger.info("the old model's categories and availability still hold. --items replaces them")


def _intact(folder: Path, settings: Settings) -> Model | None:
    try:
        return load_model(folder, device=settings.device, block=settings.block)
    except InputError:
        return None


def _ndcg(learner: Learner, cases: HeldOut, exclude_seen: bool, user_rows: np.ndarray) -> np.ndarray:
    options = {"protocols": ["full"], "exclude_seen": exclude_seen, "coverage": False}
    return evaluate(learner, cases, user_rows=user_rows, **options).values("full", "ndcg@10")
