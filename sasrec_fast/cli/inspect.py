"""sasrec-fast inspect"""

from typing import Any

import click

from ..data import SplitOptions, read_items, read_log, read_split
from ..data.stocktaking import UNSOLD_DAYS, own_item_info, write_items
from ..data.summary import summarize
from .data_options import DataFlags, data_options
from .options import items_option, spare_inputs
from .terminal import json_option, note, print_json, print_table, printable

_FEES_SHOWN = 20


@click.command("inspect")
@click.argument("data")
@items_option
@click.option(
    "--write-items",
    "items_out",
    metavar="FILE",
    help=f"Write a CSV items file in which fees, and items unsold for {UNSOLD_DAYS} days, are not available.",
)
@json_option
@data_options()
def command(
    data: str, titles: str | None, items_out: str | None, as_json: bool, data_flags: DataFlags
) -> None:
    """Show what the log DATA holds, how it was read, and which rows were dropped."""
    if items_out is not None:
        spare_inputs(items_out, {"the log itself": data, "the items file": titles}, "--write-items")
    reading, splitting = data_flags.reading, data_flags.splitting
    split = None if splitting == SplitOptions() else read_split(data, reading, splitting.for_visits())
    log = split.log if split else read_log(data, reading)
    encoding = reading.encoding
    info = own_item_info(data, log, encoding) if titles is None else read_items(titles, encoding=encoding)
    summary = summarize(log, info.titles)
    if items_out is not None:
        note(f"wrote {items_out}, in which {write_items(items_out, log, info):,} items are not available")
    if split:
        summary["split"] = {
            "description": split.description,
            "training_events": split.train.events,
            "validation_targets": len(split.validation),
            "test_targets": len(split.test),
        }
    if as_json:
        print_json(summary)
        return
    click.echo("\n".join(map(printable, log.report.lines())) + "\n")
    print_table(("events", f"{summary['events']:,}"), _rows(summary))
    if found := summary["fees"]:
        click.echo(
            "\nThese look like fees. To keep them out of lists, mark them in an items file (--write-items):"
        )
        rows = [(fee["item"], f"{fee['events']:,}", fee["title"]) for fee in found[:_FEES_SHOWN]]
        print_table(("item", "events", "title"), rows, right=(1,))
        if len(found) > _FEES_SHOWN:
            click.echo(f"and {len(found) - _FEES_SHOWN:,} more, which --json lists")


def _rows(summary: dict[str, Any]) -> list[tuple[str, str]]:
    def spread(counts: dict[str, float]) -> str:
        return ", ".join(f"{name} {round(value, 1):,}" for name, value in counts.items())

    rows = [
        ("users", f"{summary['users']:,}"),
        ("items", f"{summary['items']:,}"),
        ("events a user", spread(summary["events_per_user"])),
        ("events an item", spread(summary["events_per_item"])),
        ("too short to train", f"{summary['users_too_short_to_train']:,} users with 1 event"),
        ("too short to score", f"{summary['users_too_short_to_evaluate']:,} users with under 3 events"),
        ("repeats", f"{summary['repeat_share']:.1%} of events have an item that the user had before"),
    ]
    if types := summary["event_types"]:
        rows.append(("event types", spread(types)))
    if summary["tied_share"] is not None:
        rows.append(
            ("tied times", f"{summary['tied_share']:.1%} of events share a time with another of the user's")
        )
    if summary["time_span"]:
        rows.append(("time span", " to ".join(summary["time_span"])))
    if summary["unsold_items"]:
        rows.append(
            ("unsold", f"{summary['unsold_items']:,} items have no event in the last {UNSOLD_DAYS} days")
        )
    if split := summary.get("split"):
        rows.append(("split", split["description"]))
        rows.append(
            ("targets", f"{split['validation_targets']:,} validation, {split['test_targets']:,} test")
        )
    return [*rows, ("fingerprint", summary["fingerprint"])]
