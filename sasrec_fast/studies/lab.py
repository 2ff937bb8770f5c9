"""The runner that all studies share: one log, one set of base settings, one cache of trained runs."""

import hashlib
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from filelock import Timeout

from ..data import HeldOut, Split
from ..errors import InputError
from ..spec.settings import MACHINE_SETTINGS, Settings
from ..training.events import Epoch, Event
from ..training.presets import DENSE_FROM, LogShape, resolve
from .cache import Cache, Entry
from .machine import describe
from .options import LABELS, STUDIED_SPAN, StudyOptions
from .runs import NOT_RUN, OUT_OF_MEMORY, Job, Run, perform

MARKOV = {"blocks": 0, "tied_output": False, "positions": "none"}
NO_POSITIONS = {"positions": "none"}
PROTOCOL_SETTINGS = ("select", "exclude_seen", "validation_users", "test_users")

# What every model takes from the base settings, and what the whole-sequence GRU takes as well.
_SHARED = ("dim", "seed", *PROTOCOL_SETTINGS, *MACHINE_SETTINGS)
_SHARED_WITH_GRU = ("max_len", "dropout", "batch_size", "windows", "epochs", "patience", "eval_every")

_QUICK_EVENTS = 60_000
_QUICK_SETTINGS = {"batch_size": 32, "eval_every": 4, "validation_users": 2_000}
_QUICK_EPOCHS, _QUICK_RIVAL_EPOCHS = 12, 4
_SECONDS_BETWEEN_LINES = 30


