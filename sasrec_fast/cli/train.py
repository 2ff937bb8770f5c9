"""sasrec-fast train"""

import logging
import warnings
from typing import Any

import click

from .data_options import DataFlags, data_options
from .options import item_vectors_option, items_option
from .results import print_metrics, print_seeds
from .setting_options import overrides_from, setting_options
from .terminal import json_option, note, print_json


@click.command("train")
@click.argument("data")
@click.option("--out", required=True, metavar="MODEL", help="The folder to write the model to.")
@click.option("--resume", is_flag=True, help="Continue an interrupted run with the same --out.")
@click.option(
    "--from", "old", metavar="OLD_MODEL", help="Continue this model, with its settings and item rows."
)
@click.option("--force", is_flag=True, help="Replace the model at --out even if it is clearly better.")
@click.option(
    "--seeds", type=click.IntRange(1), default=1, metavar="N", help="Report the mean and spread of N seeds."
)
@items_option
@item_vectors_option
@json_option
@setting_options
@data_options()
def command(
    data: str,
    out: str,
    resume: bool,
    force: bool,
    old: str | None,
    seeds: int,
    titles: str | None,
    item_vectors: str | None,
    as_json: bool,
    data_flags: DataFlags,
    **flags: Any,
) -> None:
    """Train a model on DATA, choose its epoch on validation events, and score it once on test events."""
    from ..recommender import Recommender
    from ..training.distributed import processes
    from .progress import ProgressDisplay

    preset, overrides = overrides_from(flags)
    model = Recommender(preset, **overrides)
    with processes(overrides.get("device", "auto")) as team, ProgressDisplay() as display:
        quiet = team is not None and team.rank > 0
        if quiet:
            warnings.simplefilter("ignore")
            logging.disable()
        elif team:
            note(f"{team.size} processes share each batch")
        callbacks = [] if quiet else [display]
        model.fit(
            data,
            out=out,
            resume=resume,
            force=force,
            start_from=old,
            seeds=seeds,
            items=titles,
            item_vectors=item_vectors,
            callbacks=callbacks,
            team=team,
            **data_flags.given,
        )
    if quiet:
        return
    if as_json:
        print_json(model.report)
    else:
        _print_report(model.report, out)


def _print_report(report: dict[str, Any], out: str) -> None:
    chosen = "chosen on validation" if report["validation"] else "the last"
    click.echo(
        f"Trained to epoch {report['epochs']} in {report['train_seconds']:.1f} s, and evaluated in "
        f"{report['eval_seconds']:.1f} s. Epoch {report['best_epoch']} is kept, {chosen}."
    )
    if report["stopped"] == "time":
        click.echo("The time limit shortened the run, so more time may give a better model.")
    named = {
        "validation": report["validation"],
        "test": report["test"],
        **{f"{name}, test": figures for name, figures in report.get("baselines", {}).items()},
    }
    if scored := {name: result for name, result in named.items() if result}:
        print_metrics(scored)
        if "refit" in report:
            click.echo("After these figures were taken, the model went on to learn from the held-out events.")
    if "seeds" in report:
        print_seeds(report)
    note(f"saved {out}")
