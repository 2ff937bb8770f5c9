"""Finds cases to score a stored model on, and weights that have not been trained on their targets."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..data import HeldOut, Log, Split
from ..data.own_split import OWN_FILES
from ..data.read import split_log
from ..data.splits import held_out, training_lengths
from ..data.types import aimed_at
from ..errors import InputError
from ..model.learner import Learner
from ..training.checkpoint import fingerprint
from .model import Model
from .source import Source, check_numbering, in_rows_of, logger, with_inputs_of, without_learnt


def unlearnt_cases(model: Model, source: Source, on: str, sample: int | None) -> tuple[Learner, Log, HeldOut]:
    settings, measured = model.learner.settings, model.measured
    log, cases_beyond = _read(model, source, on)
    if measured and _is_own_split(model, source, log) and len(cases := measured.held_out(log, on)):
        logger.info(f"split: {model.report['data']['split']}")
        return (
            model.measured_learner(added=False),
            log,
            cases.sample(sample or getattr(settings, f"{on}_users") or len(cases)),
        )
    if len(cases := cases_beyond(learnt_events(model, log))):
        logger.info(f"scoring {len(cases):,} cases whose targets are new to the model")
        return model.learner, log, cases.sample(sample or len(cases))
    if (learnt := learnt_when_measured(model, log)) is not None and len(cases := cases_beyond(learnt)):
        logger.info(
            f"scoring the weights from before the refit, on {len(cases):,} cases that are new to them"
        )
        return model.measured_learner(), log, cases.sample(sample or len(cases))
    raise InputError(
        f"no events are held out to score: {log.report.source} has none that is new to the model and follows "
        "another of the same user. Give a log with newer events, and with the old ones too"
    )


def _is_own_split(model: Model, source: Source, log: Log) -> bool:
    if isinstance(source.data, Split):
        return model.report["data"]["fingerprint"] == fingerprint(source.data)
    asked, own = (
        each.as_split_for(model).split_options(model.learner.settings.visits)
        for each in (source, replace(source, splitting={}))
    )
    if not is_training_log(model, log):
        return False
    if asked.method == "files":  # whose names are not remembered
        return model.report["data"]["split"] == OWN_FILES and (asked.targets, asked.target_event) == (
            own.targets,
            own.target_event,
        )
    return asked == own


def is_training_log(model: Model, log: Log) -> bool:
    if model.added and log.items == model.items:
        log = replace(log, items=model.trained_items)
    return model.report.get("data", {}).get("log") == log.fingerprint


def learnt_events(model: Model, log: Log) -> np.ndarray:
    """How many of each user's events the model has been trained on."""
    recorded = (
        model.footprint.covered(log) if model.footprint is not None else np.zeros(len(log.users), np.int64)
    )
    trained = _unrecorded(model)
    return np.maximum(recorded, _learnt_in_format_1(trained, log)) if trained else recorded


def unrecorded_events(old: Model, log: Log) -> dict[str, Any] | None:
    """What a run on `log` cannot record either: a log of format 1 that has more events than this one."""
    trained = _unrecorded(old)
    return trained if trained and trained["events"] > log.histories.events else None


def _unrecorded(model: Model) -> dict[str, Any] | None:
    trained = model.report.get("data")  # which an imported model lacks
    return trained if not trained or model.footprint is None else trained.get("unrecorded")


def _learnt_in_format_1(trained: dict[str, Any], log: Log) -> np.ndarray:
    """That has no footprint, but names its log and its split."""
    lengths = log.histories.lengths
    first_items = log.items.take(np.arange(1, min(len(log.items), trained["items"]) + 1))
    if trained["log"] == replace(log, items=first_items).fingerprint:
        if trained["split"] == "leave one out":
            return training_lengths(log.histories)
        if trained["split"].startswith("by time") and log.times is not None:
            return log.histories.count_where(log.times <= np.sort(log.times)[trained["training_events"] - 1])
        if trained["training_events"] == trained["events"]:
            return lengths
    warnings.warn(
        "this model is from a release that kept no record of its events, so figures are too high if it was "
        "trained on their targets. A model that is trained now has such a record",
        stacklevel=4,
    )
    return np.zeros_like(lengths)


def learnt_when_measured(model: Model, log: Log) -> np.ndarray | None:
    if model.measured is None or not model.measured.weights:
        return None
    if model.measured.footprint is not None:
        return model.measured.footprint.covered(log)
    if not is_training_log(model, log):
        return None
    learnt = log.histories.lengths
    for on in ("test", "validation"):
        cases = model.measured.held_out(log, on)
        np.minimum.at(learnt, cases.users, cases.places)
    return learnt


def _read(model: Model, source: Source, on: str) -> tuple[Log, Callable[[np.ndarray], HeldOut]]:
    """The log, and what gives its cases beyond so many events of each user."""
    if isinstance(given := source.data, Split):
        check_numbering(given, model.items, model.trained_items)
        given = given.with_log(with_inputs_of(model, given.log)) if model.learner.settings.times else given
        return in_rows_of(given.log, model.items), lambda learnt: getattr(without_learnt(given, learnt), on)
    source = source.as_read_for(model, minimum_counts=True).as_split_for(model)
    options = source.split_options(model.learner.settings.visits)
    log, cuts = source.parts(options)
    log = with_inputs_of(model, in_rows_of(log, model.items))
    log = log if options.target_event is None else aimed_at(log, options.target_event)

    def cases_beyond(learnt: np.ndarray) -> HeldOut:
        if options.method == "auto" and on == "test" and log.has_clock:  # all that is new, with no cut
            return held_out(log, learnt, log.histories.lengths, options.targets or "visit")
        return getattr(split_log(log, cuts, options, source.date_order, learnt), on)

    return log, cases_beyond
