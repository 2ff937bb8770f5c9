"""The paper's Table IV and Figure 2, with sinusoidal positions and the other wirings."""

from typing import Any

from ..spec.config import WIRINGS
from ..spec.settings import Settings
from .lab import NO_POSITIONS, Lab
from .result import Dots, Figure, Line, Lines, Result, Table
from .runs import Job
from .scores import Score, endings, protocol_notes, score

_DIMS, _QUICK_DIMS = (10, 20, 30, 40, 50), (10, 30, 50)


def variants(base: Settings) -> dict[str, dict[str, Any]]:
    """Those that differ from the base, and can be built at its width."""
    changes: dict[str, dict[str, Any]] = {
        "no position embedding": NO_POSITIONS,
        "separate output embedding": {"tied_output": False},
        "no residual connections": {"residuals": False},
        "no dropout": {"dropout": 0.0},
        **{f"{count} block{'s' * (count != 1)}": {"blocks": count} for count in range(4)},
        **{
            f"{count} head{'s' * (count != 1)}": {"heads": count} for count in (1, 2) if base.dim % count == 0
        },
        "sinusoidal positions": {"positions": "sinusoidal"},
        **{f"{wiring}{'-norm' * (wiring != 'paper')} wiring": {"wiring": wiring} for wiring in WIRINGS},
    }
    return {"default": {}} | {
        name: change for name, change in changes.items() if base.changed(**change) != base
    }


def run(lab: Lab) -> Result:
    dims = lab.options.chosen_grid({"dim": _QUICK_DIMS if lab.options.quick else _DIMS})["dim"]
    dims = dims if lab.options.grid.get("dim") else [dim for dim in dims if dim % lab.base.heads == 0]
    ablated = [lab.variant(name, **change) for name, change in variants(lab.base).items()]
    jobs = [*ablated, *(lab.variant(f"width {dim}", dim=dim) for dim in dims)]
    groups, count = lab.train_seeds(jobs), len(ablated)
    sampled, full = ([score(runs, groups[0], p, "ndcg@10") for runs in groups] for p in ("sampled", "full"))

    seeds = lab.options.seeds > 1
    columns = {"sampled NDCG@10": "metric", "change": "change", "change ±": "metric"}
    columns |= {"seed spread": "metric"} if seeds else {}
    columns |= {"full NDCG@10": "metric", "full change": "change"}
    columns |= ({"full seed spread": "metric"} if seeds else {}) | {"epoch kept": "text"}
    cells = [
        [
            s.mean,
            s.change,
            s.change_margin,
            *[s.spread] * seeds,
            f.mean,
            f.change,
            *[f.spread] * seeds,
            endings(runs),
        ]
        for s, f, runs in zip(sampled, full, groups, strict=True)
    ]
    names, protocols = [job.name for job in ablated], {"Sampled ranking": sampled, "Full ranking": full}
    bars = "Bars are the standard deviation over seeds." if seeds else "Bars are 95% intervals over users."

    def errors(scores: list[Score]) -> list[float | None]:
        return [s.spread if seeds else s.margin for s in scores]

    dots = [
        Dots(title, "test NDCG@10", names, [s.mean for s in scores[:count]], errors(scores[:count]))
        for title, scores in protocols.items()
    ]
    widths = [
        Lines(
            title,
            "width d",
            "test NDCG@10",
            [Line("SASRec", dims, [s.mean for s in scores[count:]], errors(scores[count:]))],
        )
        for title, scores in protocols.items()
    ]
    rows = [[label, *row] for label, row in zip([*names, *dims], cells, strict=True)]
    parts: list[Table | Figure] = [
        Table("variants", "One change at a time", {"variant": "text"} | columns, rows[:count]),
        Figure("variants", "NDCG@10 by variant", dots, f"The dashed line is the default. {bars}"),
        Table("width", "Width", {"d": "count"} | columns, rows[count:]),
        Figure("width", "NDCG@10 by width", widths, bars),
    ]
    method = [
        "Each variant changes one setting of the default, and trains on the same back end.",
        *protocol_notes(lab),
        f"Scores are means over {lab.options.seeds} seed(s). 'change ±' is half a 95% interval of the "
        "difference from the default, paired by user. It takes in the luck of the seed only with "
        "--seeds.",
    ]
    return Result("Ablation: what each part of SASRec gives", _findings(ablated, sampled), parts, method)


def _findings(jobs: list[Job], scores: list[Score]) -> list[str]:
    groups: dict[str, list[str]] = {"Worse than the default": [], "Better": [], "Within the interval": []}
    changed = [
        (s.change, s.change_margin or 0, job.name)
        for job, s in zip(jobs, scores, strict=False)
        if s.change is not None
    ]
    for change, margin, name in sorted(changed):
        worse, better, level = groups.values()
        (level if abs(change) <= margin else better if change > 0 else worse).append(
            f"{name} ({change:+.3f})"
        )
    return [f"{title}, in sampled NDCG@10: {', '.join(names)}." for title, names in groups.items() if names]
