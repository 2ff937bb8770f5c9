"""The cpu back end beside other processes: after a fork, and once its tensors move to shared memory."""

import subprocess
import sys

import torch

from sasrec_fast import Objective, SASRec, SASRecConfig
from sasrec_fast.ops.step import Plan, StepSettings
from sasrec_fast.spec.config import AdamSettings
from sasrec_fast.spec.packed import Ragged

CONFIG = SASRecConfig(9, dim=8, heads=2, max_len=5)


def twins():
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(SASRec(CONFIG, backend="cpu").eval())
    return models


def test_a_searcher_follows_weights_into_shared_memory():
    still, moved = twins()
    searchers = [m.backend.searcher(m.weights(), CONFIG, m.item_vectors()) for m in (still, moved)]
    for model in (still, moved.share_memory()):
        model.items.weight.data.mul_(2)
    assert searchers[1]([1, 2], 3, []) == searchers[0]([1, 2], 3, [])


def test_training_follows_weights_into_shared_memory():
    still, moved = twins()
    users = Ragged.from_lists([[1, 2, 3, 4], [5, 6]])
    settings = StepSettings(objective=Objective(), adam=AdamSettings())
    for model in (still, moved):
        stepper = model.backend.stepper(model.weights(), CONFIG, settings, users.values)
        stepper.run(Plan(users, users, 2, 0, [0.1]))
        if model is moved:
            model.share_memory()
        stepper.run(Plan(users, users, 2, 1, [0.1]))
    assert all(map(torch.equal, still.parameters(), moved.parameters()))


def test_backward_follows_weights_into_shared_memory():
    still, moved = twins()
    values = [model([[1, 2, 3]])[..., 0].sum() for model in (still, moved)]
    moved.share_memory()
    spoilers = [torch.full_like(parameter, torch.nan) for parameter in list(moved.parameters()) * 8]
    torch.autograd.backward(values)
    del spoilers
    assert torch.equal(still.items.weight.grad, moved.items.weight.grad)


FORK_BEFORE_FIRST_USE = """
import os, signal, torch
from sasrec_fast import Packed, SASRec, SASRecConfig

config = SASRecConfig(9, dim=8, max_len=40)
model, packed = SASRec(config, backend="cpu"), Packed.from_histories([[1] * 40] * 4, config)
torch.set_num_threads(2)
torch.ones(1 << 20).add_(1)  # starts OpenMP's threads
if not os.fork():
    signal.alarm(120)
    model.user_vectors(packed)
    os._exit(0)
raise SystemExit(os.wait()[1] != 0)
"""


def test_a_child_that_is_the_first_to_use_the_kernels_does_not_hang():
    assert subprocess.run([sys.executable, "-c", FORK_BEFORE_FIRST_USE]).returncode == 0
