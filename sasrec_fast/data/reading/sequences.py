"""Parses one user a line: the user's id, then the items."""

import re
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .dialect import DECORATION, Dialect
from .files import Text
from .source import Chunk, Ledger, Roles, Source

BETWEEN_ITEMS = r"[\s,;\[\]\"]+"
SEQUENCES = "one user a line"

Splitter = Callable[[str], pa.Array]  # from whole lines to a list of ids for each, null for a broken one


def open_sequences(text: Text, lines: list[str], skip: int, delimiter: str | None, ledger: Ledger) -> Source:
    """`lines` are the first of the file, and `delimiter` is the user's, if they gave one."""
    split = _splitter(lines[skip : skip + 300], delimiter)

    def chunks(roles: Roles) -> Iterator[Chunk]:
        for line, block in text.blocks(skip):
            words = split(block.decode())
            for row in np.flatnonzero(words.is_null()).tolist():
                ledger.broken(f"{text.place} {line + row}", "a quote is not closed")
            words = words.fill_null([""])
            users, items = pc.utf8_rtrim(pc.list_element(words, 0), ":"), pc.list_slice(words, 1)
            owners = pc.list_parent_indices(items).to_numpy()
            for row in np.flatnonzero(np.bincount(owners, minlength=len(words)) == 0).tolist():
                if not DECORATION.match(users[row].as_py()):
                    ledger.drop("no item", 1, f"{text.place} {line + row}")
            both = [users.take(owners), items.flatten()]
            yield Chunk(
                {role: both[column.index] for role, column in roles.items()}, text.place, owners + line
            )

    first = split("".join(line + "\n" for line in lines[skip : skip + 300])).drop_null().to_pylist()
    pairs = [(words[0], item.strip()) for words in first for item in words[1:]]
    sample = [[user for user, _ in pairs], [item for _, item in pairs]]
    return Source(text.part.name, SEQUENCES, ["user", "item"], sample, chunks)


def _splitter(lines: list[str], given: str | None) -> Splitter:
    """Where one delimiter separates all of a line's ids, the spaces and commas inside an id belong to it."""
    if given not in (None, " "):
        return partial(_cells, Dialect.of(given or "", lines))
    for delimiter in () if given else "\t;,|":
        dialect = Dialect.of(delimiter, lines)
        rows = [cells for _, cells in dialect.rows(lines) if len(cells) > 2]
        if not rows:
            continue
        joined_to_user = all(re.search(r"[\s,;]", cells[0]) for cells in rows)  # u1: a, b, c
        listed = all(cells[1].startswith("[") for cells in rows)  # u1,[a,b,c]
        numbers = any(re.fullmatch(r"\d+([ ,]+\d+)+", cell) for cells in rows for cell in cells)  # u1,1 2 3,4
        if joined_to_user or listed or numbers:
            return partial(_words, also=delimiter)
        return partial(_cells, dialect)
    return _words


def _words(block: str, also: str = " ") -> pa.Array:
    block = block.replace(also, " ")
    if '="' in block:  # Excel's ="007"
        block = re.sub(r'(?<![^\s,;"])="', '"', block)
    if "'" in block:  # as in a list that Python prints
        block = re.sub(r"(?<![^\[\s,;])'([^'\s,]*)'(?=[\]\s,;:])", r"\1", block)
    lines = pc.utf8_trim(pa.array(block.split("\n")[:-1]), ' \t,;[]"')
    plain = not re.search(r'[,;\["]', block)
    return pc.utf8_split_whitespace(lines) if plain else pc.split_pattern_regex(lines, BETWEEN_ITEMS)


def _cells(dialect: Dialect, block: str) -> pa.Array:
    """Empty cells at the end of a line are padding."""
    block = dialect.prepare(block.encode()).decode()
    lines = [line.rstrip(dialect.character + " ") for line in block.split("\n")[:-1]]
    if not any(quote in block for quote in dialect.quotes):
        return pc.split_pattern(pa.array(lines), dialect.character)
    return pa.array([next(dialect.records(line + "\n"))[1] for line in lines], pa.list_(pa.string()))
