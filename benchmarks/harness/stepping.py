"""Times training steps on request, in whichever checkout is on the path. It uses only names that all have."""

import json
import sys
import time

import numpy as np

from sasrec_fast.data import read_split
from sasrec_fast.training.models import make_learner
from sasrec_fast.training.presets import resolve


def main(path, preset, changes, share):
    """For each line that comes in, prints an epoch's seconds, from its first `share`, and the last loss."""
    split = read_split(path)
    settings = resolve(split, preset, **changes)
    learner = make_learner(settings, len(split.log.items), len(split.train))
    learner.begin(split.train)
    learner.network.train()
    for lap, _ in enumerate(sys.stdin):
        start = time.perf_counter()
        steps = learner.plan_epoch(np.random.default_rng(0))
        planned, count = time.perf_counter(), max(1, round(share * steps))
        losses = learner.run_steps(0, [settings.lr] * count, lap * count)
        print(planned - start + (time.perf_counter() - planned) * steps / count, losses[-1], flush=True)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
