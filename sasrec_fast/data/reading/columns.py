"""Which column is the user, the item, the time and the rating."""

import difflib
import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import lru_cache

from ...errors import InputError
from .. import dates
from ..options import ReadOptions
from .source import Ledger, Source
from .values import MISSING


def _ids(nouns: str, exact: str = "") -> frozenset[str]:
    endings = ("id", "ids", "idx", "no", "nr", "num", "number", "code", "key", "uuid")
    return frozenset(noun + ending for noun in nouns.split() for ending in endings) | frozenset(exact.split())


def _names(nouns: str, exact: str = "") -> frozenset[str]:
    return frozenset(noun + ending for noun in nouns.split() for ending in ("", "s", "name")) | _ids(
        "", exact
    )


_PEOPLE = (
    "customer cust visitor reviewer client member buyer shopper account player listener reader viewer person"
)
_VISITS = "session visit"
_BASKETS = "order invoice basket cart transaction playlist sequence"
_GOODS = (
    "product movie film article book track song video game app news content listing business venue poi recipe"
)
_GOODS += " anime prod"

# For each role, tiers of usual names. The first tier with a match decides; two matches in it are ambiguous.
USUAL_NAMES: dict[str, tuple[frozenset[str], ...]] = {
    "user": (
        _ids("user", "uid"),
        _ids(_PEOPLE, "userpseudoid"),
        _names("user", "u"),
        _names(_PEOPLE),
        frozenset(("email", "emailaddress", "useremail", "customeremail", "buyeremail")),
        _ids(_VISITS, "session usersession"),
        _ids(_BASKETS, "invoice basket"),
    ),
    "item": (
        _ids("item", "iid"),
        _ids(_GOODS + " stock sku", "asin sku isbn aid"),
        _names("item", "i parentasin"),
        _names(_GOODS),
    ),
    "time": (
        frozenset(
            ("timestamp", "ts", "unixreviewtime", "unixtime", "unixtimestamp", "epoch", "eventtimestamp")
        ),
        frozenset(("datetime", "eventtime", "eventts", "occurredat")),
        frozenset(("time", "t")),
        frozenset(("date", "eventdate", "dt", "day", "tdat", "createdat", "when")),
        frozenset(("timeframe", "position", "pos", "step", "seq", "seqno", "sequencenumber")),
    ),
    "rating": (
        frozenset(("rating", "ratings")),
        frozenset(("overall", "stars", "score", "bookrating", "rate")),
    ),
}
_QUANTITIES = (
    *("quantity", "qty", "orderquantity", "orderqty", "quantityordered", "qtyordered", "quantitysold"),
    *("itemquantity", "productquantity", "productqty", "lineitemquantity", "units", "unitssold"),
    *("menge", "quantité", "quantite", "cantidad", "quantità", "quantidade"),
)
_OF_GUESTS = (
    USUAL_NAMES["user"][-2],
    _ids("order invoice basket cart receipt", "order invoice basket receipt"),
    _ids("transaction"),
)
_SESSIONS, _WITHIN_DAY = USUAL_NAMES["user"][-2], USUAL_NAMES["time"][4]
_DAYS = USUAL_NAMES["time"][3]
_TIME_WORD = re.compile(r"time|date|epoch|^ts|(ed(at|on)|ts)$")
_NOT_EVENT_TIME = re.compile(
    r"birth|sign|regist|releas|publi|join|expir|updat|modif|export|load|ship|deliver"
)


@lru_cache(4096)
def simplified(name: str) -> str:
    """ "User ID", "userId" and RecBole's "user_id:token" are all "userid"."""
    name = re.sub(r":(token|float)(_seq)?$|\s*[(\[].*[)\]]$", "", name.strip()[:200].lower())
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def roles_named(cells: Iterable[str], options: ReadOptions) -> int:
    """How many roles a row would name, if it were the header."""
    cells = {simplified(cell) for cell in cells}
    count = 0
    for role, tiers in USUAL_NAMES.items():
        given = str(getattr(options, f"{role}_col") or "")
        named = bool(given) and not given.isdigit() and simplified(given) in cells
        count += named or any(cells & tier for tier in tiers)
    return count


