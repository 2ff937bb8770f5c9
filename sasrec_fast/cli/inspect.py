"""sasrec-fast inspect"""

from typing import Any

import click

from ..data import SplitOptions, read_log, read_split
from ..data.summary import summarize
from .data_options import DataFlags, data_options
from .terminal import json_option, print_json, print_table, printable


@click.command("inspect")
@click.argument("data")
@json_option
@data_options()
def command(data: str, as_json: bool, data_flags: DataFlags) -> None:
    """Show what the log DATA holds, how it was read, and which rows were dropped."""
    reading, splitting = data_flags.reading, data_flags.splitting
    split = None if splitting == SplitOptions() else read_split(data, reading, splitting.for_visits())
    log = split.log if split else read_log(data, reading)
    summary = summarize(log)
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
    if summary["tied_share"] is not None:
        rows.append(
            ("tied times", f"{summary['tied_share']:.1%} of events share a time with another of the user's")
        )
    if summary["time_span"]:
        rows.append(("time span", " to ".join(summary["time_span"])))
    if split := summary.get("split"):
        rows.append(("split", split["description"]))
        rows.append(
            ("targets", f"{split['validation_targets']:,} validation, {split['test_targets']:,} test")
        )
    return [*rows, ("fingerprint", summary["fingerprint"])]
