"""The files of an unfinished run. They lie beside its model, which stays untouched until the run ends."""

import itertools
import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..disk.atomic import damaged, is_fixed, read_json, replacing_file, write_json
from ..disk.drafts import remove_abandoned
from ..disk.tensors import read_tensors, write_tensors
from ..errors import InputError
from ..spec.settings import SETTING_TYPES
from ..training.checkpoint import Checkpoint, State
from ..training.events import Epoch, Event, Started
from .storage import INNER_WORK_FOLDER, METRICS

_CHECKPOINT, _REFIT, _SELECTION = _PROGRESS = "checkpoint.safetensors", "refit.safetensors", "selection.json"
_MEASURED, _RUN, _LOCK = "measured.safetensors", "run.json", "lock"
_FILES = (*_PROGRESS, _MEASURED, _RUN, METRICS)


class Workspace:
    """With `refit`, a run has two stages. What the first found is stored while the second trains."""

    def __init__(self, out: Path, writes: bool) -> None:
        self.folder = out / INNER_WORK_FOLDER if is_fixed(out) else out.with_name(f"{out.name}.training")
        self.out, self.writes = out, writes

    @contextmanager
    def locked(self) -> Iterator[None]:
        """One run at a time trains into a folder. The lock goes with the process, however that ends."""
        if not self.writes:
            yield
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.folder / _LOCK).acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"another run is training into {self.out}. Wait, or choose another --out"
            ) from None
        with held:
            try:
                yield
            finally:
                if not self.can_resume():
                    self.clear()
                with suppress(OSError):
                    (self.folder / _LOCK).unlink()
                    self.folder.rmdir()

    def checkpoint(self, refit: bool, resume: bool) -> Checkpoint:
        return Checkpoint(self.folder / (_REFIT if refit else _CHECKPOINT), resume)

    def can_resume(self) -> bool:
        return any((self.folder / name).exists() for name in _PROGRESS)

    def holds(self, run: dict[str, Any]) -> bool:
        return self.can_resume() and _run_in(self.folder) == run

    def begun_settings(self, data: str) -> dict[str, Any] | None:
        """Of an unfinished run on that data."""
        run = _run_in(self.folder) if self.can_resume() else None
        settings = run.get("settings") if isinstance(run, dict) and run.get("data") == data else None
        return settings if isinstance(settings, dict) and settings.keys() >= SETTING_TYPES.keys() else None

    def check_features(self, checksum: int) -> None:
        run = _run_in(self.folder)
        if isinstance(run, dict) and run.get("features", checksum) != checksum:
            raise InputError(
                "the unfinished run learnt from other descriptions of its items or events. Repeat its "
                "command with --resume added, or leave --resume out to start again"
            )

    def take_up(self, run: dict[str, Any]) -> None:
        """Makes way for `run`, and brings back what it had reached. Another run's progress is set aside."""
        if not self.writes or self.holds(run):
            return
        own = next((folder for folder in self.folder.glob("earlier-*") if _run_in(folder) == run), None)
        if self.can_resume():
            names = (self.folder / f"earlier-{number}" for number in itertools.count(1))
            _move(self.folder, aside := next(folder for folder in names if not folder.exists()))
            warnings.warn(
                f"an unfinished run with other data or settings is kept in {aside}. Repeat its command to "
                "continue it, or delete that folder",
                stacklevel=5,
            )
        self.clear()
        if own:
            _move(own, self.folder)
            with suppress(OSError):
                own.rmdir()
        else:
            write_json(self.folder / _RUN, run)

    def stored_settings(self) -> dict[str, Any] | None:
        if selection := self.selection():
            return selection["report"]["settings"]
        header = self.checkpoint(False, True).header() or self.checkpoint(True, True).header()
        return header and header.settings

    def selection(self) -> dict[str, Any] | None:
        path = self.folder / _SELECTION
        if not path.exists():
            return None
        stored = read_json(path)
        if not isinstance(stored, dict) or stored.keys() != {"report", "epochs"}:
            raise damaged(path, "its keys are wrong")
        return stored

    def measured_weights(self) -> State:
        return read_tensors(path) if (path := self.folder / _MEASURED).exists() else {}

    def keep_selection(self, report: dict[str, Any], epochs: list[dict[str, Any]], weights: State) -> None:
        if self.writes:
            with replacing_file(self.folder / _MEASURED) as draft:
                write_tensors(draft, weights)
            with replacing_file(self.folder / _SELECTION) as draft:
                write_json(draft, {"report": report, "epochs": epochs})
            (self.folder / _CHECKPOINT).unlink(missing_ok=True)

    def log(self, event: Event) -> None:
        """A callback that keeps a line for each epoch, to be followed while the run goes on."""
        if self.writes and isinstance(event, Started | Epoch):
            epochs, mode = (event.earlier, "w") if isinstance(event, Started) else ([event], "a")
            with (self.folder / METRICS).open(mode) as file:
                file.writelines(json.dumps(asdict(epoch)) + "\n" for epoch in epochs)

    def clear(self) -> None:
        """Removes only what a run writes, drafts that a kill left included."""
        if not self.writes:
            return
        remove_abandoned(self.folder)
        for pattern in (*_FILES, ".tmp??????"):
            for file in self.folder.glob(pattern):
                file.unlink(missing_ok=True)


def _run_in(folder: Path) -> Any:
    with suppress(OSError, InputError):
        return read_json(folder / _RUN)


def _move(source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    for name in _FILES:
        with suppress(FileNotFoundError):
            (source / name).replace(target / name)
