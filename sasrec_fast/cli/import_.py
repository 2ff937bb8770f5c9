"""sasrec-fast import"""

from typing import Any

import click

from ..spec.config import ACTIVATIONS, SCORES
from .options import encoding_option, items_option
from .terminal import json_option, note, print_json


@click.command("import")
@click.argument("file")
@click.option(
    "--source",
    required=True,
    metavar="NAME",
    help="pmixer-2020, pmixer-2024, pmixer-2025-post, pmixer-2025-pre, recbole, rectools, rectools-masked "
    "or paper.",
)
@click.option(
    "--heads", required=True, type=click.IntRange(1), metavar="N", help="Attention heads; no file shows them."
)
@click.option("--out", required=True, metavar="MODEL", help="The model folder to write.")
@click.option(
    "--ids",
    metavar="FILE",
    help="Item ids in row order: a .json list, or one a line.  [default: row numbers]",
)
@items_option
@encoding_option
@click.option("--max-len", type=int, metavar="N", help="The model's maximum length, to check the source by.")
@click.option("--dropout", type=float, metavar="RATE", help="The rate for further training.  [default: 0.2]")
@click.option("--activation", type=click.Choice(ACTIVATIONS), help="RecBole's hidden_act, if changed.")
@click.option("--eps", type=float, help="RecBole's layer_norm_eps, if changed.")
@click.option("--scale-embedding", is_flag=True, default=None, help="RecTools' use_scale_factor was on.")
@click.option("--scores", type=click.Choice(SCORES), help="RecTools' distance, if changed.")
@json_option
def command(
    file: str,
    source: str,
    heads: int,
    out: str,
    ids: str | None,
    titles: str | None,
    encoding: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Convert another implementation's checkpoint FILE into a model folder."""
    from ..compat import import_checkpoint
    from ..recommender.replacing import keep_for_roll_back
    from ..recommender.storage import check_destination

    check_destination(out)
    options = {name: value for name, value in flags.items() if value is not None}
    model = import_checkpoint(file, source, heads, ids=ids, encoding=encoding, **options)
    if titles is not None:
        model.add_titles(titles, encoding=encoding)
    keep_for_roll_back(out)
    model.save(out)
    sizes = {name: getattr(model.settings, name) for name in ("dim", "heads", "blocks", "max_len")}
    described = ", ".join(f"{name} {value}" for name, value in sizes.items())
    note(f"wrote {out}: {source}, {len(model.items):,} items, {described}")
    if ids is None:
        note("each item's id is its row number; --ids gives it your own")
    if as_json:
        print_json({"out": out, "source": source, "items": len(model.items), **sizes})
