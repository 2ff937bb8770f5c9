"""Draws the README's picture from the stored speed study: python -m benchmarks.readme_picture"""

import csv
from pathlib import Path

from sasrec_fast.studies.plots import png
from sasrec_fast.studies.result import Figure, Line, Lines

ROOT = Path(__file__).parents[1]
STUDY = ROOT / "benchmarks/results/studies/ml-1m"
QUALITY = "validation NDCG@10 (sampled)"


def rows(table):
    return list(csv.DictReader((STUDY / f"speed-{table}.csv").read_text(encoding="utf-8").splitlines()))


def line(timed):
    # The PyTorch SASRecs compute the fused one's function, so the study gives them its curve.
    trained = "SASRec" if timed["model"].startswith("SASRec") else timed["model"]
    curve = [row for row in rows("curves") if row["model"] == trained]
    seconds = [int(row["epoch"]) * float(timed["s an epoch"]) for row in curve]
    label = "sasrec-fast" if timed["model"] == "SASRec" else timed["model"]
    return Line(label, seconds, [float(row[QUALITY]) for row in curve])


if __name__ == "__main__":
    title, lines = "MovieLens-1M on 2 CPU cores", [line(timed) for timed in rows("epochs")]
    panel = Lines(title, "seconds of training", QUALITY, lines, log_x=True)
    (ROOT / "docs/speed.png").write_bytes(png(Figure("speed", title, [panel])))
