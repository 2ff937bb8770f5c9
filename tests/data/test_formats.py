"""One small log, saved in every way, gives the same histories."""

import bz2
import gzip
import io
import json
import lzma
import zipfile
from datetime import date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from sasrec_fast.data import ReadOptions, read_log
from sasrec_fast.errors import InputError

NAMES = ("user_id", "item_id", "rating", "timestamp")
ROWS = [
    ("u2", "7", 4.5, 978300762),
    ("u1", "café", 3.0, 978300761),
    ("u2", "007", 5.0, 978300760),
    ("u1", "7", 1.0, 978300761),
    ("u3", "tea", 2.0, 978300700),
    ("u1", "007", 4.0, 978300759),
]
EXPECTED = {"u1": ["007", "café", "7"], "u2": ["007", "7"], "u3": ["tea"]}
RECORDS = [dict(zip(NAMES, row, strict=True)) for row in ROWS]
COLUMNS = {name: [record[name] for record in RECORDS] for name in NAMES}


def text(delimiter=",", header=NAMES, rows=ROWS, cell="{}", end="\n"):
    return "".join(delimiter.join(map(cell.format, row)) + end for row in [header, *rows] if row)


def zipped(**members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def parquet(columns):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pa.table(columns), buffer, row_group_size=4)
    return buffer.getvalue()


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


UNICODE = ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
SAVED = {
    **{
        f"{d!r}{', no header' * (not h)}": text(d, h)
        for d in (",", "\t", ";", "::", " ", "|")
        for h in (NAMES, None)
    },
    "RecBole": text("\t", ("user_id:token", "item_id:token", "rating:float", "TIMESTAMP:FLOAT")),
    "aligned": text("  \t", cell="{:>12}"),
    "CRLF": text(end="\r\n"),
    "CR": text(end="\r"),
    "no last line end": text()[:-1],
    "blank rows": "\n" + text(end="\n\n  \n,,,\n"),
    "title": "Sales, by day\nExported: 2024-01-01\n\n" + text(),
    "comment and no header": "# made on Monday\n" + text(header=None),
    "sep line": "sep=;\n" + text(";"),
    "code fence": "```csv\n" + text() + "```\n",
    "decimal commas": text(";", None).replace(".", ","),
    "quoted": text(cell='"{}"'),
    "spaced and quoted": text(", ", cell='"{}"'),
    "padded": text(cell=" {} "),
    "trailing delimiter": text(end=",\n"),
    "capitals": text(header=("USER ID", "Item-Id", "Rating", "TimeStamp")),
    "reversed": text(header=NAMES[::-1], rows=[row[::-1] for row in ROWS]),
    "index column": text(header=("", *NAMES), rows=[(n, *row) for n, row in enumerate(ROWS)]),
    "long cells": text(
        header=(*NAMES, "note"), rows=[(*row, '"one, ""two""\nthree\n\nfour"') for row in ROWS]
    ),
    "inch marks": text(header=(*NAMES, "note"), rows=[(*row, '5" screen') for row in ROWS]),
    "joined files": "\ufeff" + text(rows=ROWS[:2]) + "\ufeff" + text(rows=ROWS[2:]),
    "decomposed accents": text().replace("é", "e\u0301"),
    **{name: ("\ufeff" + text()).encode(name) for name in UNICODE},
    "gzip": gzip.compress(text().encode()),
    "bzip2": bz2.compress(text().encode(), 1),
    "xz": lzma.compress(text().encode()),
    "zstd": pa.compress(text().encode(), "zstd", asbytes=True),
    "zip": zipped(**{"a.csv": text(), "__MACOSX/._a.csv": "\0\5", "README": "Hello"}),
    "zip of parts": zipped(**{"p10.csv": text(rows=ROWS[3:]), "p9.csv": text(rows=ROWS[:3])}),
    "zip of a data set": zipped(**{"ml/ratings.csv": text(), "ml/movies.csv": "movieId,title\n7,Seven\n"}),
    "Parquet": parquet(COLUMNS),
    "zipped Parquet": zipped(**{"a.parquet": parquet(COLUMNS)}),
    "JSON Lines": json_lines(RECORDS),
    "JSON Lines with blanks": json_lines(RECORDS).replace("\n", "\n\n"),
    "JSON list": json.dumps(RECORDS, indent=1),
    "nested JSON": json_lines({"user": {"id": u}, "item": {"id": i}, "ts": t} for u, i, _, t in ROWS),
    "JSON histories": json_lines({"user": user, "items": items} for user, items in EXPECTED.items()),
    "Parquet histories": parquet({"user": list(EXPECTED), "items": list(EXPECTED.values())}),
    "one user a line": "u1 007 café 7\nu2 007 7\nu3 tea\n",
    "one user a line, with commas": "u1,007,café,7\nu2,007,7\nu3,tea\n",
    "pairs": "".join(f"{user} {item}\n" for user, items in EXPECTED.items() for item in items),
}


