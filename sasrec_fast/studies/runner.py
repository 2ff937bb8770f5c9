"""Runs a study, and writes its files."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..data import ReadOptions, SplitOptions
from ..data.read import check_outside, read_split
from ..errors import require
from ..training.presets import check_overrides
from .cache import Cache
from .lab import Lab
from .options import StudyOptions
from .report import check_folder, summarise, write
from .result import Result


def run_study(
    name: str,
    data: str,
    reading: ReadOptions,
    splitting: SplitOptions,
    options: StudyOptions,
    out: str,
    *,
    cache: str | None = None,
    command: str = "",
    tell: Callable[[str], None] = lambda _: None,
) -> tuple[Result, dict[str, Any]]:
    """Gives the result and its summary, which is also in `out` as NAME.json."""
    options.check(name)
    check_overrides(dict(options.settings))
    for folder in (out, cache):
        check_outside(data, folder)
    if name == "tune":
        require("optuna", "tune")
    # As `train` would, or a search would choose its settings for another question than the model is asked.
    visits = options.settings.get("visits", options.chosen_preset(name) == "auto")
    split = read_split(data, reading, splitting.for_visits() if visits else splitting)
    for line in (*split.log.report.lines(), f"split: {split.description}"):
        tell(line)
    check_folder(name, Path(out))
    lab = Lab(name, split, options, Cache(Path(cache) if cache else Path(out, "cache")), tell)
    result: Result = importlib.import_module(f".{name}", __package__).run(lab)
    summary = summarise(name, result, lab, command, Path(data).name)
    write(name, result, summary, Path(out))
    return result, summary
