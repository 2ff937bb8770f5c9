"""Checks on any log that a run with no options foretells the real future, and beats the simple rules there.

    python -m benchmarks.future events.csv [more logs]

It trains on the first 90% of the log by time. For each user it then picks one later visit, recommends from
all that came before it, and scores NDCG@10 against that visit's items. From a log without times, or with
--last-event, it withholds each user's last event instead. The scoring here shares no code with the package's
own evaluation.
"""

import argparse
import itertools
import math
import random
import sys
import time
from dataclasses import dataclass

import numpy as np

from sasrec_fast import InputError, Recommender
from sasrec_fast.data import Log, read_log

LOWEST_RATIO, HIGHEST_RATIO = 0.7, 1.4
RULES = ("recent-popularity", "own-history", "transitions")


@dataclass(frozen=True)
class Case:
    history: list[str]
    visit: set[str]


def past_and_future(log: Log, seed: int = 0) -> tuple[Log, list[Case]]:
    cut, chooser, cases = np.quantile(log.times, 0.9, method="lower"), random.Random(seed), []
    for start, end in itertools.pairwise(log.histories.offsets.tolist()):
        times = log.times[start:end]
        if later := sorted(set(times[(times >= cut) & (times > times[0])].tolist())):
            moment, items = chooser.choice(later), log.histories.items[start:end]
            cases.append(
                Case(log.items.texts(items[times < moment]), set(log.items.texts(items[times == moment])))
            )
    return log.where(log.times < cut), cases


def past_and_last_events(log: Log) -> tuple[Log, list[Case]]:
    several, keep = log.histories.lengths > 1, np.ones(log.histories.events, bool)
    keep[log.histories.offsets[1:][several] - 1] = False
    histories = map(log.items.texts, log.histories.select(several))
    return log.where(keep), [Case(history[:-1], {history[-1]}) for history in histories]


def ndcg(model: Recommender, cases: list[Case]) -> float:
    def gain(places):
        return sum(1 / math.log2(place + 2) for place in places)

    total = 0.0
    for case in cases:
        found = model.recommend(case.history, 10, warn=False).items
        hits = (place for place, item in enumerate(found) if item in case.visit)
        total += gain(hits) / gain(range(min(10, len(case.visit))))
    return total / len(cases)


def check(source: str, last_event: bool = False) -> tuple[dict[str, float], bool]:
    """The figures, and whether they hold."""
    log = read_log(source)
    timed = log.has_clock and not last_event
    past, cases = past_and_future(log) if timed else past_and_last_events(log)
    started = time.perf_counter()
    model = Recommender().fit(past)
    found = {"cases": len(cases), "seconds": time.perf_counter() - started}
    printed, real = model.report["test"]["full"]["ndcg@10"], ndcg(model, cases)
    rules = {rule: ndcg(Recommender(model=rule).fit(past), cases) for rule in RULES}
    foretold = not timed or LOWEST_RATIO * real <= printed <= HIGHEST_RATIO * real
    return found | {"printed": printed, "real": real} | rules, foretold and real >= max(rules.values())


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("logs", nargs="+", metavar="LOG")
    parser.add_argument("--last-event", action="store_true", help="withhold each user's last event")
    arguments, failed = parser.parse_args(), False
    for source in arguments.logs:
        try:
            found, holds = check(source, arguments.last_event)
        except InputError as error:
            parser.exit(1, f"error: {error}\n")
        failed |= not holds
        figures = ", ".join(f"{name} {value:.5g}" for name, value in found.items())
        print(f"{source}: {figures}: {'holds' if holds else 'FAILS'}", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
