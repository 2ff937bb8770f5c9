"""The files of an unfinished run. They lie beside its model, which stays untouched until the run ends."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..files import damaged, is_fixed, read_json, replacing_file, write_json
from ..training.checkpoint import Checkpoint
from ..training.events import Epoch, Event, Started
from .storage import INNER_WORK_FOLDER, METRICS

_CHECKPOINT, _REFIT, _SELECTION = "checkpoint.safetensors", "refit.safetensors", "selection.json"


class Workspace:
    """With `refit`, a run has two stages. What the first found is stored while the second trains."""

    def __init__(self, out: Path, resume: bool, writes: bool) -> None:
        self.folder = out / INNER_WORK_FOLDER if is_fixed(out) else out.with_name(f"{out.name}.training")
        self.resume, self.writes = resume, writes
        self.checkpoint = Checkpoint(self.folder / _CHECKPOINT, resume)
        self.refit_checkpoint = Checkpoint(self.folder / _REFIT, resume)

    def can_resume(self) -> bool:
        return any((self.folder / name).exists() for name in (_CHECKPOINT, _REFIT, _SELECTION))

    def stored_settings(self) -> dict[str, Any] | None:
        if selection := self.selection():
            return selection["report"]["settings"]
        header = self.checkpoint.header() or self.refit_checkpoint.header()
        return header and header.settings

    def selection(self) -> dict[str, Any] | None:
        path = self.folder / _SELECTION
        if not (self.resume and path.exists()):
            return None
        stored = read_json(path)
        if not isinstance(stored, dict) or stored.keys() != {"report", "epochs"}:
            raise damaged(path, "its keys are wrong")
        return stored

    def keep_selection(self, report: dict[str, Any], epochs: list[dict[str, Any]]) -> None:
        if self.writes:
            with replacing_file(self.folder / _SELECTION) as draft:
                write_json(draft, {"report": report, "epochs": epochs})
            self.checkpoint.path.unlink(missing_ok=True)

    def log(self, event: Event) -> None:
        """A callback that keeps a line for each epoch, to be followed while the run goes on."""
        if self.writes and isinstance(event, Started | Epoch):
            self.folder.mkdir(parents=True, exist_ok=True)
            epochs, mode = (event.earlier, "w") if isinstance(event, Started) else ([event], "a")
            with (self.folder / METRICS).open(mode) as file:
                file.writelines(json.dumps(asdict(epoch)) + "\n" for epoch in epochs)

    def clear(self) -> None:
        """Removes only what a run writes, drafts that a kill left included."""
        if self.writes and self.folder.is_dir():
            for pattern in (_CHECKPOINT, _REFIT, _SELECTION, METRICS, ".*.draft", ".tmp??????"):
                for file in self.folder.glob(pattern):
                    file.unlink(missing_ok=True)
            with suppress(OSError):
                self.folder.rmdir()
