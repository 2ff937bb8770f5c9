"""What columns are usually called, and how one is found by its name.

A name is a pattern for `simplified` text. Of a role's names, the first that a column has decides.
"""

import difflib
import re
from collections.abc import Iterable

from ...errors import InputError
from ..options import ReadOptions
from .source import Column, Source, listing, simplified

_ID = "(id|ids|idx|no|nr|num|number|code|key|uuid)"
_NAME = "(s|name)?"
_PEOPLE = (
    "customer|cust|visitor|reviewer|client|member|buyer|shopper|account|player|listener|reader|viewer|person"
)
_GOODS = (
    "product|prod|movie|film|anime|article|book|track|song|video|game|app|news|content|listing|business|"
    "venue|poi|recipe"
)
SESSION = f"(session|visit){_ID}|session|usersession"
BASKET = f"(order|invoice|basket|cart|transaction|playlist|sequence){_ID}|invoice|basket"
TIMESTAMP = "timestamp|ts|unixreviewtime|unixtime|unixtimestamp|epoch|eventtimestamp"
DAY = "date|eventdate|dt|day|tdat|createdat|when"
POSITION = "timeframe|position|pos|step|seq|seqno|sequencenumber"
DATED = (TIMESTAMP, "datetime|eventtime|eventts|occurredat", "time|t", DAY)

USUAL_NAMES = {
    "user": (
        f"user{_ID}|uid",
        f"({_PEOPLE}){_ID}|userpseudoid",
        f"user{_NAME}|u",
        f"({_PEOPLE}){_NAME}",
        "(user|customer|buyer)?email|emailaddress",
        SESSION,
        BASKET,
    ),
    "item": (
        f"item{_ID}|iid",
        f"({_GOODS}|stock|sku){_ID}|asin|sku|isbn|aid",
        f"item{_NAME}|i|parentasin",
        f"({_GOODS}){_NAME}",
    ),
    "time": (*DATED, POSITION),
    "rating": ("ratings?", "overall|stars|score|bookrating|rate"),
}
QUANTITY = (
    "quantity|qty",
    "(order|item|lineitem|product)(quantity|qty)|(quantity|qty)(ordered|sold)",
    "units|unitssold|menge|quantit[éeà]|cantidad|quantidade",
)
EVENT = ("event(type|name|action)?", "(action|interaction|behaviou?r|activity)(type|name)?", "type")
# Of a log's own columns. They are stricter than an items file's, as a log also names people.
OWN_TITLE = (f"(item|{_GOODS})(title|name)", "title", f"(item|{_GOODS})?desc(ription)?")
OWN_CATEGORY = (f"(item|{_GOODS})?(category|categories|genres?)(name|code)?", f"(item|{_GOODS})?categoryid")
GUEST_VISIT = (
    SESSION,
    f"(order|invoice|basket|cart|receipt){_ID}|order|invoice|basket|receipt",
    f"transaction{_ID}",
)
_OF_ITEMS = ("(item|product|movie)?(title|name|description|category|categories|genres?)",)
_IN_HEADERS = {
    role: re.compile("|".join(names)) for role, names in {**USUAL_NAMES, "title": _OF_ITEMS}.items()
}


def roles_named(cells: Iterable[str], options: ReadOptions) -> int:
    """How many roles a row would name, if it were the header."""
    keys, count = set(map(simplified, cells)), 0
    for role, usual in _IN_HEADERS.items():
        given = str(getattr(options, f"{role}_col", None) or "")
        named = bool(given) and not given.isdigit() and simplified(given) in keys
        count += named or any(map(usual.fullmatch, keys))
    return count


def called(columns: list[Column], names: Iterable[str]) -> list[Column]:
    """The columns that have any of the names, best first."""
    return [column for name in names for column in columns if column.is_called(name)]


def usual_column(source: Source, columns: list[Column], names: Iterable[str], role: str) -> Column | None:
    found = (called(columns, [name]) for name in names)
    return only(source, next(filter(None, found), []), role)


def only(source: Source, found: list[Column], role: str) -> Column | None:
    if len(found) > 1:
        names = " and ".join(repr(column.name) for column in found)
        raise refusal(source, f"is ambiguous: {names} could each be the {role}.", role)
    return found[0] if found else None


def refusal(source: Source, problem: str, role: str, more: str = "") -> InputError:
    names = listing(source.columns[:40])
    if not source.has_header:
        names += f" (no header; the first row is {[values[0] for values in source.samples[:8] if values]})"
    return InputError(f"{source.name} {problem}\n  columns: {names}\n  name it with --{role}-col{more}")


def named_column(source: Source, name: str, flag: str) -> Column:
    """The column that the user named, or numbered from 1."""
    for spell in (str, simplified):
        found = [column for column in source.columns if spell(column.name) == spell(name)]
        if len(found) > 1:
            raise InputError(f"{source.name} has {len(found)} columns called {name!r}. Give {flag} a number")
        if found:
            return found[0]
    if name.isdecimal() and 1 <= int(name) <= len(source.columns):
        return source.columns[int(name) - 1]
    nearest = difflib.get_close_matches(name, source.names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise InputError(
        f"{source.name} has no column {name!r} for {flag}.{hint}\n  columns: {listing(source.columns)}"
    )
