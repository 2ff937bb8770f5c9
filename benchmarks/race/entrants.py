"""Who races, and how good each is after how many epochs."""

import math
from functools import cache
from statistics import fmean
from typing import NamedTuple

from sasrec_fast.studies.options import LABELS

from .runs import final_quality, learning_curve
from .search import stored

RIVALS = ("caser", "gru4rec")
# A tuned model's rate falls to zero, so each number of epochs is a run of its own.
LADDER = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32)
# The last hundredths of a curve come late and by luck, and would flatter us.
FINISH = 0.98
_PAPERS_VALIDATION = {"sasrec": {"epochs": 200, "eval_every": 10, "patience": 40}}


class Result(NamedTuple):
    epochs: float
    qualities: list[float]  # one for each seed
    curve: list[tuple[int, float]]  # of the first seed

    @property
    def quality(self):
        return fmean(self.qualities)


def label(model, tuned):
    return f"{LABELS[model]}, {'tuned' if tuned else 'as in its paper'}"


def recipe_of(dataset, model, tuned):
    if tuned:
        return stored()[dataset.kind][model]["best"]
    return {"model": model, "preset": dataset.preset} | _PAPERS_VALIDATION.get(model, {})


def tuned_best(dataset, recipe, seeds, lengths):
    """The search found a rival's best at the last of `lengths`, but it only doubled them.

    So the rival may stop on a lower rung of our own ladder, for as long as it stays near that best.
    """
    quality = cache(lambda epochs, seed: final_quality(dataset, recipe | {"epochs": epochs, "seed": seed}))
    epochs = longest = lengths[-1]
    near_best = FINISH * fmean(quality(longest, seed) for seed in seeds)
    for fewer in (rung for rung in reversed(LADDER) if longest / 2 < rung < longest):
        if fmean(quality(fewer, seed) for seed in seeds) < near_best:
            break
        epochs = fewer
    shorter = {*lengths[:-1], math.ceil(epochs / 2)} if len(lengths) > 1 else set()
    curve = [(length, quality(length, seeds[0])) for length in sorted({*shorter, epochs})]
    return Result(epochs, [quality(epochs, seed) for seed in seeds], curve)


def papers_best(dataset, recipe, seeds):
    """At a constant rate, each seed's run finishes when it first comes near its peak."""
    curves = [learning_curve(dataset, recipe | {"seed": seed}) for seed in seeds]
    peaks = [max(quality for _, quality in curve) for curve in curves]
    ends = [
        next(p for p in curve if p[1] >= FINISH * peak) for curve, peak in zip(curves, peaks, strict=True)
    ]
    return Result(fmean(epoch for epoch, _ in ends), [quality for _, quality in ends], curves[0])


class Climber:
    """SASRec, trained for more and more epochs until the mean over the seeds reaches a level."""

    def __init__(self, dataset, recipe, seeds):
        self.dataset, self.recipe, self.seeds, self.rungs = dataset, recipe, seeds, {}

    def reaching(self, level):
        for epochs in LADDER:
            if epochs not in self.rungs:
                recipes = (self.recipe | {"epochs": epochs, "seed": seed} for seed in self.seeds)
                self.rungs[epochs] = [final_quality(self.dataset, recipe) for recipe in recipes]
            if fmean(self.rungs[epochs]) >= level:
                return Result(epochs, self.rungs[epochs], [(e, q[0]) for e, q in self.rungs.items()])
        return None
