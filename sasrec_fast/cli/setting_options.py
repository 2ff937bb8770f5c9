"""The flags that override a preset. The common settings have their own; `--set` reaches every one."""

import json
from pathlib import Path
from typing import Any

import click

from ..errors import InputError
from ..spec.config import LOSSES, PRECISIONS, SAMPLINGS, SCORES, SHARINGS, WIRINGS
from ..spec.settings import FEATURES, MODELS, PROTOCOLS, SCHEDULES, SETTING_TYPES, SIGNALS
from ..training.presets import PRESET_NAMES, repeatable
from .options import machine_options, seen_option, together

_CHOICES = {
    "model": MODELS,
    "signals": SIGNALS,
    "features": FEATURES,
    "wiring": WIRINGS,
    "scores": SCORES,
    "loss": LOSSES,
    "sampling": SAMPLINGS,
    "sharing": SHARINGS,
    "schedule": SCHEDULES,
    "select": PROTOCOLS,
    "precision": ("auto", *PRECISIONS),
}
_HELP = {
    "model": "What to train. A baseline takes its own paper's settings.  [default: sasrec]",
    "seed": "Fixes first weights, order, dropout and negatives.  [default: 0]",
    "epochs": "The most epochs to train.",
    "time_limit": "Fit training and validation into this many seconds, by a shorter schedule.",
    "patience": "Stop after this many epochs with no gain on validation; 0 never stops early.",
    "eval_every": "Epochs between validations; 0 never evaluates.",
    "select": "The protocol whose validation NDCG@10 chooses the epoch.",
    "validation_users": "Validate on a seeded sample of this size; 0 is everyone.",
    "test_users": "Score test on a seeded sample of this size; 0 is everyone.",
    "refit": "After scoring, learn from the held-out events too.  [default: on for the auto preset]",
    "signals": "Add counts to the network's scores.  [default: auto for the auto preset]",
    "features": "Learn from the items' text or vectors; none only shows titles.  [default: auto]",
    "text_model": "A sentence-transformers model to read the items' text.  [default: hashed words]",
    "times": "Give the network the time since each event's predecessor.  [default: off]",
    "dim": "The width of item vectors and states.",
    "heads": "Attention heads; they must divide --dim.",
    "blocks": "Attention blocks.",
    "max_len": "How many of a history's newest items the model sees.",
    "attention_span": "Each event attends only to this many: itself and those just before.  [default: all]",
    "dropout": "The dropout rate.",
    "ffn_dim": "The feed-forward layer's width.  [default: --dim]",
    "wiring": "Where a block's norms and residuals are.",
    "scores": "How a state is compared with an item.",
    "loss": "What training minimises.",
    "negatives": "Negatives for each target.",
    "sampling": "How negatives are drawn.",
    "sharing": "What shares one draw of negatives.",
    "temperature": "Scores are divided by this in the loss.",
    "lr": "The peak learning rate.",
    "schedule": "How the rate falls after the warm-up.",
    "warmup": "The share of all epochs over which the rate rises.",
    "weight_decay": "AdamW's decay of matrices and tables.",
    "clip": "The gradient's largest norm; 0 is off.",
    "lazy_adam": "Update only the item rows that a step touched.  [default: from 100,000 items]",
    "average": "Keep a running mean of the weights over about this many epochs.",
    "batch_size": "Sequences in a step.",
    "windows": "Train on all of a long history, not only on its last --max-len events.",
    "precision": "Training's number format.  [default: auto for the presets auto and best-dense, else fp32]",
}


def _option(name: str, text: str) -> Any:
    flag, kind = name.replace("_", "-"), SETTING_TYPES[name]
    if kind is bool:
        return click.option(f"--{flag}/--no-{flag}", name, default=None, help=text)
    if name == "loss":  # not a closed choice, as a baseline may have a loss of its own
        return click.option("--loss", metavar=f"[{'|'.join(LOSSES)}]", help=text)
    if kind is str and name not in _CHOICES:
        return click.option(f"--{flag}", name, metavar="NAME", help=text)
    if name == "time_limit":
        return click.option("--time-limit", type=float, metavar="SECONDS", help=text)
    parser = click.Choice(_CHOICES[name]) if name in _CHOICES else float if kind is float else int
    return click.option(f"--{flag}", name, type=parser, help=text)


setting_options = together(
    click.option(
        "--preset", type=click.Choice(PRESET_NAMES), help="The settings to start from.  [default: auto]"
    ),
    *(_option(name, text) for name, text in _HELP.items()),
    seen_option,
    click.option("--set", "assignments", multiple=True, metavar="NAME=VALUE", help="Any setting, by name."),
    click.option("--config", metavar="FILE", help="Settings as a JSON object; a model's model.json will do."),
    machine_options,
)


def overrides_from(flags: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
    """The preset and what overrides it. Flags win over `--set`, and that over `--config`."""
    config, assignments = flags.pop("config"), flags.pop("assignments")
    values = ({} if config is None else _read_config(config)) | dict(map(parse_assignment, assignments))
    values |= {name: value for name, value in flags.items() if value is not None}
    return values.pop("preset", None), values


def _read_config(file: str) -> dict[str, Any]:
    try:
        values = json.loads(Path(file).read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not JSON: {error}") from error
    is_model = isinstance(values, dict) and "settings" in values
    values = values["settings"] if is_model else values
    if not isinstance(values, dict):
        raise InputError(f'{file} must hold one JSON object, such as {{"dim": 64}}')
    return repeatable(values) if is_model else values


def parse_assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--set takes NAME=VALUE, not {text!r}")
    name = name.strip().replace("-", "_")
    if SETTING_TYPES.get(name) is str:
        return name, value
    for parse in (int, float):
        try:
            return name, parse(value)
        except ValueError:
            continue
    return name, {"true": True, "false": False, "none": None, "null": None}.get(value.lower(), value)
