"""sasrec-fast study"""

import shlex
from pathlib import Path
from typing import Any

import click

from ..errors import InputError
from ..spec.config import PRECISIONS
from ..studies.options import STUDIES, TIMINGS, StudyOptions
from ..training.presets import PRESET_NAMES
from .data_options import DataFlags, data_options
from .options import machine_options
from .setting_options import overrides_from, parse_assignment
from .terminal import json_option, note, print_json, print_table, printable

_SETTING_FLAGS = ("preset", "seed", "precision", "backend", "device", "assignments", "config")
# A report is made to be shared, so the command in it has no paths, and no flags that change no result.
_PATH_FLAGS = ("items", "config", "validation_data", "test_data")
_UNRECORDED_FLAGS = ("out", "cache", "timing", "as_json", "threads")
_COUNT: Any = {"type": click.IntRange(1, 10**6), "metavar": "N"}


@click.command("study")
@click.argument("name", type=click.Choice(list(STUDIES)), metavar="NAME")
@click.argument("data")
@click.option("--out", required=True, metavar="DIR", help="The folder for CSV, PNG, JSON and NAME.html.")
@click.option("--quick", is_flag=True, help="A first look in about a minute: fewer users, epochs and sizes.")
@click.option(
    "--full", is_flag=True, help="speed, scaling: time for longer, and train the PyTorch SASRecs too."
)
@click.option("--cache", metavar="DIR", help="Where finished runs are kept.  [default: OUT/cache]")
@click.option("--no-train", is_flag=True, help="Report only the runs that the cache has.")
@click.option(
    "--timing",
    type=click.Choice(TIMINGS),
    default="reuse",
    help="speed, scaling: whether to reuse, repeat or skip the timings.  [default: reuse]",
)
@click.option(
    "--model",
    "models",
    multiple=True,
    metavar="NAME",
    help="Compare SASRec only with these. May be repeated.",
)
@click.option("--seeds", default=1, **_COUNT, help="quality, ablation: runs of each model.  [default: 1]")
@click.option(
    "--grid",
    multiple=True,
    metavar="AXIS[=A,B,C]",
    help="scaling, ablation, tune: what to vary. May be repeated.",
)
@click.option(
    "--memory-limit",
    type=click.FloatRange(0, 10**6, min_open=True),
    metavar="GB",
    help="scaling: the memory that one case may use.  [default: half of what is free]",
)
@click.option("--items", metavar="FILE", help="attention: item ids with their categories.")
@click.option(
    "--category",
    "categories",
    multiple=True,
    metavar="NAME",
    help="attention: a category to show. May be repeated.  [default: the 4 largest]",
)
@click.option("--trials", **_COUNT, help="tune: how many settings to try.  [default: 20]")
@click.option(
    "--epochs", multiple=True, metavar="[MODEL=]N", help="End every run, or one model's, by this epoch."
)
@click.option("--patience", **_COUNT, help="End every run after at most this many epochs with no gain.")
@click.option(
    "--preset",
    type=click.Choice(PRESET_NAMES),
    help="The settings to start from.  [default: the paper's for such data; tune: auto]",
)
@click.option(
    "--set", "assignments", multiple=True, metavar="NAME=VALUE", help="Change a setting of the preset."
)
@click.option("--config", metavar="FILE", help="Settings as a JSON object; a model's model.json will do.")
@click.option("--seed", type=int, help="The first seed.  [default: 0]")
@click.option(
    "--precision", type=click.Choice(PRECISIONS), help="The number format for training.  [default: fp32]"
)
@machine_options
@json_option
@data_options()
def command(
    name: str,
    data: str,
    out: str,
    cache: str | None,
    no_train: bool,
    grid: tuple[str, ...],
    epochs: tuple[str, ...],
    as_json: bool,
    data_flags: DataFlags,
    **flags: Any,
) -> None:
    """Run a study on DATA. Finished runs are kept, so the same command resumes, and studies share them.

    \b
    quality    SASRec beside its rivals, with intervals
    ablation   one change to the model at a time
    attention  what the model looks at, by position and by category
    speed      seconds an epoch, and seconds to a given quality
    scaling    time and memory against each size
    tune       a search over settings
    """
    preset, settings = overrides_from({flag: flags.pop(flag) for flag in _SETTING_FLAGS})
    if settings.get("model") == "sasrec":  # as a stored model's settings say
        del settings["model"]
    limits = dict(map(_limit, epochs))
    flags |= {"epochs": limits.pop("", None), "model_epochs": limits}
    options = StudyOptions(
        encoding=data_flags.reading.encoding,
        preset=preset,
        settings=settings,
        train=not no_train,
        grid=dict(map(_axis, grid)),
        **flags,
    )
    from ..studies.result import Table
    from ..studies.runner import run_study

    try:
        result, summary = run_study(
            name,
            data,
            data_flags.reading,
            data_flags.splitting,
            options,
            out,
            cache=cache,
            command=_as_typed(click.get_current_context()),
            tell=lambda line: note(printable(line)),
        )
    except KeyboardInterrupt as interrupt:
        interrupt.add_note("Finished runs are kept: repeat the command to go on.")
        raise
    if as_json:
        print_json(summary)
    else:
        tables = [part for part in result.parts if isinstance(part, Table) and part.shown]
        for table in tables[:3]:
            click.echo(table.title)
            figures = [i for i, kind in enumerate(table.columns.values()) if kind != "text"]
            print_table(list(table.columns), table.texts(), right=figures)
            click.echo()
        for line in (*result.findings, *summary["caveats"]):
            click.echo(printable(line))
    note(f"wrote {Path(out) / name}.html")


def _limit(text: str) -> tuple[str, int]:
    model, _, count = text.rpartition("=")
    if not (count.isdecimal() and len(count) < 10 and int(count)):
        raise InputError(f"--epochs takes N or MODEL=N, with N from 1, not {text!r}")
    return model, int(count)


def _axis(text: str) -> tuple[str, tuple[Any, ...]]:
    name, equals, listed = text.partition("=")
    if equals and not all(listed.split(",")):
        raise InputError(f"--grid takes AXIS or AXIS=A,B,C, not {text!r}")
    name = name.strip().replace("-", "_")
    pairs = [parse_assignment(f"{name}={value.strip()}") for value in listed.split(",") if equals]
    return name, tuple(value for _, value in pairs)


def _as_typed(context: click.Context) -> str:
    values = context.params
    words = ["sasrec-fast", "study", values["name"], Path(values["data"]).name, "--out", "DIR"]
    for option in context.command.params:
        name = option.name or ""
        typed = context.get_parameter_source(name) == click.core.ParameterSource.COMMANDLINE
        if not isinstance(option, click.Option) or not typed or name in _UNRECORDED_FLAGS:
            continue
        for value in values[name] if option.multiple else [values[name]]:
            if option.is_flag:
                words.append((option.opts if value else option.secondary_opts)[0])
            else:
                words += [option.opts[0], Path(value).name if name in _PATH_FLAGS else str(value)]
    return shlex.join(words)
