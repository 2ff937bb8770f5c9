"""A table of items: which columns hold the id, the title and the categories."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa

from ...errors import InputError
from ..options import ReadOptions
from .columns import USUAL_NAMES, simplified
from .layout import UnclearHeaderError
from .reader import Consumer, Result, with_sources
from .source import Ledger, Source
from .values import MARKS, MISSING, as_text, respelt

_ID = (*USUAL_NAMES["item"][:2], {"item", "id", "parentasin"})
_TITLE = (
    "title$",
    "^(item|product|movie|prod)?name$",
    "^(label|desc|description|item|product)$",
    # A log can be its own items file, and a person's name must never be shown as a title.
    "^(?!user|cust|client|buyer|member|reviewer|account|contact|first|last|full|sur|bill|ship).*name$",
    "description$",
)
_HEADER_WORD = re.compile(r"(item|product|movie)?(title|name|description|category|categories|genres?)")
_CATEGORY = ("genres?$", "^categor(y|ies)$", "categor", "^(class|department|type|tags)$")

Catalogue = tuple[dict[str, str], dict[str, tuple[str, ...]]]
Value = TypeVar("Value")


def read_catalogue(data: Any, encoding: str | None) -> Catalogue:
    """Titles and categories by id. Of several rows for one item, the commonest value counts."""

    def consume(sources: Iterator[Source], ledger: Ledger, _: object) -> Catalogue:
        titles: Counter[tuple[str, str]] = Counter()
        categories: Counter[tuple[str, tuple[str, ...]]] = Counter()
        for source in sources:
            roles = _columns(source)
            for chunk in source.chunks(roles):
                ids = respelt(as_text(chunk.columns["id"], source.names[roles["id"]])).to_pylist()
                if "title" in roles:
                    titles.update(zip(ids, as_text(chunk.columns["title"], "title").to_pylist(), strict=True))
                if "category" in roles:
                    categories.update(zip(ids, _lists(chunk.columns["category"]), strict=True))
        return _commonest(titles), _commonest(categories)

    def starts_with_names(sources: Iterator[Source], *_: object) -> bool:
        first = next(sources)
        cells = (simplified(values[0]) for values in first.sample if values)
        return not first.has_header and any(map(_HEADER_WORD.fullmatch, cells))

    # In a table of words alone, only the names themselves show that the first row is a header.
    header = isinstance(data, Path) and data.is_file() and _read(data, None, encoding, starts_with_names)
    try:
        return _read(data, header or None, encoding, consume)
    except InputError as error:  # the flags for reading DATA do not reach this file
        raise InputError(re.sub(r", or drop such rows with --skip-bad-rows$", "", str(error))) from None


def _read(data: Any, header: bool | None, encoding: str | None, consume: Consumer[Result]) -> Result:
    try:
        return with_sources(data, ReadOptions(header=header, encoding=encoding), consume, _columns)
    except UnclearHeaderError:  # taken for data, a header only gives a title to an item that no log has
        return with_sources(data, ReadOptions(header=False, encoding=encoding), consume, _columns)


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


def _columns(source: Source) -> dict[str, int]:
    if not source.has_header:  # id, title and, as in MovieLens's movies.dat, perhaps genres
        return {"id": 0, "title": 1} | ({"category": 2} if len(source.names) == 3 else {})
    names = [simplified(name) for name in source.names]
    item = next((index for tier in _ID for index, name in enumerate(names) if name in tier), 0)

    def find(patterns: tuple[str, ...]) -> int | None:
        found = (
            i
            for pattern in patterns
            for i, name in enumerate(names)
            if i != item and re.search(pattern, name)
        )
        return next(found, None)

    category = find(_CATEGORY)
    names = ["" if index == category else name for index, name in enumerate(names)]
    title = find(_TITLE)
    if title is None and category is None:
        raise InputError(
            f"{source.name} has no column that looks like a title or a category.\n"
            f"  columns: {', '.join(source.names)}\n  call them item, title and category"
        )
    roles = {"id": item, "title": title, "category": category}
    return {role: index for role, index in roles.items() if index is not None}