def _present(values: list[str], most: int = 200) -> list[str]:
    return [value for value in values if value not in MISSING][:most]


def _mostly(values: list[str], test: Callable[[str], object]) -> bool:
    values = _present(values)
    return bool(values) and sum(bool(test(value)) for value in values) >= 0.6 * len(values)


def is_moment(text: str) -> bool:
    """Whether a value could only be a point in time: a date, or a count since 1970."""
    if number := dates.number(text):
        return bool(dates.epoch_unit(number[0])) or dates.is_compact(text)
    return len(text) < 80 and bool(dates.moments(text))


# From "user", "item" and any of TIMES, "rating", "quantity", "guest" and "history" to the index of a column.
Roles = dict[str, int]
TIMES = ("time", "second time")  # the second is a time of day, or settles ties in the first


def describe(source: Source, roles: Roles) -> dict[str, str]:
    names = {role: source.names[index] for role, index in roles.items() if role != "guest"}
    if not source.has_header:
        names |= {role: f"column {name}" for role, name in names.items() if name.isdigit()}
    time = ", then ".join(names.pop(role) for role in TIMES if role in names) or "row order"
    return {"user": names["user"], "item": names["item"], "time": time} | names


def find_roles(source: Source, options: ReadOptions, ledger: Ledger) -> Roles:
    user, item, rating = (
        named_column(source, getattr(options, f"{role}_col"), f"--{role}-col")
        for role in ("user", "item", "rating")
    )
    times = _given_times(source, options.time_col)
    quantity, guest = (
        None if _is_none(source, given) else named_column(source, given, flag)
        for given, flag in ((options.quantity_col, "--quantity-col"), (options.guest_col, "--guest-col"))
    )
    taken = {user, item, rating, quantity, guest, *(times or ())}
    free = [index for index in range(len(source.names)) if index not in taken]
    history = None
    if source.has_header:
        user = _user(source, free, ledger) if user is None else user
        item = usual_column(source, USUAL_NAMES["item"], free, "item") if item is None else item
        for role, index in (("user", user), ("item", item)):
            if index is None:
                article = "an" if role == "item" else "a"
                raise _refusal(source, f"has no column that looks like {article} {role} id.", role)
        assert user is not None and item is not None
        free = [index for index in free if index not in (user, item)]
        times = _times(source, free, ledger) if times is None else times
        if rating is None and options.min_rating is not None:
            rating = usual_column(source, USUAL_NAMES["rating"], free, "rating")
        if options.quantity_col is None:
            quantity = _first_called(source, _QUANTITIES, free)
        if options.guest_col is None:
            guest = _guest(source, user, free)
        stems = (simplified(source.names[item]), "item")
        history = _first_called(source, [stem + end for stem in stems for end in ("list", "seq")], free)
    else:
        folders = [index for index in free if index in source.from_folders]
        user = usual_column(source, USUAL_NAMES["user"], folders, "user") if user is None else user
        item = usual_column(source, USUAL_NAMES["item"], folders, "item") if item is None else item
        free = [index for index in free if index not in folders]
        user, item, times, rating = _by_position(source, user, item, times, rating, free)
    if options.min_rating is not None and rating is None:
        raise _refusal(source, "has no column that looks like a rating, which --min-rating needs.", "rating")
    if times and options.time_format is None:
        _refuse_year_last(source, times[0])
    if user == item:
        raise InputError(f"the column {source.names[user]!r} cannot be both the user and the item")
    rating = None if options.min_rating is None else rating
    others = {"rating": rating, "quantity": quantity, "guest": guest, "history": history}
    roles = {"user": user, "item": item, **dict(zip(TIMES, times, strict=False))}
    return roles | {role: index for role, index in others.items() if index is not None}


