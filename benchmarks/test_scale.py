"""Large logs, large catalogues and several processes. docs/scale.md reads these figures."""

import json
import socket
import statistics
import time
import tracemalloc
from collections import defaultdict
from functools import partial

import numpy as np
import pytest
import torch

from sasrec_fast import Recommender, SASRec, SASRecConfig
from sasrec_fast.data import Shape, everything, generate, generated_like, leave_one_out, write_csv
from sasrec_fast.ops.choice import choose
from sasrec_fast.ops.cpu import search as cpu_search
from sasrec_fast.spec.packed import Ragged
from sasrec_fast.studies.scores import margin
from sasrec_fast.training.capacity import memory_needed
from sasrec_fast.training.mixing import Mixing
from sasrec_fast.training.models import make_learner
from sasrec_fast.training.presets import resolve

from .harness.machine import run_python

DIM = 64
# With windows every training event is a target, not only a user's last 50.
SETTINGS = {"dim": DIM, "windows": True, "epochs": 1, "eval_every": 0}
EPOCH = "from CSV to one trained epoch"


def train(data, out, preset, settings, launcher=(), **environment):
    flags = [f"--set={name}={value}" for name, value in settings.items()]
    command = ("-m", "sasrec_fast", "train", data, "--out", out, "--preset", preset, "--json", *flags)
    output, peak = run_python(*launcher, *command, env=environment)
    return json.loads(output), peak


@pytest.mark.parametrize("millions", [2, pytest.param(20, marks=pytest.mark.full)])
def test_csv_to_one_epoch(case, tiny, tmp_path, millions):
    """The whole command: imports, reading, training and saving."""
    scale = millions / 20 * (1e-3 if tiny else 1)
    log = generated_like("large", scale, items=round(1_000_000 * scale))
    write_csv(log, tmp_path / "events.csv")
    del log
    started = time.perf_counter()
    report, peak = train(tmp_path / "events.csv", tmp_path / "model", "paper-sparse", SETTINGS)
    seconds = time.perf_counter() - started
    (tmp_path / "events.csv").unlink()
    assert report["data"]["events"] == round(20_000_000 * scale)
    assert tiny or (report["settings"]["lazy_adam"] and report["loss"][0] < 2 * np.log(2))

    data, large = f"generated, {millions} million events", millions == 20
    case.record(EPOCH, [seconds], data=data, at_most=120 if large else None)
    case.record("of which training", [report["train_seconds"]], data=data)
    case.report(f"peak memory, {EPOCH}", peak, "GB", data=data, at_most=4 if large else None)
    if large and (small := case.median(EPOCH, data="generated, 2 million events")):
        case.report("20 million events over 2 million", seconds / small, "x", at_most=12)


@pytest.mark.full
def test_memory_of_signals(case, tiny):
    """Both sets of counts that a run holds: from before the refit, and from after it."""
    log = generated_like("large", scale := 1e-3 if tiny else 1, items=round(1_000_000 * scale))
    split, cpu = leave_one_out(log), torch.device("cpu")
    tracemalloc.start()
    started = time.perf_counter()
    counts = [Mixing(each).counts for each in (split, split.refit())]
    seconds, (held, peak) = time.perf_counter() - started, tracemalloc.get_traced_memory()
    tracemalloc.stop()
    tables = counts[1].tables(cpu)
    assert 0 < len(tables.followers) <= 17_000_001
    data = "generated, 20 million events"
    case.record("counting for signals, twice", [seconds], data=data)
    most = max(peak, held + tables.strengths.nbytes + tables.traits.nbytes)
    case.report("peak memory of signals", most / 1e9, "GB", data=data, at_most=1.5)


class Recorder:
    """A team of one, which notes what ranks would have to exchange."""

    rank, size = 0, 1

    def __init__(self):
        self.rows, self.numbers = [], []

    def add_up(self, gradients):
        self.rows.append(len(gradients.rows))
        self.numbers.append(gradients.dense.numel() + gradients.values.numel())
        return gradients


