"""The `auto` split: its figures foretell what a model will score once it is in use."""

from dataclasses import replace

import numpy as np

from .cuts import at_share, show_time
from .hashing import id_hashes
from .log import Log
from .outliers import longest_ordinary, ordinary_events
from .splits import HeldOut, Split, held_out, leave_one_out, split_at
from .visits import last_visit_before, visits_between

TRAINED_SHARE = 0.9
FEWEST_CASES = 50  # for validation, and for the test


def split_for_future(log: Log, targets: str, learnt: np.ndarray | int = 0) -> Split:
    """One cut in time. Half of the users who are active after it are for validation, and half for the test.

    With one period for both, the test is as near to the training events as real use will be.
    """
    if log.times is None:
        return leave_one_out(log, learnt)
    histories = log.histories
    if not log.has_clock:
        return _last_visits(log, learnt, "the times are places in a history")
    ordinary = ordinary_events(histories)
    cut = _cut(log.times[ordinary], TRAINED_SHARE)
    if np.any(learnt):
        new = histories.with_columns(time=log.times).after(np.asarray(learnt)).columns["time"]
        cut = max(cut, at_share(new, 0.5)) if len(new) else cut
    trained = histories.count_where(log.times < cut)
    starts = np.maximum(trained, learnt)
    cases = held_out(log, starts, histories.lengths, targets)
    tested = id_hashes(log.users)[cases.users] % np.uint64(2) == 1
    if min(tested.sum(), (~tested).sum()) < FEWEST_CASES or not (trained >= 2).any():
        return _last_visits(log, learnt, f"a cut in time leaves only {len(cases):,} cases")
    description = (
        f"by time: {trained.sum():,} training events, and {histories.events - trained.sum():,} from "
        f"{show_time(log, cut)}, whose users are shared between validation and the test"
    )
    ends = histories.lengths * (histories.lengths <= longest_ordinary(histories.lengths))  # no bot's visits
    visits = HeldOut(histories, *visits_between(histories, np.maximum(starts, 1), ends))
    every_validation = visits.select(np.isin(visits.users, cases.users[~tested]))
    train = histories.head(trained).known()
    return Split(log, train, cases.select(~tested), cases.select(tested), description, every_validation)


def split_within(split: Split, learnt: np.ndarray) -> Split:
    """The same kind of split, of another's training events alone."""
    log = split.log
    columns = {} if log.times is None else {"clock": log.times}
    events = log.histories.with_columns(**columns).known().head(split.train.lengths)
    log = replace(log, histories=split.train, times=events.columns.get("clock"), stored_train=None)
    return split_for_future(log, "visit", learnt)


def _cut(times: np.ndarray, share: float) -> int:
    """Many events may share a stamp, such as a month's. They fall on the side that is nearer to `share`."""
    cut = at_share(times, share)
    later = times[times > cut]
    nearer = len(later) and (times <= cut).mean() - share < share - (times < cut).mean()
    return int(later.min()) if nearer else cut


def _last_visits(log: Log, learnt: np.ndarray | int, reason: str) -> Split:
    histories = log.histories
    last = last_visit_before(histories, histories.lengths)
    before = last_visit_before(histories, last)
    # As in leave one out, a user needs something to train on, a validation case and a test case.
    cuts = [np.where(before > 0, place, histories.lengths) for place in (before, last)]
    by_event = leave_one_out(log, learnt)
    if (before > 0).sum() < min(FEWEST_CASES, (histories.lengths >= 3).sum() / 2):
        return replace(by_event, description=f"leave one out: {reason}, and few users have three visits")
    return split_at(log, cuts, "visit", f"leave one visit out: {reason}", learnt)
