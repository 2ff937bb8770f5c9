"""The figures of one run under several seeds."""

import statistics
from collections.abc import Sequence
from typing import Any

from ..spec.settings import PROTOCOLS
from .model import HELD_OUT


def over_seeds(reports: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """By held-out set, protocol and metric: the `mean`, the standard deviation (`spread`) and `values`."""
    summary: dict[str, Any] = {"seeds": [report["settings"]["seed"] for report in reports]}
    for on in HELD_OUT:
        results = [report[on] for report in reports]
        summary[on] = results[0] and {
            protocol: {
                name: _spread([each[protocol][name] for each in results]) for name in results[0][protocol]
            }
            for protocol in PROTOCOLS
        }
    return summary


def _spread(values: list[float]) -> dict[str, Any]:
    return {"mean": statistics.fmean(values), "spread": statistics.stdev(values), "values": values}
