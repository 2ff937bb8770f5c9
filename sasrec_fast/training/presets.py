"""Named settings, and the choices that follow from a log's shape."""

import math
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ..data import Histories, Log, Split
from ..data.outliers import longest_ordinary, usual_length
from ..data.types import AIMED, type_counts
from ..errors import check_choice
from ..spec.settings import MACHINE_SETTINGS, SASREC_MODELS, Settings
from ..spec.values import Code
from .hardware import auto_device, can_train, settled

Values = dict[str, Any]

# What a row leaves out is `Settings`' default, which is the paper's.
_PAPER: Values = {"select": "sampled", "eval_every": 5}
# Chosen on validation data: docs/presets.md has the reasons.
_SOFTMAX: Values = {
    "loss": "sampled-softmax",
    "negatives": 1024,
    "scores": "cosine",
    "temperature": 0.07,
    "wiring": "pre",
    "schedule": "linear",
    "warmup": 0.05,
    "clip": 5.0,
    "windows": True,
    "patience": 0,
    "eval_every": 5,
}
_QUICK_START: Values = {"init": "transitions", "sampling": "popularity", "negatives": 512}
_DENSE: Values = (_SOFTMAX | _QUICK_START) | {
    "dim": 128,
    "blocks": 2,
    "ffn_dim": 256,
    "activation": "gelu",
    "max_len": 100,
    "dropout": 0.15,
    "temperature": 0.05,
    "batch_size": 48,
    "lr": 2e-3,
    "muon": 10.0,
    "weight_decay": 0.3,
    "epochs": 14,
}
_SPARSE: Values = _SOFTMAX | {
    "dim": 128,
    "blocks": 1,
    "max_len": 50,
    "dropout": 0.5,
    "sharing": "batch",
    "batch_size": 256,
    "lr": 3e-3,
    "weight_decay": 0.1,
    "epochs": 20,
}
# `auto` stops where signals would hide any further gain of the network's.
_AUTO_DENSE: Values = _DENSE | {
    "dim": 64,
    "ffn_dim": 128,
    "max_len": 50,
    "dropout": 0.0,
    "sharing": "batch",
    "batch_size": 32,
    "weight_decay": 0.5,
    "epochs": 4,
}
_AUTO_SPARSE: Values = _SPARSE | _QUICK_START | {"weight_decay": 0.3, "epochs": 10}
PRESETS: dict[str, Values] = {
    "paper-dense": _PAPER | {"max_len": 200, "dropout": 0.2, "epochs": 300, "patience": 100},
    "paper-sparse": _PAPER | {"max_len": 50, "dropout": 0.5, "epochs": 600, "patience": 100},
    "best-dense": _DENSE | {"precision": "auto"},
    "best-sparse": _SPARSE,
}
PRESET_NAMES = ("auto", *PRESETS)
# What `auto` does with any model: figures that foretell real use, and a saved model that knows every event.
FOR_USE: Values = {"visits": True, "refit": True, "refit_share": 0.5}

_MANY_NEGATIVES = ("gbce", "sampled-softmax")
_SOFTMAX_MODELS = (*SASREC_MODELS, "caser", "gru4rec")
_USUAL_NEGATIVES = 256  # for those losses, where the preset has fewer
DENSE_FROM = 40  # targets a user
REPEATS_COMMON_FROM = 0.1  # the share of targets that repeat an earlier item of the same user
_MOST_TYPES = 32
LAZY_FROM = 100_000  # items
_LAZY_ITEMS_A_ROW = 4  # for each target and negative of a step
_WHOLE_SOFTMAX_ITEMS = 1024
_AUTO_FLOPS = 10e12  # before the refit, which may add two thirds: a few minutes on 2 cores
_AUTO_LEAST_STEPS, _AUTO_FEW_EPOCHS, _AUTO_MOST_EPOCHS = 600, 4, 150
# A step on a GPU: 64 tokens for each of an H100's 132 multiprocessors, as far as the log has that many steps.
_GPU_TOKENS, _GPU_LEAST_STEPS = 64 * 132, 15
_PACE = ("batch_size", "epochs", "lr", "muon")  # they go together: whoever sets one gets the CPU's others
_LEAN: Values = {"dim": 64, "ffn_dim": None}  # where the budget allows too few epochs
# Validation and test each score a sample of users where users * items is above these.
_VALIDATION_PAIRS, _TEST_PAIRS = 2_000_000_000, 20_000_000_000


