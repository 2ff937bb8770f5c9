"""The figures that describe a log."""

from dataclasses import asdict
from typing import Any

import numpy as np

from .cuts import show_time
from .log import Log
from .stocktaking import fees, unsold
from .types import type_counts


def summarize(log: Log, titles: dict[str, str] | None = None) -> dict[str, Any]:
    """What `inspect --json` prints."""
    report, lengths = log.report, log.histories.lengths
    ends = () if log.times is None else (log.times.min(), log.times.max())
    return {
        "events": log.histories.events,
        "users": len(log.users),
        "items": len(log.items),
        "events_per_user": _spread(lengths),
        "events_per_item": _spread(log.histories.item_counts(len(log.items))[1:]),
        "users_too_short_to_train": int((lengths < 2).sum()),
        "users_too_short_to_evaluate": int((lengths < 3).sum()),
        "repeat_share": log.histories.repeat_share(),
        "event_types": type_counts(log),
        "tied_share": report.tied_share,
        "time_span": [show_time(log, int(end)) for end in ends] or None,
        "fees": fees(log, titles or {}),
        "unsold_items": len(unsold(log)),
        "source": report.source,
        "format": report.format,
        "columns": report.columns,
        "dropped": [asdict(drop) for drop in report.dropped],
        "steps": [asdict(step) for step in report.steps],
        "notes": list(report.notes),
        "generated": report.generated,
        "fingerprint": log.fingerprint,
    }


def _spread(counts: np.ndarray) -> dict[str, float]:
    ranks = np.quantile(counts, [0, 0.5, 0.9, 0.99, 1], method="inverted_cdf").tolist()
    return dict(zip(("min", "median", "p90", "p99", "max"), ranks, strict=True)) | {
        "mean": float(counts.mean())
    }