@pytest.mark.parametrize("items", [10_000, 1_000_000])
def test_step_by_catalogue(case, tiny, items):
    """Each catalogue has the optimizer that is chosen for it: dense for the small one, lazy for the large."""
    users, steps, rounds = (400, 1, 1) if tiny else (200_000, 200, 5)
    shape = Shape(
        users, items // 1000 if tiny else items, 20 * users, longest=5_000, spread=1.3, repeats=True
    )
    split = everything(generate(shape))
    settings = resolve(split, "paper-sparse", **SETTINGS)
    learner, recorder = make_learner(settings, shape.items, users), Recorder()
    learner.begin(split.train, recorder)
    learner.plan_epoch(np.random.default_rng(0))
    losses = learner.run_steps(0, [settings.lr] * steps, 0)

    def further_steps():
        losses.extend(learner.run_steps(len(losses), [settings.lr] * steps, len(losses)))

    data = f"generated, {items:,} items"
    seconds = case.time("a training step", further_steps, rounds=rounds, scale=1 / steps, data=data)
    assert tiny or np.mean(losses[-steps:]) < np.mean(losses[:steps])
    case.report("table rows that a step touches", np.mean(recorder.rows), "rows", data=data)
    case.report("gradient of a step", 4 * np.mean(recorder.numbers) / 1e6, "MB", data=data)
    estimate = sum(memory_needed(settings, shape.items, split.train).values())
    case.report("memory that train asks for", estimate / 1e9, "GB", data=data)
    if items > 10_000 and (small := case.median("a training step", data="generated, 10,000 items")):
        case.report("a step with 1,000,000 items over one with 10,000", seconds / small, "x", at_most=3)


@pytest.mark.full
def test_lazy_adam_is_as_good_as_dense(case, sparse, tiny):
    """Noise is the standard error of the difference between the two means over seeds."""
    scores = {}
    for who, lazy in (("dense Adam", False), ("lazy Adam", True)):
        settings = {"lazy_adam": lazy, "epochs": 1 if tiny else 100, "eval_every": 100}
        runs = [Recommender(sparse.preset, seed=seed, **settings).fit(sparse.split) for seed in range(3)]
        assert all(run.report["settings"]["lazy_adam"] == lazy for run in runs)
        scores[lazy] = [run.report["test"]["sampled"]["ndcg@10"] for run in runs]
        case.report("sampled test NDCG@10, mean of 3 seeds", np.mean(scores[lazy]), "", data=sparse, who=who)
    noise = sum(statistics.variance(own) / len(own) for own in scores.values()) ** 0.5
    shortfall = np.mean(scores[False]) - np.mean(scores[True])
    case.report("lazy Adam's shortfall", shortfall / (noise or 1), "standard errors", data=sparse, at_most=2)
    # The target above is stricter, and like any target may be missed. A gap that users could tell is a fault.
    test = runs[-1].evaluate(sparse.split)
    assert shortfall <= margin(test.values("sampled", "ndcg@10"), test.case_users)


def test_top_10_of_a_million(case, tiny):
    users, items = (20, 3_000) if tiny else (10_000, 1_000_000)
    vectors, table = torch.randn(users, DIM), torch.randn(items + 1, DIM)
    seen = Ragged.from_offsets(torch.randint(1, items + 1, (20 * users,)), torch.arange(users + 1) * 20)
    backend, found = choose("auto", table), []
    case.time(
        "top 10 for 10,000 users",
        lambda: found.append(backend.top_k(vectors, table, 10, seen)[1]),
        rounds=1,
        data="random vectors, 1,000,000 items",
        flops=2 * users * items * DIM,
        peak_share_at_least=0.5,
    )
    sample = slice(0, users, users // 20)
    assert torch.equal(
        found[0][sample], choose("torch", table).top_k(vectors[sample], table, 10, seen.take(sample))[1]
    )


def test_one_user_among_a_million(case, tiny, monkeypatch):
    config = SASRecConfig(items=3_000 if tiny else 1_000_000, dim=DIM, max_len=50)
    model, history, found = SASRec(config).eval(), list(range(1, 21)), []
    for what, least in (("top 10 for one user, exact rows only", 1 << 60), ("top 10 for one user", 0)):
        monkeypatch.setattr(cpu_search, "SKETCH_FROM_BYTES", least)
        search = model.backend.searcher(model.weights(), config, model.item_vectors())
        facts = {"data": "random vectors, 1,000,000 items", "warmup": cpu_search.SKETCH_FROM_CALL}
        case.time(what, partial(search, history, 10, history), rounds=21, **facts)
        found.append(search(history, 10, history))
    assert found[0] == found[1]


def test_two_processes(case, dense, tiny, tmp_path):
    """One thread each, in turns, as a shared machine's speed drifts. A run's first epoch only warms up."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = (
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    )
    launchers = {"an epoch in one process": (), "an epoch in two processes": torchrun}
    settings, seconds, losses = {"epochs": 2 if tiny else 4, "eval_every": 0}, defaultdict(list), []
    for turn, (what, launcher) in enumerate(list(launchers.items()) * (1 if tiny else 3)):
        out = tmp_path / str(turn)
        report, _ = train(dense.path, out, dense.preset, settings, launcher, OMP_NUM_THREADS="1")
        epochs = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        seconds[what] += [epoch["seconds"] for epoch in epochs[1:]]
        losses.append(report["loss"])
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)
    one, two = (case.record(what, times, data=dense) for what, times in seconds.items())
    case.report("two processes against one", one / two, "x", data=dense, at_least=1.6)
