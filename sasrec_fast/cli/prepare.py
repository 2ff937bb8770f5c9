"""sasrec-fast prepare"""

from pathlib import Path

import click

from ..data import prepare
from ..data.summary import summarize
from .data_options import DataFlags, data_options, show_report
from .terminal import json_option, print_json, printable


@click.command("prepare")
@click.argument("data")
@click.option(
    "--out", required=True, type=click.Path(path_type=Path), metavar="FILE", help="The file to write."
)
@json_option
@data_options(split=False)
def command(data: str, out: Path, as_json: bool, data_flags: DataFlags) -> None:
    """Store the log DATA, which may be larger than memory, as one file that every command takes as DATA."""
    log = prepare(data, out, data_flags.reading)
    show_report(log)
    size = out.expanduser().stat().st_size
    if as_json:
        print_json(summarize(log) | {"out": str(out), "bytes": size})
    else:
        counts = f"{log.histories.events:,} events, {len(log.users):,} users, {len(log.items):,} items"
        click.echo(f"wrote {printable(str(out))}: {counts}, {size / 1e6:,.1f} MB")
