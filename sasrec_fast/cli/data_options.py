"""The flags for reading, filtering and splitting DATA, shared by every command that takes it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

import click

from ..data import Ids, Log, ReadOptions, Split, SplitOptions, read_log, read_split
from ..data.options import DATE_ORDERS, FORMATS, MIN_COUNT_MODES, SPLITS, TARGETS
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
    _flag("--delimiter", "TEXT", "What separates columns."),
    _flag("--header/--no-header", bool, "Whether the first row names the columns."),
    _flag("--encoding", "NAME", "The text encoding, such as cp1251."),
    _flag("--date-order", DATE_ORDERS, "How to read a date such as 01/02/2024."),
    _flag("--time-format", "PATTERN", "A strptime pattern for unusual times."),
    _flag("--literal-ids", bool, "Take NA, null, None and the like as ids, not as missing."),
    _flag("--skip-bad-rows", bool, "Count and drop broken rows instead of stopping."),
    _flag("--shuffle-ties", int, "Shuffle events that share a time, with this seed."),
    _flag("--min-rating", float, "Drop events rated lower."),
    _flag("--drop-repeats", bool, "Drop an event that repeats the item just before it."),
    _flag("--min-user-events", int, "Drop users with fewer events."),
    _flag("--min-item-events", int, "Drop items with fewer events."),
    _flag("--min-count-mode", MIN_COUNT_MODES, "Count once, as the paper did, or until both minimums hold."),
)
_SPLITTING = (
    _flag("--split split_method", SPLITS, "What to hold out.  [default: leave-one-out]"),
    _flag("--validation-from", "TIME", "Where validation starts: a time or a share.  [default: 80%]"),
    _flag("--test-from", "TIME", "Where the test period starts.  [default: 90%]"),
    _flag("--validation-data", "FILE", "Your own validation events, which follow those in DATA."),
    _flag("--test-data", "FILE", "Your own test events, which follow the validation events."),
    _flag("--targets", TARGETS, "Which of a user's held-out events to score.  [default: last]"),
)


def show_report(log: Log) -> None:
    note("\n".join(map(printable, log.report.lines())))


@dataclass(frozen=True)
class DataFlags:
    """What the user asked for, and the two calls that act on it."""

    reading: ReadOptions = field(default_factory=ReadOptions)
    splitting: SplitOptions = field(default_factory=SplitOptions)

    def log(self, source: str, *, quiet: bool = False) -> Log:
        """Reads DATA, and says on stderr what was understood."""
        log = read_log(source, self.reading)
        if not quiet:
            show_report(log)
        return log

    def split(
        self, source: str, *, catalogue: Ids | None = None, grow: bool = False, quiet: bool = False
    ) -> Split:
        """Reads and splits DATA, in the rows of `catalogue` if given; `grow` appends new items to it."""
        split = read_split(source, self.reading, self.splitting, catalogue=catalogue, grow=grow)
        if not quiet:
            show_report(split.log)
            note(f"split: {split.description}")
        return split


def data_options(*, split: bool = True) -> Callable[[Command], Command]:
    """Adds the flags to a command, which receives them as one argument, `data_flags: DataFlags`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gathered(*arguments: Any, **values: Any) -> Any:
            def take(kind: type) -> dict[str, Any]:
                names = {f.name: "split_method" if f.name == "method" else f.name for f in fields(kind)}
                given = {name: values.pop(flag) for name, flag in names.items()}
                return {name: value for name, value in given.items() if value is not None}

            reading = ReadOptions(**take(ReadOptions))
            splitting = SplitOptions(**take(SplitOptions)) if split else SplitOptions()
            return command(*arguments, data_flags=DataFlags(reading, splitting), **values)

        decorated: Command = gathered
        for flag in reversed(_READING + _SPLITTING if split else _READING):
            decorated = flag(decorated)
        return decorated

    return decorate
