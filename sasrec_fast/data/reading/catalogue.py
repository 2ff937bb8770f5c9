"""A table of items: which columns hold the id, the title and the categories."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from ...errors import InputError
from ..options import ReadOptions
from .columns import USUAL_NAMES, simplified
from .layout import UnclearHeaderError
from .reader import Consumer, Result, with_sources
from .source import Ledger, Source
from .values import MISSING, as_text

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


def read_catalogue(data: Any) -> Catalogue:
    """Titles and categories by id. Of several rows for one item, the first with a value counts."""

    def consume(sources: Iterator[Source], ledger: Ledger, _: object) -> Catalogue:
        titles: dict[str, str] = {}
        categories: dict[str, tuple[str, ...]] = {}
        for source in sources:
            item, title, category = _columns(source)
            # The id comes twice, since a list in second place would be taken for a user's history.
            for chunk in source.chunks(
                [item, item, item if title is None else title, item if category is None else category]
            ):
                ids = [_id(text) for text in as_text(chunk.columns[0], source.names[item]).to_pylist()]
                names = as_text(chunk.columns[2], "title").to_pylist()
                for key, name, kinds in zip(ids, names, _lists(chunk.columns[3]), strict=True):
                    if key not in MISSING and name and title is not None:
                        titles.setdefault(key, name)
                    if key not in MISSING and kinds and category is not None:
                        categories.setdefault(key, kinds)
        if all(re.fullmatch(r"\d+\.0", key) for key in (*titles, *categories)):  # as the log's ids are read
            return {key[:-2]: v for key, v in titles.items()}, {key[:-2]: v for key, v in categories.items()}
        return titles, categories

    def starts_with_names(sources: Iterator[Source], *_: object) -> bool:
        first = next(sources)
        cells = (simplified(values[0]) for values in first.sample if values)
        return not first.has_header and any(map(_HEADER_WORD.fullmatch, cells))

    # In a table of words alone, only the names themselves show that the first row is a header.
    header = isinstance(data, Path) and data.is_file() and _read(data, None, starts_with_names)
    try:
        return _read(data, header or None, consume)
    except InputError as error:  # the flags for reading DATA do not reach this file
        raise InputError(re.sub(r", or drop such rows with --skip-bad-rows$", "", str(error))) from None


def _read(data: Any, header: bool | None, consume: Consumer[Result]) -> Result:
    try:
        return with_sources(data, ReadOptions(header=header), consume)
    except UnclearHeaderError:  # taken for data, a header only gives a title to an item that no log has
        return with_sources(data, ReadOptions(header=False), consume)


def _id(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _lists(column: pa.Array) -> Iterator[tuple[str, ...]]:
    for value in column.to_pylist():
        names = value if isinstance(value, list) else str(value or "").split("|")
        names = [str(name).strip() for name in names]
        yield tuple(name for name in names if name not in MISSING and name != "(no genres listed)")


def _columns(source: Source) -> tuple[int, int | None, int | None]:
    if not source.has_header:  # id, title and, as in MovieLens's movies.dat, perhaps genres
        return 0, 1, 2 if len(source.names) == 3 else None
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
    return item, title, category
