"""Works out how a text file is laid out: its delimiter, its header, and what stands above them."""

import math
import re
from collections import Counter

from ...errors import InputError
from .. import dates
from ..options import ReadOptions
from .delimited import Rows
from .dialect import DECORATION, Dialect
from .files import LONG_LINE, Text
from .names import roles_named
from .sequences import BETWEEN_ITEMS, SEQUENCES, open_sequences
from .source import SAMPLE_ROWS, Ledger, Source
from .values import MISSING

# In order of preference: a file with semicolons may well have decimal commas, but not the reverse.
_DELIMITERS = {"\t": "tabs", "::": "'::'", ";": "semicolons", ",": "commas", "|": "bars", "\x01": "Ctrl-A"}
_OF_FORMAT = {"tsv": "\t", "inter": "\t", "dat": "::", "spaces": " "}
_SPELT = {"\\t": "\t", "tab": "\t", "space": " "}
_TITLE_ROWS = 50
_LINE_END = 1 << 15  # of a long line, this much of each end shows the layout, and closes a long cell
_MANY_CELLS = 1000


class UnclearHeaderError(InputError):
    """The first row may be a header, or data."""


def _usual_width(rows: list[tuple[int, list[str]]]) -> tuple[int, float]:
    """The commonest number of cells, and the share of rows that have it."""
    counts = Counter(len(cells) for _, cells in rows)
    width = max(counts, key=lambda width: (counts[width], width), default=0)
    return width, counts[width] / max(len(rows), 1)


def open_delimited(
    text: Text, lines: list[str], options: ReadOptions, ledger: Ledger, like: Source | None
) -> Source:
    """Works from the first lines. `like` is an earlier part, whose header this one may lack."""
    long = {index for index, line in enumerate(lines) if len(line) > LONG_LINE}
    lines = [line[:_LINE_END] + line[-_LINE_END:] if n in long else line for n, line in enumerate(lines)]
    name, dialect = text.part.name, Dialect.of(_find_delimiter(lines[:300], options), lines[:SAMPLE_ROWS])
    rows = dialect.rows(lines[:SAMPLE_ROWS])
    rows = rows[_skip_decoration(rows, lines, options) :]
    if not rows:
        raise InputError(f"{name} has no rows")
    header = _find_header(rows, options)
    start, cells = rows[header or 0]
    if above := sum(bool(line.strip()) for line in lines[:start]):
        ledger.note(f"{name}: skipped {above} {'line' if above == 1 else 'lines'} above line {start + 1}")
    could_be_sequences = options.format == "auto" and header is None
    sequences = options.format == "sequences" or (could_be_sequences and _one_user_a_line(lines, like))
    run_on = [line for line, cells in rows if line in long and len(cells) > _MANY_CELLS]
    if run_on and options.format != "sequences" and (len(rows) <= 2 or (start in run_on and not sequences)):
        raise InputError(
            f"{name}, line {run_on[0] + 1}: thousands of cells on one line: {lines[run_on[0]][:60]!r}\n"
            "  save it with a line break after each row. If it is one user's items, give --format sequences"
        )
    if header is None and options.header is None and like is None and _stands_apart(rows, sequences):
        raise UnclearHeaderError(
            f"{name}: line {start + 1}, {lines[start][:80]!r}, is unlike the rows below it, but has no usual "
            "column names.\n  if it is a header, give --header"
            + ("" if sequences else " with --user-col and --item-col")
            + "; if it is data, give --no-header"
        )
    if sequences:
        titled = options.header or (header is not None and roles_named(cells, options) > 1)
        given = options.delimiter and dialect.delimiter
        return open_sequences(text, lines, start + bool(titled), given, ledger)

    body = rows if header is None else rows[header + 1 :]
    names = _unwritten_names(rows, like) if header is None else list(cells)
    while not names[-1]:
        names.pop()
    if len(names) + len(text.part.partition) < 2:
        raise InputError(
            f"{name} has one column, but needs at least two. Line {start + 1} is {lines[start][:80]!r}\n"
            "  say what separates the columns with --delimiter"
        )
    skip = start if header is None else start + 1 + "".join(cells).count("\n")
    table = Rows(text, dialect, skip, len(names), max(_usual_width(body)[0], len(names)), ledger)
    sample = [[row[index] for _, row in body if len(row) >= len(names)] for index in range(len(names))]
    has_header = header is not None or (like is not None and like.has_header and names == like.names)
    between = {**_DELIMITERS, " ": "spaces"}.get(dialect.delimiter, repr(dialect.delimiter))
    layout = f"separated by {between}" + ("" if has_header else ", no header")
    return Source(name, layout, names, sample, table.chunks, has_header)


def _unwritten_names(rows: list[tuple[int, list[str]]], like: Source | None) -> list[str]:
    """An earlier part's names if they fit, or else numbers."""
    width = _usual_width(rows)[0]
    while width > 2 and not any(len(cells) >= width and cells[width - 1] for _, cells in rows):
        width -= 1
    return list(like.names) if like and len(like.names) == width else [str(n + 1) for n in range(width)]


