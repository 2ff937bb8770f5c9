"""sasrec-fast rank"""

from typing import Any

import click

from .data_options import DataFlags, data_options
from .options import filter_options, filters, listed, load_model, machine_options, user_option
from .results import print_list
from .terminal import json_option, print_json


@click.command("rank")
@click.argument("model")
@click.argument("history", nargs=-1, metavar="[ITEM]...")
@click.option("--candidate", multiple=True, metavar="ITEM", help="An item to rank. May be repeated.")
@click.option("--candidate-file", metavar="FILE", help="As --candidate, one id a line.")
@user_option
@click.option("--data", metavar="DATA", help="The log in which --user is looked up.")
@filter_options
@json_option
@machine_options
@data_options(split=False)
def command(
    model: str,
    history: tuple[str, ...],
    user: str | None,
    data: str | None,
    as_json: bool,
    data_flags: DataFlags,
    **flags: Any,
) -> None:
    """Put candidates, such as a search's results, in the order that suits a history of ITEMs."""
    encoding = data_flags.given.get("encoding")
    candidates = listed(flags["candidate"], flags["candidate_file"], encoding)
    if candidates is None:
        raise click.UsageError("name the items to rank with --candidate or --candidate-file")
    if (user is None) != (data is None):
        raise click.UsageError("--user and --data go together")
    recommender = load_model(model, flags["backend"], flags["device"], flags["titles"], encoding)
    if data is not None:
        recommender.use_log(data, **data_flags.given)
    found = recommender.rank(history, candidates, user=user, **filters(flags, encoding))
    if as_json:
        print_json(found.to_dict())
    else:
        print_list(found)
