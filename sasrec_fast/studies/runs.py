"""One training: what is asked for, and what is kept of it. Its time is measured elsewhere."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from ..baselines import TunedLearner
from ..data import Split
from ..evaluation.metrics import Evaluation
from ..model.learner import Learner
from ..spec.settings import Settings
from ..training.capacity import free_memory, is_out_of_memory, memory_needed
from ..training.events import Callback
from ..training.hardware import check_device
from ..training.loop import train
from ..training.models import make_learner
from ..training.outcome import DivergedError
from ..training.randomness import own_randomness, seed_generators
from .cache import Entry
from .machine import describe

DONE, DIVERGED, OUT_OF_MEMORY, NOT_RUN = "done", "diverged", "out of memory", "not run"
_WEIGHTS, _TEST = "weights.", "test."


@dataclass(frozen=True)
class Job:
    name: str
    settings: Settings
    tuned: bool = False  # the reference's settings, on the tuned PyTorch network

    def key(self) -> dict[str, Any]:
        """A name changes no result, and neither does the name of the preset that gave the values."""
        return {"settings": self.settings.to_dict() | {"preset": None}, "tuned": self.tuned}

    def changed(self, **changes: Any) -> "Job":
        return replace(self, settings=self.settings.changed(**changes))

    def learner(self, items: int, users: int) -> Learner:
        if not self.tuned:
            return make_learner(self.settings, items, users)
        with own_randomness():
            seed_generators(self.settings.seed)
            return TunedLearner(self.settings, items, users)


@dataclass(frozen=True)
class Run:
    job: Job
    status: str
    backend: str = ""
    processor: str = ""
    epochs: int = 0
    best_epoch: int = 0
    stopped: str = ""
    curve: Sequence[Sequence[float]] = ()  # epoch, and validation NDCG@10 under `settings.select`
    test: Evaluation | None = None
    weights: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, job: Job, entry: Entry) -> "Run":
        def named(prefix: str) -> dict[str, Tensor]:
            return {k.removeprefix(prefix): v for k, v in entry.tensors.items() if k.startswith(prefix)}

        facts = dict(entry.facts)
        if facts.get("test"):
            facts["test"] = Evaluation.from_tensors(named(_TEST))
        return cls(job, **facts, weights=named(_WEIGHTS))

    @property
    def done(self) -> bool:
        return self.status == DONE

    @property
    def best_validation(self) -> float | None:
        return max((value for _, value in self.curve), default=None)

    def metric(self, protocol: str, metric: str) -> float | None:
        return None if self.test is None else self.test.metric(protocol, metric)

    def ending(self) -> str:
        """For a table: the epoch that was kept, out of how many, or why there is none."""
        if not self.done:
            return self.status
        limited = self.stopped == "epochs" and self.epochs > 1 and self.job.settings.schedule == "constant"
        return f"{self.best_epoch} of {self.epochs}" + " (limit)" * limited


def perform(job: Job, split: Split, keep_weights: bool, callback: Callback) -> Entry:
    settings, items = job.settings, len(split.log.items)
    free = free_memory(check_device(settings.device))
    if free is not None and sum(memory_needed(settings, items, split.train).values()) > free:
        return Entry({"status": OUT_OF_MEMORY}, {})
    try:
        learner = job.learner(items, len(split.log.users))
        outcome = train(learner, split, callbacks=[callback])
    except DivergedError as error:
        return Entry({"status": DIVERGED, "epochs": len(error.outcome.epochs)}, {})
    except (MemoryError, RuntimeError) as error:
        return Entry({"status": failure(error)}, {})
    test = outcome.test
    assert test is not None
    facts = {
        "status": DONE,
        "backend": outcome.backend,
        "processor": describe()["processor"],
        "epochs": len(outcome.epochs),
        "best_epoch": outcome.best_epoch,
        "stopped": outcome.stopped,
        "curve": [
            (e.epoch, e.validation[settings.select]["ndcg@10"]) for e in outcome.epochs if e.validation
        ],
        "test": True,
    }
    tensors = {_TEST + name: tensor for name, tensor in test.to_tensors().items()}
    if keep_weights:
        tensors |= {_WEIGHTS + name: tensor for name, tensor in learner.network.state_dict().items()}
    return Entry(facts, tensors)


def failure(error: Exception) -> str:
    """The status that an error stands for. Any other error is raised again."""
    if isinstance(error, FloatingPointError):
        return DIVERGED
    if is_out_of_memory(error):
        return OUT_OF_MEMORY
    raise error
