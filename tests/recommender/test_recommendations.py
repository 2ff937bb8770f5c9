import csv
import io

import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sasrec_fast.data.cells import csv_cell
from sasrec_fast.recommender import UnknownItemsWarning, search


def test_csv_and_parquet_hold_the_lists_whatever_the_blocks(model, shop, tmp_path, monkeypatch):
    expected = [
        (user, rank, *entry)
        for user, found in model.recommend_all(shop, 3)
        for rank, entry in enumerate(found, 1)
    ]
    monkeypatch.setattr(search, "_BLOCK_ENTRIES", 5000)
    lists = model.recommend_all(shop, 3)
    lists.write(tmp_path / "lists.csv")
    lists.write(tmp_path / "lists.parquet")
    header, *rows = csv.reader(io.StringIO((tmp_path / "lists.csv").read_text()))
    stored = pyarrow.parquet.read_table(tmp_path / "lists.parquet")
    assert header == stored.column_names == ["user", "rank", "item", "score"] and stored == lists.to_arrow()
    for found in (rows, [list(row.values()) for row in stored.to_pylist()]):
        assert [(user, int(rank), item) for user, rank, item, _ in found] == [row[:3] for row in expected]
        assert [float(row[3]) for row in found] == pytest.approx([row[3] for row in expected], abs=1e-4)


def test_popular_lists_are_marked_and_short_lists_have_no_filler(model, table):
    with pytest.warns(UnknownItemsWarning, match="1 events"):
        lists = model.recommend_all(table({"new": ["hoverboard"], "old": ["tent"]}), allow=["tent", "desk"])
    rows = [(row["user"], row["popular"]) for row in csv.DictReader(io.StringIO("".join(lists.csv())))]
    assert rows == [("new", "true"), ("new", "true"), ("old", "false")]
    assert [(found.popular, len(found)) for _, found in lists] == [(True, 2), (False, 1)]


@pytest.mark.parametrize("text", ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "\t=1", " =1", "\r=1"])
def test_a_formula_is_escaped(text):
    assert csv_cell(text).lstrip('"').startswith("'")


@given(st.text(st.characters(exclude_characters="\0")) | st.sampled_from(["-5", "+1.5e3", "007", "a=b"]))
def test_other_text_comes_back_as_it_was(text):
    cell, _ = next(csv.reader(io.StringIO(f"{csv_cell(text)},x", newline="")))
    risky = text.lstrip()[:1] in tuple("=+-@") or text[:1] in tuple("\t\r\n")
    assert cell == text or (risky and cell == f"'{text}" and text not in ("-5", "+1.5e3"))
