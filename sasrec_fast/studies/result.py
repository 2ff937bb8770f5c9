"""What a study finds, as plain data: tables, figures and the words that go with them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np

ABSENT = "-"
OMITTED = ""  # the format of a column that does not apply to this run


@dataclass
class Table:
    """`columns` gives each heading its format: a key of `_FORMATS`. A cell is a number, a text or None."""

    name: str
    title: str
    columns: dict[str, str]
    rows: Sequence[Sequence[Any]]
    caption: str = ""
    shown: bool = True  # otherwise it is only a CSV file
    names_items: bool = False  # then it stays out of the summary, which is made to be shared

    def __post_init__(self) -> None:
        kept = [kind != OMITTED for kind in self.columns.values()]
        self.columns = dict(compress(self.columns.items(), kept))
        self.rows = [list(compress(row, kept)) for row in self.rows]

    def texts(self) -> list[list[str]]:
        kinds = self.columns.values()
        return [[as_text(cell, kind) for cell, kind in zip(row, kinds, strict=True)] for row in self.rows]

    def numbers(self, heading: str) -> list[Any]:
        """A column, with None where a text stands in for a number."""
        place = list(self.columns).index(heading)
        return [None if isinstance(row[place], str) else row[place] for row in self.rows]

    def line(self, heading: str, label: str = "") -> "Line":
        """A column against the first."""
        return Line(label or heading, [row[0] for row in self.rows], self.numbers(heading))


@dataclass(frozen=True)
class Line:
    label: str
    x: Sequence[float]
    y: Sequence[float | None]
    spread: Sequence[float | None] = ()


@dataclass(frozen=True)
class Lines:
    title: str
    x_label: str
    y_label: str
    lines: Sequence[Line]
    log_x: bool = False
    log_y: bool = False


@dataclass(frozen=True)
class Dots:
    """One value for each label, with a line through the one at `baseline`."""

    title: str
    x_label: str
    labels: Sequence[str]
    values: Sequence[float | None]
    spread: Sequence[float | None]
    baseline: int = 0


@dataclass(frozen=True)
class Heatmap:
    """NaN is left blank. The labels share an axis equally, so each may stand for a block of cells."""

    title: str
    x_label: str
    y_label: str
    values: np.ndarray
    labels: Sequence[str]
    unit: str
    top: float  # where the colours end


Panel = Lines | Dots | Heatmap


@dataclass(frozen=True)
class Figure:
    name: str
    title: str
    panels: Sequence[Panel]
    caption: str = ""
    columns: int = 2


@dataclass(frozen=True)
class Result:
    title: str
    findings: list[str]  # the answer, in a few sentences
    parts: list[Table | Figure]
    method: list[str]
    extra: dict[str, Any] = field(default_factory=dict)  # more keys for the summary


def three_digits(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


_FORMATS = {
    "text": str,
    "count": "{:,}".format,
    "metric": "{:.4f}".format,
    "change": "{:+.4f}".format,
    "amount": three_digits,
    "ratio": lambda value: f"{three_digits(value)}x",
    "exponent": "{:.2f}".format,
    "share": "{:.1%}".format,
}


def as_text(cell: Any, kind: str) -> str:
    return ABSENT if cell is None else cell if isinstance(cell, str) else _FORMATS[kind](cell)  # type: ignore[operator]
