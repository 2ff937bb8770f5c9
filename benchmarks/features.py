"""Measures what item features, cold items and a target event give on any log.

    python -m benchmarks.features text LOG ITEMS     with and without the items file, the last event withheld
    python -m benchmarks.features cold LOG ITEMS     a tenth of the items leave the log, and are added again
    python -m benchmarks.features epoch LOG ITEMS    an epoch's time with and without the items file
    python -m benchmarks.features target LOG TYPE    on the log's real future, with and without --target-event

Each prints its figures, and fails if they miss the project's targets, which are for Amazon Beauty and Tmall.
"""

import argparse
import itertools
import math
import statistics
import sys
import time
from collections.abc import Sequence

import numpy as np

from sasrec_fast import InputError, Recommender
from sasrec_fast.data import ItemInfo, Log, read_items, read_log
from sasrec_fast.data.types import type_code
from sasrec_fast.training.events import Epoch

from .future import Case, past_and_last_events

Result = tuple[dict[str, float], bool]


def lists(model: Recommender, cases: Sequence[Case], **options: object) -> list[list[str]]:
    requests = [{"history": case.history, **options} for case in cases]
    return [found.items for found in model.recommend_batch(requests, warn=False)]


def ndcg(found: Sequence[list[str]], cases: Sequence[Case]) -> float:
    def gain(places):
        return sum(1 / math.log2(place + 2) for place in places)

    return statistics.fmean(
        gain(at for at, item in enumerate(items) if item in case.visit)
        / gain(range(min(10, len(case.visit))))
        for items, case in zip(found, cases, strict=True)
    )


def text(log: Log, file: str) -> Result:
    items = read_items(file)
    past, cases = past_and_last_events(log)
    found = {}
    for name, given in (("ids", None), ("text", items)):
        model = Recommender().fit(past, items=given)
        found[name] = ndcg(lists(model, cases), cases)
        # Signals change no weight, so this is the network that --signals none trains.
        network = Recommender.from_network(model.network, model.items)
        found[f"{name}, network alone"] = ndcg(lists(network, cases), cases)
    return found, found["text"] >= 0.073 and found["text, network alone"] >= 1.07 * found[
        "ids, network alone"
    ]


def cold(log: Log, file: str) -> Result:
    items = read_items(file)
    past, cases = past_and_last_events(log)
    new = set(np.random.default_rng(0).permutation(log.items.tolist())[: len(log.items) // 10].tolist())
    kept = past.where(~np.isin(past.histories.items, past.items.rows(new)))
    model = Recommender().fit(kept, items=ItemInfo(*map(kept.items.keyed, (items.titles, items.categories))))
    warm_cases, cold_cases = (
        [case for case in cases if case.visit.isdisjoint(new) == is_warm] for is_warm in (1, 0)
    )
    before, started = ndcg(lists(model, warm_cases), warm_cases), time.perf_counter()
    model.add_items(items)
    found = {"seconds to add": time.perf_counter() - started, "warm before": before}
    after = lists(model, warm_cases)
    found["warm after"] = ndcg(after, warm_cases)
    found["new items' share of places"] = statistics.fmean(item in new for items in after for item in items)
    among = zip(lists(model, cold_cases, allow=new), cold_cases, strict=True)
    found["HR@10 among new items"] = statistics.fmean(
        not case.visit.isdisjoint(items) for items, case in among
    )
    return found, found["HR@10 among new items"] >= 0.15 and found["warm after"] >= 0.98 * before


def epoch(log: Log, file: str) -> Result:
    items = read_items(file)
    seconds: dict[str, list[float]] = {"ids": [], "text": []}
    for name, given in 2 * [("ids", None), ("text", items)]:
        events: list[object] = []
        model = Recommender(epochs=5, eval_every=0, refit=False, signals="none")
        model.fit(log, items=given, callbacks=[events.append])
        # The first epoch's time includes the first weights.
        seconds[name] += [event.seconds for event in events if isinstance(event, Epoch)][1:]
    found = {name: statistics.median(each) for name, each in seconds.items()}
    return found | {"ratio": found["text"] / found["ids"]}, found["text"] <= 1.25 * found["ids"]


def target(log: Log, name: str) -> Result:
    """Both train on the first 90% by time. Every later visit that has such an event is a case."""
    cut, types = np.quantile(log.times, 0.9, method="lower"), log.histories.columns["event"]
    names, requests, cases = {type_code(each): each for each in log.report.event_types}, [], []
    for own in itertools.starmap(slice, itertools.pairwise(log.histories.offsets.tolist())):
        times, items, wanted = log.times[own], log.histories.items[own], types[own] == type_code(name)
        for moment in np.unique(times[wanted & (times >= cut) & (times > times[0])]):
            before = times < moment
            cases.append(
                Case(log.items.texts(items[before]), set(log.items.texts(items[wanted & (times == moment)])))
            )
            requests.append({"history": cases[-1].history, "events": [*map(names.get, types[own][before])]})
    found = {"cases": len(cases)}
    for label, aim in (("ignoring types", None), ("aimed", name)):
        model = Recommender().fit(log.where(log.times < cut), target_event=aim)
        found[label] = ndcg([each.items for each in model.recommend_batch(requests, warn=False)], cases)
    return found, found["aimed"] >= 1.1 * found["ignoring types"]


def main() -> int:
    checks = {check.__name__: check for check in (text, cold, epoch, target)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("check", choices=checks)
    parser.add_argument("log")
    parser.add_argument("what", metavar="ITEMS|TYPE")
    arguments = parser.parse_args()
    try:
        found, holds = checks[arguments.check](read_log(arguments.log), arguments.what)
    except InputError as error:
        parser.exit(1, f"error: {error}\n")
    print(*(f"{name}: {value:.4g}" for name, value in found.items()), "holds" if holds else "FAILS", sep="\n")
    return not holds


if __name__ == "__main__":
    sys.exit(main())
