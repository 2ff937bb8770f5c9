import pytest

from sasrec_fast.data import ReadOptions
from sasrec_fast.errors import InputError


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("timestamp,visitorid,event,itemid\n5,1,view,2", ("visitorid", "itemid", "timestamp", "event")),
        ("event_time,product_id,user_id,user_session\n5,1,2,3", ("user_id", "product_id", "event_time")),
        ("session_id;user_id;item_id\n1;NA;2\n1;NA;3\n2;7;3", ("session_id", "item_id", "row order")),
        ("user,user_id,item_name,sku\na,1,b,2", ("user_id", "sku", "row order")),
        ("Customer ID,StockCode,InvoiceDate\n1,2,40513.35", ("Customer ID", "StockCode", "InvoiceDate")),
        ("user,item,bought\n1,2,2024-01-13", ("user", "item", "bought")),
        ("user,item,watch_time,barcode\n1,2,35,1700000000", ("user", "item", "row order")),
        ("user,item,date,time\n1,2,2024-01-13,10:00", ("user", "item", "date, then time")),
        ("user,item,date,hour\n1,2,2024-01-13,9", ("user", "item", "date, then hour")),
        ("user,item,date,paid\n1,2,2024-01-13,2024-01-13 09:00", ("user", "item", "date, then paid")),
        ("user,item,date,paid\n1,2,2024-01-13,2024-01-19 09:00", ("user", "item", "date")),
        ("user,item,date\n1,2,20122012\n1,2,20121220", ("user", "item", "date")),
        ("user,item,order_time\n1,2,20240113093000", ("user", "item", "order_time")),
        ("order_id,email,sku\n1,a@b,3", ("email", "sku", "row order")),
        ("a,b,4\na,c,4\n", ("column 1", "column 2", "row order")),
        ("a,b,1\na,c,2\n", ("column 1", "column 2", "column 3")),
        ("a,b,4.5,3\na,c,2.0,1\n", ("column 1", "column 2", "column 4")),
        ("2024-01-13,a,b\n", ("column 2", "column 3", "column 1")),
        ("1700000001,0439886341,5.0,1367193600\n", ("column 1", "column 2", "column 4")),
        ('a,b,5.0,"1,367,193,600"\nc,d,5.0,"1,367,193,601"\n', ("column 1", "column 2", "column 4")),
        ("ann,red wine\nbob,tea\ncat,big blue hat\n", ("column 1", "column 2", "row order")),
        ("a b 2024-01-13 10:00:00\n", ("column 1", "column 2", "column 3, then column 4")),
    ],
)
def test_columns_are_found(content, columns, load):
    assert tuple(load(content).report.columns.values()) == columns


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (
            "visitor,sku_ref,ts\n1,2,3",
            {},
            r"an item id.\n  columns: visitor, sku_ref, ts\n  name it with --item-col",
        ),
        ("who,what\n1,2", {}, "a user id"),
        ("user,product_id,movie_id\n1,2,3", {}, "'product_id' and 'movie_id' could each be the item"),
        ("user,item,start,end\n1,2,2024-01-13,2024-01-14", {}, "'start' and 'end' could each be the time"),
        ("user,item,release_date\n1,2,1999-01-13", {}, "--time-col none"),
        ("user,item,date,time\n1,2,2024-01-13,930", {}, "--time-col date,time"),
        ("user,item,time,order_date\n1,2,35,2024-01-13", {}, "'order_date' and 'time' could each be"),
        ("user,item,day,order_date\n1,2,Mon,2024-01-13", {}, "'order_date' and 'day' could each be"),
        ("user,item,year,month,day\n1,2,2024,1,13", {}, "dates in pieces"),
        ("user,item,date\n1,2,01022024\n1,3,30012024", {}, "--time-format %d%m%Y"),
        ("a,b,3\na,c,1\n", {}, "no column that is clearly the time"),
        ("user,item\n1,2", {"time_col": "itme"}, "no column 'itme' for --time-col. Did you mean 'item'"),
        ("user,item,item\n1,2,3", {"item_col": "item"}, "2 columns called"),
        ("user,item\n1,2", {"user_col": "item", "item_col": "item"}, "both the user and the item"),
        ("user,item\n1,2", {"min_rating": 3}, "--rating-col"),
    ],
)
def test_doubt_is_named_not_guessed(content, options, message, load):
    with pytest.raises(InputError, match=message):
        load(content, **options)


def test_with_no_time_column_the_columns_seen_are_listed(load):
    assert "no time column among user, item, price" in load("user,item,price\n1,2,3").report.notes[0]


def test_a_misspelt_choice_is_refused_with_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'parquet'"):
        ReadOptions(format="parket")


def test_ids_that_a_spreadsheet_rounded_are_pointed_out(load):
    assert "4.00638E+12 looks rounded" in load("user,item\nu,4.00638E+12\n").report.notes[0]


@pytest.mark.parametrize(
    ("content", "note"),
    [
        (
            "user,item,created_at,bought\n1,2,2020-01-13,2024-01-13",
            "created_at is taken as the time, not bought",
        ),
        (
            "user,item,order_date,order_time\n1,2,2024-01-13,930",
            "order_date is taken as the time, not order_time",
        ),
        ("order_id,sku\n1,2", "each order_id is a history"),
        ("user,items\n1,a b\n2,b c\n3,a", "--format sequences"),
        ("user,item\nnan,1\nu,None\nu,2", "'None', 'nan' means that there is none"),
        ("user,item\nu,None\nu,b", "'None' is taken as an item"),
        ("user,item\nu,7.0\nu,b", "7.0 is read as 7"),
        ("user,item,order_id\nu,a,1\n,b,2\n,b,3", "2 guests' histories, one for each order_id"),
    ],
)
def test_a_choice_that_may_be_wrong_is_pointed_out(content, note, load):
    assert note in "\n".join(load(content).report.notes)


def test_a_year_last_date_is_read_by_its_pattern(read):
    assert read("user,item,date\nu,b,01022024\nu,a,30012024", time_format="%d%m%Y") == {"u": ["a", "b"]}


@pytest.mark.parametrize(
    "rows",
    [
        "K1;A7\n",
        "K1;Tee\nK2;Kaffee\n",
        "anna;tee\nbob;kaffee\n",
        "Ann@a.de;Tee\nBob@b.de;Kaffee\n",
        "Anna;Tee\nAnna;Kaffee\nBob;Tee\nBob;Kaffee\n",
    ],
)
def test_a_first_row_unlike_the_rest_is_not_taken_for_data(rows, read):
    content = "Kunde;Artikel\n" + rows
    with pytest.raises(InputError, match=r"(?s)line 1, 'Kunde;Artikel'.*--header with.*--no-header"):
        read(content)
    assert read(content, user_col="Kunde", item_col="Artikel") == read(rows)
    assert read(content, header=True, user_col="1", item_col="2") == read(rows)
    assert read(content, header=False) == read(rows) | {"Kunde": ["Artikel"]}


def test_nor_above_one_user_a_line(read):
    content = "Kunde;Artikel\nK1;A1;A2;A3\nK2;A1;A2\nK3;A3\n"
    with pytest.raises(InputError, match="give --header;"):
        read(content)
    assert list(read(content, format="sequences", header=True)) == ["K1", "K2", "K3"]
