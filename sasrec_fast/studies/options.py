"""What can be asked of a study. Imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from ..errors import InputError, check_choice

STUDIED_SPAN = 64
# What a study trains or times. `tuned` is SASRec as an expert would write it in stock PyTorch.
LABELS = {
    "sasrec": "SASRec",
    "tuned": "SASRec, tuned PyTorch",
    "reference": "SASRec, padded PyTorch",
    "caser": "Caser",
    "gru4rec": "GRU4Rec+",
    "gru": "GRU, whole sequences",
    "markov": "Markov chain",
    "popularity": "Popularity",
    "span": f"SASRec, attention span {STUDIED_SPAN}",
}
TIMINGS = ("reuse", "redo", "skip")

# The options that only some studies read.
STUDIES = {
    "quality": ("models", "seeds"),
    "ablation": ("grid", "seeds"),
    "attention": ("items", "categories"),
    "speed": ("models", "timing", "full"),
    "scaling": ("models", "grid", "timing", "full", "memory_limit"),
    "tune": ("grid", "trials"),
}
_FLAGS = {"categories": "--category", "models": "--model", "memory_limit": "--memory-limit"}


@dataclass(frozen=True, kw_only=True)
class StudyOptions:
    preset: str | None = None  # by default the paper's for such data, and `auto` in a search
    settings: Mapping[str, Any] = field(default_factory=dict)  # changes to the preset
    # These three only ever shorten a run.
    epochs: int | None = None
    model_epochs: Mapping[str, int] = field(default_factory=dict)  # in place of `epochs`, for some models
    patience: int | None = None
    quick: bool = False
    train: bool = True  # otherwise the report holds what the cache does

    models: tuple[str, ...] = ()
    seeds: int = 1
    grid: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # no values means the usual ones
    timing: str = "reuse"
    full: bool = False
    memory_limit: float | None = None  # GB
    items: str | None = None
    encoding: str | None = None  # of the items file
    categories: tuple[str, ...] = ()
    trials: int | None = None

    def check(self, study: str) -> None:
        check_choice("study", study, STUDIES)
        defaults = StudyOptions()
        for name in (f.name for f in fields(self)):
            readers = [other for other, names in STUDIES.items() if name in names]
            if readers and study not in readers and getattr(self, name) != getattr(defaults, name):
                flag = _FLAGS.get(name, f"--{name}")
                raise InputError(f"{flag} is for the studies {', '.join(readers)}, not for {study}")
        for model in self.model_epochs:
            check_choice("model for --epochs", model, ("sasrec", "caser", "gru4rec", "gru"))
        if self.quick and self.full:
            raise InputError("choose one of --quick and --full")
        if "model" in self.settings:
            raise InputError("a study chooses its own models: narrow them with --model")
        if self.categories and self.items is None:
            raise InputError("--category needs --items, the file that has each item's categories")

    def chosen_preset(self, study: str) -> str | None:
        """None stands for the paper's, by the log's shape."""
        return self.preset or ("auto" if study == "tune" else None)

    def chosen_models(self, offered: tuple[str, ...]) -> list[str]:
        """SASRec is always among them, since it is what the others are compared with."""
        for model in self.models:
            check_choice("model for this study", model, offered)
        return [model for model in offered if not self.models or model in ("sasrec", *self.models)]

    def chosen_grid(self, usual: Mapping[str, tuple[int, ...]]) -> dict[str, list[int]]:
        """The axes that were named, or all, each with rising values."""
        for axis, values in self.grid.items():
            check_choice("axis", axis, usual)
            if not all(type(value) is int and 1 <= value < 2**30 for value in values):
                raise InputError(f"--grid {axis} takes whole numbers from 1, as in {axis}=16,32,64")
        axes = [axis for axis in usual if axis in self.grid or not self.grid]
        return {axis: sorted(set(self.grid.get(axis) or usual[axis])) for axis in axes}
