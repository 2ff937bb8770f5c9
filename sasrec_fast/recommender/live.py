"""A model that follows its files: its folder, an items file and a log, each of which may be replaced."""

import os
import time
from collections.abc import Collection
from pathlib import Path
from stat import S_ISREG
from typing import Any, NamedTuple

import numpy as np

from ..data import ItemInfo, Log, SplitOptions
from ..errors import InputError, SASRecError
from .interface import Recommender
from .source import Source, logger
from .storage import MANIFEST, OWN_FILES, load_model
from .titles import mismatch, read_item_info

# A log that grows all day is read again only after so many times as long as reading it took.
_REST_FACTOR = 20
_MOST_UNKNOWN = 0.5  # of the events of a log that replaces another

Stamp = list[tuple[object, ...]]


class _Loaded(NamedTuple):
    whole: Recommender
    without_items: Recommender
    log: Log | None  # in its own ids, for the next model
    info: ItemInfo
    saved_at: float


class LiveModel:
    """`current` never changes under its holder: `refresh` builds and checks another, and then switches.

    `problems` says, for "model", "items" and "data", why the files now on disk are not in use.
    """

    def __init__(
        self,
        folder: str | Path,
        *,
        data: str | Path | None = None,
        items: str | Path | None = None,
        backend: str = "auto",
        device: str = "cpu",
        **options: Any,
    ) -> None:
        given = {"model": folder, "items": items, "data": data}
        self._paths = {part: os.path.expanduser(path) for part, path in given.items() if path is not None}
        self._machine, self._options = (backend, device), options
        self.problems: dict[str, str] = {}
        self._rested_at = 0.0
        self._tried = self._seen = self._stamps()
        self._loaded = self._load(self._paths, None)

    @property
    def current(self) -> Recommender:
        return self._loaded.whole

    @property
    def age(self) -> float:
        """Seconds since the model was saved."""
        return time.time() - self._loaded.saved_at

    def refresh(self, force: bool = False) -> None:
        """Takes up what has changed and then stayed the same for one call, or with `force`, everything."""
        before, stamps = self._seen, self._stamps()
        self._seen = stamps
        due = {part for part, stamp in stamps.items() if force or self._tried[part] != stamp == before[part]}
        if not due or (due == {"data"} and time.monotonic() < self._rested_at):
            return
        if "model" in due and self._tried.get("data") != stamps.get("data"):
            due.add("data")  # a log that grows without a pause would otherwise never be read
        self._tried = self._tried | {part: stamps[part] for part in due}
        # A log with new ids may have had to wait for its model, and a broken file must not hold up the rest.
        parts = [
            part for part in stamps if part in due or (part in self.problems and stamps[part] == before[part])
        ]
        if not self._switch(parts, stamps) and len(parts) > 1:
            for part in parts:
                self._switch([part], stamps)

    def _switch(self, parts: list[str], stamps: dict[str, Stamp]) -> bool:
        try:
            loaded, problem = self._load(parts, self._loaded), None
        except Exception as error:  # whatever it is, the old model has to go on serving
            problem = str(error) if isinstance(error, SASRecError | OSError) else repr(error)
        now = self._stamps()
        # A log may grow as it is read. Any other file that changes was caught half written.
        if any(now[part] != stamps[part] for part in parts if part != "data"):
            self._tried = self._tried | {part: [("unread",)] for part in parts}
            return True
        if problem is None:
            self._loaded = loaded
            self.problems = {part: text for part, text in self.problems.items() if part not in parts}
            logger.info(
                f"read {', '.join(self._paths[part] for part in parts)}: model {self.current.version}"
            )
        elif len(parts) == 1 and self.problems.get(parts[0]) != problem:
            self.problems = self.problems | {parts[0]: problem}
            logger.warning(f"warning: the new {self._paths[parts[0]]} is not used: {problem}")
        return problem is None

    def _load(self, parts: Collection[str], old: _Loaded | None) -> _Loaded:
        log, info = (old.log, old.info) if old else (None, ItemInfo())
        if old and "model" not in parts:
            model, saved_at = old.without_items.copy(), old.saved_at
        else:
            model = Recommender()._holding(load_model(self._paths["model"], *self._machine, recorded=False))
            saved_at = Path(self._paths["model"], MANIFEST).stat().st_mtime
            _try_out(model)
        read_otherwise = old and model._model.data_options != old.whole._model.data_options
        if "data" in parts or (log is not None and read_otherwise):
            log = self._read_log(model, replacing=old is not None)
        if log is not None and set(parts) != {"items"}:
            model.use_log(log)
            model.history_of("")  # builds the look-up table before anyone waits
        if "items" in parts:
            info = read_item_info(self._paths["items"], self._options.get("encoding"))
            if old and (message := mismatch(info, model.items)):
                raise InputError(message)
        whole = model.copy()
        whole.update_items(info)
        return _Loaded(whole, model, log, info, saved_at)

    def _read_log(self, model: Recommender, replacing: bool) -> Log:
        start = time.monotonic()
        source = Source.of(self._paths["data"], self._options, splits=False).as_read_for(model._model)
        log = source.parts(SplitOptions())[0].without_guests()
        if replacing:
            self._rested_at = time.monotonic() + _REST_FACTOR * (time.monotonic() - start)
            unknown = log.in_catalogue(model.items).unknown_events / max(1, log.histories.events)
            if unknown > _MOST_UNKNOWN:
                raise InputError(f"{unknown:.0%} of its events are of items that the model does not know")
        return log

    def _stamps(self) -> dict[str, Stamp]:
        return {part: _stamp(Path(path), part == "model") for part, path in self._paths.items()}


def _try_out(model: Recommender) -> None:
    """Enough calls to build the look-up tables and the sketch, too."""
    from ..ops.cpu.search import SKETCH_FROM_CALL

    for _ in range(SKETCH_FROM_CALL):
        found = model._search.few([np.ones(1, np.int32)], [-1], 1, [np.zeros(0, np.int32)], None)
    if not found[1].any():
        raise InputError("the model gives no item a score")


def _stamp(path: Path, is_model: bool) -> Stamp:
    stamp: Stamp = []
    inside = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    for file in [path / name for name in OWN_FILES] if is_model else [path, *sorted(inside)]:
        try:
            found = file.stat()
        except OSError:
            continue
        if S_ISREG(found.st_mode):
            stamp.append((file, found.st_ino, found.st_size, found.st_mtime_ns, found.st_mode))
    return stamp
