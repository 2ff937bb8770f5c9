import pickle
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sasrec_fast.data import Ids, ids
from sasrec_fast.errors import InputError

texts = st.lists(st.text("07aé斧\0 ", max_size=3), unique=True, max_size=12)


@given(texts, texts, st.sampled_from([0, 1]), st.sampled_from([0, 99]), st.sampled_from([hash, len]))
def test_ids_behave_as_a_list(known, asked, first, dict_limit, hasher):
    with patch.object(ids, "_DICT_LIMIT", dict_limit), patch.object(ids, "hash", hasher, create=True):
        found = Ids(known, first)
        spelt = [t if t in known else t.strip(" \0") for t in asked]
        assert found.rows(asked).tolist() == [first + (known.index(t) if t in known else -1) for t in spelt]
        assert found.texts(found.rows(known)) == known
        assert found.grown(Ids(asked, first)).tolist() == known + [t for t in asked if t not in known]
        assert pickle.loads(pickle.dumps(found)) == found


def test_text_is_never_read_as_a_number_but_numbers_find_their_text():
    found = Ids(["007", "7", "café"])
    asked = ["007", "7", 7, 7.0, np.int64(7), "7.0", "07", "cafe\u0301"]
    assert found.rows(asked).tolist() == [1, 2, 2, 2, 2, 2, 0, 3]


def test_growing_keeps_every_distinct_id_distinct():
    assert Ids(["7"]).grown(Ids(["7", "7.0"])).tolist() == ["7", "7.0"]


def test_numbered():
    assert Ids.numbered(101, "é").tolist() == [f"é{n}" for n in range(1, 102)]


def test_bad_ids_and_rows_are_refused():
    with pytest.raises(InputError, match="'a' is listed twice"):
        Ids(["a", "b", "a"])
    for row in (0, 2):
        with pytest.raises(InputError, match="outside 1 to 1"):
            Ids(["a"]).texts([row])


def test_an_id_is_found_as_it_stood_in_the_log():
    assert Ids(["A", "7", "ff00"]).rows(["A  ", b"A", " 7.0", b"\xff\0", "a"]).tolist() == [1, 1, 2, 3, 0]
