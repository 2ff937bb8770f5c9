"""The paper's Table IV and Figure 2, with sinusoidal positions and the other wirings."""

from typing import Any

from ..spec.config import WIRINGS
from ..spec.settings import Settings
from .lab import NO_POSITIONS, Lab
from .result import Dots, Figure, Line, Lines, Result, Table
from .scores import Difference, differences, endings, protocol_notes, score, spread_column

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
    changes = variants(lab.base)
    names, count, seeds = list(changes), len(changes), lab.options.seeds > 1
    jobs = [lab.variant(name, **change) for name, change in changes.items()]
    groups = lab.train_seeds(jobs + [lab.variant(f"width {dim}", dim=dim) for dim in dims])
    scores = {p: [score(runs, groups[0], p, "ndcg@10") for runs in groups] for p in ("sampled", "full")}

    columns = {"sampled NDCG@10": "metric", "change": "change", "change ±": "metric", **spread_column(lab)}
    columns |= {"full NDCG@10": "metric", "full change": "change", **spread_column(lab, "full seed spread")}
    columns |= {"epoch kept": "text"}
    rows = [
        [label, s.mean, s.change, s.change_margin, s.spread, f.mean, f.change, f.spread, endings(runs)]
        for label, runs, s, f in zip([*names, *dims], groups, *scores.values(), strict=True)
    ]
    dots, widths = [], []
    for protocol, found in scores.items():
        title = f"{protocol.capitalize()} ranking"
        means, errors = [s.mean for s in found], [s.spread if seeds else s.margin for s in found]
        dots.append(Dots(title, "test NDCG@10", names, means[:count], errors[:count]))
        by_width = Line("SASRec", dims, means[count:], errors[count:])
        widths.append(Lines(title, "width d", "test NDCG@10", [by_width]))
    bars = "Bars are the standard deviation over seeds." if seeds else "Bars are 95% intervals over users."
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
    findings = _findings(differences(names, scores["sampled"][:count]))
    return Result("Ablation: what each part of SASRec gives", findings, parts, method)


def _findings(found: list[Difference]) -> list[str]:
    lines = []
    for sign, title in ((-1, "Worse than the default"), (1, "Better"), (0, "Within the interval")):
        if names := [f"{each.name} ({each.change:+.3f})" for each in found if each.sign == sign]:
            lines.append(f"{title}, in sampled NDCG@10: {', '.join(names)}.")
    return lines
