"""The paper's speed claim and its Figure 3: seconds an epoch, and seconds to a validation quality."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .lab import Lab
from .result import Figure, Line, Lines, Result, Table, as_text
from .runs import Run
from .timing import Timing, time_epochs

SASRECS = {"reference": "padded PyTorch", "tuned": "tuned PyTorch", "sasrec": "fused"}
RIVALS = ("caser", "gru4rec", "gru")
# The last hundredths of a curve come late and by luck, so a race ends just below the lower of two peaks.
_FINISH = 0.98
_LEVELS = (0.8, 0.9, 0.95, _FINISH)
_LAP_SECONDS = 4.0


class Entrant(NamedTuple):
    name: str
    run: Run
    timing: Timing

    def epochs_to(self, level: float) -> int | None:
        return next((int(epoch) for epoch, value in self.run.curve if value >= level), None)

    def seconds_to(self, level: float) -> float | None:
        epochs, seconds = self.epochs_to(level), self.timing.seconds
        return None if epochs is None or seconds is None else epochs * seconds


def run(lab: Lab) -> Result:
    models = lab.options.chosen_models(("sasrec", "tuned", "reference", *RIVALS))
    jobs = {model: lab.job(model) for model in models}
    trained = [model for model in models if lab.options.full or model not in ("tuned", "reference")]
    runs = dict(zip(trained, lab.train([jobs[model] for model in trained]), strict=True))
    timings = time_epochs(lab, list(jobs.values()), _LAP_SECONDS)
    field = {
        model: Entrant(jobs[model].name, runs.get(model, runs["sasrec"]), timing)
        for model, timing in zip(models, timings, strict=True)
    }
    sasrecs = {label: field[model] for model, label in SASRECS.items() if model in field}
    rivals, entrants = [field[model] for model in RIVALS if model in field], list(field.values())
    metric = f"validation NDCG@10 ({lab.base.select})"
    per_epoch, (to_quality, known) = _per_epoch(sasrecs, rivals), _to_quality(sasrecs, rivals)
    curves = [(e.name, *point) for model, e in field.items() if model in runs for point in e.run.curve]
    parts: list[Table | Figure] = [
        _epochs(entrants),
        per_epoch,
        to_quality,
        _levels(entrants),
        _figure(entrants, [field[model] for model in trained], metric),
        Table("curves", "", {"model": "text", "epoch": "count", metric: "metric"}, curves, shown=False),
    ]
    method = [
        "Learning curves and times are measured apart. Seconds to a quality are the epochs up to the first "
        "validation that reaches it, times the seconds of an epoch. Evaluation is never counted.",
        "Seconds an epoch are the median of three, from fresh models that take turns in one process after a "
        "warm-up, with the same data, threads and precision. Batching and sampling are included. Where less "
        "than a whole epoch ran, its steps are scaled up; --full runs whole epochs.",
        "Each SASRec was trained for its own curve."
        if lab.options.full
        else "The PyTorch SASRecs compute the same function as the fused one, so they use its curve. "
        "--full trains them.",
        f"Times to quality are rounded up to a validation: every {lab.base.eval_every} epochs for SASRec and "
        "the whole-sequence GRU, and every epoch for Caser and GRU4Rec+. That matters where epochs are few.",
        "Padded PyTorch against a rival shows the architecture as it is usually written, and tuned PyTorch "
        "the architecture with equal care on both sides: all those are stock PyTorch. The fused column adds "
        "our kernels.",
        "An epoch is each model's own. SASRec and the whole-sequence GRU "
        + (
            "train on every event"
            if lab.base.windows
            else f"train on each user's last {lab.base.max_len} events"
        )
        + "; Caser and GRU4Rec+ on every event.",
    ]
    findings = [
        *_verdicts("An epoch", per_epoch, {}),
        *_verdicts("To equal quality", to_quality, known),
    ]
    return Result("Speed: is SASRec an order of magnitude faster?", findings, parts, method)


def _ratio(slow: float | None, fast: float | None) -> float | None:
    return slow / fast if slow and fast else None


def _epochs(entrants: Sequence[Entrant]) -> Table:
    columns = {"model": "text", "s an epoch": "amount", "fastest": "amount", "slowest": "amount"}
    columns |= {"times the fused": "ratio", "steps": "count", "share timed": "share"}
    rows = []
    for name, run, timing in entrants:
        laps, seconds = timing.laps, [lap.seconds for lap in timing.laps]
        measured: list[Any] = [timing.status, *[None] * 5]
        if laps:
            ratio = _ratio(timing.seconds, entrants[0].timing.seconds)
            measured = [
                timing.seconds,
                min(seconds),
                max(seconds),
                ratio,
                laps[0].steps,
                min(lap.share for lap in laps),
            ]
        rows.append([name, *measured, run.best_validation, run.ending()])
    return Table(
        "epochs", "Seconds an epoch", columns | {"best validation": "metric", "at epoch": "text"}, rows
    )


def _per_epoch(sasrecs: dict[str, Entrant], rivals: Sequence[Entrant]) -> Table:
    rows = [[r.name, *(_ratio(r.timing.seconds, s.timing.seconds) for s in sasrecs.values())] for r in rivals]
    columns = {"rival": "text"} | dict.fromkeys(sasrecs, "ratio")
    caption = "The rival's time over each SASRec's. Above 1, SASRec is faster."
    return Table("per-epoch", "How much faster an epoch of SASRec is", columns, rows, caption)


def _to_quality(sasrecs: dict[str, Entrant], rivals: Sequence[Entrant]) -> tuple[Table, dict[str, float]]:
    """Also, for each rival, the share of its epochs that it is known to have needed."""
    columns = {"rival": "text", "NDCG@10": "metric", "rival's epochs": "count", "SASRec's epochs": "count"}
    columns |= {"rival's s": "amount", "fused s": "amount"} | dict.fromkeys(sasrecs, "ratio")
    columns |= {"fused, at least": "ratio"}
    fused, known = sasrecs["fused"], {}
    rows: list[list[Any]] = []
    for rival in rivals:
        peaks = (rival.run.best_validation, fused.run.best_validation)
        if peaks[0] is None or peaks[1] is None:
            rows.append([rival.name, *[None] * (len(columns) - 1)])
            continue
        level = _FINISH * min(peaks[0], peaks[1])
        epochs, seconds = rival.epochs_to(level) or 1, rival.seconds_to(level)
        known[rival.name] = max((e for e, _ in rival.run.curve if e < epochs), default=0) / epochs
        ratios = [_ratio(seconds, sasrec.seconds_to(level)) for sasrec in sasrecs.values()]
        race = [level, epochs, fused.epochs_to(level), seconds, fused.seconds_to(level)]
        rows.append([rival.name, *race, *ratios, ratios[-1] and ratios[-1] * known[rival.name]])
    caption = (
        f"Each race ends at {_FINISH:.0%} of the lower of the two models' best validation scores. "
        "'At least' supposes that the rival arrived just after its previous validation."
    )
    return Table(
        "to-quality", "How much sooner SASRec reaches the same quality", columns, rows, caption
    ), known


def _levels(entrants: Sequence[Entrant]) -> Table:
    best = entrants[0].run.best_validation
    levels = {f"s to {share * best:.3f} ({share:.0%})": share * best for share in _LEVELS} if best else {}
    rows = [
        [
            e.name,
            *(
                "never" if e.run.done and not e.epochs_to(level) else e.seconds_to(level)
                for level in levels.values()
            ),
        ]
        for e in entrants
    ]
    caption = "Validation NDCG@10, as shares of SASRec's best. 'Never' is within the epochs that were run."
    return Table(
        "levels", "Seconds to a quality", {"model": "text"} | dict.fromkeys(levels, "amount"), rows, caption
    )


def _figure(entrants: Sequence[Entrant], trained: Sequence[Entrant], metric: str) -> Figure:
    def line(entrant: Entrant, seconds: float) -> Line:
        curve = entrant.run.curve
        return Line(entrant.name, [epoch * seconds for epoch, _ in curve], [value for _, value in curve])

    by_time = [line(e, e.timing.seconds) for e in entrants if e.timing.seconds]
    panels = [Lines("By time", "seconds of training", metric, by_time, log_x=True)] * bool(by_time)
    panels.append(Lines("By epoch", "epochs", metric, [line(e, 1.0) for e in trained], log_x=True))
    return Figure("curves", "Quality against training time", panels, "The horizontal axes are logarithmic.")


def _verdicts(measure: str, table: Table, known: dict[str, float]) -> list[str]:
    """A ratio counts as 10x only if the rounding of the rival's epochs cannot have made it so."""
    words = ("10x or more against", "perhaps 10x against", "under 10x against", "slower than")
    lines = []
    for column, label in enumerate(table.columns):
        groups: dict[str, list[str]] = {phrase: [] for phrase in words}
        for row in table.rows if label in SASRECS.values() else ():
            if (ratio := row[column]) is not None:
                phrase = words[(ratio * known.get(row[0], 1) < 10) + (ratio < 10) + (ratio < 1)]
                groups[phrase].append(f"{row[0]} ({as_text(ratio, 'ratio')})")
        if said := [f"{phrase} {' and '.join(names)}" for phrase, names in groups.items() if names]:
            lines.append(f"{measure}, {label} SASRec: {'; '.join(said)}.")
    return lines
