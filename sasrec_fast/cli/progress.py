"""Shows a run on stderr: a bar on a terminal, and otherwise a line now and then."""

import textwrap
import time
from types import TracebackType

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from ..spec.settings import SASREC_MODELS, Settings
from ..training.events import Epoch, Event, Started, Steps
from .terminal import note

_SECONDS_BETWEEN_LINES = 5.0
_SASREC_SHOWN = ("dim", "heads", "blocks", "max_len", "dropout", "loss")
_ALWAYS_SHOWN = ("lr", "batch_size", "epochs", "patience", "exclude_seen")


class ProgressDisplay:
    """A callback for `fit`, to be used inside `with`."""

    def __init__(self, brief: bool = False) -> None:
        self.brief = brief
        console = Console(stderr=True)
        columns = (BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
        self.bar = Progress(*columns, console=console, redirect_stdout=False) if console.is_terminal else None
        self.task = self.bar.add_task("") if self.bar else None
        self.last_epoch, self.last_line, self.validation = 0, time.monotonic(), ""

    def __enter__(self) -> "ProgressDisplay":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if self.bar and self.bar.live.is_started:
            self.bar.stop()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Started):
            self.start(event)
        elif isinstance(event, Steps):
            step = f"step {event.done:,}/{event.total:,}"
            text = f"epoch {event.epoch}/{self.last_epoch}, {step}: loss {event.loss:.4f}"
            if event.done < event.total:
                self.show(event.epoch - 1 + event.done / event.total, text, always=False)
        else:
            self.end_epoch(event)

    def start(self, event: Started) -> None:
        self.__exit__(None, None, None)
        if self.last_epoch and (event.validation_total or not event.settings.refit):
            note(f"training again with seed {event.settings.seed}")
        elif self.last_epoch:
            note(f"learning from the held-out events too, to epoch {event.last_epoch}")
        elif not self.brief:
            note("\n".join(describe(event)))
        if event.earlier:
            note(f"resuming after epoch {len(event.earlier)}")
        self.last_epoch, self.validation = event.last_epoch, ""
        if self.bar and self.task is not None:
            self.bar.reset(self.task, total=event.last_epoch, completed=len(event.earlier))
            self.bar.start()

    def end_epoch(self, event: Epoch) -> None:
        if event.validation:
            protocol = "full" if "full" in event.validation else "sampled"
            score = event.validation[protocol]["ndcg@10"]
            self.validation = f", validation NDCG@10 {score:.4f} ({protocol}), best epoch {event.best_epoch}"
        text = f"epoch {event.epoch}/{self.last_epoch}: loss {event.loss:.4f}, {event.seconds:.2f} s"
        self.show(event.epoch, text + self.validation, always=event.epoch in (1, self.last_epoch))

    def show(self, epochs_done: float, text: str, always: bool) -> None:
        if self.bar and self.task is not None:
            self.bar.update(self.task, completed=epochs_done, description=text)
        elif always or time.monotonic() - self.last_line >= _SECONDS_BETWEEN_LINES:
            note(text)
            self.last_line = time.monotonic()


def describe(event: Started) -> list[str]:
    """The main settings in force, and every other that differs from the default."""
    import torch

    settings, defaults = event.settings, Settings().to_dict()
    shown = (*_ALWAYS_SHOWN, *(_SASREC_SHOWN if settings.model in SASREC_MODELS else ()))
    values = [
        f"{name}={value:g}" if isinstance(value, float) else f"{name}={str(value).lower()}"
        for name, value in settings.to_dict().items()
        if name not in ("model", "preset") and (name in shown or value != defaults.get(name))
    ]
    where = f"{torch.get_num_threads()} threads" if settings.device == "cpu" else settings.device
    lines = [
        f"{settings.model}: {event.parameters:,} parameters, {event.backend} back end, {where}",
        *textwrap.wrap(f"preset {settings.preset}: {' '.join(values)}", 100, subsequent_indent="  "),
    ]
    if not settings.exclude_seen:
        lines.append("seen items are kept, in evaluation and recommendations; --exclude-seen removes them")
    if settings.user_events:
        lines.append(f"only a user's newest {settings.user_events:,} events are trained on")
    if event.short_users:
        lines.append(f"{event.short_users:,} users have under 2 training events, and are skipped")
    if event.users_without_negatives:
        lines.append(f"{event.users_without_negatives:,} users have had every item, so have no negatives")
    if 0 < event.validation_cases < event.validation_total:
        lines.append(
            f"validating on a seeded sample of {event.validation_cases:,} of {event.validation_total:,} users"
        )
    if 0 < event.validation_total < 100:
        lines.append(f"with only {event.validation_total} validation events, the scores are mostly luck")
    if settings.eval_every and not event.validation_total:
        lines.append("no validation events: the last epoch's weights are kept")
    return lines
