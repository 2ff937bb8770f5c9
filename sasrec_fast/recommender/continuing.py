"""What a run takes over from an older model, or from its own checkpoint."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..data import Histories, Split
from ..errors import InputError
from ..model.learner import Learner
from ..spec.settings import MACHINE_SETTINGS, NETWORK_SETTINGS, SASREC_MODELS, Settings
from ..training import presets
from ..training.hardware import can_train, settled
from ..training.models import settings_from
from .adding import without_added
from .model import Model
from .storage import load_model

# A trained model is near a good optimum, which the rate that trained it from nothing would leave.
_CONTINUED_LR_FACTOR = 0.25
_FULL_REFIT_FROM = 0.05  # of events held out. With fewer, the full rate forgets more than it learns
_FIXED_BY_WEIGHTS = (
    "model",
    "block",
    "event_types",
    "aim",
    "times",
    *(name for name in NETWORK_SETTINGS if not name.startswith("dropout")),
)
RUN_LENGTH = ("epochs", "patience", "time_limit")
_FREE_ON_RESUME = (*RUN_LENGTH, *MACHINE_SETTINGS)


def model_to_continue(start: Model | str | Path, data: object, block: str) -> Model:
    old = start if isinstance(start, Model) else load_model(start, block=block)
    # A split that was read in the model's catalogue has rows for its added items too.
    whole = isinstance(data, Split) and data.log.items == old.items.grown(data.log.items)
    return replace(old, added=0) if whole else without_added(old)


def inherited_values(model: Model, preset: str | None) -> dict[str, Any] | None:
    """The old settings that stay in force, or None where a preset replaces them."""
    old = model.learner.settings.to_dict()
    if preset or old["preset"] == "imported":
        return None
    values = {name: value for name, value in old.items() if name not in MACHINE_SETTINGS}
    if old["preset"] == "auto" and model.footprint is None:  # in format 1, `auto` had none of these
        values |= presets.FOR_USE | {"signals": "auto" if old["model"] in SASREC_MODELS else "none"}
    return values


def continued_settings(model: Model, split: Split, preset: str | None, overrides: dict[str, Any]) -> Settings:
    old = model.learner.settings.to_dict()
    if model.learner.knows_users:
        raise InputError(f"a {old['model']} model has a row for each user, and cannot be continued")
    target, targets_before = split.log.target_event, (old["aim"], model.data_options.get("target_event"))
    if target and old["model"] == "sasrec" and target not in targets_before:
        raise InputError(
            f"the model that --from continues does not aim at {target!r}. Train a new one for --target-event"
        )
    fixed = (*_FIXED_BY_WEIGHTS, *["text_model"] * bool(model.features))
    _refuse_changes(old, overrides, fixed, "the model that --from continues")
    if (values := inherited_values(model, preset)) is None:
        values = {name: old[name] for name in fixed} | overrides
        values = presets.resolve(split, preset or "auto", **values).to_dict()
    else:
        if values["preset"] == "auto":
            values |= {"user_events": presets.LogShape.of(split).user_events, "precision": "auto"}
        elif precision := presets.PRESETS.get(values["preset"], {}).get("precision"):
            values["precision"] = precision
        values |= presets.sample_sizes(split, values["preset"]) | overrides
    if not overrides.keys() & {"lr", "lr_factor"}:
        # Adam moves as far in a step on few events as on many, and would forget what they leave out.
        share = min(1.0, max(1, split.train.events) / max(1, int(model.counts.sum())))
        values["lr_factor"] = _CONTINUED_LR_FACTOR * math.sqrt(share)
    elif "lr_factor" not in overrides:
        values["lr_factor"] = 1.0  # a rate that is asked for is not cut by an earlier continuation
    if "seed" not in overrides:
        values["seed"] = _next_seed(old["seed"])
    return settled(settings_from(values))


def resumed_settings(stored: dict[str, Any], preset: str | None, overrides: dict[str, Any]) -> Settings:
    stored = settings_from(stored).to_dict()
    asked = overrides | ({"preset": preset} if preset else {})
    fixed = [name for name in stored if name not in _FREE_ON_RESUME]
    _refuse_changes(stored, asked, fixed, "the run that --resume continues")
    return moved_settings(stored | {n: v for n, v in overrides.items() if n != "precision"}, overrides)


def moved_settings(stored: dict[str, Any], overrides: dict[str, Any]) -> Settings:
    """On the machine that `overrides` name. A run keeps its precision wherever that can be had."""
    machine = {name: overrides[name] for name in ("backend", "device") if name in overrides}
    settings, precision = settings_from(stored | machine), overrides.get("precision", "auto")
    if precision != "auto" or not can_train(settings):
        settings = settings.changed(precision=precision)
    return settled(settings)


def refit_settings(settings: Settings, best_epoch: int, split: Split) -> Settings:
    """A short run of its own, whose rate rises and falls again. With little to learn, it rises less."""
    new_share = 1 - split.train.events / split.log.histories.events
    return settings.changed(
        epochs=math.ceil(settings.refit_share * best_epoch),
        lr_factor=settings.lr_factor * min(1.0, max(_CONTINUED_LR_FACTOR, new_share / _FULL_REFIT_FROM)),
        warmup=0.1,
        schedule="linear",
        seed=_next_seed(settings.seed),
    )


class TimeShares(NamedTuple):
    """The parts of a time limit that go to a run's stages."""

    rehearsal: float
    first: float
    refit: float

    @classmethod
    def of(cls, settings: Settings, split: Split, has_first: bool) -> "TimeShares":
        rehearses = settings.signals != "none" and not len(split.validation)
        refit = (settings.refit_share or 1) if has_first else 1
        lengths = rehearses / 3, has_first, settings.refit * refit
        return cls(*(length / sum(lengths) for length in lengths))


def recent_events(split: Split, max_len: int) -> Histories:
    """What was held out, with the events that lead up to it. Users who have none add time and no quality."""
    whole = split.refit().train
    new = whole.lengths - split.train.lengths
    return whole.tail(np.where(new > 0, np.maximum(new + max_len // 2, max_len + 1), 0))


def inherit_weights(learner: Learner, weights: Mapping[str, Tensor]) -> None:
    """Old items keep their rows. New ones keep their fresh, small values."""
    state = learner.network.state_dict()
    for name, tensor in weights.items():
        state[name][tuple(map(slice, tensor.shape))] = tensor


def _next_seed(seed: int) -> int:
    """The old seed would repeat negatives and dropout masks that the model has learnt by heart."""
    return (seed + 1) % 2**63


def _refuse_changes(old: dict[str, Any], asked: dict[str, Any], names: Sequence[str], whose: str) -> None:
    for name in names:
        if name in asked and asked[name] != old[name]:
            raise InputError(f"{whose} has {name} {old[name]!r}, which cannot become {asked[name]!r}")
