"""Epochs, validation, early stopping and checkpoints, for any learner."""

import math
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..data import HeldOut, Split
from ..errors import InputError
from ..evaluation.evaluator import Evaluator, evaluate
from ..evaluation.metrics import Evaluation
from ..model.learner import Learner, Processes
from ..model.parameters import SASRecParameters
from ..signals.rules import RULES
from ..spec.settings import COUNTING_MODELS
from .checkpoint import Checkpoint, Progress, State, fingerprint
from .distributed import check_agreement
from .events import Callback, Epoch, Event, Started, Steps
from .first_weights import start_from_transitions
from .guidance import Guidance
from .interrupts import deferred_interrupt
from .mixing import Mixing
from .models import all_finite, stock_modes
from .outcome import DivergedError, Outcome
from .randomness import own_randomness, seed_generators
from .schedule import TimeLimit, epoch_rates

_PIECE_SECONDS = 0.5
_SPARE_COPY_BYTES = 64 << 20  # a larger model goes without the copy that a divergence falls back on


def train(
    learner: Learner,
    split: Split,
    *,
    callbacks: Sequence[Callback] = (),
    team: Processes | None = None,
    checkpoint: Checkpoint | None = None,
    last_epoch: int | None = None,
    mixing: Mixing | None = None,
    guidance: Guidance | None = None,
    inherited: bool = False,
    time_share: float = 1.0,
) -> Outcome:
    """Leaves the weights of the best epoch on validation in the learner, adds signals, and scores test once.

    `last_epoch` stops short without changing the schedule. `inherited` weights are trained as they are,
    whatever `init` says. The run takes `time_share` of the time limit.
    """
    if learner.settings.model not in COUNTING_MODELS:
        _check_has_targets(split, inherited)
    if learner.warm is None:
        learner.warm = split.train.item_counts(learner.items) > 0
    settings, mixing = learner.settings, mixing or Mixing(split)
    limit = TimeLimit(settings.time_limit * time_share) if settings.time_limit else None
    run = _Run(learner, split, callbacks, team, checkpoint, last_epoch or settings.epochs, guidance, limit)
    try:
        with (
            own_randomness(learner.device),
            stock_modes(),
            deferred_interrupt(checkpoint is not None) as interrupt,
        ):
            stopped = run.train(interrupt, None if inherited else mixing)
    finally:
        learner.end()
        learner.network.eval()
    return run.finish(stopped, mixing)


