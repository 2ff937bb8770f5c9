"""How to read, filter and split a log."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import isfinite
from typing import Any

from ..errors import InputError, check_choice
from .types import type_name

FORMATS = ("auto", "csv", "tsv", "spaces", "dat", "inter", "jsonl", "parquet", "sequences")
DATE_ORDERS = ("auto", "dmy", "mdy", "ymd")
MIN_COUNT_MODES = ("one-pass", "fixed-point")
SPLITS = ("auto", "leave-one-out", "time", "files", "none")
TARGETS = ("visit", "last", "first", "every")


@dataclass(frozen=True)
class ReadOptions:
    """Columns are given by name, or by number from 1. Left out, they are found by their usual names.

    Each field is the flag of the same name: `sasrec-fast inspect --help` describes them.
    """

    format: str = "auto"
    user_col: str | None = None
    item_col: str | None = None
    time_col: str | None = None  # "none" takes the order of rows; "a,b" sorts by a, then b
    rating_col: str | None = None
    event_col: str | None = None  # each event's type, such as click or purchase; "none" ignores types
    quantity_col: str | None = None  # a row with a negative quantity is a return; "none" keeps those
    guest_col: str | None = None  # the order or session of a row with no user; "none" drops such rows
    sheet: str | None = None  # of a workbook; "a,b" reads two
    delimiter: str | None = None
    header: bool | None = None
    encoding: str | None = None
    date_order: str = "auto"
    time_format: str | None = None  # as for datetime.strptime
    literal_ids: bool | None = None  # whether "NA", "null" and the like are ids: always, never, or as items
    skip_bad_rows: bool = False  # count and drop broken rows instead of stopping at the first
    shuffle_ties: int | None = None  # a seed; otherwise events with one time keep the file's order

    # Filters, in the order in which they are applied.
    min_rating: float | None = None
    events: Sequence[str] | None = None  # the types to keep
    drop_repeats: bool = False  # of the item just before
    min_user_events: int | None = None  # both 1, but 5 for the downloaded logs, as in the paper
    min_item_events: int | None = None
    min_count_mode: str = "one-pass"

    def __post_init__(self) -> None:
        if self.events is not None:
            several = isinstance(self.events, list | tuple | set)
            object.__setattr__(self, "events", tuple(self.events if several else [self.events]) or None)
        check_choice("format", self.format, FORMATS)
        check_choice("date order", self.date_order, DATE_ORDERS)
        check_choice("minimum-count mode", self.min_count_mode, MIN_COUNT_MODES)
        if any(least is not None and least < 1 for least in (self.min_user_events, self.min_item_events)):
            raise InputError("--min-user-events and --min-item-events must be at least 1")
        if self.shuffle_ties is not None and self.shuffle_ties < 0:
            raise InputError(f"--shuffle-ties takes a seed of 0 or more, not {self.shuffle_ties}")
        if self.min_rating is not None and not isfinite(self.min_rating):
            raise InputError(f"--min-rating must be a number, not {self.min_rating}")


@dataclass(frozen=True)
class SplitOptions:
    """`method` follows from the other fields where it can. What is left out is leave-one-out and `last`."""

    method: str | None = None
    # A share of the events in time order, such as 0.8 or "80%", or a time spelt as in the log.
    validation_from: str | float | None = None
    test_from: str | float | None = None
    validation_data: Any = None  # a path or a table
    test_data: Any = None
    targets: str | None = None  # which of a user's held-out events are scored, where there are several
    target_event: str | None = None  # the type of event that is scored, and that a model aims at

    def __post_init__(self) -> None:
        cuts = self.validation_from is not None or self.test_from is not None
        files = self.validation_data is not None or self.test_data is not None
        method = self.method or ("files" if files else "time" if cuts else None)
        check_choice("split", method or "auto", SPLITS)
        check_choice("targets", self.targets or "last", TARGETS)
        if cuts and method != "time":
            raise InputError(f"--validation-from and --test-from belong to --split time, not {method}")
        if files != (method == "files"):
            raise InputError(
                "--split files goes with --validation-data or --test-data, and no other split does"
            )
        object.__setattr__(self, "method", method)
        if self.target_event is not None:
            object.__setattr__(self, "target_event", type_name(self.target_event))

    def for_visits(self) -> "SplitOptions":
        """With the `auto` preset's choices for what is left out."""
        return replace(self, method=self.method or "auto", targets=self.targets or "visit")