class LogShape(NamedTuple):
    """Of the training events alone. No single user decides it."""

    users: int  # with two events or more
    items: int
    targets: int  # every event but a user's first
    repeat_share: float  # of the targets
    user_events: int = 0  # where a bot or the like is cut; 0 if there is none

    @classmethod
    def of(cls, split: Split) -> "LogShape":
        lengths = split.train.lengths
        longest, targets = longest_ordinary(lengths), np.maximum(lengths - 1, 0)
        weights = np.minimum(targets, usual_length(targets))
        repeats = (split.train.repeats() / np.maximum(targets, 1)) @ weights / max(1, weights.sum())
        return cls(
            users=max(1, int((lengths >= 2).sum())),
            items=len(split.log.items),
            targets=int(np.minimum(targets, longest - 1).sum()),
            repeat_share=float(repeats),
            user_events=longest * bool((lengths > longest).any()),
        )


def resolve(split: Split, preset: str = "auto", **overrides: Any) -> Settings:
    """Overrides win over the preset, and the preset over what the log's shape suggests.

    A baseline takes its own paper's settings, and from a preset only the protocol that chooses the epoch.
    """
    from .models import learner_class, settings_from

    check_choice("preset", preset, PRESET_NAMES)
    shape, model = LogShape.of(split), overrides.get("model", Settings.model)
    if overrides.get("device") == "auto":
        overrides["device"] = auto_device(overrides.get("backend", Settings.backend), model)
    on_gpu = str(overrides.get("device")).startswith("cuda") and model == "sasrec"
    fills_gpu = on_gpu and not overrides.keys() & _PACE
    chosen = auto(shape, fills_gpu) if preset == "auto" else PRESETS[preset]
    if model not in SASREC_MODELS:
        chosen = {"select": chosen.get("select", Settings.select)}
    elif model != "sasrec":  # stock PyTorch's Adam
        chosen = {name: value for name, value in chosen.items() if name not in ("muon", "lazy_adam")}
    repeat_share = _aimed_repeat_share(split.train) if split.log.target_event else shape.repeat_share
    following = {"exclude_seen": repeat_share < REPEATS_COMMON_FROM, **sample_sizes(split, preset)}
    if model == "sasrec" and (aim := split.log.target_event):
        following |= {"event_types": input_types(split.log), "aim": aim}
    if preset == "auto":
        following |= FOR_USE | {"user_events": shape.user_events, "precision": "auto"}
    values = following | dict(learner_class(model).defaults) | chosen | {"preset": preset}
    values |= implied_by(overrides, values, model) | _validation_gap(overrides, values) | overrides
    values.setdefault("unseen_negatives", values["exclude_seen"])
    if model == "sasrec" and values.get("loss") in _MANY_NEGATIVES:
        values.setdefault("sharing", "sequence")  # many negatives are cheap only as a matrix product
    if model == "sasrec":
        values.setdefault("lazy_adam", shape.items >= LAZY_FROM and values.get("loss") != "softmax")
    return settled(settings_from(values))


def input_types(log: Log) -> list[str]:
    """The commonest, and the target."""
    return [
        name for place, name in enumerate(type_counts(log)) if place < _MOST_TYPES or name == log.target_event
    ]


def _aimed_repeat_share(train: Histories) -> float:
    """Few events may repeat an item, and yet every purchase follow a view."""
    repeats = np.ones(train.events, bool)
    repeats[np.unique(train.pairs(), return_index=True)[1]] = False
    return int(repeats[train.columns[AIMED]].sum()) / max(1, int(train.columns[AIMED].sum()))


def with_code(overrides: Values) -> Values:
    """The user's own `block` or `loss` as settings. Such a loss gets its negatives as `bce` does."""
    overrides = dict(overrides)
    if (block := overrides.pop("block", None)) is not None:
        overrides["block"] = block if isinstance(block, str) else Code.of(block)
    if callable(loss := overrides.get("loss")):
        overrides |= {"loss": "bce", "own_loss": Code.of(loss)}
    elif loss is not None:
        overrides.setdefault("own_loss", "")
    return overrides


def check_overrides(overrides: Values) -> None:
    """Refuses what no preset could make valid, before any time is spent on reading a log."""
    from .models import learner_class, settings_from

    # Whether the heads divide the width is known only once both are.
    lone_heads = {"dim": overrides["heads"]} if "heads" in overrides else {}
    settings_from(
        dict(learner_class(overrides.get("model", Settings.model)).defaults) | lone_heads | overrides
    )


def repeatable(stored: Values) -> Values:
    """A stored model's settings as overrides. They leave the machine open if this one lacks theirs."""
    from .models import settings_from

    here = can_train(settings_from(stored))
    return {name: value for name, value in stored.items() if here or name not in MACHINE_SETTINGS}


