"""Optional ways to thin out a log. Each leaves its counts in the report."""

from dataclasses import replace

import numpy as np

from ..errors import InputError
from .histories import BLOCK_EVENTS, blocks_of, starts_of_runs
from .log import Dropped, Log
from .options import ReadOptions
from .storage import IN_MEMORY, Storage
from .types import of_types, type_name


def filtered(log: Log, options: ReadOptions, storage: Storage = IN_MEMORY) -> Log:
    """Drops unwanted types, immediate repeats, and then rare users and items."""
    if options.events:
        keep, names = of_types(log, list(options.events), "--events"), [*map(type_name, options.events)]
        notes = [f"no event has the type {name!r}" for name in names if name not in log.report.event_types]
        log = replace(log, report=replace(log.report, notes=(*log.report.notes, *notes)))
        log = _step(log, keep, f"not of the type {' or '.join(names)}", "of those types", storage)
    if options.drop_repeats:
        log = _step(
            log, _not_repeats(log, storage), "the same item as the event before", "without repeats", storage
        )
    users, items = options.min_user_events or 1, options.min_item_events or 1
    if max(users, items) > 1:
        keep = _frequent(log, users, items, options.min_count_mode == "fixed-point", storage)
        rules = [
            f"{what} with under {least} events"
            for what, least in (("users", users), ("items", items))
            if least > 1
        ]
        log = _step(log, keep, " or ".join(rules), f"minimum counts, {options.min_count_mode}", storage)
    return log


def _step(log: Log, keep: np.ndarray, reason: str, name: str, storage: Storage) -> Log:
    dropped = len(keep) - int(np.count_nonzero(keep))
    if dropped == len(keep):
        before = log.counts("")
        raise InputError(
            f"{log.report.source}: nothing is left after dropping {reason}. "
            f"It had {before.events:,} events, {before.users:,} users and {before.items:,} items"
        )
    after = log.where(keep, storage) if dropped else log
    report = replace(
        log.report,
        dropped=log.report.dropped + ((Dropped(reason, dropped),) if dropped else ()),
        steps=(*(log.report.steps or [log.counts("as read")]), after.counts(name)),
    )
    return replace(after, report=report)


def _not_repeats(log: Log, storage: Storage) -> np.ndarray:
    histories = log.histories
    keep = storage.array(histories.events, bool)
    for first, last in blocks_of(histories.offsets):
        events = slice(histories.offsets[first], histories.offsets[last])
        keep[events] = starts_of_runs(histories.items[events])
    keep[histories.offsets[:-1][histories.lengths > 0]] = True
    return keep


def _frequent(
    log: Log, user_least: int, item_least: int, to_fixed_point: bool, storage: Storage
) -> np.ndarray:
    """One pass judges users and items together, by their counts before anything is dropped."""
    histories = log.histories
    keep = storage.array(histories.events, bool)
    user_counts, item_counts = histories.lengths, histories.item_counts(len(log.items))
    while True:  # every round but the last drops an event
        good_users, good_items = user_counts >= user_least, item_counts >= item_least
        before, item_counts = user_counts.sum(), np.zeros_like(item_counts)
        for first, last in blocks_of(histories.offsets, max(BLOCK_EVENTS, len(item_counts))):
            block = histories.select(slice(first, last))
            kept = np.repeat(good_users[first:last], block.lengths) & good_items[block.items]
            keep[histories.offsets[first] : histories.offsets[last]] = kept
            user_counts[first:last] = block.count_where(kept)
            item_counts += np.bincount(block.items[kept], minlength=len(item_counts))
        if not to_fixed_point or user_counts.sum() == before:
            return keep
