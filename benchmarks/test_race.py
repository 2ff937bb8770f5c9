"""Seconds to each rival's best validation quality, for the networks alone.

--full takes three seeds for the tuned models, keeps their shorter runs, and adds the papers' settings.
"""

from functools import cache

import pytest

from .harness.case import OURS
from .harness.contenders import on
from .race import entrants
from .race.runs import lap_times
from .race.search import stored
from .race.tables import CLAIM, GOAL

ROUNDS, LAP_SECONDS = 3, 2.0
FIELD = [
    *((model, True) for model in entrants.RIVALS),
    *(pytest.param(model, False, marks=pytest.mark.full) for model in (*entrants.RIVALS, "sasrec")),
]


@pytest.fixture(scope="module")
def climber(dataset, full):
    recipe, seeds = entrants.recipe_of(dataset, "sasrec", tuned=True), range(3 if full else 1)
    return cache(lambda device: entrants.Climber(dataset, recipe | {"device": device}, seeds))


@pytest.mark.parametrize(("model", "tuned"), FIELD)
def test_seconds_to_quality(case, dataset, climber, model, tuned, device, full, tiny):
    ours, who = climber(device), entrants.label(model, tuned)
    recipe = entrants.recipe_of(dataset, model, tuned) | {"device": device}
    if tuned:
        lengths = [1] if tiny else stored()[dataset.kind][model]["epochs"]
        best = entrants.tuned_best(dataset, recipe, ours.seeds, lengths if full else lengths[-1:])
    else:
        best = entrants.papers_best(dataset, recipe | ({"epochs": 1} if tiny else {}), ours.seeds[:1])
    reached = ours.reaching(0 if tiny else best.quality)

    # The two take turns, so that a drift in the machine's speed falls on both alike.
    rounds, limit = (1, 0.01) if tiny else (ROUNDS, LAP_SECONDS)
    turns = [[lap_times(dataset, each, limit) for each in (recipe, ours.recipe)] for _ in range(rounds)]
    for name, result, laps in zip((who, OURS), (best, reached), zip(*turns, strict=True), strict=True):
        if result is not None:
            case.record(
                on(GOAL + who, device),
                [setup + result.epochs * epoch for setup, epoch in laps],
                data=dataset,
                who=name,
                speedup_at_least=CLAIM if tuned and name != OURS and device == "cpu" else None,
                details=result._asdict() | {"laps": laps, "out_of_reach": reached is None},
            )
