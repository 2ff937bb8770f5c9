"""What the training loop tells its callbacks. It prints nothing itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..spec.settings import Settings


@dataclass(frozen=True)
class Started:
    """Sent before the first epoch, and again before a refit."""

    settings: Settings
    backend: str
    parameters: int
    short_users: int  # with under 2 training events, so with nothing to learn from
    users_without_negatives: int  # who have had every item
    validation_cases: int  # how many are scored during training
    validation_total: int
    last_epoch: int
    earlier: tuple["Epoch", ...]  # the epochs that a checkpoint brought


@dataclass(frozen=True)
class Steps:
    """Sent about twice a second, and at the end of each epoch's steps."""

    epoch: int
    done: int
    total: int
    loss: float


@dataclass(frozen=True)
class Epoch:
    """A callback that returns True for one of these ends the run there."""

    epoch: int  # from 1
    loss: float
    steps: int
    seconds: float  # of training, in this epoch
    train_seconds: float  # so far, without evaluation, checkpoints or callbacks
    eval_seconds: float  # so far
    validation: dict[str, Any] | None  # `Evaluation.to_dict()` under the protocol that chooses the epoch
    best_epoch: int


Event = Started | Steps | Epoch
Callback = Callable[[Event], object]
