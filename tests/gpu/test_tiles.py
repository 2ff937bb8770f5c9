"""Every tile on offer, interpreted against the definition."""

import pytest
import torch

from sasrec_fast import Objective, SASRecConfig
from sasrec_fast.kernels.gpu import launch
from sasrec_fast.kernels.gpu.fusion import Launch
from sasrec_fast.kernels.gpu.tiles import OFFERS, Tile
from sasrec_fast.ops.backend import Backend
from sasrec_fast.ops.step import StepSettings
from sasrec_fast.ops.triton.backend import TritonBackend
from sasrec_fast.ops.triton.probes import StepVariant, Variant, worst_error
from sasrec_fast.spec.config import AdamSettings

pytestmark = pytest.mark.usefixtures("interpreter")

CPU, FP32, slow = torch.device("cpu"), torch.float32, pytest.mark.slow


def offered(kinds, quick):
    """The other lists have only defaults, which the conformance suite runs."""
    for arithmetic in ("half", "scalar half"):
        for choice in range(max(len(OFFERS[kind][arithmetic]) for kind in kinds)):
            yield pytest.param(arithmetic, choice, marks=[] if (arithmetic, choice) == quick else slow)


@pytest.fixture
def backend(monkeypatch, arithmetic, choice):
    """With that arithmetic's tiles, but on float32, whose rounding hides no small mistake."""
    monkeypatch.setattr(launch, "arithmetic_of", lambda *_: arithmetic)
    return TritonBackend(tiles=dict.fromkeys(OFFERS, choice))


@pytest.fixture
def started(monkeypatch):
    launches, start = [], Launch.start
    monkeypatch.setattr(Launch, "start", lambda launch: (launches.append(launch), start(launch)))
    return launches


def assert_agrees(results, backend, *sizes):
    """By the conformance suite's rule."""
    exact = results(Backend(), True, *sizes)
    allowed = 4 * worst_error(results(Backend(), False, *sizes), exact) + torch.finfo(FP32).eps
    assert worst_error(results(backend, False, *sizes), exact) <= allowed


@pytest.mark.parametrize(("arithmetic", "choice"), list(offered(OFFERS, quick=("half", 3))))
def test_a_step(backend, started, arithmetic, choice):
    """Sequences, candidates and matrices all cross the largest tiles, and end inside one."""
    config = SASRecConfig(1, 72, 1, 1, wiring="pre", activation="gelu", ffn_dim=136, scores="cosine")
    objective = Objective("sampled-softmax", 70, sampling="popularity", sharing="sequence")
    variant = StepVariant.of(config, StepSettings(objective=objective, adam=AdamSettings(muon=1.0)), CPU)
    assert_agrees(variant.one_step, backend, (3, 135), 40)
    used = {value.name for each in started for value in each.arguments if isinstance(value, Tile)}
    wanted = [tiles[arithmetic][: choice + 1][-1] for kind, tiles in OFFERS.items() if kind != "ranking"]
    assert used >= {tile.name for tile in wanted}


@slow
@pytest.mark.parametrize(("arithmetic", "choice"), list(offered(["attention"], quick=None)))
def test_attention_with_several_heads(backend):
    assert_agrees(Variant("causal_attention", CPU, FP32, FP32, 32, 2).results, backend, (2, 0, 131), 9)


@pytest.mark.parametrize(("arithmetic", "choice"), list(offered(["ranking"], quick=("half", 1))))
@pytest.mark.parametrize(("op", "kept"), [("rank_with_bonuses", 1), ("top_k_with_bonuses", 16)])
def test_ranking(backend, op, kept):
    variant, sizes = Variant(op, CPU, FP32, FP32, 80, kept), ((9, 0, 257), 70)
    assert worst_error(variant.results(backend, False, *sizes), variant.results(Backend(), True, *sizes)) == 0


@pytest.mark.parametrize(("arithmetic", "choice"), [("half", 0), pytest.param("scalar half", 2, marks=slow)])
@pytest.mark.parametrize("op", ["shared_loss", "causal_attention", "rank"])
def test_rows_that_are_wider_than_a_tile(backend, op):
    assert_agrees(Variant(op, CPU, FP32, FP32, 272).results, backend, (19, 2), 40)


@pytest.mark.parametrize("k", [100, pytest.param(256, marks=slow)])
def test_many_top_items_take_one_pass(started, k):
    random = torch.Generator().manual_seed(0)
    users, table = (torch.randint(-9, 10, (rows, 16), generator=random).float() for rows in (2, 300))
    table = table[(table @ users[0]).argsort(descending=True)]  # so that one user's list settles early
    found = TritonBackend().top_k(users, table, k)
    assert all(map(torch.equal, found, Backend().top_k(users, table, k)))
    assert [each.kernel.fn.__name__ for each in started] == ["best"]


def test_ranking_in_shares_and_groups(monkeypatch):
    """Each program must find its own first bonus, and each group of users its own bounds."""
    monkeypatch.setattr("sasrec_fast.kernels.gpu.ranking._MOST_WORDS", 3 * 64)
    for op in ("rank_with_bonuses", "top_k_with_bonuses"):
        variant, sizes = Variant(op, CPU, FP32, FP32, 16, 4), ((3, 0, 2, 1, 2), 300)
        found = variant.results(TritonBackend(), False, *sizes)
        assert worst_error(found, variant.results(Backend(), True, *sizes)) == 0
