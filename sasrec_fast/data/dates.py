"""One date, time of day or number, in its usual spellings. Whole columns are read in reading/times.py."""

import re
import unicodedata
from datetime import date
from decimal import Decimal
from functools import lru_cache

NANOS = 10**9
TICKS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}  # in a second
EPOCH_SECONDS = (500_000_000, 4_200_000_000)  # 1985 to 2103: narrow enough to tell the units apart
ORDERS = ("dmy", "mdy", "ymd")
# Written for both Python's and Arrow's regular expressions. The clock starts at the first "digits:digits".
AROUND_CLOCK = (
    r"(?i)^(?P<before>.*?[^\d:+]|.*?\d{4}:|)(?P<clock>\d{1,2}:\d\d(?::\d\d)?)"
    r"(?:[.,:](?P<fraction>\d+))?\s*(?P<half>[ap]\.?m\b\.?)?(?P<after>.*)$"
)

_MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_FILLERS = re.compile(r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*|\b(at|of)\b|(?<=\d)(st|nd|rd|th|t)\b")
_ZONES = {"": 0, "z": 0, "ut": 0, "utc": 0, "gmt": 0, "cet": 1, "cest": 2, "eet": 2, "eest": 3, "jst": 9}
_ZONES |= {"est": -5, "edt": -4, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7}
_ZONE = re.compile(r"([a-z]*)\s*(?:([-+])(\d\d?):?(\d\d)?)?\s*(?:utc|[(\[].*[)\]])?\s*(\d{4})?")
_GROUPED = re.compile(r"[-+]?\d{1,3}([,. '_])\d{3}(\1\d{3})*([.,]\d+)?")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,2})?")


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().lower()


def number(text: str) -> tuple[int, int] | None:
    """The whole part and the billionths, exactly."""
    text = _plain(text)
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):  # 1,234 is a thousand times more in some countries
        return None
    if (grouped := _GROUPED.fullmatch(text)) and not _NUMBER.fullmatch(text) and not text.startswith("0,"):
        text = text.replace(grouped[1], "")
    text = text.replace(",", ".")
    if len(text) > 60 or not _NUMBER.fullmatch(text):
        return None
    top, bottom = Decimal(text).as_integer_ratio()
    whole, billionths = divmod(top * NANOS // bottom, NANOS)
    return (whole, billionths) if abs(whole) < 2**63 else None


def clock_seconds(text: str) -> int | None:
    """Since midnight, for "8:05", "08:05:30" or "8:05pm"."""
    digits, half = re.sub(r"[^\d:]", "", text), re.sub(r"[^ap]", "", text.lower())
    hours, minutes, seconds = (*map(int, digits.split(":")), 0)[:3]
    if half and hours <= 12:
        hours = hours % 12 + 12 * (half == "p")
    total = hours * 3600 + minutes * 60 + seconds
    return total if minutes < 60 and seconds <= 60 and total <= 86400 else None


@lru_cache(1 << 16)
def midnights(before: str, after: str = "") -> dict[str, int]:
    """When the day starts in seconds since 1970, for each of ORDERS in which the text is a date.

    `before` and `after` are what stands on either side of the clock: the date, then any zone and year.
    """
    zone = _ZONE.fullmatch(_plain(after).lstrip(", "))
    if not before and not zone:  # the clock came first
        return midnights(after)
    if not zone or zone[1] not in _ZONES:
        return {}
    offset = _ZONES[zone[1]] * 3600
    if zone[2]:
        offset += (int(zone[3]) * 3600 + int(zone[4] or 0) * 60) * (1 if zone[2] == "+" else -1)
    text = _FILLERS.sub(" ", _plain(before)) + " " + (zone[5] or "")
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)\b", r"\1 \2 \3", text)
    words = re.findall(r"[0-9]+|[^\W\d年月日년월일]+", text)
    if len(words) != 3:
        return {}
    days = {order: _day(words, order) for order in ORDERS}
    if len(words[0]) == 4 and words[0].isdigit():
        days = dict.fromkeys(ORDERS, days["ymd"])
    elif not all(word.isdigit() for word in words):  # a named month leaves no doubt; 01-Feb-24 is day first
        days = dict.fromkeys(ORDERS, days["dmy"] or days["mdy"])
    return {order: (day - date(1970, 1, 1)).days * 86400 - offset for order, day in days.items() if day}


def _day(words: list[str], order: str) -> date | None:
    day, month, year = (words[order.index(letter)] for letter in "dmy")
    named = [index for index, name in enumerate(_MONTHS, 1) if len(month) >= 3 and name.startswith(month)]
    if len(year) not in (2, 4) or len(day) > 2:
        return None
    try:
        full_year = int(year) + (0 if len(year) == 4 else 2000 if int(year) < 69 else 1900)
        return date(full_year, named[0] if named else int(month), int(day))
    except (ValueError, OverflowError):
        return None


def moments(text: str) -> dict[str, int]:
    """Nanoseconds since 1970, for each of ORDERS in which the text is a date with or without a time."""
    parts = re.match(AROUND_CLOCK, text)
    if not parts:
        return {order: start * NANOS for order, start in midnights(text).items()}
    seconds = clock_seconds(parts["clock"] + (parts["half"] or ""))
    if seconds is None:
        return {}
    nanos = int((parts["fraction"] or "")[:9].ljust(9, "0"))
    starts = midnights(parts["before"], parts["after"])
    return {order: (start + seconds) * NANOS + nanos for order, start in starts.items()}


def is_clock(text: str) -> bool:
    """Whether the text is a time of day and nothing else."""
    parts = re.match(AROUND_CLOCK, text)
    return bool(parts and not parts["before"] and not parts["after"])


def is_moment(text: str) -> bool:
    """Whether a value could only be a point in time: a date, 20240131093000, or a count since 1970."""
    if value := number(text):
        low, high = EPOCH_SECONDS
        compact = re.fullmatch(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d[0-2]\d[0-5]\d[0-5]\d", text)
        return bool(compact) or any(low * ticks <= value[0] <= high * ticks for ticks in TICKS.values())
    return len(text) < 80 and bool(moments(text))
