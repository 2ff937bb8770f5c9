"""sasrec-fast add-items"""

from pathlib import Path

import click

from ..errors import InputError
from .options import encoding_option, item_vectors_option, load_model
from .terminal import json_option, print_json


@click.command("add-items")
@click.argument("model")
@click.argument("file", required=False)
@item_vectors_option
@click.option("--out", metavar="MODEL", help="A new folder to write to.  [default: MODEL itself]")
@encoding_option
@json_option
def command(
    model: str,
    file: str | None,
    item_vectors: str | None,
    out: str | None,
    encoding: str | None,
    as_json: bool,
) -> None:
    """Add the new items of the items file FILE to MODEL. Old items keep their scores."""
    if file is None and item_vectors is None:
        raise click.UsageError("Give an items file, or --item-vectors.")
    from ..recommender.storage import check_destination, is_model

    if out and is_model(folder := check_destination(out)) and folder != Path(model).expanduser().resolve():
        raise InputError(f"{out} holds another model, which is left alone. Choose another --out")
    recommender = load_model(model, None, None)
    added = recommender.add_items(file, item_vectors=item_vectors, encoding=encoding)
    recommender.save(out or model)
    if as_json:
        print_json({"added": len(added), "items": len(recommender.items)})
    else:
        click.echo(f"Added {len(added):,} new items. {out or model} now has {len(recommender.items):,}.")
