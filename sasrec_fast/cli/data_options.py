"""The flags for reading, filtering and splitting DATA, shared by every command that takes it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

import click

from ..data import Log, ReadOptions, Split, SplitOptions, read_split
from ..data.options import DATE_ORDERS, FORMATS, MIN_COUNT_MODES, SPLITS, TARGETS
from .options import encoding_option
from .terminal import note, printable

Command = Callable[..., Any]


def _flag(names: str, kind: Any, text: str) -> Callable[[Command], Command]:
    """An option that is None unless given, so that the defaults have one home: the dataclasses."""
    if kind is bool:
        return click.option(*names.split(), is_flag=True, default=None, help=text)
    if isinstance(kind, str):
        return click.option(*names.split(), metavar=kind, help=text)
    return click.option(
        *names.split(), type=click.Choice(kind) if isinstance(kind, tuple) else kind, help=text
    )


_READING = (
    _flag("--format", FORMATS, "The layout of DATA; sequences is one user a line."),
    _flag("--user-col", "COLUMN", "The user or session column, by name or by number from 1."),
    _flag("--item-col", "COLUMN", "The item column."),
    _flag("--time-col", "COLUMN", "The time column. A,B sorts by two; none takes the order of rows."),
    _flag("--rating-col", "COLUMN", "The column for --min-rating."),
    _flag(
        "--event-col",
        "COLUMN",
        "The column of event types, or of ratings to serve as those; none ignores it.",
    ),
    _flag("--quantity-col", "COLUMN", "The column in which returns are negative; none keeps them."),
    _flag("--guest-col", "COLUMN", "The order or session of rows with no user; none drops them."),
    _flag("--sheet", "NAME", "The sheet of a workbook, by name or by number from 1. A,B reads two."),
    _flag("--delimiter", "TEXT", "What separates columns."),
    _flag("--header/--no-header", bool, "Whether the first row names the columns."),
    encoding_option,
    _flag("--date-order", DATE_ORDERS, "How to read a date such as 01/02/2024."),
    _flag("--time-format", "PATTERN", "A strptime pattern for unusual times."),
    _flag("--literal-ids/--no-literal-ids", bool, "Whether NA, null and the like are ids, or missing."),
    _flag("--skip-bad-rows", bool, "Count and drop broken rows instead of stopping."),
    _flag("--shuffle-ties", int, "Shuffle events that share a time, with this seed."),
    _flag("--min-rating", float, "Drop events rated lower."),
    click.option(
        "--events", multiple=True, metavar="TYPE", help="Keep only this type of event. May be repeated."
    ),
    _flag("--drop-repeats", bool, "Drop an event that repeats the item just before it."),
    _flag("--min-user-events", int, "Drop users with fewer events."),
    _flag("--min-item-events", int, "Drop items with fewer events."),
    _flag("--min-count-mode", MIN_COUNT_MODES, "Count once, as the paper did, or until both minimums hold."),
)
_SPLITTING = (
    _flag(
        "--split split_method", SPLITS, "What to hold out.  [default: auto; for a named preset leave-one-out]"
    ),
    _flag("--validation-from", "TIME", "Where validation starts: a time or a share.  [default: 80%]"),
    _flag("--test-from", "TIME", "Where the test period starts.  [default: 90%]"),
    _flag("--validation-data", "FILE", "Your own validation events, which follow those in DATA."),
    _flag("--test-data", "FILE", "Your own test events, which follow the validation events."),
    _flag(
        "--targets",
        TARGETS,
        "Which of a user's held-out events to score.  [default: visit under auto, else last]",
    ),
    _flag(
        "--target-event", "TYPE", "Score only this type of event. A model learns from all, and aims at it."
    ),
)


def show_report(log: Log) -> None:
    note("\n".join(map(printable, log.report.lines())))


@dataclass(frozen=True)
class DataFlags:
    """The flags that were given, by the names that Python callers use for them."""

    given: dict[str, Any] = field(default_factory=dict)

    @property
    def reading(self) -> ReadOptions:
        return self._options(ReadOptions)

    @property
    def splitting(self) -> SplitOptions:
        return self._options(SplitOptions)

    def split(self, source: str) -> Split:
        """Reads and splits DATA, and says on stderr what was understood."""
        split = read_split(source, self.reading, self.splitting)
        show_report(split.log)
        note(f"split: {split.description}")
        return split

    def _options(self, kind: Any) -> Any:
        return kind(**{f.name: self.given[f.name] for f in fields(kind) if f.name in self.given})


def data_options(*, split: bool = True) -> Callable[[Command], Command]:
    """Adds the flags to a command, which receives them as one argument, `data_flags: DataFlags`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gathered(*arguments: Any, **values: Any) -> Any:
            names = [f.name for kind in (ReadOptions, SplitOptions)[: 1 + split] for f in fields(kind)]
            found = {name: values.pop("split_method" if name == "method" else name) for name in names}
            given = {name: value for name, value in found.items() if value not in (None, ())}
            return command(*arguments, data_flags=DataFlags(given), **values)

        decorated: Command = gathered
        for flag in reversed(_READING + _SPLITTING if split else _READING):
            decorated = flag(decorated)
        return decorated

    return decorate
