import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sasrec_fast.baselines.batching import cheap_dropout, left_padded, unseen_items
from sasrec_fast.spec.packed import Ragged


@given(st.lists(st.lists(st.integers(1, 9), max_size=6), min_size=1, max_size=4), st.integers(1, 7))
def test_left_padded_keeps_the_newest_items(rows, width):
    assert left_padded(Ragged.from_lists(rows), width).tolist() == [
        ([0] * width + row)[-width:] for row in rows
    ]


@given(st.lists(st.sets(st.integers(1, 6)), min_size=1, max_size=4), st.booleans())
def test_unseen_items_are_exactly_the_unseen_ones(histories, many_rows):
    torch.manual_seed(0)
    # Rows that own no draw tip the choice from listing to searching.
    seen = Ragged.from_lists([sorted(history) for history in histories] + [[]] * 500 * many_rows)
    drawn = unseen_items(seen, torch.arange(len(histories)), 200, 6)
    for history, row in zip(histories, drawn.tolist(), strict=True):
        assert set(row) == (set(range(1, 7)) - history or {0})


@pytest.mark.parametrize("rate", [0.0, 1e-7, 0.2, 0.5, 0.9])
def test_cheap_dropout_drops_its_share_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    kept = cheap_dropout(torch.ones(333, 301), rate)
    assert (kept == 0).float().mean() == pytest.approx(rate, abs=0.006)
    assert kept[kept != 0].unique().tolist() == pytest.approx([1 / (1 - rate)])
