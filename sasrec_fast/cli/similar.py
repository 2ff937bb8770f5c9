"""sasrec-fast similar"""

from typing import Any

import click

from .options import list_options, listed, load_model, machine_options
from .results import print_list
from .terminal import json_option, print_json


@click.command()
@click.argument("model")
@click.argument("item")
@list_options
@json_option
@machine_options
def command(model: str, item: str, k: int, as_json: bool, **flags: Any) -> None:
    """List the items whose vectors point most nearly the way that ITEM's does."""
    recommender = load_model(model, flags["backend"], flags["device"], flags["titles"])
    allow, deny = listed(flags["allow"], flags["allow_file"]), listed(flags["deny"], flags["deny_file"])
    found = recommender.similar(item, k, allow=allow, deny=deny)
    if as_json:
        print_json(found.to_dict())
    else:
        print_list(found, score="cosine")
