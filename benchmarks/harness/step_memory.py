"""`step_memory ITEMS SEQUENCES...`: how far full-softmax steps of rising size raise this process's peak."""

import json
import resource
import sys

import numpy as np

from sasrec_fast.data import Histories
from sasrec_fast.spec.settings import Settings
from sasrec_fast.training.models import make_learner

from .machine import BYTES_PER_RSS_UNIT


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * BYTES_PER_RSS_UNIT


def main(items, *sequences):
    settings, random = Settings(dim=64, loss="softmax"), np.random.default_rng(0)
    learner, steps = make_learner(settings, items, 0), []
    before = peak()
    for count in sequences:
        learner.begin(Histories.from_lists(random.integers(1, items + 1, (count, settings.max_len + 1))))
        learner.plan_epoch(random)
        (loss,) = learner.run_steps(0, [0.0], 0)
        steps.append({"tokens": count * settings.max_len, "bytes": peak() - before, "loss": loss})
        learner.end()
    print(json.dumps(steps))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