class _Run:
    def __init__(
        self,
        learner: Learner,
        split: Split,
        callbacks: Sequence[Callback],
        team: Processes | None,
        checkpoint: Checkpoint | None,
        last_epoch: int,
        guidance: Guidance | None,
        limit: TimeLimit | None,
    ) -> None:
        self.learner, self.split, self.callbacks, self.team = learner, split, callbacks, team
        self.checkpoint, self.last_epoch, self.guidance, self.limit = checkpoint, last_epoch, guidance, limit
        self.settings = settings = learner.settings
        self.progress = Progress()
        self.weights: State = learner.network.state_dict()  # shares the network's memory
        self.best: State = {}
        self.average: State = {}
        self.sound: State = {}  # an epoch's first weights, once they have given a finite loss
        self.size = sum(tensor.nbytes for tensor in self.weights.values())
        self.piece_steps = 1
        self.cut_short = False  # whether the time limit has ended an epoch before its last step
        self.short_users, self.users_without_negatives = _unusable_users(split, learner)
        self.validation = _sample(split.validation, settings.validation_users if settings.eval_every else -1)
        self.validator = None
        if len(self.validation) and settings.model not in RULES:  # a rule has no epochs to choose among
            self.validator = Evaluator(
                self.validation, protocols=[settings.select], team=team, coverage=False
            )

    def train(self, interrupt: threading.Event, fresh: Mixing | None) -> str:
        train, most = self.split.train, self.settings.user_events
        self.learner.begin(train.tail(most) if most else train, self.team)
        self.resume()
        if self.team is not None:
            settings = self.settings.to_dict() | {"backend": None, "device": None}
            facts = {"data": fingerprint(self.split), "settings": settings, "checkpoint": self.progress.step}
            check_agreement(self.team, facts)
        self.tell(self.started())
        progress, planned = self.progress, self.last_epoch
        if not progress.step:
            self.start_weights(fresh)
        while len(progress.epochs) < self.last_epoch:
            if self.patience_spent():
                return "patience"
            if not self.run_epoch(interrupt):
                return "divergence"
            if self.out_of_time():
                self.last_epoch = len(progress.epochs) + 1
            self.close_epoch()
            if len(progress.epochs) < self.last_epoch:
                self.pause(interrupt, epoch_ended=True)
            if self.tell(progress.epochs[-1]):
                return "callback"
        return "time" if self.cut_short or self.last_epoch < planned else "epochs"

    def start_weights(self, fresh: Mixing | None) -> None:
        network, progress, started = self.learner.network, self.progress, time.perf_counter()
        if fresh and self.settings.init == "transitions" and isinstance(network, SASRecParameters):
            start_from_transitions(network, fresh.counts, self.settings.seed, self.team)
            progress.train_seconds = progress.init_seconds = time.perf_counter() - started
        if self.guidance:  # it adds to the first rows, so comes after all that sets them
            self.guidance.start()

    def out_of_time(self) -> bool:
        """Reads the clock, which a checkpoint keeps, and which is the slowest rank's."""
        if self.limit is None:
            return False
        spent = self.progress.train_seconds - self.progress.init_seconds + self.progress.eval_seconds
        self.limit.spent = self.largest(int(1e6 * spent)) / 1e6
        return self.limit.reached

    @contextmanager
    def first_use_apart(self) -> Iterator[None]:
        """Compiling and tuning kernels could take all of a time limit, so they come on top of it."""
        backend = self.learner.backend
        before = backend.first_use_seconds()
        yield
        self.progress.init_seconds += backend.first_use_seconds() - before

    def run_epoch(self, interrupt: threading.Event) -> bool:
        """The epoch's remaining steps, in pieces whose size changes no result. False on a divergence."""
        learner, progress, epoch = self.learner, self.progress, len(self.progress.epochs) + 1
        started = time.perf_counter()
        random = np.random.default_rng([self.settings.seed, epoch])
        seed_generators(int(random.integers(2**62)), learner.device)
        rates = epoch_rates(self.settings, epoch, learner.plan_epoch(random))
        first = _copy(self.weights) if progress.best_score <= 0 and self.size <= _SPARE_COPY_BYTES else {}
        progress.train_seconds += time.perf_counter() - started
        while (done := len(progress.losses)) < len(rates):
            if self.out_of_time() and done:
                self.cut_short = True
                break
            if self.limit:
                timely = self.limit.rates(
                    self.settings, epoch, len(rates), slice(done, done + self.piece_steps)
                )
                rates[done : done + len(timely)], self.piece_steps = timely, len(timely)
            started, before = time.perf_counter(), progress.init_seconds
            learner.network.train()
            with self.first_use_apart():
                losses = self.run_piece(done, rates)
            seconds = time.perf_counter() - started
            progress.train_seconds += seconds
            seconds -= progress.init_seconds - before
            finite = math.isfinite(losses[-1])
            progress.step += len(losses) - (not finite)
            if math.isfinite(losses[0]):
                self.sound = first
            if not finite:
                return False
            progress.losses += losses
            affordable = self.largest(int(_PIECE_SECONDS * len(losses) / seconds))
            self.piece_steps = max(1, min(8 * self.piece_steps, affordable))
            if self.limit:
                self.limit.step_seconds = self.largest(int(1e6 * seconds / len(losses))) / 1e6
            self.tell(Steps(epoch, len(progress.losses), len(rates), math.fsum(losses) / len(losses)))
            if len(progress.losses) < len(rates):
                self.pause(interrupt, epoch_ended=False)
        return True

    def run_piece(self, done: int, rates: Sequence[float]) -> list[float]:
        guidance = self.guidance
        pull = guidance.next_pull(done, len(rates)) if guidance else len(rates)
        losses = self.learner.run_steps(
            done, rates[done : min(pull, done + self.piece_steps)], self.progress.step
        )
        if guidance and done + len(losses) == pull:
            guidance.pull(rates, pull)
        return losses

    def close_epoch(self) -> None:
        progress, every, epoch = self.progress, self.settings.eval_every, len(self.progress.epochs) + 1
        started = time.perf_counter()
        self.update_average(epoch)
        progress.train_seconds += time.perf_counter() - started
        validation = (
            self.validate(epoch) if every and (epoch % every == 0 or epoch == self.last_epoch) else None
        )
        before = progress.epochs[-1].train_seconds if progress.epochs else 0.0
        record = Epoch(
            epoch=epoch,
            loss=math.fsum(progress.losses) / max(1, len(progress.losses)),
            steps=len(progress.losses),
            seconds=progress.train_seconds - before,
            train_seconds=progress.train_seconds,
            eval_seconds=progress.eval_seconds,
            validation=validation,
            best_epoch=progress.best_epoch,
        )
        progress.epochs.append(record)
        progress.losses = []

    def update_average(self, epoch: int) -> None:
        if self.settings.average < 2:
            return
        self.average = self.average or _copy(self.weights)
        # Shorter at first, so that the earliest, poor weights fade quickly.
        share = max(1 / self.settings.average, 2 / (epoch + 1))
        for name, mean in self.average.items():
            mean.lerp_(self.weights[name], share) if mean.is_floating_point() else mean.copy_(
                self.weights[name]
            )

    def validate(self, epoch: int) -> dict[str, Any] | None:
        if self.validator is None:
            return None
        progress, started = self.progress, time.perf_counter()
        with self.averaged(), self.first_use_apart():
            evaluation = self.validator(self.learner)
            score = evaluation.metric(self.settings.select, "ndcg@10")
            # Ties are common among few cases, and a falling rate leaves the later weights the better ones.
            tied = score == progress.best_score and self.settings.schedule != "constant"
            if score > progress.best_score or tied:
                progress.best_epoch, progress.best_score = epoch, score
                self.best = {}  # freed first; and the last epoch's weights need no copy
                self.best = _copy(self.weights) if epoch < self.last_epoch else {}
        progress.eval_seconds += time.perf_counter() - started
        return evaluation.to_dict()

    @contextmanager
    def averaged(self) -> Iterator[None]:
        latest = _copy(self.weights) if self.average else {}
        _assign(self.weights, self.average)
        try:
            yield
        finally:
            _assign(self.weights, latest)

    def patience_spent(self) -> bool:
        epochs, patience = self.progress.epochs, self.settings.patience
        judged = bool(patience and epochs and epochs[-1].validation)
        return judged and len(epochs) - self.progress.best_epoch >= patience

    def finish(self, stopped: str, mixing: Mixing) -> Outcome:
        progress, settings = self.progress, self.settings
        if stopped == "callback" and progress.epochs[-1].validation is None:
            validation = self.validate(len(progress.epochs))
            progress.epochs[-1] = replace(
                progress.epochs[-1], validation=validation, best_epoch=progress.best_epoch
            )
        if stopped == "divergence" and progress.best_score <= 0:
            self.best, progress.best_epoch = self.sound, 0
        _assign(self.weights, self.best or self.average)
        self.best, self.average, self.sound, self.validator = {}, {}, {}, None
        outcome = Outcome(
            settings=settings,
            backend=self.learner.backend.name,
            epochs=progress.epochs,
            best_epoch=progress.best_epoch or len(progress.epochs),
            stopped=stopped,
            train_seconds=progress.train_seconds,
            eval_seconds=progress.eval_seconds,
            short_users=self.short_users,
            users_without_negatives=self.users_without_negatives,
        )
        usable = all_finite(self.weights)
        if stopped == "divergence" or not usable:
            raise DivergedError(
                f"the loss became non-finite (NaN or infinite) at step {progress.step + 1}, "
                f"in epoch {len(progress.epochs) + 1}. Lower --lr (now {settings.lr:g}), or set --clip",
                replace(outcome, stopped="divergence"),
                usable,
            )
        started = time.perf_counter()
        with stock_modes():
            if self.guidance:
                self.guidance.place_cold()
            self.learner.signals = mixing.signals(self.learner)
            if self.guidance:
                self.guidance.hold_back_cold()
        test = _sample(self.split.test, settings.test_users if settings.eval_every else -1)
        outcome = replace(outcome, validation=self.score(self.validation), test=self.score(test))
        return replace(outcome, eval_seconds=outcome.eval_seconds + time.perf_counter() - started)

    def score(self, held_out: HeldOut) -> Evaluation | None:
        return evaluate(self.learner, held_out, team=self.team) if len(held_out) else None

    def started(self) -> Started:
        return Started(
            settings=self.settings,
            backend=self.learner.backend.name,
            parameters=sum(parameter.numel() for parameter in self.learner.network.parameters()),
            short_users=self.short_users,
            users_without_negatives=self.users_without_negatives,
            validation_cases=len(self.validation),
            validation_total=len(self.split.validation),
            last_epoch=self.last_epoch,
            earlier=tuple(self.progress.epochs),
        )

    def tell(self, event: Event) -> bool:
        """Whether a callback, on any rank, asked to stop."""
        stop = [callback(event) is True for callback in self.callbacks].count(True)
        return (self.largest(stop) if isinstance(event, Epoch) else stop) > 0

    def largest(self, own: int) -> int:
        """Over all ranks: they must take every decision alike, or one would wait for the others in vain."""
        return own if self.team is None else int(self.team.join(np.array([own], np.int64)).max())

    def pause(self, interrupt: threading.Event, epoch_ended: bool) -> None:
        """A point between steps, where a checkpoint may be written and Ctrl-C takes effect."""
        checkpoint, pressed = self.checkpoint, self.largest(interrupt.is_set())
        writes = self.team is None or self.team.rank == 0
        resumable = epoch_ended or self.learner.resumes_within_epoch
        if checkpoint and writes and resumable and (pressed or checkpoint.due(self.size, epoch_ended)):
            states = {"weights": self.weights, "best": self.best, "average": self.average}
            states["optimizer"] = self.learner.optimizer_state()
            checkpoint.write(self.settings.to_dict(), fingerprint(self.split), self.progress, states)
        if pressed:
            self.largest(0)  # torchrun ends all ranks once one has left, so none leaves during the write
            raise KeyboardInterrupt

    def resume(self) -> None:
        if self.checkpoint is None or (header := self.checkpoint.header()) is None:
            return
        if header.data != fingerprint(self.split):
            raise InputError(
                f"{self.checkpoint.path} was made from other data, or with other options for reading it. "
                "Repeat the first command with --resume added, or leave --resume out to start again"
            )
        states = self.checkpoint.states()
        shapes = [{name: t.shape for name, t in state.items()} for state in (self.weights, states["weights"])]
        if shapes[0] != shapes[1]:
            raise InputError(f"the weights in {self.checkpoint.path} do not fit this model")
        _assign(self.weights, states["weights"])
        self.learner.load_optimizer_state(states["optimizer"])
        self.best, self.average = (_copy(states[name], self.learner.device) for name in ("best", "average"))
        self.progress = header.progress
        if header.threads != torch.get_num_threads() and self.team is None:
            warnings.warn(
                f"the run began on {header.threads} threads, so matches an unbroken one only to rounding",
                stacklevel=2,
            )