def _is_none(source: Source, given: str | None) -> bool:
    return given is not None and str(given).lower() == "none" and given not in source.names


def _first_called(source: Source, names: Iterable[str], free: list[int]) -> int | None:
    return next((i for name in names for i in free if simplified(source.names[i]) == name), None)


def _guest(source: Source, user: int, free: list[int]) -> int | None:
    """A session or an order. A `visit_number` that counts each user's visits would join strangers."""
    for index in (i for tier in _OF_GUESTS for i in free if simplified(source.names[i]) in tier):
        rows = zip(source.sample[index], source.sample[user], strict=True)
        pairs = {row for row in rows if MISSING.isdisjoint(row)}
        if len({visit for visit, _ in pairs}) >= 0.9 * len(pairs):
            return index
    return None


def are_numbers(values: list[str]) -> bool:
    """Whether there are values, and all are numbers."""
    present = _present(values, len(values))
    return bool(present) and all(re.fullmatch(r"-?\d+([.,]0+)?", value) for value in present)


def _refusal(source: Source, problem: str, role: str, more: str = "") -> InputError:
    names = ", ".join(name[:60] for name in source.names[:40])
    if not source.has_header:
        names += f" (no header; the first row is {[values[0] for values in source.sample[:8] if values]})"
    return InputError(f"{source.name} {problem}\n  columns: {names}\n  name it with --{role}-col{more}")


