"""Every model, set up on a dataset, checked, and timed in the same way."""

import math
import time

import numpy as np
import pytest
import torch

from sasrec_fast.baselines import TunedLearner
from sasrec_fast.data.windows import epoch_windows
from sasrec_fast.training.models import make_learner
from sasrec_fast.training.presets import resolve

from .case import OURS

LABELS = {
    "sasrec": OURS,
    "reference": "reference SASRec",
    "tuned": "tuned PyTorch SASRec",
    "caser": "Caser",
    "gru4rec": "GRU4Rec+",
    "gru": "whole-sequence GRU",
    "popularity": "popularity",
}
SASRECS = ("sasrec", "reference", "tuned")


def on(what, device):
    return what if device == "cpu" else f"{what}, on the GPU"


def learner_for(model, dataset, **changes):
    """With the paper's settings for the dataset. The GRU takes SASRec's length and dropout."""
    if model == "gru":
        changes = {"max_len": dataset.config.max_len, "dropout": dataset.config.dropout} | changes
    settings = resolve(dataset.split, dataset.preset, model=model.replace("tuned", "reference"), **changes)
    sizes = len(dataset.split.log.items), len(dataset.split.train)
    return (TunedLearner if model == "tuned" else make_learner)(settings, *sizes)


def twin_of(ours, model, dataset, **changes):
    """A stock PyTorch SASRec with our weights, that ranks without our kernels too."""
    twin = learner_for(model, dataset, **changes, backend="torch")
    twin.network.load_state_dict(ours.network.state_dict())
    ours.network.eval()
    twin.network.eval()
    return twin


class Training:
    """A learner ready to step. Every epoch has the same order, so every SASRec gets the same batches."""

    def __init__(self, model, dataset, **changes):
        self.model, self.dataset, self.changes = model, dataset, changes
        self.learner, self.step = learner_for(model, dataset, **changes), 0
        self.learner.begin(dataset.split.train)
        start = time.perf_counter()
        self.steps = self.learner.plan_epoch(np.random.default_rng(0))
        self.planning_seconds = time.perf_counter() - start

    def run(self, count=1, start=0):
        self.learner.network.train()
        losses = self.learner.run_steps(start, [self.learner.settings.lr] * count, self.step)
        assert len(losses) == count and math.isfinite(losses[-1])
        self.step += count
        return losses

    def epoch(self):
        return self.run(self.learner.plan_epoch(np.random.default_rng(0)))

    def checked(self):
        """Refuses a model that computes the wrong thing, and warms it up."""
        if self.model == "sasrec":
            self._check_ours()
        elif self.model in SASRECS:
            self._check_stock()
        else:
            self._check_learning()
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
        tokens, pairs = int(lengths.sum()), int((lengths * (lengths + 1) // 2).sum())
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
        assert ours.run(2) == pytest.approx(plain.run(2), rel=1e-3 if settings.precision == "fp32" else 3e-2)

    def _check_stock(self):
        ours = learner_for("sasrec", self.dataset, **self.changes | {"precision": "fp32"})
        ours.network.load_state_dict(self.learner.network.state_dict())
        histories = self.dataset.split.train.select(slice(4))
        ours.network.eval()
        self.learner.network.eval()
        found, expected = self.learner.user_vectors(histories), ours.user_vectors(histories)
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)

    def _check_learning(self):
        losses = [self.run()[0] for _ in range(8)]
        assert losses[-1] < losses[0]
