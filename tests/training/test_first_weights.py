import numpy as np
import pytest
import torch
import torch.nn.functional as F

from sasrec_fast import Packed, Recommender, SASRec, SASRecConfig
from sasrec_fast.data import Histories, shop_log
from sasrec_fast.signals.counts import Counts
from sasrec_fast.training import loop
from sasrec_fast.training.first_weights import factorised, start_from_transitions

GROUP = np.arange(60) // 20
# Each user stays in one of three groups of items. Items 61 to 64 never have a neighbour.
LISTS = [20 * (user % 3) + 1 + np.random.default_rng(user).permutation(20)[:6] for user in range(150)]
COUNTS = Counts.of(Histories.from_lists([*LISTS, [61]]), 64)


@pytest.mark.parametrize("dim", [3, 8])
def test_items_that_go_together_start_together(dim):
    rows = factorised(COUNTS, dim, seed=0)[1:61]
    cosines, together = rows @ rows.T, torch.from_numpy(GROUP[:, None] == GROUP)
    assert cosines[together].mean() > 0.5 > cosines[~together].abs().max()


@pytest.mark.parametrize(("dim", "tied"), [(1, True), (8, False), (100, True)])
def test_an_item_with_no_neighbour_keeps_its_random_row(dim, tied):
    network = SASRec(SASRecConfig(64, dim=dim, tied_output=tied))
    before = [table.detach().clone() for table in network.item_table.trained()]
    start_from_transitions(network, COUNTS, 0, None)
    for old, new in zip(before, network.item_table.trained(), strict=True):
        assert new.isfinite().all() and not new[0].any()
        assert (old != new).any(1).tolist() == [False] + [True] * 60 + [False] * 4


def test_a_new_model_prefers_the_popular_one_of_two_like_items():
    lists = [[1 + user % 30, 31 if user % 11 else 32] for user in range(660)]
    torch.manual_seed(0)
    network = SASRec(SASRecConfig(32, dim=16, scores="cosine", wiring="pre")).eval()
    start_from_transitions(network, Counts.of(Histories.from_lists(lists), 32), 0, None)
    states = network.final_norm(torch.randn(200, 16))
    assert (states @ (network.items.weight[31] - network.items.weight[32])).mean() > 0.1


@pytest.mark.parametrize("shape", [{}, {"heads": 2, "blocks": 1}, {"output_projection": False}])
def test_a_new_model_heeds_the_items_before_the_last(shape):
    torch.manual_seed(0)
    config = SASRecConfig(64, dim=16, max_len=8, scores="cosine", wiring="pre", **shape)
    network = SASRec(config).eval()
    start_from_transitions(network, COUNTS, 0, None)
    histories = [[*LISTS[user][:5], 41] for user in (0, 1)]  # of the first two groups, then of the third
    states = F.normalize(network.user_vectors(Packed.from_histories(histories, config)))
    liking = (states @ network.item_vectors()[1:41].T).view(2, 2, 20).mean(2)
    assert liking.trace() - liking.flip(0).trace() > 0.3  # what the last item adds to both cancels out


def test_a_log_with_no_transition_gives_no_rows():
    assert not factorised(Counts.of(Histories.from_lists([[1], [2]]), 2), 4, seed=0).any()


def test_every_rank_takes_the_first_ranks_rows():
    sent = []

    class Rank:
        size = 2

        def __init__(self, rank):
            self.rank = rank

        def join(self, part):
            sent.append(part.copy())
            return np.concatenate(sent)

    first, second = (SASRec(SASRecConfig(64, dim=8)) for _ in range(2))
    start_from_transitions(first, COUNTS, 0, Rank(0))
    start_from_transitions(second, COUNTS, 1, Rank(1))
    assert not len(sent[1])
    assert torch.equal(first.items.weight[:61], second.items.weight[:61])


def test_only_a_new_model_is_started(monkeypatch):
    """Not the refit, and not a run that continues a model."""
    calls, settings = [], {"dim": 8, "epochs": 1, "init": "transitions", "signals": "none"}
    monkeypatch.setattr(loop, "start_from_transitions", lambda *given: calls.append(given))
    old = Recommender(**settings).fit(shop_log(40))
    assert len(calls) == 1 and "refit" in old.report
    Recommender(**settings).fit(shop_log(50), start_from=old)
    assert len(calls) == 1