@pytest.mark.parametrize("way", SAVED)
def test_files(way, read, block_sizes):
    assert read(SAVED[way]) == EXPECTED


def test_folder_of_parts_in_several_formats(write, by_user):
    write(text(rows=ROWS[:2]), "parts/part-2.csv")
    write(text(header=None, rows=ROWS[2:3]), "parts/part-3.csv")
    write("", "parts/part-4.csv")
    write(parquet({name: COLUMNS[name][3:] for name in NAMES[::-1]}), "parts/part-10.parquet")
    assert by_user(read_log(write("", "parts/_SUCCESS").parent)) == EXPECTED


def test_one_file_of_an_archive(write, by_user):
    archive = write(zipped(**{"d/a.csv": text(), "d/b.csv": "x,y\n1,2\n"}), "all.zip")
    assert by_user(read_log(archive / "d/a.csv")) == EXPECTED
    with pytest.raises(InputError, match="not parts of one log"):
        read_log(archive)


def test_a_folder_that_holds_a_split_is_not_merged(write):
    write(text(), "split/test.csv")
    with pytest.raises(InputError, match="--test-data"):
        read_log(write(text(), "split/train.csv").parent)


@pytest.mark.parametrize(
    "table", [COLUMNS, RECORDS, ROWS, pa.table(COLUMNS)], ids=["dict", "dicts", "tuples", "Arrow"]
)
def test_tables(table, by_user, block_sizes):
    assert by_user(read_log(table)) == EXPECTED


def test_pandas(by_user):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(COLUMNS).assign(other=[1, "a", None, {}, [], 2.5])
    dated = frame.assign(timestamp=pd.to_datetime(frame.timestamp, unit="s", utc=True))
    for table in (frame, dated, frame.astype({"item_id": "category"}), frame.set_index("user_id")):
        assert by_user(read_log(table)) == EXPECTED
    floats = pd.DataFrame({"user": [17850.0, None, 17850.0], "item": [1, "b", "007"]})
    assert by_user(read_log(floats)) == {"17850": ["1", "007"]}


def test_polars(by_user):
    pl = pytest.importorskip("polars")
    frame = pl.DataFrame(COLUMNS)
    for table in (frame, frame.lazy(), frame.cast({"item_id": pl.Categorical, "timestamp": pl.UInt32})):
        assert by_user(read_log(table)) == EXPECTED


def test_ids_that_floats_have_rounded_are_refused():
    with pytest.raises(InputError, match="too large to be exact"):
        read_log({"user": np.array([2**24 + 2, 5], np.float32), "item": [1, 2]})


def test_options_settle_what_cannot_be_guessed(read, write, by_user):
    assert read(
        "кто~что\nя~чай\n".encode("cp1251"), encoding="cp1251", delimiter="~", user_col="кто", item_col="2"
    ) == {"я": ["чай"]}
    assert read("1 5 6\n2 6 7\n", format="sequences") == {"1": ["5", "6"], "2": ["6", "7"]}
    assert read("user,item\nb,c\n", header=False) == {"b": ["c"], "user": ["item"]}
    assert by_user(read_log(write(text("\t")), ReadOptions(format="tsv"))) == EXPECTED


