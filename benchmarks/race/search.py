"""Tunes each model for the race: python -m benchmarks.race.search [dense|sparse] [MODEL]

Every model has the same number of trials. A trial changes the best recipe so far, trains it on one core for
a fixed time, and is kept if it scores higher on validation. So a change must pay for any time that it costs.
Then a rival's epochs are doubled for as long as that gains 2%.
"""

import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from filelock import FileLock

from sasrec_fast.training.outcome import DivergedError

from ..harness import datasets
from .runs import final_quality

STORED = Path(__file__).parents[1] / "results/search.json"
_LEAST_GAIN = 1.02

# The rivals start from what SASRec's own tuning taught: its loss, its schedule, and large batches.
_LESSONS = {"loss": "sampled-softmax", "negatives": 256, "dim": 64, "schedule": "linear", "warmup": 0.05}
_COSINE = {"scores": "cosine", "temperature": 0.1}
_CASER = _LESSONS | {"targets": 1, "padded_starts": True, "lr": 0.004, "weight_decay": 0.0}
_CASERS_LOSS = {"loss": "bce", "negatives": 3, "targets": 3, "scores": "dot", "temperature": 1.0}
_GRU = _LESSONS | {"batch_size": 256, "lr": 0.15}
_GRUS_LOSS = {"loss": "bpr", "negatives": 1024, "lr": 0.05, "scores": "dot", "temperature": 1.0}

# The seconds of a trial, then the first recipe, then the changes.
TRIALS = {
    "dense": {
        "sasrec": (
            8,
            {"preset": "auto"},
            {"blocks": 1},
            {"batch_size": 16},
            {"dim": 48, "ffn_dim": 96},
            {"heads": 2},
            {"ffn_dim": 192},
            {"max_len": 25, "batch_size": 32},
            {"negatives": 256},
            {"weight_decay": 0.25},
            {"muon": 7.0},
        ),
        "caser": (
            40,
            _CASER | {"batch_size": 384, "dropout": 0.1, "unseen_negatives": False},
            _COSINE,
            {"lr": 0.008},
            {"max_len": 3},
            {"dim": 40},
            {"unseen_negatives": True},
            {"dropout": 0.0},
            {"targets": 2},
            {"weight_decay": 1e-6},
            _CASERS_LOSS,
        ),
        "gru4rec": (
            40,
            _GRU | {"unseen_negatives": True},
            _COSINE,
            {"lr": 0.3},
            {"lr": 0.075},
            {"dim": 100},
            {"unseen_negatives": False},
            {"dropout": 0.1},
            {"negatives": 32},
            {"batch_size": 128},
            _GRUS_LOSS,
        ),
    },
    "sparse": {
        "sasrec": (
            6,
            {"preset": "auto"},
            {"batch_size": 128},
            {"dropout": 0.3},
            {"max_len": 15},
            {"dim": 96},
            {"temperature": 0.1},
            {"negatives": 1024},
            {"dim": 64},
            {"lr": 0.002},
            {"weight_decay": 0.1},
        ),
        "caser": (
            30,
            _CASER | {"batch_size": 768, "dropout": 0.4, "unseen_negatives": False},
            _COSINE,
            {"lr": 0.01},
            {"weight_decay": 1e-5},
            {"dim": 32},
            {"max_len": 3},
            {"targets": 3},
            {"dropout": 0.6},
            {"unseen_negatives": True},
            _CASERS_LOSS,
        ),
        "gru4rec": (
            20,
            _GRU | {"dropout": 0.4, "lr": 0.1},
            _COSINE,
            {"lr": 0.05},
            {"lr": 0.2},
            {"dim": 128},
            {"unseen_negatives": True},
            {"dropout": 0.2},
            {"negatives": 1024},
            {"batch_size": 128},
            _GRUS_LOSS,
        ),
    },
}


def search(dataset, model, seconds, *changes):
    best, trials = {"model": model}, []
    for change in changes:
        recipe = best | change
        try:
            quality = final_quality(dataset, recipe | {"time_limit": seconds, "epochs": 999})
        except DivergedError:
            quality = 0.0
        if all(quality > trial["ndcg@10"] for trial in trials):
            best = recipe
        trials.append({"change": change, "ndcg@10": round(quality, 5), "kept": best is recipe})
        print(dataset.name, model, trials[-1], flush=True)
    found = {"seconds a trial": seconds, "trials": trials, "best": best}
    return found if model == "sasrec" else found | worthwhile_lengths(dataset, best)


def worthwhile_lengths(dataset, recipe):
    tried, epochs = {}, 1
    while len(tried) < 2 or tried[epochs // 2] > _LEAST_GAIN * tried[epochs // 4]:
        tried[epochs] = round(final_quality(dataset, recipe | {"epochs": epochs, "seed": 0}), 5)
        print(dataset.name, recipe["model"], epochs, "epochs:", tried[epochs], flush=True)
        epochs *= 2
    return {"ndcg@10 by epochs": tried, "epochs": list(tried)[:-1]}


def stored():
    return json.loads(STORED.read_text()) if STORED.exists() else {}


def main(*chosen):
    torch.set_num_threads(1)
    for kind, models in TRIALS.items():
        for model in [model for model in models if {kind, model}.issuperset(chosen)]:
            with TemporaryDirectory() as scratch:
                dataset = datasets.load(kind, os.environ.get("SASREC_FAST_DATA"), Path(scratch), tiny=False)
            if not dataset.real:
                sys.exit("The search needs the real logs: set SASREC_FAST_DATA.")
            found = search(dataset, model, *models[model])
            with FileLock(STORED.with_suffix(".lock")):
                searches = stored()
                searches.setdefault(kind, {})[model] = found
                STORED.write_text(json.dumps(searches, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
