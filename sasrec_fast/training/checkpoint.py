"""The whole state of an unfinished run, in one file that is replaced atomically."""

import json
import time
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data import Split
from ..disk.atomic import damaged, replacing_file
from ..disk.tensors import grouped, read_notes, read_tensors, ungrouped, write_tensors
from ..disk.versions import check_version
from ..spec.columns import GAP, TYPE
from ..spec.settings import Settings
from .events import Epoch

VERSION = 2
_WRITING_SHARE = 0.02  # of the run's time
_BYTES_A_SECOND = 300e6  # assumed until a write has been timed

State = dict[str, Tensor]


@dataclass
class Progress:
    epochs: list[Epoch] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)  # of the steps taken in the epoch under way
    step: int = 0
    train_seconds: float = 0.0
    eval_seconds: float = 0.0
    init_seconds: float = 0.0  # of those two, for the first weights and the kernels' first use
    best_epoch: int = 0
    best_score: float = -1.0


class Header(NamedTuple):
    settings: dict[str, Any]
    data: str
    threads: int
    progress: Progress


def fingerprint(split: Split) -> str:
    """Types and gaps are left to `input_checksum`, as only some models read them."""
    given = split.train.columns
    columns = (f"-{zlib.crc32(given[name].data):08x}" for name in sorted(given.keys() - {TYPE, GAP}))
    sizes = f"{split.train.events}-{len(split.validation)}-{len(split.test)}"
    return f"{split.log.fingerprint}-{sizes}{''.join(columns)}"


def input_checksum(split: Split, settings: Settings) -> int:
    """0 for a network that reads items alone."""
    given = split.train.columns
    return sum(zlib.crc32(given[name].data) for name, _ in settings.columns() if name in given)


class Checkpoint:
    """Without `resume`, a file that is there already is ignored, and replaced by the first write."""

    def __init__(self, path: Path, resume: bool) -> None:
        self.path, self.resume = path, resume
        self._since = time.monotonic()
        self._cost: float | None = None

    def due(self, model_bytes: int, epoch_ended: bool) -> bool:
        """After the first epoch, and from then on as often as costs a small share of the time."""
        if self._cost is None and epoch_ended:
            return True
        cost = 4 * model_bytes / _BYTES_A_SECOND if self._cost is None else self._cost
        return time.monotonic() - self._since >= max(1.0, cost / _WRITING_SHARE)

    def write(
        self, settings: dict[str, Any], data: str, progress: Progress, states: Mapping[str, State]
    ) -> None:
        started = time.monotonic()
        header = {"settings": settings, "data": data, "threads": torch.get_num_threads()}
        notes = {"version": str(VERSION), "run": json.dumps(header | {"progress": asdict(progress)})}
        with replacing_file(self.path) as draft:
            write_tensors(draft, ungrouped(states), notes)
        self._since = time.monotonic()
        self._cost = self._since - started

    def header(self) -> Header | None:
        if not (self.resume and self.path.exists()):
            return None
        notes = read_notes(self.path)
        check_version(self.path, notes.get("version"), [str(VERSION)], "train without --resume")
        try:
            run = json.loads(notes["run"])
            progress = Progress(**run.pop("progress"))
            progress.epochs = [Epoch(**epoch) for epoch in progress.epochs]  # type: ignore[arg-type]
            return Header(**run, progress=progress)
        except (ValueError, KeyError, TypeError) as error:
            raise damaged(self.path, error) from error

    def states(self) -> dict[str, State]:
        return {"weights": {}, "optimizer": {}, "best": {}, "average": {}} | grouped(read_tensors(self.path))