REAL = {
    "ml-1m.txt.gz": (999_611, 6_040, 3_416),
    "games.txt.gz": (287_107, 31_013, 23_715),
    "beauty-5core.txt.gz": (198_502, 22_363, 12_101),
    "sports-5core.txt.gz": (296_337, 35_598, 18_357),
    "raw/ratings.csv": (100_836, 610, 9_724),
    "raw/ratings.dat": (50_440, 331, 3_077),
    "raw/u.data": (20_000, 459, 1_410),
    "raw/ml-100k.inter": (20_000, 459, 1_410),
    "raw/amazon-ratings-no-header.csv": (5_000, 4_929, 299),
    "raw/amazon-reviews.jsonl": (3_176, 406, 31),
    "raw/diginetica-views.csv": (12_391, 2_986, 7_139),
    "raw/online-retail.csv.gz": (541_909 - 10_624, 4_339 + 2_192, 3_941),  # returns; guests' invoices
}


@pytest.mark.parametrize("name", REAL)
def test_real_logs_need_no_options(name, real_file):
    log = read_log(real_file(f"data/{name}"))
    assert (log.histories.events, len(log.users), len(log.items)) == REAL[name]
    assert (log.times is not None) == name.startswith("raw/")


@pytest.mark.parametrize(
    ("name", "delimiter", "columns"),
    [
        ("ratings.csv", ",", "userId movieId timestamp"),
        ("diginetica-views.csv", ";", "session_id item_id timeframe"),
    ],
)
def test_real_histories_agree_with_pandas(name, delimiter, columns, real_file, by_user):
    (user, item, time), path = columns.split(), real_file(f"data/raw/{name}")
    frame = pytest.importorskip("pandas").read_csv(path, sep=delimiter, dtype={user: str, item: str})
    assert (
        by_user(read_log(path))
        == frame.sort_values(time, kind="stable").groupby(user)[item].agg(list).to_dict()
    )


@pytest.mark.parametrize("delimiter", [",", "\t", ";", "|"])
@pytest.mark.parametrize("options", [{}, {"format": "sequences"}])
def test_ids_on_a_users_line_keep_their_spaces(delimiter, options, read, block_sizes):
    histories = {
        "Ann Lee": ["red mug", "tea"],
        "u2": ["tea"],
        "u3": ["jam", "red mug", "tea", "big blue pot"],
    }
    lines = [delimiter.join([user, *items]) + "\n" for user, items in histories.items()]
    assert read("".join(lines), **options) == histories


@pytest.mark.parametrize(
    "content",
    [
        "u: 1, 2, 3\nv: 2\n",
        "u\t1,2,3\nv\t2\n",
        "u,1|2|3\nv,2\n",
        "u,1 2,3\nv,2\n",
        "u,[1,2,3]\nv,[2]\n",
        "u,1,2,3\n\nv,2,,\n",
        '"u","1","2","3"\n\n"v","2"\n',
        "user,items\nu,\"['1', '2', '3']\"\nv,['2']\n",
    ],
)
def test_ways_to_list_a_users_items(content, read):
    assert read(content, format="sequences") == {"u": ["1", "2", "3"], "v": ["2"]}


def test_a_users_line_is_split_as_told_and_its_quotes_are_checked(read):
    assert read("u 1::a,b::c\n", format="sequences", delimiter="::") == {"u 1": ["a,b", "c"]}
    assert read('u,"mug, red",tea\n', format="sequences") == {"u": ["mug, red", "tea"]}
    with pytest.raises(InputError, match="line 2: a quote is not closed"):
        read('u,a,b\nv,"a,b\n', format="sequences")


def test_an_empty_list_of_items_is_counted(load, by_user):
    log = load(json_lines([{"user": "v", "items": []}, {"user": "u", "items": ["a", "b"]}]))
    assert by_user(log) == {"u": ["a", "b"]}
    assert [(drop.reason, drop.rows) for drop in log.report.dropped] == [("no item", 1)]


def test_times_in_a_pandas_index(by_user):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"user": "u", "item": ["b", "a"]}, pandas.to_datetime(["2024-02", "2024-01"]))
    indexed = frame.rename_axis("ts").set_index("user", drop=False, append=True)
    assert by_user(read_log(frame)) == by_user(read_log(indexed)) == {"u": ["a", "b"]}


def test_a_polars_column_that_arrow_lacks(by_user):
    polars = pytest.importorskip("polars")
    frame = polars.DataFrame({"user": ["u"], "item": polars.Series([2**100], dtype=polars.Int128)})
    assert by_user(read_log(frame)) == {"u": [str(2**100)]}