def named_column(source: Source, name: str | int | None, flag: str) -> int | None:
    """The column that the user named, or numbered from 1."""
    if name is None:
        return None
    name = str(name)
    for spell in (str, simplified):
        found = [index for index, other in enumerate(source.names) if spell(other) == spell(name)]
        if len(found) > 1:
            raise InputError(f"{source.name} has {len(found)} columns called {name!r}. Give {flag} a number")
        if found:
            return found[0]
    if name.isdecimal() and 1 <= int(name) <= len(source.names):
        return int(name) - 1
    nearest = difflib.get_close_matches(name, source.names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise InputError(
        f"{source.name} has no column {name!r} for {flag}.{hint}\n  columns: {', '.join(source.names)}"
    )


def usual_column(source: Source, tiers: Iterable[frozenset[str]], free: list[int], role: str) -> int | None:
    for tier in tiers:
        found = [index for index in free if simplified(source.names[index]) in tier]
        if found:
            return _only(source, found, role)
    return None


def _only(source: Source, found: list[int], role: str) -> int:
    if len(found) > 1:
        names = " and ".join(repr(source.names[index]) for index in found)
        raise _refusal(source, f"is ambiguous: {names} could each be the {role}.", role)
    return found[0]


def _given_times(source: Source, given: str | None) -> tuple[int, ...] | None:
    if given is None:
        return None
    if _is_none(source, given):
        return ()
    given = str(given)
    names = [given] if given in source.names else given.split(",")
    if len(names) > 2:
        raise InputError(f"--time-col takes one or two columns, not {len(names)}")
    return tuple(named_column(source, name.strip(), "--time-col") or 0 for name in names)


def _user(source: Source, free: list[int], ledger: Ledger) -> int | None:
    user = usual_column(source, USUAL_NAMES["user"], free, "user")
    if user is None or not source.sample[user]:
        return user
    if simplified(source.names[user]) in USUAL_NAMES["user"][-1]:
        ledger.note(f"no user column, so each {source.names[user]} is a history (--user-col changes that)")
    absent = [sum(value in MISSING for value in values) / max(len(values), 1) for values in source.sample]
    sessions = [index for index in free if simplified(source.names[index]) in _SESSIONS]
    if absent[user] > 1 / 3 and len(sessions) == 1 and absent[sessions[0]] < absent[user] / 2:
        ledger.note(
            f"{source.names[user]} is missing from {absent[user]:.0%} of the first rows, so each "
            f"{source.names[sessions[0]]} is a history (--user-col changes that)"
        )
        return sessions[0]
    return user


def _is_time(name: str, values: list[str]) -> bool:
    """For a column with no usual name. Numbers need a hint in the name: ids and durations are numbers too."""
    if _NOT_EVENT_TIME.search(name):
        return False
    if not _mostly(values, dates.number):
        return _mostly(values, is_moment)
    return name.endswith(("date", "timestamp")) or (
        bool(_TIME_WORD.search(name)) and _mostly(values, is_moment)
    )


def _times(source: Source, free: list[int], ledger: Ledger) -> tuple[int, ...]:
    names = {index: simplified(source.names[index]) for index in free}
    clocks = [index for index in free if _mostly(source.sample[index], dates.is_clock)]
    others = [index for index in free if index not in clocks]
    # A folder's date is coarser than a row's own, and may be the day of the export.
    own = [index for index in others if index not in source.from_folders]
    usual = frozenset().union(*USUAL_NAMES["time"][:-1])
    if any(names[index] in usual or _is_time(names[index], source.sample[index]) for index in own):
        others = own
    main = usual_column(source, USUAL_NAMES["time"][:-1], others, "time")
    if main is None:
        found = [index for index in others if _is_time(names[index], source.sample[index])]
        main = _only(source, found, "time") if found else None
    if main is None:
        return _times_without_dates(source, clocks, others, ledger)
    values, others = source.sample[main], [index for index in others if index != main]
    rivals = [
        index
        for index in others
        if (names[index] in _DAYS or _is_time(names[index], source.sample[index]))
        and _mostly(source.sample[index], is_moment)
    ]
    if not _mostly(values, is_moment):
        _refuse_part_of_a_time(source, main, rivals)
    times: tuple[int, ...] = (main,)
    has_clock = any(re.search(r"\d:\d\d", value) and "00:00:00" not in value for value in _present(values))
    if not has_clock and (not _mostly(values, dates.number) or names[main] in _DAYS):
        finer = (
            clocks
            or [index for index in rivals if _same_days(values, source.sample[index])]
            or [index for index in others if names[index] in _WITHIN_DAY]
            or [index for index in others if names[index] in ("hour", "hourofday")]
        )
        times += tuple(finer) if len(finer) == 1 else ()
        rivals += [index for index in others if names[index].endswith("time") and index not in rivals]
    if unused := ", ".join(source.names[index] for index in rivals if index not in times):
        ledger.note(f"{source.names[main]} is taken as the time, not {unused} (--time-col changes that)")
    return times


def _same_days(days: list[str], moments: list[str]) -> bool:
    """Whether the second column is the first with a time of day, and is never missing."""

    def agree(day: str, moment: str) -> bool:
        starts, times = dates.moments(day).values(), dates.moments(moment).values()
        return any(0 <= time - start < 86400 * dates.NANOS for start in starts for time in times)

    return all(map(agree, days[:200], moments)) and not MISSING.intersection(moments)


def _refuse_part_of_a_time(source: Source, main: int, rivals: list[int]) -> None:
    """Small numbers under a name such as `time` or `day` may be a duration, a clock or a day of the month."""
    name, names = source.names[main], [simplified(name) for name in source.names]
    rivals = [i for i in rivals if names[i] in _DAYS or names[main] not in USUAL_NAMES["time"][0]]
    if rivals:
        other = source.names[rivals[0]]
        problem = f"is ambiguous: {other!r} and {name!r} could each be the time."
        raise _refusal(source, problem, "time", f", or both with --time-col {other},{name}")
    if names[main] == "day" and {"month", "week"} & set(names):
        problem = f"has its dates in pieces, and {name!r} alone does not order them. Join them in one column."
        raise _refusal(source, problem, "time", ", or take the order of rows with --time-col none")


def _refuse_year_last(source: Source, column: int) -> None:
    """31012024 is a date, but does not sort as one."""
    values = _present(source.sample[column])
    year_last = all(re.fullmatch(r"[0-3]?\d[0-3]\d(19|20)\d\d", value) for value in values)
    named = re.search("dat|day|^dt$", simplified(source.names[column]))
    if values and named and year_last and not all(map(dates.moments, values)):
        raise InputError(
            f"{source.name}: {values[0]!r} in the column {source.names[column]!r} looks like a date with its "
            "year last.\n  say how to read it, with --time-format %d%m%Y or --time-format %m%d%Y"
        )


def _times_without_dates(
    source: Source, clocks: list[int], others: list[int], ledger: Ledger
) -> tuple[int, ...]:
    """A position, a time of day, or the order of rows, unless some other column may be the time."""
    position = usual_column(source, [_WITHIN_DAY], others, "time")
    if position is not None:
        return (position,)
    for index in others:
        name = simplified(source.names[index])
        dated = _mostly(source.sample[index], is_moment) and not re.search(
            "id$|code$|number$|isbn|phone", name
        )
        if dated or re.search("timestamp|date$", name):
            problem = f"has no clear time column, though {source.names[index]!r} may be one."
            raise _refusal(source, problem, "time", ", or take the order of rows with --time-col none")
    clock = usual_column(source, USUAL_NAMES["time"], clocks, "time")
    if clock is None and (clocks or others):
        ledger.note(f"no time column among {', '.join(source.names)}: the order of rows is taken as time")
    return () if clock is None else (clock,)


def _is_rating(text: str) -> bool:
    number = dates.number(text)
    return number is not None and 0 <= number[0] <= 5


def _by_position(
    source: Source,
    user: int | None,
    item: int | None,
    times: tuple[int, ...] | None,
    rating: int | None,
    free: list[int],
) -> tuple[int, int, tuple[int, ...], int | None]:
    """With no header: user, item, then perhaps a rating, with the time wherever its values show it."""
    needed = (user is None) + (item is None)
    if times is None and len(free) > needed:
        found = [index for index in free if _mostly(source.sample[index], is_moment)]
        written = [index for index in found if not _mostly(source.sample[index], dates.number)]
        # Long ids look like times too, so the first columns are taken for one only if they hold dates.
        found = written or [index for index in found if index not in free[:needed]]
        if found:
            times = (_only(source, found, "time"),)
            if times[0] + 1 in free and _mostly(source.sample[times[0] + 1], dates.is_clock):
                times += (times[0] + 1,)
            free = [index for index in free if index not in times]
    if len(free) < needed:
        raise _refusal(source, "has too few columns for a user and an item.", "item")
    user = free.pop(0) if user is None else user
    item = free.pop(0) if item is None else item
    small = free and all(map(_is_rating, _present(source.sample[free[0]], 1000)))
    if (
        rating is None
        and small
        and (times is not None or len(free) > 1 or not _could_be_order(source, user, free[0]))
    ):
        rating = free.pop(0)
    if times is None and free:
        numeric = len(free) == 1 and _mostly(source.sample[free[0]], dates.number)
        if not numeric or not (rating is not None or _counts_up(source, user, free[0])):
            more = ", or give --time-col none for row order, or --format sequences for one user a line"
            raise _refusal(source, "has no header, and no column that is clearly the time.", "time", more)
        times = (free[0],)
    return user, item, times or (), rating


def _could_be_order(source: Source, user: int, column: int) -> bool:
    """Whether small whole numbers tell each user's rows apart, as ratings soon fail to."""
    pairs = list(zip(source.sample[user], source.sample[column], strict=True))
    return len(set(source.sample[user])) < len(set(pairs)) == len(pairs) and all(
        value.isdigit() for _, value in pairs
    )


def _counts_up(source: Source, user: int, column: int) -> bool:
    """Whether the column never falls along each user's rows, so that it and the order of rows agree."""
    last: dict[str, tuple[int, int]] = {}
    for owner, text in zip(source.sample[user], source.sample[column], strict=True):
        value = dates.number(text)
        if value is None or (owner in last and value < last[owner]):
            return False
        last[owner] = value
    return len(last) < len(source.sample[user])