def _find_delimiter(lines: list[str], options: ReadOptions) -> str:
    if options.delimiter is not None:
        if not options.delimiter or set(options.delimiter) & set('"\r\n'):
            raise InputError(f"{options.delimiter!r} cannot be a delimiter")
        return _SPELT.get(options.delimiter, options.delimiter)
    if options.format in _OF_FORMAT:
        return _OF_FORMAT[options.format]
    if told := re.fullmatch(r'"?sep=([^"])"?', lines[0]):
        return told[1]
    scores = {}
    for delimiter in (*_DELIMITERS, " "):
        if any(delimiter in line for line in lines):
            rows = Dialect.of(delimiter, lines).rows(lines)
            several = [row for row in rows if len(row[1]) > 1]
            width, share = _usual_width(several)
            names = (cells for _, cells in several[:_TITLE_ROWS] if delimiter != " " or len(cells) == width)
            named = any(roles_named(cells, options) > 1 for cells in names)
            if named or len(several) >= len(rows) / 2:
                evenness = round(share * len(several) / max(len(rows), 1), 1)
                # Commas and bars turn up in each other's cells, so the one that makes more columns wins.
                columns = width if delimiter in ",|" else math.inf
                scores[delimiter] = (named, delimiter != " ", evenness, columns)
    return max(scores, key=scores.__getitem__, default=",")


def _skip_decoration(rows: list[tuple[int, list[str]]], lines: list[str], options: ReadOptions) -> int:
    """How many rows at the top are comments or a title. A header may start with "#", and so may an id."""
    width = _usual_width(rows)[0]
    for index, (start, cells) in enumerate(rows[:_TITLE_ROWS]):
        comment = DECORATION.match(lines[start]) and (
            len(cells) != width or lines[start].startswith(("# ", "sep="))
        )
        title = (
            sum(map(bool, cells)) == 1 < width
            and start + 1 < len(lines)
            and not lines[start + 1].strip(" ,;\t")
        )
        if roles_named(cells, options) > 1 or not (comment or title):
            return index
    return min(len(rows), _TITLE_ROWS)


def _find_header(rows: list[tuple[int, list[str]]], options: ReadOptions) -> int | None:
    if options.header is False or not rows:
        return None
    width = _usual_width(rows)[0]

    def is_value(cell: str) -> bool:
        return bool(dates.number(cell) or dates.is_moment(cell))

    worded = [index for index, (_, cells) in enumerate(rows[:_TITLE_ROWS]) if not any(map(is_value, cells))]
    named = {index: roles_named(rows[index][1], options) for index in worded}
    best = max(named, key=lambda index: (min(named[index], 2), len(rows[index][1]) == width), default=None)
    if best is not None and named[best] > 1:
        return best
    # No usual names. The first full row is a header if it alone has no numbers, or if it has one usual name.
    first = next(
        (i for i, (_, cells) in enumerate(rows) if len(cells) == width and sum(map(bool, cells)) > 1), 0
    )
    if options.header or roles_named(rows[first][1], options) > 1:
        return first
    if first not in named:
        return None
    below = [cells for _, cells in rows[first + 1 : first + 200] if len(cells) == width]
    for column, cell in enumerate(rows[first][1] if len(rows[first][1]) == width else ()):
        values = [cells[column] for cells in below if cells[column] not in MISSING]
        if cell not in MISSING and values and all(map(is_value, values)):
            return first
    recurs = any(cell == other for cells in below for cell, other in zip(rows[first][1], cells, strict=False))
    return first if named[first] and not recurs else None


def _stands_apart(rows: list[tuple[int, list[str]]], sequences: bool) -> bool:
    """Whether a first row of words lacks what the rows below share: digits, "@", a case, or repeats."""
    first, below = rows[0][1], [cells for _, cells in rows[1:]]
    if len(first) < 2 or any(re.search(r"^[\W\d]+$|@", cell) or dates.is_moment(cell) for cell in first):
        return False
    traits = (re.compile(r"\d").search, re.compile("@").search, str.islower, str.isupper)
    unlike, alone = [], []
    for column, cell in enumerate(first):
        values = [cells[column] for cells in below if len(cells) > column and cells[column] not in MISSING]
        if cell in MISSING or not values:
            continue
        counts = Counter(values)
        if cell in counts:
            return False
        most = 0.9 * len(values)
        unlike.append(any(not has(cell) and sum(map(bool, map(has, values))) >= most for has in traits))
        alone.append(len(values) >= 4 and sum(count for count in counts.values() if count > 1) >= most)
    if not unlike:
        return False
    return all(unlike) or all(alone) or (any(unlike) and not sequences and len(below) > 1)


def _one_user_a_line(lines: list[str], like: Source | None) -> bool:
    """No user comes twice, no column is a time, and lengths vary more than one broken row explains."""
    if like is not None:
        return like.format == SEQUENCES
    lines = [line for line in lines[:1000] if not DECORATION.match(line)]
    rows = [re.split(BETWEEN_ITEMS, line.strip(' \t,;]"')) for line in lines]
    if not rows or len({cells[0] for cells in rows}) < len(rows):
        return False
    widths = {len(cells) for cells in rows}
    bare = not any(re.search("[,;|]|::", line) for line in lines)
    if len(widths) < 3 and not (bare and min(widths) >= 3 and max(widths) >= 6 - len(widths)):
        return False
    if (
        sum(len(cells) <= 8 and any(map(dates.is_moment, cells[2:])) for cells in rows[:50])
        >= len(rows[:50]) / 2
    ):
        return False
    for delimiter in _DELIMITERS:  # a table whose cells hold spaces or commas
        table = Dialect(delimiter).rows(lines[:300])
        width, share = _usual_width(table)
        listed = width == 2 and all(re.fullmatch(r"[\d ,\[\]]+", cells[-1]) for _, cells in table)
        divided = any(re.search("[ ,;]", cell) for _, cells in table for cell in cells)
        if width > 1 and share >= 0.9 and divided and not listed:
            return False
    return True
