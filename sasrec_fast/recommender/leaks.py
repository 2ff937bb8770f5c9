"""Whether a stored model may have been trained on the events that a split holds out."""

import warnings
from typing import Any

from ..data import Split
from ..data.cuts import OWN_FILES


def warn_of_leak(report: dict[str, Any], split: Split, whose: str = "the model") -> None:
    """`report` is the model's. It keeps no events, so of another log only the kind of split can tell."""
    trained = report.get("data")
    if not trained or not len(split.validation) + len(split.test):
        return
    before, now = (description.partition(":")[0] for description in (trained["split"], split.description))
    how = (
        "with nothing held out"
        if trained["training_events"] == trained["events"]
        else f'on the split "{before}"'
    )
    if trained["log"] == split.log.fingerprint:
        # A cut in time trains on the last events of users who left early, however few it trains on in all.
        if before != now or trained["training_events"] > split.train.events:
            message = f"{whose} was trained {how}, so it was trained on events that are held out here"
            warnings.warn(f"{message}: figures will be too high", stacklevel=3)
    elif now not in (before, OWN_FILES):
        message = f"{whose} was trained {how}: figures will be too high if its log and this one share events"
        warnings.warn(message, stacklevel=3)