def test_a_plain_date_does_not_cut_the_times_after_it(by_user):
    times = [date(2024, 1, 1), datetime(2024, 1, 1, 5), datetime(2024, 1, 1, 3)]
    assert by_user(read_log({"user": ["u"] * 3, "item": list("acb"), "ts": times})) == {"u": list("abc")}


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize(
    ("cell", "item"),
    [
        (r'"12\" pizza"', '12" pizza'),
        (r'"pizza 12\""', 'pizza 12"'),
        (r'"12\", \"thin\" \\ hot"', r'12", "thin" \ hot'),
        (r'"C:\dir\"', "C:\\dir\\"),
        (r'"a\""b"', r"a\"b"),
        ('="007"', "007"),
        ('"=""007"""', "007"),
        ('"a=""b"""', 'a="b"'),
        ('"Weird" Al', '"Weird" Al'),
        ('"12" or 14"', '"12" or 14"'),
        ("'Heroes'", "'Heroes'"),
    ],
)
def test_quotes_do_not_alter_an_id(cell, item, delimiter, read, block_sizes):
    rows = [("u", "a", 1), ("u", "b", 2), ('"u"', cell, 3), ("u", "c", 4)]
    assert read(text(delimiter, ("user", "item", "time"), rows)) == {"u": ["a", "b", item, "c"]}


@pytest.mark.parametrize("cell", ["'{}'", '="{}"', '"=""{}"""'])
@pytest.mark.parametrize("header", [NAMES, None])
@pytest.mark.parametrize("delimiter", [",", ", ", "\t", " "])
def test_every_cell_in_other_quotes(cell, header, delimiter, read, block_sizes):
    assert read(text(delimiter, header, cell=cell)) == EXPECTED
    lines = text(delimiter, None, [(user, *items) for user, items in EXPECTED.items()], cell)
    assert read(lines, format="sequences") == EXPECTED


def test_what_single_quotes_may_hold(read):
    items = {"'mug, red'": "mug, red", "'O''Neil'": "O'Neil", r"'it\'s'": "it's", "'5\" pot'": '5" pot'}
    assert read("user,item\n" + "".join(f"u,{cell}\n" for cell in items)) == {"u": list(items.values())}
    assert read("user,item\nu,a\nu,b\nu,'mug, red'\n") == {"u": ["a", "b", "mug, red"]}
    assert read("user,item\n'007,'tis\n'007,rockin'\n") == {"'007": ["'tis", "rockin'"]}


@pytest.mark.parametrize(
    "files",
    [
        {
            "user_id=ann%20lee/p.csv": "item,ts\nb,2\na,1\n",
            "user_id=__HIVE_DEFAULT_PARTITION__/p.csv": "item,ts\nc,1\n",
        },
        {"user_id=ann lee/p.csv": "item_id\na\nb\n"},
        {"user_id=ann lee/p.csv": "b,1700000002\na,1700000001\n"},
        {"user_id=other/p.csv": "user_id,item\nann lee,a\nann lee,b\n"},
        {f"user=ann lee/item={item}/p.parquet": parquet({"ts": [ts]}) for item, ts in (("b", 2), ("a", 1))},
        {
            "shop=1/day=2024-02-01/p.parquet": parquet({"user": ["ann lee"], "item": ["b"]}),
            "shop=2/day=2024-01-31/p.jsonl": '{"user": "ann lee", "item": "a"}',
        },
        {
            "shop=1/year=2024/month=2/day=1/p.csv": "user,item\nann lee,b\n",
            "shop=2/year=2024/month=1/day=31/p.csv": "user,item\nann lee,a\n",
        },
        {
            "dt=2024-03-01/p.csv": "user,item,bought\nann lee,b,2024-01-14\n",
            "dt=2024-03-02/p.csv": "user,item,bought\nann lee,a,2024-01-13\n",
        },
    ],
    ids=["user", "one column", "no header", "in both", "item", "day", "date in pieces", "day of the export"],
)
def test_a_value_in_a_folders_name_is_a_column(files, write, tmp_path, by_user):
    for name, content in files.items():
        write(content, f"lake/{name}")
    for source in (tmp_path / "lake", write(zipped(**files), "lake.zip")):
        assert by_user(read_log(source)) == {"ann lee": ["a", "b"]}
