"""Draws figures as PNG, with no display and no change to matplotlib's global state."""

import functools
import io
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure as Canvas
from matplotlib.font_manager import findfont, get_font
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, NullLocator
from PIL import Image

from .options import LABELS
from .result import Dots, Figure, Heatmap, Lines

# Okabe and Ito's colours and Paul Tol's wine, which stay distinct under colour blindness. Markers differ too.
_COLOURS = ("#0072B2", "#56B4E9", "#000000", "#D55E00", "#E69F00", "#009E73", "#CC79A7", "#777777", "#882255")
_MARKERS = "os^Dv<>XP"
_FONT = "DejaVu Sans"
_STYLE: Any = {
    "font.family": _FONT,
    "font.size": 11,
    "axes.titlesize": 12,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.h_pad": 0.1,
    "figure.constrained_layout.w_pad": 0.1,
    "grid.color": "#e4e4e4",
    "text.parse_math": False,  # a $ in a name is a $
    "text.usetex": False,
}
_LONGEST_LABEL = 28


def png(figure: Figure) -> bytes:
    columns = min(figure.columns, len(figure.panels))
    rows = -(-len(figure.panels) // columns)
    height = max(1.4 + 0.3 * len(p.labels) if isinstance(p, Dots) else 3.9 for p in figure.panels)
    with matplotlib.rc_context(_STYLE):
        canvas = Canvas(figsize=(max(7, min(14, 5.2 * columns)), height * rows + 0.4), layout="constrained")
        places = _places([line.label for p in figure.panels if isinstance(p, Lines) for line in p.lines])
        legend: dict[str, Any] = {}
        for index, panel in enumerate(figure.panels):
            axes = canvas.add_subplot(rows, columns, index + 1)
            axes.set_title(panel.title)
            axes.set_xlabel(panel.x_label)
            if isinstance(panel, Lines):
                legend |= _lines(axes, panel, places)
            elif isinstance(panel, Dots):
                _dots(axes, panel, labelled=index % columns == 0)
            else:
                _heatmap(axes, panel)
        if len(legend) > 1:
            across = min(len(legend), 2 if columns == 1 else 3)
            canvas.legend(
                legend.values(), legend.keys(), loc="outside lower center", ncols=across, frameon=False
            )
        drawn, small = io.BytesIO(), io.BytesIO()
        canvas.savefig(drawn, format="png", dpi=100)
    Image.open(drawn).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(
        small, "png", optimize=True
    )
    return small.getvalue()


def drawable(labels: Sequence[str]) -> list[str]:
    """A label that is cut, or that the font cannot draw, gets its number, which the tables give too."""
    return [
        f"#{number}"
        if not set(map(ord, label)) <= _glyphs()
        else f"#{number} {label}"[: _LONGEST_LABEL - 3] + "..."
        if len(label) > _LONGEST_LABEL
        else label
        for number, label in enumerate(labels, 1)
    ]


@functools.cache
def _glyphs() -> set[int]:
    return set(get_font(findfont(_FONT)).get_charmap())


def _places(labels: list[str]) -> dict[str, int]:
    """A model has the same colour in every figure."""
    models = list(LABELS.values())
    ordered = models if set(labels) <= set(models) else list(dict.fromkeys(labels))
    if len(ordered) <= 4:  # the second and third colours are for SASRec's relatives
        return dict(zip(ordered, (0, 3, 5, 2), strict=False))
    return {label: place % len(_COLOURS) for place, label in enumerate(ordered)}


def _numbers(values: Sequence[float | None]) -> np.ndarray:
    return np.array(values, float)  # None becomes NaN


def _lines(axes: Any, panel: Lines, places: dict[str, int]) -> dict[str, Any]:
    handles = {}
    for line in panel.lines:
        y, place = _numbers(line.y), places[line.label]
        if not np.isfinite(y).any():
            continue
        style = {"color": _COLOURS[place], "marker": _MARKERS[place], "markersize": 5 if len(y) < 15 else 3}
        (handles[line.label],) = axes.plot(line.x, y, linewidth=1.6, **style)
        if np.isfinite(_numbers(line.spread)).any():
            axes.errorbar(line.x, y, _numbers(line.spread), fmt="none", color=_COLOURS[place], capsize=3)
    axes.set_ylabel(panel.y_label)
    axes.grid(True)
    for axis, scale, wanted in (
        (axes.xaxis, axes.set_xscale, panel.log_x),
        (axes.yaxis, axes.set_yscale, panel.log_y),
    ):
        if wanted and handles:
            scale("log")
            low, high = axis.get_view_interval()
            axis.set_major_locator(LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5)))
            axis.set_major_formatter(FuncFormatter(_short))
            axis.set_minor_formatter(NullFormatter())
    grid = sorted({x for line in panel.lines for x in line.x})
    if handles and len(grid) <= 8 and all(isinstance(x, int) for x in grid):
        axes.set_xticks(grid, [_short(x) for x in grid], rotation=45 if panel.log_x and len(grid) > 5 else 0)
        axes.xaxis.set_minor_locator(NullLocator())
    return handles


def _short(value: float, _: object = None) -> str:
    return f"{value / 1e6:g}M" if value >= 1e6 else f"{value / 1e3:g}k" if value >= 1e4 else f"{value:g}"


def _dots(axes: Any, panel: Dots, labelled: bool) -> None:
    values, rows = _numbers(panel.values), np.arange(len(panel.labels))
    spread = np.nan_to_num(_numbers(panel.spread))
    if np.isfinite(values[panel.baseline]):
        axes.axvline(values[panel.baseline], color="#777777", linewidth=1, linestyle="--")
    axes.errorbar(values, rows, xerr=spread, fmt="o", color=_COLOURS[0], capsize=3, markersize=5)
    axes.set_yticks(rows, panel.labels if labelled else [""] * len(rows))
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.locator_params(axis="x", nbins=6)
    axes.grid(True)


def _heatmap(axes: Any, panel: Heatmap) -> None:
    image = axes.imshow(panel.values, cmap="viridis", vmin=0, vmax=panel.top, interpolation="nearest")
    count, labels = len(panel.labels), drawable(panel.labels)
    block = len(panel.values) / count
    every = 2 if count > 10 and block == 1 else 1  # positions can be inferred, and categories cannot
    centres = (np.arange(count) + 0.5) * block - 0.5
    slanted = {"rotation": 30, "ha": "right"} if max(map(len, labels)) > 4 else {}
    axes.set_xticks(centres[::-every], labels[::-every], **slanted)
    axes.set_yticks(centres[::-every], labels[::-every])
    if block > 1:
        for edge in centres[1:] - block / 2:
            axes.axhline(edge, color="white", linewidth=1)
            axes.axvline(edge, color="white", linewidth=1)
    axes.set_ylabel(panel.y_label)
    clipped = bool((panel.values > panel.top).any())
    axes.figure.colorbar(
        image, ax=axes, label=panel.unit, shrink=0.85, extend="max" if clipped else "neither"
    )
