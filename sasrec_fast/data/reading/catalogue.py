"""A table of items: which columns hold the id, the title, the categories and the availability."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import Any, TypeVar

import pyarrow as pa

from ...errors import InputError
from ..cells import unguarded
from ..options import ReadOptions
from .formats import open_sources
from .layout import UnclearHeaderError
from .names import USUAL_NAMES, called
from .source import Ledger, Roles, Source, listing
from .values import MARKS, MISSING, as_text, respelt

ID_NAMES = (*USUAL_NAMES["item"][:2], "item|id|parentasin")
_TITLE = (
    ".*title",
    "(item|product|movie|prod)?name",
    "label|desc|description|item|product",
    # A log can be its own items file, and a person's name must never be shown as a title.
    "(?!user|cust|client|buyer|member|reviewer|account|contact|first|last|full|sur|bill|ship).*name",
    ".*description",
)
_CATEGORY = (".*genres?", "category|categories", ".*categor.*", "class|department|type|tags")
_AVAILABLE = ("(is)?available|availability", "(is)?instock")
_YES, _NO = "true|t|yes|y|1|instock|available", "false|f|no|n|0|outofstock|unavailable"
_ANSWERS = dict.fromkeys(_YES.split("|"), True) | dict.fromkeys(_NO.split("|"), False)

Catalogue = tuple[dict[str, str], dict[str, tuple[str, ...]], dict[str, bool]]
Value = TypeVar("Value")


def read_catalogue(data: Any, encoding: str | None, header: bool | None = None) -> Catalogue:
    """By id. Of several rows for one item, the commonest title and categories count, and the last stock."""
    stock: dict[str, str] = {}
    titles: Counter[tuple[str, str]] = Counter()
    categories: Counter[tuple[str, tuple[str, ...]]] = Counter()
    sources = open_sources(data, ReadOptions(header=header, encoding=encoding), Ledger(), _roles)
    try:
        with closing(sources):
            for chunk in (chunk for source in sources for chunk in source.chunks(_roles(source))):
                ids = respelt(as_text(chunk.columns["id"], "id")).to_pylist()
                if "title" in chunk.columns:
                    titles.update(zip(ids, as_text(chunk.columns["title"], "title").to_pylist(), strict=True))
                if "category" in chunk.columns:
                    categories.update(zip(ids, _lists(chunk.columns["category"]), strict=True))
                if "available" in chunk.columns:
                    cells = respelt(as_text(chunk.columns["available"], "available")).to_pylist()
                    stock.update(zip(ids, cells, strict=True))
    except UnclearHeaderError:  # taken for data, a header only gives a title to an item that no log has
        return read_catalogue(data, encoding, header=False)
    except InputError as error:  # the flags for reading DATA do not reach this file
        raise InputError(str(error).removesuffix(", or drop such rows with --skip-bad-rows")) from None
    available = {unguarded(item): _is_yes(item, cell) for item, cell in stock.items() if cell not in MISSING}
    named = {unguarded(item): unguarded(title) for item, title in _commonest(titles).items()}
    return named, _commonest(categories), available


def _is_yes(item: str, cell: str) -> bool:
    answer = _ANSWERS.get(re.sub("[ _]", "", cell.lower()))
    if answer is None:
        raise InputError(f"the items file says that {item!r} is available {cell!r:.60}. Write true or false")
    return answer


def _commonest(counts: Counter[tuple[str, Value]]) -> dict[str, Value]:
    """The first of equals. A word such as NA counts only for an item that has nothing else."""
    chosen: dict[str, Value] = {}
    for item, value in sorted(counts, key=lambda pair: (pair[1] in MISSING, -counts[pair])):
        if value and item not in MARKS:
            chosen.setdefault(item, value)
    return chosen


def _lists(column: pa.Array) -> Iterator[tuple[str, ...]]:
    for value in column.to_pylist():
        names = value if isinstance(value, list) else str(value or "").split("|")
        names = [str(name).strip() for name in names]
        yield tuple(name for name in names if name not in MISSING and name != "(no genres listed)")


def _roles(source: Source) -> Roles:
    columns = source.columns
    if not source.has_header:  # id, title and, as in MovieLens's movies.dat, perhaps genres
        return dict(zip(("id", "title", "category"), columns[: 3 if len(columns) == 3 else 2], strict=False))
    roles = {"id": (called(columns, ID_NAMES) or columns)[0]}
    for role, names in (("available", _AVAILABLE), ("category", _CATEGORY), ("title", _TITLE)):
        if found := called([column for column in columns if column not in roles.values()], names):
            roles[role] = found[0]
    if len(roles) == 1:
        raise InputError(
            f"{source.name} has no column that looks like a title or a category.\n"
            f"  columns: {listing(columns)}\n  call them item, title, category and available"
        )
    return roles
