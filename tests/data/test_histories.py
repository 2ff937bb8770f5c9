from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sasrec_fast.data import Histories, histories
from sasrec_fast.errors import InputError


@given(
    st.lists(st.lists(st.integers(0, 6), max_size=7), max_size=7),
    st.integers(0, 4),
    st.sampled_from([1, 3, 99]),
)
def test_helpers_agree_with_plain_lists(lists, count, block):
    with patch.object(histories, "BLOCK_EVENTS", block):
        found, flat = Histories.from_lists(lists), [item for items in lists for item in items]
        assert found.tolist() == lists
        assert found.head(count).tolist() == [items[:count] for items in lists]
        assert found.tail(count).tolist() == [items[max(len(items) - count, 0) :] for items in lists]
        assert found.select(slice(count, -1)).tolist() == lists[count:-1]
        assert found.select(np.arange(len(lists))[::-2]).tolist() == lists[::-2]
        assert found.select(found.lengths > count).tolist() == [
            items for items in lists if len(items) > count
        ]
        assert found.known().tolist() == [[item for item in items if item] for items in lists]
        assert found.distinct().tolist() == [sorted(set(items)) for items in lists]
        assert found.item_counts(6).tolist() == [Counter(flat)[item] for item in range(7)]
        repeats = sum(len(items) - len(set(items)) for items in lists)
        assert found.repeat_share() == pytest.approx(repeats / max(len(flat), 1))


@pytest.mark.parametrize(
    ("items", "offsets"),
    [([1, 2], [0, 3]), ([1, 2], [1, 2]), ([1, 2], [0, 2, 1, 2]), ([1.5], [0, 1]), ([2**32 + 1], [0, 1])],
)
def test_impossible_arrays_are_refused(items, offsets):
    with pytest.raises(InputError):
        Histories(np.array(items), np.array(offsets))


@pytest.mark.parametrize("row", [0, 6])
def test_check_names_a_row_outside_the_catalogue(row):
    with pytest.raises(InputError, match=f"item row {row} is outside"):
        Histories.from_lists([[1, row, 5]]).check(5)
