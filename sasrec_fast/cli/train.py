"""sasrec-fast train"""

import warnings
from typing import TYPE_CHECKING, Any

import click

from ..data.read import check_outside
from .data_options import DataFlags, data_options
from .options import items_option
from .results import print_metrics
from .setting_options import overrides_from, setting_options
from .terminal import json_option, note, print_json

if TYPE_CHECKING:
    from ..data import Split
    from ..settings import Settings


@click.command()
@click.argument("data")
@click.option("--out", required=True, metavar="MODEL", help="The folder to write the model to.")
@click.option("--resume", is_flag=True, help="Continue an interrupted run with the same --out.")
@click.option(
    "--from", "old", metavar="OLD_MODEL", help="Continue this model, with its settings and item rows."
)
@items_option
@json_option
@setting_options
@data_options()
def command(
    data: str,
    out: str,
    resume: bool,
    old: str | None,
    titles: str | None,
    as_json: bool,
    data_flags: DataFlags,
    **flags: Any,
) -> None:
    """Train a model on DATA, choose its epoch on validation events, and score it once on test events."""
    from ..recommender import Recommender
    from ..recommender.storage import check_destination
    from ..training.distributed import processes
    from .progress import ProgressDisplay

    preset, overrides = overrides_from(flags)
    model = Recommender(preset, **overrides)
    check_destination(out)
    check_outside(data, out)
    start_from = None if old is None else Recommender.load(old)
    with processes(overrides.get("device", "cpu")) as team, ProgressDisplay() as display:
        quiet = team is not None and team.rank > 0
        if quiet:
            warnings.simplefilter("ignore")
        split = data_flags.split(
            data, catalogue=start_from.items if start_from else None, grow=True, quiet=quiet
        )
        log = split.log
        if not quiet:
            note(f"{log.histories.events:,} events, {len(log.users):,} users, {len(log.items):,} items")
            if start_from:
                note(f"continuing {old}, with {len(log.items) - len(start_from.items):,} new items")
            if team:
                note(f"{team.size} processes share each batch")
        callbacks = [] if quiet else [display]
        model.fit(
            split, out=out, resume=resume, start_from=start_from, items=titles, callbacks=callbacks, team=team
        )
    if quiet:
        return
    report = model.report | {"popularity": popularity_test(split, model.settings)}
    if as_json:
        print_json(report)
    else:
        _print_report(report, out)


def popularity_test(split: "Split", settings: "Settings") -> dict[str, Any] | None:
    """The figure that a model has to beat, on the same cases and negatives."""
    from ..evaluation import evaluate
    from ..settings import Settings
    from ..training.models import make_learner

    if not (settings.eval_every and len(split.test)) or settings.model == "popularity":
        return None
    kept = {name: getattr(settings, name) for name in ("exclude_seen", "backend", "device")}
    learner = make_learner(Settings(model="popularity", **kept), len(split.log.items), len(split.log.users))
    learner.begin(split.train)
    return evaluate(learner, split.test.sample(settings.test_users or len(split.test))).to_dict()


def _print_report(report: dict[str, Any], out: str) -> None:
    chosen = "chosen on validation" if report["validation"] else "the last"
    click.echo(
        f"Trained to epoch {report['epochs']} in {report['train_seconds']:.1f} s, and evaluated in "
        f"{report['eval_seconds']:.1f} s. Epoch {report['best_epoch']} is kept, {chosen}."
    )
    named = {
        "validation": report["validation"],
        "test": report["test"],
        "popularity, test": report["popularity"],
    }
    if scored := {name: result for name, result in named.items() if result}:
        print_metrics(scored)
        if "refit" in report:
            click.echo("These figures are from before the refit, which trained on their targets too.")
    note(f"saved {out}")
