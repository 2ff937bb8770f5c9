"""sasrec-fast evaluate"""

from typing import Any

import click

from ..data.read import check_not_input
from ..spec.settings import PROTOCOLS
from .data_options import DataFlags, data_options
from .options import load_model, machine_options, scoring_options
from .results import print_metrics
from .terminal import json_option, print_json


@click.command("evaluate")
@click.argument("model")
@click.argument("data")
@click.option(
    "-k",
    "ks",
    type=click.IntRange(1),
    multiple=True,
    metavar="N",
    help="A cut-off to report besides 10. May be repeated.",
)
@click.option(
    "--protocol", type=click.Choice(PROTOCOLS), help="Score by only this protocol.  [default: both]"
)
@scoring_options
@click.option("--groups", is_flag=True, help="Also score head and tail items, and short and long histories.")
@click.option("--per-user", metavar="FILE", help="Write each case's rank and metrics, as .csv or .parquet.")
@json_option
@machine_options
@data_options()
def command(
    model: str,
    data: str,
    ks: tuple[int, ...],
    protocol: str | None,
    groups: bool,
    per_user: str | None,
    as_json: bool,
    backend: str | None,
    device: str | None,
    data_flags: DataFlags,
    **options: Any,
) -> None:
    """Score MODEL on events of DATA that it has not learnt from, among all items and among a sample."""
    check_not_input(per_user, data, *map(data_flags.given.get, ("validation_data", "test_data")))
    recommender = load_model(model, backend, device)
    protocols = [protocol] if protocol else PROTOCOLS
    evaluation = recommender.evaluate(data, protocols=protocols, **options, **data_flags.given)
    cut_offs = sorted({10, *ks})
    result = evaluation.to_dict(cut_offs)
    parts = {name: part.to_dict(cut_offs) for name, part in evaluation.groups().items()} if groups else {}
    if per_user is not None:
        evaluation.write(per_user, cut_offs)
    if as_json:
        print_json(result | parts)
    else:
        print_metrics({options["on"]: result}, parts)
