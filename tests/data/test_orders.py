"""A shop's export: returns, and the orders of guests."""

import numpy as np
import pytest

from sasrec_fast.data import ReadOptions, prepare, read_log

ORDERS = """InvoiceNo,CustomerID,StockCode,Quantity
7,7,mug,2
8,,tea,1
8.0,NULL,jam,1
9,guest 8,pot,0
C10,7,mug,-2
C11,,jam,-1
,,pot,1
12,,mug,1
"""
CUSTOMERS = {"7": ["mug"], "guest 8": ["pot"]}


def test_returns_are_dropped_and_guests_are_kept(load, by_user, block_sizes):
    log = load(ORDERS)
    assert by_user(log) == CUSTOMERS | {" guest 8": ["tea", "jam"], " guest 12": ["mug"]}
    assert {drop.reason: drop.rows for drop in log.report.dropped} == {
        "a return, with a negative quantity": 2,
        "no user": 1,
    }


def test_guests_are_told_from_customers_after_prepare_and_filters(write, tmp_path):
    stored = prepare(write(ORDERS), tmp_path / "log")
    assert stored.users.texts(np.flatnonzero(~stored.guests)) == list(CUSTOMERS)
    assert read_log(tmp_path / "log", ReadOptions(min_user_events=2)).guests.tolist() == [True]
    assert " guest 8" not in read_log({"user": [" guest 8"], "item": ["a"]}).users.tolist()


def test_the_columns_can_be_named_or_turned_off(read):
    renamed = ORDERS.replace("Quantity", "Stk").replace("InvoiceNo", "Beleg")
    assert read(renamed, quantity_col="Stk", guest_col="Beleg") == read(ORDERS)
    assert read(ORDERS, quantity_col="none", guest_col="none") == CUSTOMERS | {"7": ["mug", "mug"]}


@pytest.mark.parametrize("quantity", ["-1", "-0,5", "-1.0", "\u22121", "(2)", "10-", " -3", -1, -0.5])
def test_ways_to_write_a_return(quantity, by_user):
    table = {"user": ["u"] * 4, "item": list("abcd"), "qty": [1, quantity, None, 0]}
    assert by_user(read_log(table)) == {"u": ["a", "c", "d"]}


def test_a_count_of_each_users_visits_does_not_join_strangers(read):
    rows = "u,a,1\nu,b,2\nv,a,1\nv,b,2\nw,c,1\n,a,1\n,b,1\n"
    assert list(read("user,item,visit_number\n" + rows)) == ["u", "v", "w"]


def test_a_later_part_may_lack_the_quantity(write, by_user):
    write("user,item,quantity\nu,a,1\nu,b,-1\n", "parts/1.csv")
    assert by_user(read_log(write("user,item\nu,c\n", "parts/2.csv").parent)) == {"u": ["a", "c"]}


def test_a_real_shop_agrees_with_pandas(real_file, by_user):
    path = real_file("data/raw/online-retail.csv.gz")
    frame = pytest.importorskip("pandas").read_csv(path, dtype={"CustomerID": str, "InvoiceNo": str})
    frame = frame[frame.Quantity > 0].sort_values("InvoiceDate", kind="stable")
    users = frame.CustomerID.str.removesuffix(".0").fillna(" guest " + frame.InvoiceNo)
    assert by_user(read_log(path)) == frame.groupby(users).StockCode.agg(list).to_dict()
