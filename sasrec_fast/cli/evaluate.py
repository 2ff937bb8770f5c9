"""sasrec-fast evaluate"""

from typing import Any

import click

from ..spec.settings import PROTOCOLS
from .data_options import DataFlags, data_options
from .options import load_model, machine_options, seen_option
from .results import print_metrics
from .terminal import json_option, print_json


@click.command()
@click.argument("model")
@click.argument("data")
@click.option(
    "-k",
    "ks",
    type=click.IntRange(1),
    multiple=True,
    metavar="N",
    help="A cut-off beside 10. May be repeated.",
)
@click.option(
    "--on", type=click.Choice(["test", "validation"]), default="test", show_default=True, help="The targets."
)
@click.option("--protocol", type=click.Choice(PROTOCOLS), help="Only this one.  [default: both]")
@click.option("--negatives", type=int, default=100, show_default=True, help="For the sampled protocol.")
@click.option("--seed", type=int, default=0, show_default=True, help="Of those negatives.")
@click.option(
    "--users", type=click.IntRange(1), metavar="N", help="Score a seeded sample.  [default: as train did]"
)
@seen_option
@json_option
@machine_options
@data_options()
def command(
    model: str,
    data: str,
    ks: tuple[int, ...],
    protocol: str | None,
    as_json: bool,
    backend: str | None,
    device: str | None,
    data_flags: DataFlags,
    **options: Any,
) -> None:
    """Score MODEL on events of DATA that it has not learnt from, among all items and among a sample."""
    recommender = load_model(model, backend, device)
    protocols = [protocol] if protocol else PROTOCOLS
    evaluation = recommender.evaluate(data, protocols=protocols, **options, **data_flags.given)
    result = evaluation.to_dict(sorted({10, *ks}))
    if as_json:
        print_json(result)
    else:
        print_metrics({options["on"]: result})
