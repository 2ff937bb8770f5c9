import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sasrec_fast import InputError
from sasrec_fast.data import HeldOut, Histories, Ids, Log, leave_one_out, shop_log
from sasrec_fast.evaluation import evaluator as evaluation
from sasrec_fast.evaluation.evaluator import Evaluator, evaluate
from sasrec_fast.evaluation.metrics import Evaluation
from sasrec_fast.evaluation.popular import popular_negatives
from sasrec_fast.ops.definition.ranking import MISS
from sasrec_fast.spec.settings import TEST_SAMPLINGS, Settings
from sasrec_fast.training.models import make_learner


def held_out(lists, items):
    users = Ids.numbered(len(lists), first=0)
    return leave_one_out(Log(Histories.from_lists(lists), users, Ids.numbered(items))).test


def scoring(scores):
    """A learner that gives item i the score scores[i - 1], for everyone."""
    learner = make_learner(Settings(model="popularity"), len(scores), 0)
    learner.item_vectors()[1:, 0] = torch.tensor(scores, dtype=torch.float32)
    return learner


@pytest.fixture(scope="module")
def shop():
    split = leave_one_out(shop_log(150))
    return make_learner(Settings(dim=8, max_len=6), len(split.log.items), 0), split.test


def ranked(*cases):
    answers = Histories.from_lists([[1] * len(case) for case in cases])
    ranks = {"full": np.concatenate(cases)}
    return Evaluation(answers, ranks, np.zeros(answers.events, bool), np.arange(len(cases)), True, 100)


def test_every_item_of_a_visit_counts_as_right():
    found = ranked([3, 0, MISS], list(range(12)))
    ideal = 1 + 1 / math.log2(3) + 1 / 2
    assert found.values("full", "ndcg@10") == pytest.approx([(1 + 1 / math.log2(5)) / ideal, 1])
    assert found.values("full", "mrr@10").tolist() == [1, 1] and found.ranks["full"].tolist() == [0, 0]


def test_a_visits_items_take_different_places_among_sampled_negatives():
    source = Histories.from_lists([[1, 9, 8, 9, 2]])
    visit = HeldOut(source, np.array([0]), np.array([1]), np.array([4]))
    found = evaluate(scoring(list(range(9))), visit, negatives=20)
    assert found.answers.tolist() == [[9, 8, 2]]
    assert found.answer_ranks["sampled"].tolist() == [0, 1, 22]
    assert found.answer_ranks["full"].tolist() == [0, 1, 7]


def test_metrics_at_any_k():
    found = ranked([0], [2], [10], [MISS]).to_dict([1, 10, 2**40])["full"]
    assert (found["hr@1"], found["hr@10"], found[f"hr@{2**40}"]) == (0.25, 0.5, 0.75)
    assert found["ndcg@10"] == pytest.approx((1 + 1 / math.log2(4)) / 4)
    assert found["mrr@10"] == pytest.approx((1 + 1 / 3) / 4)


@given(
    st.lists(st.lists(st.integers(0, 8), min_size=3, max_size=9), min_size=1, max_size=6),
    st.lists(st.integers(0, 3), min_size=8, max_size=8),
    st.booleans(),
)
def test_full_ranks_agree_with_plain_python(lists, scores, exclude_seen):
    def rank(*history):
        *inputs, target = history
        hidden = set(inputs) if exclude_seen else set()
        if target in hidden | {0} or not any(inputs):
            return MISS
        return sum(scores[item - 1] >= scores[target - 1] for item in set(range(1, 9)) - hidden - {target})

    found = evaluate(scoring(scores), held_out(lists, 8), exclude_seen=exclude_seen)
    assert found.ranks["full"].tolist() == [rank(*history) for history in lists]
    assert found.unknown_targets == sum(history[-1] == 0 for history in lists)
    # Negatives come from the same rivals, so a first place or a miss is one under both protocols.
    sure = np.isin(found.ranks["full"], [0, MISS])
    assert (found.ranks["sampled"][sure] == found.ranks["full"][sure]).all()


