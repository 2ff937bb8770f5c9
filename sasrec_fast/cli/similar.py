"""sasrec-fast similar"""

from typing import Any

import click

from .options import encoding_option, filter_options, filters, k_option, load_model, machine_options
from .results import print_list
from .terminal import json_option, print_json


@click.command("similar")
@click.argument("model")
@click.argument("item")
@click.option("--together", is_flag=True, help="List what was also bought with ITEM, from the counts.")
@k_option
@filter_options
@encoding_option
@json_option
@machine_options
def command(model: str, item: str, k: int, encoding: str | None, as_json: bool, **flags: Any) -> None:
    """List the items whose vectors point most nearly the way that ITEM's does."""
    recommender = load_model(model, flags["backend"], flags["device"], flags["titles"], encoding)
    found = recommender.similar(item, k, together=flags["together"], **filters(flags, encoding))
    if as_json:
        print_json(found.to_dict())
    else:
        print_list(found, score="score" if flags["together"] else "cosine")
