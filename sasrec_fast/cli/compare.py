"""sasrec-fast compare"""

from typing import Any

import click

from ..spec.settings import PROTOCOLS
from .data_options import DataFlags, data_options
from .options import load_model, machine_options, scoring_options
from .results import print_metrics
from .terminal import json_option, print_json


@click.command("compare")
@click.argument("model_a")
@click.argument("model_b")
@click.argument("data")
@click.option("--metric", default="ndcg@10", show_default=True, help="hr, ndcg or mrr, with its cut-off.")
@click.option(
    "--protocol",
    type=click.Choice(PROTOCOLS),
    default="full",
    show_default=True,
    help="Rank in the full catalogue, or in a sample.",
)
@scoring_options
@json_option
@machine_options
@data_options()
def command(
    model_a: str,
    model_b: str,
    data: str,
    as_json: bool,
    backend: str | None,
    device: str | None,
    data_flags: DataFlags,
    **options: Any,
) -> None:
    """Score MODEL_A and MODEL_B on the same events of DATA, and test the difference, paired by user."""
    a, b = (load_model(model, backend, device) for model in (model_a, model_b))
    found = a.compare(b, data, **options, **data_flags.given)
    result = found.to_dict()
    if as_json:
        print_json(result)
        return
    print_metrics({"A": result["a"], "B": result["b"]})
    click.echo(
        f"A - B in {found.metric.upper()}: {found.difference:+.4f} "
        f"(95% interval {found.low:+.4f} to {found.high:+.4f}, p = {found.p:.2g})"
    )
    if found.low > 0 or found.high < 0:
        better = "A" if found.low > 0 else "B"
        click.echo(f"{better} is better. `train --seeds` shows how much of that a seed can explain.")
    else:
        click.echo("These users do not show a difference.")