def auto(shape: LogShape, fills_gpu: bool = False) -> Values:
    values = _AUTO_DENSE if shape.targets >= DENSE_FROM * shape.users else _AUTO_SPARSE
    windows = max(shape.users, shape.targets // values["max_len"])
    # A small log still needs a few dozen steps an epoch, and a large one gains nothing from thousands.
    batch_size = max(4, min(values["batch_size"], windows // 32), windows // 1000)
    wanted = max(values["epochs"], min(_AUTO_MOST_EPOCHS, _AUTO_LEAST_STEPS * batch_size // windows))
    if _affordable_epochs(values, shape) < _AUTO_FEW_EPOCHS:
        values = values | _LEAN
    epochs = max(2, min(wanted, _affordable_epochs(values, shape)))
    if fills_gpu:
        values = _filling_a_gpu(values | {"batch_size": batch_size, "epochs": epochs}, shape)
        batch_size, epochs = values["batch_size"], values["epochs"]
    whole = shape.items <= _WHOLE_SOFTMAX_ITEMS
    touched = shape.targets * batch_size / windows + values["negatives"]
    return values | {
        "loss": "softmax" if whole else values["loss"],
        "batch_size": batch_size,
        "epochs": epochs,
        "eval_every": max(1, epochs // 10),
        "patience": max(4, 3 * (epochs // 10)),
        "signals": "auto",
        **({"lazy_adam": True} if shape.items >= _LAZY_ITEMS_A_ROW * touched else {}),
    }


def _filling_a_gpu(values: Values, shape: LogShape) -> Values:
    """A larger batch, with the epochs and the rate that keep quality: benchmarks/test_gpu_recipe.py."""
    whole = shape.targets // values["max_len"]
    windows = shape.users + whole * (whole >= shape.users)  # cutting a long history leaves a part over
    batch_size = min(_GPU_TOKENS * windows // max(1, shape.targets), windows // _GPU_LEAST_STEPS)
    if batch_size < 3 * values["batch_size"]:  # too little to gain, as on any small log
        return values
    stretch = math.sqrt(batch_size / values["batch_size"])
    short_histories = shape.targets < DENSE_FROM * shape.users
    return values | {
        "batch_size": batch_size,
        "epochs": round(values["epochs"] * stretch),
        "lr": round(values["lr"] * stretch, 5),
        "muon": round(values.get("muon", 0.0) / stretch, 2),  # its own rate stays
        "negatives": values["negatives"] * (2 if short_histories else 1),
    }


def _affordable_epochs(values: Values, shape: LogShape) -> int:
    dim, length = values["dim"], min(values["max_len"], shape.targets // shape.users)
    block = 4 * dim + 2 * (values.get("ffn_dim") or dim) + length
    flops_a_target = 6 * dim * (values["blocks"] * block + min(values["negatives"], shape.items))
    return int(_AUTO_FLOPS / flops_a_target / max(1, shape.targets))


def sample_sizes(split: Split, preset: str) -> Values:
    def size(cases: int, pairs: int, least: int, most: int) -> int:
        affordable = max(least, min(most, pairs // max(1, len(split.log.items))))
        return affordable if affordable < cases else 0

    return {
        "validation_users": size(
            len(split.validation), _VALIDATION_PAIRS, 2_000, 8_000 if preset == "auto" else 50_000
        ),
        "test_users": size(len(split.test), _TEST_PAIRS, 10_000, len(split.test)),
    }


def implied_by(overrides: Values, values: Values, model: str) -> Values:
    """Keeps the rest of a preset in step with what overrides it."""
    implied: Values = {}
    if model in SASREC_MODELS and overrides.get("loss") in ("bce", "bpr"):
        implied = {"negatives": 1, "sampling": "uniform", "sharing": "position"}
    elif model in _SOFTMAX_MODELS and overrides.get("loss") in _MANY_NEGATIVES:
        implied = {"negatives": max(values.get("negatives", 1), _USUAL_NEGATIVES)}
    elif values.get("loss") == "softmax" and overrides.keys() & {"negatives", "sampling", "sharing"}:
        implied = {"loss": "sampled-softmax"}  # a full softmax would ignore them
    # A low temperature is for cosines, and cosines are for a softmax.
    scores = overrides.get("scores", "dot" if overrides.get("loss") in ("bce", "gbce", "bpr") else None)
    if model in _SOFTMAX_MODELS and scores not in (None, values.get("scores", Settings.scores)):
        implied |= {"scores": scores, "temperature": _SOFTMAX["temperature"] if scores == "cosine" else 1.0}
    if overrides.get("loss") == "softmax" and values.get("lazy_adam"):
        implied["lazy_adam"] = False  # every row has a gradient
    if values.get("muon") and isinstance(lr := overrides.get("lr"), Real) and lr > values["lr"]:
        implied["muon"] = values["muon"] * values["lr"] / lr  # a rate meant for Adam is too high for Muon
    return implied


def _validation_gap(overrides: Values, values: Values) -> Values:
    """A short or impatient run still gets enough validations to choose among."""
    gap = values.get("eval_every", Settings.eval_every)
    gap = min(gap, overrides.get("epochs", 10 * gap) // 10, overrides.get("patience") or gap)
    return {"eval_every": max(1, gap)}
