"""Which of a header's columns order the events. Where that is in doubt, none is guessed."""

import re

from ...errors import InputError
from .. import dates
from .names import DATED, DAY, POSITION, TIMESTAMP, USUAL_NAMES, called, only, refusal, usual_column
from .source import Column, Ledger, Source, listing

TIMES = ("time", "second time")  # the second is a time of day, or settles ties in the first
_TIME_WORD = ".*(time|date|epoch).*|ts.*|.*(edat|edon|ts)"
_NOT_EVENT_TIME = ".*(birth|sign|regist|releas|publi|join|expir|updat|modif|export|load|ship|deliver).*"
_OR_ROW_ORDER = ", or take the order of rows with --time-col none"


def find_times(source: Source, free: list[Column], ledger: Ledger) -> list[Column]:
    clocks = [column for column in free if column.mostly(dates.is_clock)]
    others = [column for column in free if column not in clocks]
    # A folder's date is coarser than a row's own, and may be the day of the export.
    own = [column for column in others if column.constant is None]
    if called(own, DATED) or any(map(_is_time, own)):
        others = own
    timed = list(filter(_is_time, others))
    main = usual_column(source, others, DATED, "time") or only(source, timed, "time")
    if main is None:
        return _without_dates(source, clocks, others, ledger)
    others.remove(main)
    rivals = [other for other in others if other.is_called(DAY) or other in timed]
    rivals = [other for other in rivals if other.mostly(dates.is_moment)]
    if not main.mostly(dates.is_moment):
        _refuse_part_of_a_time(source, main, rivals)
    times = [main]
    has_clock = any(re.search(r"\d:\d\d", value) and "00:00:00" not in value for value in main.present[:200])
    if not has_clock and (not main.mostly(dates.number) or main.is_called(DAY)):
        finer = (
            clocks
            or [other for other in rivals if _same_days(main, other)]
            or called(others, [POSITION])
            or called(others, ["hour|hourofday"])
        )
        times += finer if len(finer) == 1 else []
        rivals += [other for other in called(others, [".*time"]) if other not in rivals]
    if unused := listing(other for other in rivals if other not in times):
        ledger.note(f"{main.name} is taken as the time, not {unused} (--time-col changes that)")
    return times


def _is_time(column: Column) -> bool:
    """For a column with no usual name. Numbers need a hint in the name: ids and durations are numbers too."""
    if column.is_called(_NOT_EVENT_TIME):
        return False
    if column.sample and not column.mostly(dates.number):
        return column.mostly(dates.is_moment)
    hinted = column.is_called(_TIME_WORD) and column.mostly(dates.is_moment)
    return hinted or column.is_called(".*(date|timestamp)")


def _same_days(days: Column, moments: Column) -> bool:
    """Whether the second column is the first with a time of day, and is never missing."""

    def agree(day: str, moment: str) -> bool:
        starts, times = dates.moments(day).values(), dates.moments(moment).values()
        return any(0 <= time - start < 86400 * dates.NANOS for start in starts for time in times)

    return all(map(agree, days.sample[:200], moments.sample)) and moments.present == moments.sample


def _refuse_part_of_a_time(source: Source, main: Column, rivals: list[Column]) -> None:
    """Small numbers under a name such as `time` or `day` may be a duration, a clock or a day of the month."""
    for other in called(rivals, [DAY]) if main.is_called(TIMESTAMP) else rivals:
        problem = f"is ambiguous: {other.name!r} and {main.name!r} could each be the time."
        raise refusal(source, problem, "time", f", or both with --time-col {other.name},{main.name}")
    if main.is_called("day") and called(source.columns, ["month|week"]):
        problem = (
            f"has its dates in pieces, which {main.name!r} alone does not order. Join them in one column."
        )
        raise refusal(source, problem, "time", _OR_ROW_ORDER)


def refuse_year_last(source: Source, column: Column) -> None:
    """31012024 is a date, but does not sort as one."""
    values = column.present[:200]
    year_last = all(re.fullmatch(r"[0-3]?\d[0-3]\d(19|20)\d\d", value) for value in values)
    if year_last and column.is_called(".*(dat|day).*|dt") and not all(map(dates.moments, values)):
        raise InputError(
            f"{source.name}: {values[0]!r} in the column {column.name!r} looks like a date with its "
            "year last.\n  say how to read it, with --time-format %d%m%Y or --time-format %m%d%Y"
        )


def _without_dates(
    source: Source, clocks: list[Column], others: list[Column], ledger: Ledger
) -> list[Column]:
    """A position, a time of day, or the order of rows, unless some other column may be the time."""
    if position := usual_column(source, others, [POSITION], "time"):
        return [position]
    for other in others:
        dated = other.mostly(dates.is_moment) and not other.is_called(".*(id|code|number)|.*(isbn|phone).*")
        if dated or other.is_called(".*timestamp.*|.*date"):
            problem = f"has no clear time column, though {other.name!r} may be one."
            raise refusal(source, problem, "time", _OR_ROW_ORDER)
    if clock := usual_column(source, clocks, USUAL_NAMES["time"], "time"):
        return [clock]
    if clocks or others:
        ledger.note(f"no time column among {listing(source.columns)}: the order of rows is taken as time")
    return []
