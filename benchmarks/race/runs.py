"""One network, trained alone and scored on validation in the whole catalogue.

A recipe is a preset's name and settings. If SASREC_FAST_RACE_CACHE names a folder, scores are kept there, so
that a long race can be resumed, or learnt on a busy machine and timed on a quiet one. Empty it when the code
changes.
"""

import os
import time
from dataclasses import replace
from functools import wraps
from pathlib import Path

from sasrec_fast.evaluation.evaluator import evaluate
from sasrec_fast.studies.cache import Cache, Entry
from sasrec_fast.studies.runs import Job
from sasrec_fast.studies.timing import Stopwatch
from sasrec_fast.training import loop, presets
from sasrec_fast.training.events import Epoch
from sasrec_fast.training.first_weights import start_from_transitions
from sasrec_fast.training.mixing import Mixing
from sasrec_fast.training.models import make_learner

_ALONE = {"signals": "none", "select": "full", "precision": "fp32", "device": "cpu", "validation_users": 0}


def settings_for(dataset, recipe):
    recipe = _ALONE | recipe
    return presets.resolve(dataset.split, recipe.pop("preset", "auto"), **recipe)


def _kept(measure):
    @wraps(measure)
    def kept(dataset, recipe):
        folder = os.environ.get("SASREC_FAST_RACE_CACHE")
        if not (folder and dataset.real) or "time_limit" in recipe:
            return measure(dataset, recipe)
        cache, key = Cache(Path(folder)), {measure.__name__: dataset.name, "recipe": _ALONE | recipe}
        with cache.claim(key, wait=True):
            if cache.read(key) is None:
                cache.write(key, Entry({"found": measure(dataset, recipe)}, {}))
        return cache.read(key).facts["found"]

    return kept


@_kept
def final_quality(dataset, recipe):
    """NDCG@10 when the run has ended."""
    split, learner = dataset.split, _learner(dataset, recipe | {"eval_every": 0})
    loop.train(learner, split)
    return evaluate(learner, split.validation, protocols=["full"], coverage=False).metric("full", "ndcg@10")


@_kept
def learning_curve(dataset, recipe):
    """Pairs of an epoch and its NDCG@10, until the run's patience is spent."""
    curve = []

    def note(event):
        if isinstance(event, Epoch) and event.validation:
            curve.append((event.epoch, event.validation["full"]["ndcg@10"]))

    without_test = replace(dataset.split, test=dataset.split.test.select(slice(0)))
    loop.train(_learner(dataset, recipe), without_test, callbacks=[note])
    return curve


def lap_times(dataset, recipe, limit):
    """Seconds to set up a fresh model, and seconds an epoch, scaled up from `limit` seconds of it."""
    split, settings = dataset.split, settings_for(dataset, recipe)
    started = time.perf_counter()
    watch = Stopwatch(Job("", settings), split.train, len(split.log.items))
    if settings.init == "transitions":
        start_from_transitions(watch.learner.network, Mixing(split).counts, settings.seed, None)
    setup = time.perf_counter() - started
    watch.lap(
        limit / 20 if settings.device == "cpu" else limit
    )  # a warm-up, in which a GPU meets its largest batch
    return setup, watch.lap(limit).seconds


def _learner(dataset, recipe):
    log = dataset.split.log
    return make_learner(settings_for(dataset, recipe), len(log.items), len(log.users))
