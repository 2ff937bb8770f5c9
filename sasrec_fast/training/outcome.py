"""How a run ended."""

from dataclasses import dataclass
from typing import Any

from ..errors import SASRecError
from ..evaluation.metrics import Evaluation
from ..spec.settings import Settings
from .events import Epoch


@dataclass(frozen=True)
class Outcome:
    settings: Settings
    backend: str
    epochs: list[Epoch]
    best_epoch: int  # whose weights were kept: the last, where there was no validation
    stopped: str  # by what: "epochs", "patience", "time", "callback" or "divergence"
    train_seconds: float
    eval_seconds: float
    short_users: int
    users_without_negatives: int
    validation: Evaluation | None = None
    test: Evaluation | None = None

    def to_dict(self) -> dict[str, Any]:
        return {
            "model": self.settings.model,
            "backend": self.backend,
            "epochs": len(self.epochs),
            "best_epoch": self.best_epoch,
            "stopped": self.stopped,
            "loss": [epoch.loss for epoch in self.epochs],
            "train_seconds": self.train_seconds,
            "eval_seconds": self.eval_seconds,
            "short_users": self.short_users,
            "users_without_negatives": self.users_without_negatives,
            "validation": self.validation and self.validation.to_dict(),
            "test": self.test and self.test.to_dict(),
            "settings": self.settings.to_dict(),
        }


class DivergedError(SASRecError, ArithmeticError):
    """The loss stopped being finite. If `usable`, the learner holds the last good weights."""

    def __init__(self, message: str, outcome: Outcome, usable: bool) -> None:
        super().__init__(message)
        self.outcome, self.usable = outcome, usable
