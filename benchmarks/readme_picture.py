"""Draws the README's picture from the stored race: python -m benchmarks.readme_picture"""

import json
from pathlib import Path

from sasrec_fast.studies.plots import png
from sasrec_fast.studies.result import Figure, Line, Lines

from .race.tables import timed_curve

ROOT = Path(__file__).parents[1]


def panel(data, rows):
    """We have a row for each rival, and the longest of those curves holds the others."""
    longest = sorted(rows, key=lambda row: len(row["details"]["curve"]))
    lines = {row["who"]: Line(row["who"], *zip(*timed_curve(row), strict=True)) for row in longest}
    names = dict.fromkeys(row["who"] for row in rows)
    return Lines(
        data, "seconds of training on 2 cores", "validation NDCG@10", [*map(lines.get, names)], log_x=True
    )


if __name__ == "__main__":
    rows = json.loads((ROOT / "benchmarks/results/race.json").read_text(encoding="utf-8"))["rows"]
    logs = dict.fromkeys(row["data"] for row in rows)
    panels = [panel(data, [row for row in rows if row["data"] == data]) for data in logs]
    (ROOT / "docs/speed.png").write_bytes(png(Figure("speed", "Quality against training time", panels)))
