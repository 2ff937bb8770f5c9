"""Runs a study, and writes its files."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..data import Split
from . import report
from .cache import Cache
from .lab import Lab
from .options import StudyOptions
from .result import Result


def run_study(
    name: str,
    split: Split,
    options: StudyOptions,
    out: Path,
    *,
    cache: Path | None = None,
    command: str = "",
    data_name: str = "",
    tell: Callable[[str], None] = lambda _: None,
) -> tuple[Result, dict[str, Any]]:
    """Gives the result and its summary, which is also in `out` as NAME.json."""
    options.check(name)
    report.check_folder(name, out)
    lab = Lab(name, split, options, Cache(cache or out / "cache"), tell)
    result: Result = importlib.import_module(f".{name}", __package__).run(lab)
    summary = report.summarise(name, result, lab, command, data_name)
    report.write(name, result, summary, out)
    return result, summary
