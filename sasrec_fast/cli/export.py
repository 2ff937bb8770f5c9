"""sasrec-fast export"""

from typing import Any

import click

from .data_options import DataFlags, data_options
from .options import load_model, machine_options, seen_option
from .terminal import json_option, note, print_json


@click.command("export")
@click.argument("model")
@click.option("--onnx", metavar="FILE", help="Write an ONNX graph, and its id list beside it.")
@click.option("--vectors", metavar="FOLDER", help="Write item vectors and ids, for a vector index.")
@click.option("--data", metavar="DATA", help="With --vectors, also write a vector for each user of this log.")
@seen_option
@json_option
@machine_options
@data_options(split=False)
def command(
    model: str,
    onnx: str | None,
    vectors: str | None,
    data: str | None,
    exclude_seen: bool | None,
    as_json: bool,
    data_flags: DataFlags,
    **machine: Any,
) -> None:
    """Write MODEL in a form that runs without this package."""
    if onnx is None and vectors is None:
        raise click.UsageError("say what to write: --onnx FILE, --vectors FOLDER or both")
    if data is not None and vectors is None:
        raise click.UsageError("--data is for users' vectors, so it needs --vectors")
    if exclude_seen is not None and onnx is None:
        raise click.UsageError("vectors remove no items, so --exclude-seen and --keep-seen need --onnx")
    from ..compat import export_onnx

    recommender = load_model(model, machine["backend"], machine["device"])
    written: dict[str, str] = {}
    if onnx is not None:
        written |= {"onnx": onnx, "ids": str(export_onnx(recommender, onnx, exclude_seen=exclude_seen))}
        note(f"wrote {onnx} and its id list, {written['ids']}")
    if vectors is not None:
        recommender.export_vectors(vectors, data, **data_flags.given)
        written["vectors"] = vectors
        users = "" if data is None else " and of the log's users"
        note(f"wrote the vectors of {len(recommender.items):,} items{users} to {vectors}")
    if as_json:
        print_json(written)
