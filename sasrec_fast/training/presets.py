"""Named settings, and the choices that follow from a log's shape."""

from typing import Any, NamedTuple

from ..data import Split
from ..errors import check_choice
from ..settings import SASREC_MODELS, Settings

Values = dict[str, Any]

# What a row leaves out is `Settings`' default, which is the paper's.
_PAPER: Values = {"select": "sampled", "eval_every": 5}
_SOFTMAX: Values = {
    "loss": "sampled-softmax",
    "schedule": "linear",
    "warmup": 0.05,
    "clip": 5.0,
    "windows": True,
    "patience": 0,
    "eval_every": 5,
}
# Chosen on validation data: docs/presets.md has the comparisons.
_DENSE: Values = _SOFTMAX | {
    "dim": 64,
    "max_len": 200,
    "dropout": 0.2,
    "negatives": 256,
    "batch_size": 32,
    "lr": 4e-3,
    "epochs": 150,
}
_SPARSE: Values = _SOFTMAX | {
    "dim": 128,
    "blocks": 1,
    "max_len": 50,
    "dropout": 0.5,
    "wiring": "pre",
    "scores": "cosine",
    "temperature": 0.07,
    "negatives": 1024,
    "sharing": "batch",
    "batch_size": 256,
    "lr": 3e-3,
    "weight_decay": 0.1,
    "epochs": 20,
}
PRESETS: dict[str, Values] = {
    "paper-dense": _PAPER | {"max_len": 200, "dropout": 0.2, "epochs": 300, "patience": 100},
    "paper-sparse": _PAPER | {"max_len": 50, "dropout": 0.5, "epochs": 600, "patience": 100},
    "best-dense": _DENSE,
    "best-sparse": _SPARSE,
}
PRESET_NAMES = ("auto", *PRESETS)

_MANY_NEGATIVES = ("gbce", "sampled-softmax")
DENSE_FROM = 40  # training events a user
REPEATS_COMMON_FROM = 0.1  # the share of training events that repeat one of the same user's
LAZY_FROM = 100_000  # items
_AUTO_TARGETS = 45_000_000  # how many `auto` trains on in all: a few minutes on 2 cores
_AUTO_LEAST_STEPS = 1500
# Validation and test each score a sample of users where users * items is above these.
_VALIDATION_PAIRS, _TEST_PAIRS = 2_000_000_000, 20_000_000_000


class LogShape(NamedTuple):
    """Of the training events alone."""

    users: int  # with two events or more
    items: int
    events: int
    repeat_share: float

    @classmethod
    def of(cls, split: Split) -> "LogShape":
        train = split.train
        return cls(
            max(1, int((train.lengths >= 2).sum())), len(split.log.items), train.events, train.repeat_share()
        )


def resolve(split: Split, preset: str = "auto", **overrides: Any) -> Settings:
    """Overrides win over the preset, and the preset over what the log's shape suggests.

    A baseline takes its own paper's settings, and from a preset only the protocol that chooses the epoch.
    """
    from .models import learner_class, settings_from

    check_choice("preset", preset, PRESET_NAMES)
    shape, model = LogShape.of(split), overrides.get("model", Settings.model)
    chosen = auto(shape) if preset == "auto" else PRESETS[preset]
    if model not in SASREC_MODELS:
        chosen = {"select": chosen.get("select", Settings.select)}
    following = {"exclude_seen": shape.repeat_share < REPEATS_COMMON_FROM, **sample_sizes(split)}
    values = following | dict(learner_class(model).defaults) | chosen | {"preset": preset}
    values |= _implied(values, overrides, model) | overrides
    values.setdefault("unseen_negatives", values["exclude_seen"])
    if model == "sasrec" and values.get("loss") in _MANY_NEGATIVES:
        values.setdefault("sharing", "sequence")  # many negatives are cheap only as a matrix product
    if model == "sasrec":
        values.setdefault("lazy_adam", shape.items >= LAZY_FROM and values.get("loss") != "softmax")
    return settings_from(values)


def check_overrides(overrides: Values) -> None:
    """Refuses what no preset could make valid, before any time is spent on reading a log."""
    from .models import learner_class, settings_from

    # Whether the heads divide the width is known only once both are.
    lone_heads = {"dim": overrides["heads"]} if "heads" in overrides else {}
    settings_from(
        dict(learner_class(overrides.get("model", Settings.model)).defaults) | lone_heads | overrides
    )


def auto(shape: LogShape) -> Values:
    values = _DENSE if shape.events >= DENSE_FROM * shape.users else _SPARSE
    windows = max(shape.users, shape.events // values["max_len"])
    # A small log still needs a few dozen steps an epoch, and a large one gains nothing from thousands.
    batch_size = max(4, min(values["batch_size"], windows // 32), windows // 1000)
    wanted = max(values["epochs"], min(_DENSE["epochs"], _AUTO_LEAST_STEPS * batch_size // windows))
    epochs = max(2, min(wanted, _AUTO_TARGETS // max(1, shape.events)))
    return values | {
        "dim": values["dim"] if epochs == wanted else _DENSE["dim"],
        "loss": "softmax" if shape.items <= 2 * values["negatives"] else values["loss"],
        "batch_size": batch_size,
        "epochs": epochs,
        "eval_every": max(1, epochs // 10),
    }


def sample_sizes(split: Split) -> Values:
    def size(cases: int, pairs: int, least: int, most: int) -> int:
        affordable = max(least, min(most, pairs // max(1, len(split.log.items))))
        return affordable if affordable < cases else 0

    return {
        "validation_users": size(len(split.validation), _VALIDATION_PAIRS, 2_000, 50_000),
        "test_users": size(len(split.test), _TEST_PAIRS, 10_000, len(split.test)),
    }


def _implied(values: Values, overrides: Values, model: str) -> Values:
    """Keeps the rest of a preset in step with what overrides it."""
    implied: Values = {}
    if model in SASREC_MODELS and overrides.get("loss") in ("bce", "bpr"):
        implied = {"negatives": 1, "sampling": "uniform", "sharing": "position"}
    elif model in SASREC_MODELS and overrides.get("loss") in _MANY_NEGATIVES:
        implied = {"negatives": max(values.get("negatives", 1), _DENSE["negatives"])}
    elif values.get("loss") == "softmax" and overrides.keys() & {"negatives", "sampling", "sharing"}:
        implied = {"loss": "sampled-softmax"}  # a full softmax would ignore them
    # A low temperature is for cosines, and cosines are for a softmax.
    scores = overrides.get("scores", "dot" if overrides.get("loss") in ("bce", "gbce", "bpr") else None)
    if model in SASREC_MODELS and scores not in (None, values.get("scores", Settings.scores)):
        implied |= {"scores": scores, "temperature": _SPARSE["temperature"] if scores == "cosine" else 1.0}
    # A short or impatient run still gets enough validations to choose among.
    gap = values.get("eval_every", Settings.eval_every)
    gap = min(gap, overrides.get("epochs", 10 * gap) // 10, overrides.get("patience") or gap)
    return implied | {"eval_every": max(1, gap)}
