"""Which column is the user, the item and so on: as given, by its name, or by its place."""

from ...errors import InputError
from .. import dates
from ..options import ReadOptions
from . import names
from .attributes import DESCRIBING
from .names import USUAL_NAMES, called, named_column, only, refusal, usual_column
from .source import Column, Ledger, Roles, Source, listing, simplified
from .time_roles import TIMES, find_times, refuse_year_last
from .values import MISSING

_OPTIONAL = ("quantity", "guest", "history", "event", *DESCRIBING)  # a later part may lack these
_ROLES = ("user", "item", *TIMES, "rating", *_OPTIONAL)
_USUAL_TYPES = 32  # a column with more values is taken for event types only if it is named

Settled = dict[str, Column | None]  # None for a role that no column has


def find_roles(source: Source, options: ReadOptions, ledger: Ledger) -> Roles:
    found = _given(source, options)
    if source.has_header:
        _by_name(source, found, options, ledger)
    else:
        _by_position(source, found)
    if options.min_rating is None:
        found["rating"] = None
    elif not found.get("rating"):
        raise refusal(source, "has no column that looks like a rating, which --min-rating needs.", "rating")
    roles = {role: column for role in _ROLES if (column := found.get(role))}
    if "time" in roles and options.time_format is None:
        refuse_year_last(source, roles["time"])
    if roles["user"] is roles["item"]:
        raise InputError(f"the column {roles['user'].name!r} cannot be both the user and the item")
    return roles


def same_roles(first: Source, part: Source, roles: Roles) -> Roles:
    """Where a later part has the columns that were chosen in the first."""
    if listing(part.columns) == listing(first.columns):
        return {role: part.columns[column.index] for role, column in roles.items()}
    present = {simplified(column.name) for column in part.columns}
    kept = {role: column.name for role, column in roles.items() if simplified(column.name) in present}
    if not first.has_header or roles.keys() - {*kept, *_OPTIONAL}:
        raise InputError(
            f"{first.name} and {part.name} are not parts of one log: their columns differ.\n"
            f"  {listing(first.columns)}\n  {listing(part.columns)}\n  give the one file that you mean"
        )
    return {role: named_column(part, name, "its parts") for role, name in kept.items()}


def describe(source: Source, roles: Roles) -> dict[str, str]:
    shown = {role: column.name for role, column in roles.items() if role not in ("guest", *DESCRIBING)}
    if not source.has_header:
        shown |= {role: f"column {name}" for role, name in shown.items() if name.isdigit()}
    time = ", then ".join(shown.pop(role) for role in TIMES if role in shown) or "row order"
    return {"user": shown["user"], "item": shown["item"], "time": time} | shown


def _given(source: Source, options: ReadOptions) -> Settled:
    found: Settled = {}
    for role in _ROLES:
        if (given := getattr(options, f"{role}_col", None)) is None:
            continue
        given, flag = str(given), f"--{role}-col"
        if given in source.names or role not in ("time", *_OPTIONAL):
            found[role] = named_column(source, given, flag)
        elif given.lower() == "none":
            found[role] = None
        else:
            columns = [named_column(source, name.strip(), flag) for name in given.split(",")]
            wanted = TIMES if role == "time" else (role,)
            if len(columns) > len(wanted):
                raise InputError(f"{flag} takes at most {len(wanted)} of the columns, not {len(columns)}")
            found.update(zip(wanted, columns, strict=False))
    return found


def _free(source: Source, found: Settled) -> list[Column]:
    return [column for column in source.columns if column not in found.values()]


def _by_name(source: Source, found: Settled, options: ReadOptions, ledger: Ledger) -> None:
    user = found["user"] = found.get("user") or _user(source, _free(source, found), ledger)
    if user is None:
        raise refusal(source, "has no column that looks like a user id.", "user")
    item = found.get("item") or usual_column(source, _free(source, found), USUAL_NAMES["item"], "item")
    if item is None:
        raise refusal(source, "has no column that looks like an item id.", "item")
    found["item"] = item
    free = _free(source, found)
    if "time" not in found:
        found.update(zip(TIMES, find_times(source, free, ledger), strict=False))
    if "rating" not in found and options.min_rating is not None:
        ratings = [*free, *filter(None, [found.get("event")])]  # they may serve as types too
        found["rating"] = usual_column(source, ratings, USUAL_NAMES["rating"], "rating")
    candidates = {
        "quantity": called(free, names.QUANTITY),
        "guest": [visit for visit in called(free, names.GUEST_VISIT) if _has_one_owner(visit, user)],
        "history": called(free, [f"({simplified(item.name)}|item)(list|seq)"]),
        "event": [kind for kind in called(free, names.EVENT) if 0 < len(set(kind.present)) <= _USUAL_TYPES],
        "title": called(free, names.OWN_TITLE),
        "category": called(free, names.OWN_CATEGORY),
    }
    for role, columns in candidates.items():
        found.setdefault(role, columns[0] if columns else None)


