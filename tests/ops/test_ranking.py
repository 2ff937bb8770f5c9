"""The definitions of top-k and rank against Python's `sorted`."""

import math
from unittest import mock

import torch
from hypothesis import given
from hypothesis import strategies as st

from sasrec_fast.ops.definition import ranking
from sasrec_fast.spec.packed import Ragged


@st.composite
def problems(draw):
    """Width 1, so a score is a user's number times an item's."""
    table = draw(st.lists(st.sampled_from([-2.0, 0.0, 1.0, 3.0, math.nan]), min_size=2, max_size=9))
    ids = st.integers(0, len(table) - 1)
    users = st.tuples(st.sampled_from([-1.0, 0.0, 2.0]), st.lists(ids, max_size=6), ids)
    allowed = draw(st.lists(st.booleans(), min_size=len(table), max_size=len(table)))
    return table, draw(st.lists(users, min_size=1, max_size=5)), allowed


@given(problems(), st.integers(1, 12))
def test_against_sorting(problem, k):
    table, rows, allowed = problem
    users, excluded, targets = zip(*rows, strict=True)
    vectors = torch.tensor(users)[:, None], torch.tensor(table)[:, None]
    with mock.patch.object(ranking, "_TILE_ELEMENTS", 18):
        scores, items = ranking.top_k(*vectors, k, Ragged.from_lists(excluded), torch.tensor(allowed))
        ranks = ranking.rank(*vectors, torch.tensor(targets).int(), Ragged.from_lists(excluded))
    for row, (user, barred, target) in enumerate(rows):
        left = {i: user * x for i, x in enumerate(table) if i and i not in barred and not math.isnan(x)}
        best = sorted((item for item in left if allowed[item]), key=lambda item: (-left[item], item))[:k]
        assert items[row].tolist() == best + [0] * (k - len(best))
        assert scores[row].tolist() == [left[item] for item in best] + [-math.inf] * (k - len(best))
        rivals = sum(score >= left[target] for score in left.values()) - 1 if target in left else ranking.MISS
        assert ranks[row] == rivals
