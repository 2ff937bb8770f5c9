"""A search over settings, judged on validation alone.

The sampler is seeded and every trial is a cached run, so a repeated search replays its trials and goes on.
"""

import math
from typing import Any

from ..errors import InputError, require
from ..spec.settings import MACHINE_SETTINGS
from ..training.presets import implied_by
from .lab import PROTOCOL_SETTINGS, Lab
from .result import Figure, Line, Lines, Result, Table
from .runs import NOT_RUN, Run
from .scores import protocol_notes, score

_TRIALS, _QUICK_TRIALS = 20, 6
# These decide what is measured, so trials that differ in them cannot be compared.
_FIXED = ("model", "preset", "visits", "eval_every", "refit", *PROTOCOL_SETTINGS)


def search_space(lab: Lab) -> dict[str, list[Any]]:
    """Each setting's values, the base's among them. The usual ones lie around the base's."""
    base, asked = lab.base, lab.options.grid
    longest = int(lab.split.log.histories.lengths.max())
    usual: dict[str, list[Any]] = {
        "lr": [float(f"{base.lr * 2 ** (step / 2):.2g}") for step in range(-3, 4) if step],
        "dropout": [tenths / 10 for tenths in range(7)],
        "dim": [base.heads * max(1, base.dim // base.heads // 2), 2 * base.dim],
        "blocks": [1, 2, 3],
        "batch_size": [max(1, base.batch_size // 2), 2 * base.batch_size],
        "max_len": [max(1, base.max_len // 2), *[2 * base.max_len] * (longest > 2 * base.max_len)],
    }
    space = {}
    for name in asked or [name for name in usual if name not in lab.options.settings]:
        if name in _FIXED:
            raise InputError(f"{name} decides what a search measures, so it cannot be searched")
        if not (values := asked.get(name) or usual.get(name)):
            raise InputError(f"--grid {name} needs values, as in {name}=A,B,C")
        # Whether the heads divide the width depends on both, so that is left to each trial.
        alone = {"dim": {"heads": 1}, "heads": {"dim": _common_multiple(values)}}.get(name, {})
        checked = [base.changed(**alone, **{name: value}).to_dict()[name] for value in values]
        space[name] = sorted({*checked, base.to_dict()[name]}, key=lambda value: (value is not None, value))
    if not space:
        raise InputError("--set fixes every setting that is searched by default: name others with --grid")
    return space


def run(lab: Lab) -> Result:
    space, base = search_space(lab), lab.base.to_dict()
    runs = _search(lab, space, lab.options.trials or (_QUICK_TRIALS if lab.options.quick else _TRIALS))
    metric = f"validation NDCG@10 ({lab.base.select})"
    values = [trial.best_validation for trial in runs]
    tried = [trial.job.settings.to_dict() for trial in runs]
    rows: list[list[Any]] = [
        [index + 1, *(str(tried[index][name]) for name in space), values[index], trial.ending()]
        for index, trial in enumerate(runs)
    ]
    columns = {"trial": "count"} | dict.fromkeys(space, "amount") | {metric: "metric", "epoch kept": "text"}
    parts: list[Table | Figure] = [
        Table("trials", "Trials, best first", columns, sorted(rows, key=lambda row: -(row[-2] or 0)))
    ]
    method = [
        "Trial 1 is the preset. Optuna's TPE sampler proposes the rest, from: "
        + "; ".join(f"{name} {', '.join(map(str, values))}" for name, values in space.items())
        + ".",
        "Trials are compared on validation alone. Test scores are shown only for the preset and for the "
        "winner, whose validation score flatters it a little, as it was picked by that.",
        *protocol_notes(lab),
    ]
    if not any(trial.done for trial in runs):
        return Result("Tune: a search over settings", ["No trial finished."], parts, method)

    best = max(runs, key=lambda trial: (trial.done, trial.best_validation or 0))
    settings = {
        name: value for name, value in best.job.settings.to_dict().items() if name not in MACHINE_SETTINGS
    }
    changes = ", ".join(
        f"{name}={settings[name]}" for name in space if settings.get(name, base[name]) != base[name]
    )
    if lab.options.quick:  # the rest was fitted to the sample, and must follow the whole log instead
        searched = {name: settings[name] for name in settings if settings[name] != base[name]}
        searched.pop("batch_size", None)
        settings = {"preset": lab.preset} | dict(lab.options.settings) | searched
    findings = [
        f"The best of {len(runs)} trials has {changes or 'the settings of the preset'}: "
        f"{metric} {best.best_validation:.4f}.",
        "Train with it: sasrec-fast train DATA --config DIR/tune.json --out MODEL",
    ]
    numbers = list(range(1, len(runs) + 1))
    so_far = [max(value or 0 for value in values[:number]) for number in numbers]
    panel = Lines("", "trial", metric, [Line("best so far", numbers, so_far), Line("trial", numbers, values)])
    parts = [_winner(lab, runs[0], best, metric), Figure("progress", "Progress", [panel]), *parts]
    return Result(
        "Tune: a search over settings", findings, parts, method, {"settings": settings, "base_settings": base}
    )


def _search(lab: Lab, space: dict[str, list[Any]], trials: int) -> list[Run]:
    optuna = require("optuna", "tune")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(seed=lab.base.seed % 2**32, n_startup_trials=6)
    search = optuna.create_study(direction="maximize", sampler=sampler)
    search.enqueue_trial({name: values.index(lab.base.to_dict()[name]) for name, values in space.items()})
    tried: dict[tuple[Any, ...], Run] = {}
    for _ in range(20 * trials):  # proposals may repeat, or be impossible
        trial = search.ask()
        chosen = {name: values[_suggest(trial, name, values)] for name, values in space.items()}
        key = tuple(chosen.values())
        try:
            job = lab.variant(f"trial {len(tried) + 1}", **_with_implied(lab, chosen))
        except InputError:
            job = None
        if job is None or key in tried:
            search.tell(trial, 0.0)  # steers the sampler away
            continue
        (tried[key],) = lab.train([job])
        search.tell(trial, tried[key].best_validation or 0.0)
        if len(tried) == trials or tried[key].status == NOT_RUN:
            break
    return list(tried.values())


def _with_implied(lab: Lab, chosen: dict[str, Any]) -> dict[str, Any]:
    """What `train` would change along with these, such as the temperature with the scores."""
    base = lab.base.to_dict()
    changes = {name: value for name, value in chosen.items() if value != base[name]}
    following = implied_by(changes, base, lab.base.model)
    return {name: value for name, value in following.items() if name not in lab.options.settings} | chosen


def _suggest(trial: Any, name: str, values: list[Any]) -> int:
    """An index into `values`. Numbers keep their order, so that the sampler can follow a trend."""
    if isinstance(values[-1], str):
        return int(trial.suggest_categorical(name, list(range(len(values)))))
    return int(trial.suggest_int(name, 0, len(values) - 1))


def _common_multiple(values: Any) -> int:
    return math.lcm(*(value for value in values if type(value) is int and value > 0))


def _winner(lab: Lab, preset: Run, best: Run, metric: str) -> Table:
    baseline, rows = [preset], []
    for name, runs in (("preset", baseline), ("best", [best])):
        hits, gain = (score(runs, baseline, lab.base.select, m) for m in ("hr@10", "ndcg@10"))
        rows.append([name, runs[0].best_validation, hits.mean, gain.mean, gain.change, gain.change_margin])
    columns = {"settings": "text", metric: "metric", "test HR@10": "metric", "test NDCG@10": "metric"}
    caption = "± is half a 95% interval of the change in test NDCG@10, paired by user."
    return Table(
        "best",
        "The winner beside the preset",
        columns | {"change": "change", "change ±": "metric"},
        rows,
        caption,
    )