def _user(source: Source, free: list[Column], ledger: Ledger) -> Column | None:
    user = usual_column(source, free, USUAL_NAMES["user"], "user")
    if user is None or not user.sample:
        return user
    if user.is_called(names.BASKET):
        ledger.note(f"no user column, so each {user.name} is a history (--user-col changes that)")
    absent = {column: (len(user.sample) - len(column.present)) / len(user.sample) for column in free}
    sessions = called(free, [names.SESSION])
    if absent[user] > 1 / 3 and len(sessions) == 1 and absent[sessions[0]] < absent[user] / 2:
        ledger.note(
            f"{user.name} is missing from {absent[user]:.0%} of the first rows, so each "
            f"{sessions[0].name} is a history (--user-col changes that)"
        )
        return sessions[0]
    return user


def _has_one_owner(visit: Column, user: Column) -> bool:
    """True of a session or an order. A `visit_number` that counts each user's visits would join strangers."""
    pairs = {row for row in zip(visit.sample, user.sample, strict=True) if MISSING.isdisjoint(row)}
    return len({name for name, _ in pairs}) >= 0.9 * len(pairs)


def _by_position(source: Source, found: Settled) -> None:
    """With no header: user, item, then perhaps a rating, with the time wherever its values show it."""
    for role in ("user", "item"):
        folders = [column for column in _free(source, found) if column.constant is not None]
        found[role] = found.get(role) or usual_column(source, folders, USUAL_NAMES[role], role)
    free = [column for column in _free(source, found) if column.constant is None]
    needed = (found["user"] is None) + (found["item"] is None)
    if "time" not in found and len(free) > needed:
        found.update(zip(TIMES, _dated(source, free, needed), strict=False))
        free = [column for column in free if column not in found.values()]
    if len(free) < needed:
        raise refusal(source, "has too few columns for a user and an item.", "item")
    user = found["user"] = found["user"] or free.pop(0)
    found["item"] = found["item"] or free.pop(0)
    small = "rating" not in found and free and all(map(_is_rating, free[0].present[:1000]))
    if small and ("time" in found or len(free) > 1 or not _could_be_order(user, free[0])):
        found["rating"] = free.pop(0)
    if "time" not in found and free:
        numeric = len(free) == 1 and free[0].mostly(dates.number)
        if not numeric or not ("rating" in found or _counts_up(user, free[0])):
            more = ", or give --time-col none for row order, or --format sequences for one user a line"
            raise refusal(source, "has no header, and no column that is clearly the time.", "time", more)
        found["time"] = free[0]


def _dated(source: Source, free: list[Column], ids: int) -> list[Column]:
    """Long ids look like times too, so the first `ids` columns are taken for one only if they hold dates."""
    moments = [column for column in free if column.mostly(dates.is_moment)]
    written = [column for column in moments if not column.mostly(dates.number)]
    time = only(source, written or [column for column in moments if column not in free[:ids]], "time")
    if time is None:
        return []
    return [
        time,
        *(other for other in free if other.index == time.index + 1 and other.mostly(dates.is_clock)),
    ]


def _is_rating(text: str) -> bool:
    number = dates.number(text)
    return number is not None and 0 <= number[0] <= 5


def _could_be_order(user: Column, column: Column) -> bool:
    """Whether small whole numbers tell each user's rows apart, as ratings soon fail to."""
    pairs = set(zip(user.sample, column.sample, strict=True))
    return len(set(user.sample)) < len(pairs) == len(user.sample) and all(map(str.isdigit, column.sample))


def _counts_up(user: Column, column: Column) -> bool:
    """Whether the column never falls along each user's rows, so that it and the order of rows agree."""
    last: dict[str, tuple[int, int]] = {}
    for owner, value in zip(user.sample, map(dates.number, column.sample), strict=True):
        if value is None or value < last.get(owner, value):
            return False
        last[owner] = value
    return len(last) < len(user.sample)
