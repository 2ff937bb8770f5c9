"""Every model, set up on a dataset, checked, and timed in the same way."""

import math

import numpy as np
import pytest
import torch

from sasrec_fast.data.windows import epoch_windows
from sasrec_fast.studies.options import LABELS as MODEL_LABELS
from sasrec_fast.studies.runs import Job
from sasrec_fast.studies.timing import Stopwatch
from sasrec_fast.training.presets import resolve
from sasrec_fast.training.randomness import own_randomness, seed_generators

from .case import OURS
from .graphed import GraphedLearner

LABELS = MODEL_LABELS | {"sasrec": OURS, "graphed": "SASRec, compiled PyTorch in a CUDA graph"}
SASRECS = ("sasrec", "reference", "tuned", "graphed")


class GraphedJob(Job):
    def learner(self, items, users):
        with own_randomness():
            seed_generators(self.settings.seed)
            compiler = "aot_eager" if self.settings.device == "cpu" else "inductor"
            return GraphedLearner(self.settings, items, users, compiler)


def on(what, device):
    return what if device == "cpu" else f"{what}, on the GPU"


def job_for(model, dataset, **changes):
    """With the paper's settings for the dataset. The GRU takes SASRec's length and dropout."""
    if model == "gru":
        changes = {"max_len": dataset.config.max_len, "dropout": dataset.config.dropout} | changes
    base = "reference" if model in ("tuned", "graphed") else model
    settings = resolve(dataset.split, dataset.preset, model=base, **changes)
    return (GraphedJob if model == "graphed" else Job)(LABELS[model], settings, tuned=model == "tuned")


def learner_for(model, dataset, **changes):
    return job_for(model, dataset, **changes).learner(len(dataset.split.log.items), len(dataset.split.train))


def twin_of(ours, model, dataset, **changes):
    """A stock PyTorch SASRec with our weights, that ranks without our kernels too."""
    twin = learner_for(model, dataset, **changes, backend="torch")
    twin.network.load_state_dict(ours.network.state_dict())
    ours.network.eval()
    twin.network.eval()
    return twin


class Training(Stopwatch):
    """The studies' timer, with the checks and the count of work that a benchmark needs."""

    def __init__(self, model, dataset, **changes):
        super().__init__(
            job_for(model, dataset, **changes), dataset.split.train, len(dataset.split.log.items)
        )
        self.model, self.dataset, self.changes = model, dataset, changes
        self.planning_seconds = self.plan()

    def epoch(self):
        return self.plan() + self.run(self.steps)

    def checked(self):
        """Refuses a model that computes the wrong thing, and warms it up."""
        if self.model == "sasrec":
            self._check_ours()
        elif self.model in SASRECS:
            self._check_stock()
            if self.model == "graphed":  # whose step is not the code that was just checked
                self._check_learning()
        else:
            self._check_learning()
        self.learner.network.train()
        self.run()
        return self

    def time_epoch(self, case, what, share=1.0, rounds=3, **facts):
        """Ordering the examples, making the batches and drawing the negatives are all included."""
        facts |= {"data": self.dataset, "who": LABELS[self.model], "rounds": rounds}
        if self.model in SASRECS and self.learner.device.type == "cpu":
            facts["flops"] = self.flops()
        count = min(3, self.steps) if case.tiny and share < 1 else math.ceil(share * self.steps)
        if count == self.steps:
            return case.time(what, self.epoch, **facts)
        scale = self.epochs_worth(count)
        return case.time(what, lambda: self.run(count), scale=scale, plus=self.planning_seconds, **facts)

    def epochs_worth(self, count):
        """How many times the first `count` steps go into an epoch: by their work, where that varies."""
        return self.flops() / self.flops(count) if self.model in ("sasrec", "tuned") else self.steps / count

    def flops(self, steps=None):
        """Useful work in the first `steps`, forward and back: no padding, the causal half, nothing twice."""
        settings, config = self.learner.settings, self.learner.network.config
        windows = epoch_windows(
            self.dataset.split.train, config.max_len, settings.windows, np.random.default_rng(0)
        )
        lengths = (windows.ends - windows.starts - 1)[: (steps or self.steps) * settings.batch_size]
        keys = np.minimum(lengths, config.span)
        tokens, pairs = int(lengths.sum()), int((keys * lengths - keys * (keys - 1) // 2).sum())
        linear = (3 + config.output_projection) * config.dim + 2 * config.hidden_dim
        scored = config.items if settings.loss == "softmax" else 1 + settings.negatives
        return 6 * config.dim * (config.blocks * (linear * tokens + 2 * pairs) + scored * tokens)

    def _check_ours(self):
        """Two steps against the plain PyTorch definition, which draws the same dropout and negatives."""
        settings = self.learner.settings
        most = min(800 // settings.max_len, len(self.dataset.split.train) // 2)
        small = self.changes | {"batch_size": min(settings.batch_size, max(1, most))}
        ours = Training("sasrec", self.dataset, **small)
        plain = Training("sasrec", self.dataset, **small | {"backend": "torch", "precision": "fp32"})
        ours.run(2)
        plain.run(2)
        assert ours.losses == pytest.approx(plain.losses, rel=1e-3 if settings.precision == "fp32" else 3e-2)

    def _check_stock(self):
        ours = learner_for("sasrec", self.dataset, **self.changes | {"precision": "fp32"})
        ours.network.load_state_dict(self.learner.network.state_dict())
        histories = self.dataset.split.train.select(slice(4))
        ours.network.eval()
        self.learner.network.eval()
        found, expected = self.learner.user_vectors(histories), ours.user_vectors(histories)
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)

    def _check_learning(self):
        self.run()
        first = self.losses[0]
        for _ in range(7):
            self.run()
        assert self.losses[0] < first