@pytest.mark.parametrize("score", [1.0, math.nan])
def test_equal_scores_are_no_hits(score):
    found = evaluate(
        scoring([score] * 50), held_out([[5, 6, target] for target in (1, 25, 50)], 50)
    ).to_dict()
    assert found["full"]["hr@10"] == found["sampled"]["hr@10"] == 0


def test_negatives_are_uniform_over_the_unseen_items():
    cases = held_out([[10, 9, 8, 7, 4]] * 200, 10)
    learner = scoring(range(1, 11))  # above the target: 5 and 6, and the four seen items
    for exclude_seen, share in ((True, 2 / 5), (False, 6 / 9)):
        ranks = evaluate(learner, cases, exclude_seen=exclude_seen).ranks["sampled"]
        assert ranks.mean() == pytest.approx(100 * share, abs=4 * 5 / 200**0.5)
        assert len(set(ranks)) > 10


def test_popular_negatives_are_distinct_unseen_and_in_proportion():
    events, avoided = np.repeat([0, 1, 2, 3, 4], [50, 900, 30, 15, 5]), Histories.from_lists([[1]] * 2000)
    drawn = popular_negatives(events, avoided, 4, seed=0, first=0)
    assert (np.sort(drawn) == [0, 2, 3, 4]).all() and not drawn[:, 3].any()
    assert np.bincount(drawn[:, 0])[2:] / 2000 == pytest.approx([0.6, 0.3, 0.1], abs=4 * 0.5 / 2000**0.5)
    assert (popular_negatives(events, avoided.select(slice(5)), 4, seed=0, first=7) == drawn[7:12]).all()


def test_popular_negatives_take_away_what_popularity_gains():
    split = leave_one_out(shop_log(150))
    learner = scoring(split.train.item_counts(len(split.log.items))[1:].tolist())
    uniform, popular = (evaluate(learner, split.test, negatives=10, sampling=way) for way in TEST_SAMPLINGS)
    assert popular.metric("sampled", "mrr@10") < uniform.metric("sampled", "mrr@10")
    assert popular.to_dict()["sampling"] == "popularity"


def test_a_user_with_no_possible_negative_is_scored():
    assert evaluate(scoring([3, 2, 1]), held_out([[1, 2, 3]], 3)).ranks["sampled"].tolist() == [0]


def test_results_follow_the_seed_and_not_blocks_or_caching(shop, monkeypatch):
    whole = evaluate(*shop)
    monkeypatch.setattr(evaluation, "_BLOCK_ENTRIES", 2000)
    evaluator = Evaluator(shop[1])
    for again in (evaluator(shop[0]), evaluator(shop[0])):
        assert all((again.ranks[protocol] == whole.ranks[protocol]).all() for protocol in whole.ranks)
    assert (evaluate(*shop, seed=1).ranks["sampled"] != whole.ranks["sampled"]).any()


def test_each_history_is_encoded_once_for_both_protocols(shop, monkeypatch):
    learner, cases = shop
    encoded, encode = [], learner.encode
    monkeypatch.setattr(
        learner, "encode", lambda block, users: encoded.append(len(block)) or encode(block, users)
    )
    assert set(evaluate(learner, cases).ranks) == {"full", "sampled"}
    assert sum(encoded) == len(cases)


def test_bad_requests(shop):
    learner, cases = shop
    for options in ({"protocols": ["ful"]}, {"negatives": 0}, {"negatives": 10**9}):
        with pytest.raises(InputError):
            evaluate(learner, cases, **options)
    with pytest.raises(InputError, match="no events are held out"):
        evaluate(learner, cases.select(slice(0)))
    with pytest.raises(InputError, match="outside the catalogue"):
        evaluate(scoring([1, 2, 3]), held_out([[1, 2, 4]], 4))
    with pytest.raises(InputError, match="cut-off"):
        evaluate(learner, cases).metric("full", "hr@0")
