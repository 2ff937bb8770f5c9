"""sasrec-fast similar"""

from typing import Any

import click

from .options import encoding_option, list_options, listed, load_model, machine_options
from .results import print_list
from .terminal import json_option, print_json


@click.command()
@click.argument("model")
@click.argument("item")
@list_options
@encoding_option
@json_option
@machine_options
def command(model: str, item: str, k: int, encoding: str | None, as_json: bool, **flags: Any) -> None:
    """List the items whose vectors point most nearly the way that ITEM's does."""
    recommender = load_model(model, flags["backend"], flags["device"], flags["titles"], encoding)
    allow, deny = (listed(flags[name], flags[f"{name}_file"], encoding) for name in ("allow", "deny"))
    found = recommender.similar(item, k, allow=allow, deny=deny)
    if as_json:
        print_json(found.to_dict())
    else:
        print_list(found, score="cosine")
