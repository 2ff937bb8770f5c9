"""The time since a user's previous event, in steps that double. No gap tells when the next event comes."""

from dataclasses import replace

import numpy as np

from ..spec.columns import GAP, GAP_EDGES
from .histories import blocks_of
from .log import Log


def gap_steps(moments: np.ndarray) -> np.ndarray:
    """For one history's times, where NaN is unknown. uint8"""
    gaps = np.diff(moments, prepend=np.nan)
    return ((1 + np.searchsorted(GAP_EDGES, gaps, "right")) * ~np.isnan(gaps)).astype(np.uint8)


def with_gaps(log: Log) -> Log:
    if not log.has_clock:
        return log
    histories, steps = log.histories, np.empty(log.histories.events, np.uint8)
    for first, last in blocks_of(histories.offsets):
        events = slice(histories.offsets[first], histories.offsets[last])
        steps[events] = gap_steps(log.moments(events))
    steps[histories.offsets[:-1][histories.lengths > 0]] = 0
    return replace(log, histories=histories.with_columns(**{GAP: steps}), stored_train=None)
