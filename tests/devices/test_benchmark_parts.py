"""The logic of what the benchmarks use to judge a GPU."""

import contextlib
import runpy
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sasrec_fast.baselines.reference import ReferenceLearner
from sasrec_fast.data import leave_one_out
from sasrec_fast.training.models import make_learner
from sasrec_fast.training.presets import resolve

HARNESS = Path(__file__).parents[2] / "benchmarks/harness"
GraphedLearner = runpy.run_path(str(HARNESS / "graphed.py"))["GraphedLearner"]
RoundedLearner = runpy.run_path(str(HARNESS / "rounding.py"))["RoundedLearner"]


@pytest.fixture
def split(log):
    return leave_one_out(log)


def begun(learner, split):
    learner.begin(split.train)
    learner.network.train()
    learner.plan_epoch(np.random.default_rng(0))
    return learner


def stock(kind, split, *more, **changes):
    torch.manual_seed(0)
    sizes = {"model": "reference", "dim": 10, "max_len": 4, "batch_size": 16, "dropout": 0.0}
    return begun(kind(resolve(split, "paper-dense", **sizes | changes), 14, 40, *more), split)


def test_the_graphed_rival_takes_the_references_steps(split):
    graphed, reference = (
        stock(GraphedLearner, split, None, clip=0.5),
        stock(ReferenceLearner, split, clip=0.5),
    )
    graphed.negatives = lambda owners: torch.full((len(owners), 1), 14)
    reference.loss.draw = lambda targets, *_: torch.full((len(targets), 1), 14)
    for _ in range(2):  # epochs, each of which ends with half a batch
        found, expected = (each.run_steps(0, [0.01, 0.03, 0.02], 0) for each in (graphed, reference))
        assert found == pytest.approx(expected, rel=1e-5)


def test_its_negatives_are_each_users_unseen_items(split):
    drawn = stock(GraphedLearner, split, None).negatives(torch.arange(40).repeat_interleave(300)).view(40, -1)
    for items, history in zip(drawn.tolist(), split.train, strict=True):
        assert set(items) == set(range(1, 15)) - set(history)


class Recording(TorchDispatchMode):
    """As a CUDA graph does, it keeps each op with the very tensors and numbers that it was given."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags) or (
            op is torch.ops.aten.index.Tensor and all(i is None or i.dtype != torch.bool for i in args[1])
        ), f"{op} would wait for the GPU"
        result = op(*args, **kwargs or {})
        if not op.is_view and torch.Tag.inplace_view not in op.tags and op.namespace == "aten":
            self.calls.append((op, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, result))))
        return result

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, kept in self.calls:
            for old, new in zip(tree_leaves(kept), tree_leaves(op(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old is not new:
                    old.copy_(new)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_its_step_can_be_recorded_once_and_replayed(split, precision):
    def losses(replayed):
        learner = stock(GraphedLearner, split, None, precision=precision, dropout=0.2)
        learner.run_steps(0, [0.01], 0)
        with Recording() as recording:
            learner._step()
        if replayed:
            learner._step = recording.replay
        return [loss for _ in range(4) for loss in learner.run_steps(0, [0.01, 0.03, 0.02], 0)]

    plain = losses(replayed=False)
    assert losses(replayed=True) == pytest.approx(plain, rel=1e-5) and plain[-3] < plain[0]


def test_on_a_gpu_it_warms_up_and_then_only_replays(gpu, split):
    def capturing(_):
        assert earlier() is None, "the collector could free its graph during this capture"
        return contextlib.nullcontext()

    graph, within = mock.Mock(), lambda _: contextlib.nullcontext()
    parts = {"Stream": mock.Mock, "current_stream": mock.Mock, "CUDAGraph": lambda: graph}
    learner = stock(GraphedLearner, split, None, device="cuda")
    earlier = weakref.ref(stock(GraphedLearner, split, None))
    with (
        mock.patch.multiple(torch.cuda, stream=within, graph=capturing, **parts),
        mock.patch.object(learner, "_step", wraps=learner._step) as step,
    ):
        for _ in range(2):
            learner.run_steps(0, [0.01] * 3, 0)
    assert (step.call_count, graph.replay.call_count) == (4, 3)


@pytest.mark.parametrize(("precision", "unit"), [("bf16", 2**-8), ("fp16", 2**-11)])
def test_rounding_moves_a_gradient_by_about_its_unit(split, precision, unit):
    settings = resolve(split, dim=16, negatives=8, batch_size=40, precision="fp32", beta1=0.0, dropout=0.2)
    plain, rounded = make_learner(settings, 14, 40), RoundedLearner(settings, 14, 40, precision)
    rounded.network.load_state_dict(plain.network.state_dict())
    for learner in (plain, rounded):
        begun(learner, split).run_steps(0, [0.0], 0)
    for name in ("dense_moments", "table_moments"):  # without momentum, the first is the gradient
        exact, found = (learner.optimizer_state()[name][0] for learner in (plain, rounded))
        assert unit / 4 < (found - exact).norm() / exact.norm() < 30 * unit