class Lab:
    def __init__(
        self, study: str, split: Split, options: StudyOptions, cache: Cache, tell: Callable[[str], None]
    ) -> None:
        self.options, self.cache, self.tell = options, cache, tell
        self.split = split = sample_users(split, _QUICK_EVENTS) if options.quick else split
        if not (len(split.validation) and len(split.test)):
            raise InputError(
                "a study needs validation and test events, and this split has none. "
                "Leave one out needs users with 3 events or more"
            )
        shape = LogShape.of(split)
        paper = "paper-dense" if shape.targets >= DENSE_FROM * shape.users else "paper-sparse"
        self.preset = options.chosen_preset(study) or paper
        self.fingerprint = _fingerprint(split)
        self.runs: list[Run] = []
        self.cuts: dict[str, None] = {}  # how runs were shortened, in the order met
        # Studies are of the network, so they leave signals out unless asked. All models have fp32.
        self._changes: dict[str, Any] = {"signals": "none", "precision": "fp32"}
        self._changes |= (_QUICK_SETTINGS if options.quick else {}) | dict(options.settings)
        self._unshortened = resolve(split, self.preset, **self._changes)
        self.base = self._shortened(self._unshortened)
        if not self.base.eval_every:
            raise InputError("a study chooses epochs on validation: eval_every cannot be 0")

    def job(self, model: str, **changes: Any) -> Job:
        """One of `LABELS`. A rival has its own paper's settings, at the base's width."""
        if model in ("reference", "tuned"):
            settings = self.base.changed(model="reference", lazy_adam=False, muon=0.0)
        elif model == "span":
            settings = self.base.changed(attention_span=STUDIED_SPAN, padding="masked")
        elif model in ("sasrec", "markov"):
            settings = self.base.changed(**(MARKOV if model == "markov" else {}))
        else:
            names = [*_SHARED, *(_SHARED_WITH_GRU if model == "gru" else ())]
            shared = {name: getattr(self._unshortened, name) for name in names}
            if model == "popularity":
                del shared["dim"]
            if model in ("gru4rec", "popularity") or shared["precision"] != "bf16":
                del shared["precision"]
            settings = self._shortened(resolve(self.split, self.preset, model=model, **shared))
        return Job(LABELS[model], settings.changed(**changes), tuned=model == "tuned")

    def variant(self, name: str, **changes: Any) -> Job:
        return Job(name, self.base.changed(**changes))

    def train(self, jobs: Sequence[Job]) -> list[Run]:
        """Takes first what no other process is working on, and then waits for the rest."""
        runs: dict[int, Run] = {}
        for wait in (False, True):
            for index, job in enumerate(jobs):
                label = f"[{index + 1}/{len(jobs)}] " * (len(jobs) > 1) + job.name
                if index not in runs:
                    with suppress(Timeout):
                        runs[index] = self._obtain(job, label, wait)
        ordered = [runs[index] for index in range(len(jobs))]
        self.runs += ordered
        return ordered

    def train_seeds(self, jobs: Sequence[Job]) -> list[list[Run]]:
        """For each job, its runs with each seed. All of one seed come before any of the next."""
        seeds = range(self.base.seed, self.base.seed + self.options.seeds)
        runs = self.train([job.changed(seed=seed) for seed in seeds for job in jobs])
        return [runs[index :: len(jobs)] for index in range(len(jobs))]

    def timed(self, key: Mapping[str, Any], measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """A measurement, which is reused only on the same kind of machine with as many threads."""
        key = {**key, "data": self.fingerprint, "machine": describe(), "full": self.options.full}
        if self.options.timing == "reuse" and (entry := self.cache.read(key)):
            return entry.facts
        facts = measure()
        self.cache.write(key, Entry(facts, {}))
        return facts

    def _obtain(self, job: Job, label: str, wait: bool) -> Run:
        key = {"data": self.fingerprint, **job.key()}
        # Only the models that the attention study looks into are stored whole.
        keep = job.key() in (self.variant("").key(), self.variant("", **NO_POSITIONS).key())
        if run := self._stored(job, key, keep):
            self.tell(f"{label}: from the cache")
            return run
        if not self.options.train:
            return Run(job, NOT_RUN)
        if wait:
            self.tell(f"{label}: waiting for another process")
        with self.cache.claim(key, wait):
            if run := self._stored(job, key, keep):
                return run
            self.tell(f"{label}: training for up to {job.settings.epochs} epochs")
            started = time.monotonic()
            entry = perform(job, self.split, keep, self._progress())
            if entry.facts["status"] != OUT_OF_MEMORY:  # there may be more next time
                self.cache.write(key, entry)
        run = Run.of(job, entry)
        kept = f"validation NDCG@10 {run.best_validation:.4f} at epoch " if run.done else ""
        self.tell(f"{label}: {kept}{run.ending()}, in {time.monotonic() - started:.0f} s")
        return run

    def _stored(self, job: Job, key: Mapping[str, Any], needs_weights: bool) -> Run | None:
        entry = self.cache.read(key)
        run = Run.of(job, entry) if entry else None
        return None if run and run.done and needs_weights and not run.weights else run

    def _progress(self) -> Callable[[Event], None]:
        last = time.monotonic()

        def callback(event: Event) -> None:
            nonlocal last
            if isinstance(event, Epoch) and time.monotonic() - last > _SECONDS_BETWEEN_LINES:
                last = time.monotonic()
                self.tell(f"  epoch {event.epoch}: loss {event.loss:.4f}, best at {event.best_epoch}")

        return callback

    def _shortened(self, settings: Settings) -> Settings:
        options, epochs, patience = self.options, settings.epochs, settings.patience
        limit = options.model_epochs.get(settings.model, options.epochs)
        if limit or options.quick:
            slow = settings.model in ("caser", "gru4rec")
            epochs = min(epochs, limit or (_QUICK_RIVAL_EPOCHS if slow else _QUICK_EPOCHS))
        if options.patience:
            patience = min(patience or options.patience, options.patience)
        who = LABELS[settings.model]
        cuts = [f"at most {epochs} epochs instead of {settings.epochs}"] * (epochs < settings.epochs)
        if patience != settings.patience and patience < epochs:
            cuts.append(f"a patience of {patience} epochs instead of {settings.patience or 'none'}")
        if cuts:
            self.cuts[f"{who}: {', and '.join(cuts)}."] = None
        return settings.changed(epochs=epochs, patience=patience)


def sample_users(split: Split, events: int) -> Split:
    """Whole users, drawn at random, who have about that many events, and only the items that they have."""
    histories = split.log.histories
    if histories.events <= events:
        return split
    order = np.random.default_rng(0).permutation(len(histories))
    chosen = np.zeros(len(histories), bool)
    chosen[order[: np.searchsorted(histories.lengths[order].cumsum(), events) + 1]] = True
    chosen &= histories.lengths > 0
    log, rows = split.log.where(np.repeat(chosen, histories.lengths)), chosen.cumsum() - 1

    def kept(cases: HeldOut) -> HeldOut:
        cases = cases.select(chosen[cases.users])
        return replace(cases, source=log.histories, users=rows[cases.users])

    train = log.histories.head(split.train.lengths[chosen])
    return Split(log, train, kept(split.validation), kept(split.test), split.description)


def _fingerprint(split: Split) -> str:
    """Of the events, and of exactly where they were cut."""
    digest = hashlib.sha256(split.log.fingerprint.encode())
    held_out = [part for cases in (split.validation, split.test) for part in (cases.users, cases.places)]
    held_out += [cases.sizes for cases in (split.validation, split.test) if cases.sizes is not None]
    for array in (split.train.offsets, *held_out):
        digest.update(len(array).to_bytes(8, "little"))
        digest.update(np.ascontiguousarray(array, np.int64).data)
    return digest.hexdigest()[:32]
