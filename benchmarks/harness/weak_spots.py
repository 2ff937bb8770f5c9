"""`weak_spots FOLDER TINY`: each model's epoch, with glibc's allocator as it comes and then tuned.

The allocator cannot be put back, so this is a process of its own.
"""

import ctypes
import json
import os
import sys
from pathlib import Path

import torch

from . import datasets
from .contenders import Training

# Enough steps for about a tenth of a second, on dense and on sparse data.
STEPS = {
    "sasrec": (8, 80),
    "reference": (1, 2),
    "tuned": (1, 10),
    "caser": (15, 10),
    "gru4rec": (30, 30),
    "gru": (1, 5),
}
MATRIX_PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm")
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def matrix_products(training, count):
    """The seconds that they take, and their operations, padding included."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], with_flops=True) as profile:
        training.run(count)
    events = [event for event in profile.key_averages() if event.key in MATRIX_PRODUCTS]
    return sum(event.self_cpu_time_total for event in events) / 1e6, sum(event.flops for event in events)


def main(scratch, tiny):
    runs = []
    for place, kind in enumerate(datasets.KINDS):
        dataset = datasets.load(kind, os.environ.get("SASREC_FAST_DATA"), scratch, tiny)
        for model, counts in STEPS.items():
            training = Training(model, dataset).checked()
            count = 1 if tiny else counts[place]
            runs.append(
                (
                    training,
                    count,
                    {"data": dataset.name, "model": model, "scale": training.epochs_worth(count)},
                )
            )
    for training, count, found in runs:
        found["stock"] = min(training.run(count) for _ in range(1 if tiny else 3))
    libc = ctypes.CDLL(None)  # freed memory now stays in the process, so no page is faulted in twice
    assert libc.mallopt(M_MMAP_MAX, 0) and libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    for training, count, found in runs:
        found["tuned"] = min(training.run(count) for _ in range(1 if tiny else 4))
        if training.model != "sasrec":
            found["products"], found["flops"] = matrix_products(training, count)
    print(json.dumps([found for *_, found in runs]))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2] == "True")