def _check_has_targets(split: Split, inherited: bool) -> None:
    if (split.train.lengths < 2).all():
        held = len(split.validation) + len(split.test)
        raise InputError(
            f"nothing to learn from: none of the {len(split.train):,} users has 2 training events"
            + (f" once {held:,} are held out. --split none trains on them all" if held else "")
            + (
                ". A model holds no histories, so give --from a log that has these users' earlier events too"
                if inherited
                else ". Is the user column the right one (--user-col)?"
            )
        )


def _unusable_users(split: Split, learner: Learner) -> tuple[int, int]:
    lengths = split.train.lengths
    short = int((lengths < 2).sum())
    if not learner.settings.unseen_negatives:
        return short, 0
    long_enough = split.train.select(lengths >= max(2, learner.items))
    return short, int((long_enough.distinct().lengths == learner.items).sum())


def _sample(held_out: HeldOut, count: int) -> HeldOut:
    """All for 0, and none for -1. The sample ignores the run's seed, so that runs can be compared."""
    return held_out.select(slice(0)) if count < 0 else held_out.sample(count or len(held_out))


def _copy(state: State, device: torch.device | None = None) -> State:
    return {name: tensor.to(device or tensor.device, copy=True) for name, tensor in state.items()}


def _assign(state: State, values: State) -> None:
    for name, tensor in values.items():
        state[name].copy_(tensor)
