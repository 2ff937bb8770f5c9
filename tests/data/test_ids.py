import pickle
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sasrec_fast.data import Ids, ids, read_items, read_log, read_split
from sasrec_fast.data.prepared import save_prepared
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


FLOATS = "user,item\nu,17850.0\nu,POST\nu,17851.0\n"


@pytest.mark.parametrize("beside", ["17851.0", "17851", "POST", "1.5"])
@pytest.mark.parametrize("written", ["17850", "17850.0", "17850.00", "17850,0", 17850, 17850.0])
def test_an_id_means_the_same_whatever_else_is_in_its_column(written, beside, load):
    table = {"user": [written, beside], "item": [written, beside], "title": ["Mug", "Tea"]}
    for log in (load(f"user;item\n{written};{written}\n{beside};{beside}\n"), read_log(table)):
        assert "17850" in log.users.tolist()
        assert log.items.texts(log.items.rows([written])) == ["17850"]
    assert read_items(table).titles["17850"] == "Mug"


def test_only_a_whole_numbers_ending_goes(read):
    items = ["1.10", "1.1", "v1.0", "17.000", "17", "1.0.0"]
    assert read("user,item\n" + "".join(f"u,{item}\n" for item in items)) == {"u": items}
    assert read("user,item\n7.0,1.0\n7,1\n") == {"7": ["1", "1"]}


def test_a_stored_catalogue_of_floats_still_matches_its_log(write):
    stored = Ids(["POST", "17850.0", "17851.0"])
    split = read_split(write(FLOATS), catalogue=stored, grow=True)
    assert (split.log.items, split.log.histories.tolist()) == (stored, [[2, 1, 3]])
    assert stored.rows(["17850", 17850, "17850.0", "17850.00", "1785"]).tolist() == [2, 2, 2, 2, 0]
    assert stored.keyed({"17851": "Mug", "7": "Tea"}) == {"17851.0": "Mug"}


def test_a_prepared_log_of_floats_still_matches_a_new_catalogue(load, tmp_path):
    log = load(FLOATS)
    save_prepared(replace(log, items=Ids(["POST", "17850.0", "17851.0"])), tmp_path / "old.log")
    split = read_split(tmp_path / "old.log", catalogue=log.items, grow=True)
    assert (split.log.items, split.log.histories) == (log.items, log.histories)


@pytest.mark.parametrize("word", ["NA", "None", "null", "NULL", "nan", "N/A"])
def test_a_word_for_nothing_is_an_item_among_names_but_no_user(word, read, by_user):
    content = f"user,item\nu,{word}\nu,DE\n{word},DE\n"
    assert read(content) == {"u": [word, "DE"]}
    assert by_user(read_log({"user": ["u"] * 3, "item": [word, None, "DE"]})) == {"u": [word, "DE"]}
    assert read(content, literal_ids=True) == {"u": [word, "DE"], word: ["DE"]}
    assert read(content, literal_ids=False) == {"u": ["DE"]}
    assert read_items({"item": [word], "title": ["Namibia"]}).titles == {word: "Namibia"}


def test_among_numbered_items_it_is_missing(read):
    assert (
        read("user,item\nu,1\nu,NA\nu,2.0\n") == read("u 1 NA 2\n", format="sequences") == {"u": ["1", "2"]}
    )
    assert read("user,item\nu,1\nu,NA\nu,\n", literal_ids=True) == {"u": ["1", "NA"]}
