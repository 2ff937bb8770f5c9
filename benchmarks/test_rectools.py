"""RecTools' SASRec beside ours, with the paper's settings and through each library's own interface."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from sasrec_fast import Recommender

from .harness.contenders import Training

EPOCH, ONE, ALL = "an epoch", "top 10 for one user", "top 10 for all users"


def test_beside_rectools(case, dense, request, threads, full, tmp_path):
    if not (python := request.config.getoption("rectools")):
        pytest.skip("python -m benchmarks.publish installs RecTools and times it")
    log, train = dense.split.log, dense.split.train
    user = int(np.argsort(train.lengths)[len(train) // 2])  # of median length

    Training("sasrec", dense).checked().time_epoch(case, EPOCH)
    model = Recommender(dense.preset, epochs=1, eval_every=0).fit(dense.split)
    history = list(log.items.texts(train[user]))
    found = model.recommend(history).items
    assert len(set(found) - set(history)) == 10
    case.time(ONE, lambda: model.recommend(history), rounds=200, warmup=20, data=dense)
    assert model.recommend_all(log).to_arrow().num_rows == 10 * len(train)
    case.time(ALL, lambda: model.recommend_all(log).to_arrow(), data=dense)

    np.savez(tmp_path / "events.npz", users=train.owners(), items=train.items, one_user=user)
    settings = json.dumps(model.settings.to_dict() | {"epochs": 3 if full else 1})
    script = Path(__file__).parent / "harness/rectools_side.py"
    # -P, or the modules beside the script would hide those of the same name in its environment.
    command = [python, "-P", script, tmp_path / "events.npz", settings]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": str(threads)}
    )
    assert done.returncode == 0, done.stderr[-4000:]
    theirs = json.loads(done.stdout.splitlines()[-1])
    assert theirs["threads"] == threads
    for what, key, target in ((EPOCH, "epoch", None), (ONE, "one", None), (ALL, "all", 20)):
        case.record(what, theirs[key], data=dense, who=theirs["name"], speedup_at_least=target)
