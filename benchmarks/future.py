"""Checks on any log with times that the figure which `train` prints foretells the real future.

    python -m benchmarks.future events.csv [more logs]

It trains with no options on the first 90% of the log by time. For each user it then picks one later visit,
recommends from all that came before it, and scores NDCG@10 against that visit's items. The scoring here
shares no code with the package's own evaluation.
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


@dataclass(frozen=True)
class Case:
    history: list[str]
    visit: set[str]


def past_and_future(log: Log, seed: int = 0) -> tuple[Log, list[Case]]:
    if log.times is None:
        raise InputError(f"{log.report.source} has no times")
    cut, chooser, cases = np.quantile(log.times, 0.9, method="lower"), random.Random(seed), []
    for start, end in itertools.pairwise(log.histories.offsets.tolist()):
        times = log.times[start:end]
        if later := sorted(set(times[(times >= cut) & (times > times[0])].tolist())):
            moment, items = chooser.choice(later), log.histories.items[start:end]
            cases.append(
                Case(log.items.texts(items[times < moment]), set(log.items.texts(items[times == moment])))
            )
    return log.where(log.times < cut), cases


def ndcg(model: Recommender, cases: list[Case]) -> float:
    def gain(places):
        return sum(1 / math.log2(place + 2) for place in places)

    total = 0.0
    for case in cases:
        found = model.recommend(case.history, 10, warn=False).items
        hits = (place for place, item in enumerate(found) if item in case.visit)
        total += gain(hits) / gain(range(min(10, len(case.visit))))
    return total / len(cases)


def check(source: str) -> dict[str, float]:
    past, cases = past_and_future(read_log(source))
    started = time.perf_counter()
    model = Recommender().fit(past)
    seconds = time.perf_counter() - started
    printed, real = model.report["test"]["full"]["ndcg@10"], ndcg(model, cases)
    return {
        "cases": len(cases),
        "seconds": seconds,
        "printed": printed,
        "real": real,
        "ratio": printed / real,
    }


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("logs", nargs="+", metavar="LOG")
    failed = False
    for source in parser.parse_args().logs:
        try:
            found = check(source)
        except InputError as error:
            parser.exit(1, f"error: {error}\n")
        holds = LOWEST_RATIO <= found["ratio"] <= HIGHEST_RATIO
        failed |= not holds
        figures = ", ".join(f"{name} {value:.4g}" for name, value in found.items())
        print(f"{source}: {figures}: {'holds' if holds else 'FAILS'}", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
