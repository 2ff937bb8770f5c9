import contextlib
import gzip
import random

import pytest

from sasrec_fast.data import read_log
from sasrec_fast.data.reading.dialect import Dialect
from sasrec_fast.errors import InputError

GOOD = "user,item,time\n" + "u,a,1\n" * 8


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("u,b", "2 columns where the table has 3"),
        ("u,b,2,3", "4 columns where the table has 3"),
        ('u,"b,2', "a quote is not closed"),
        ("u," + "b" * 5000 + ",2", "an id is longer"),
    ],
    ids=["short", "long", "quote", "huge id"],
)
def test_a_broken_row_is_reported_by_line(row, problem, load, block_sizes):
    content = f'title\n\n{GOOD}\nu,"c\nd",3\n{row}\nu,e,4\n'
    with pytest.raises(InputError, match=f"log.csv, line 15: {problem}"):
        load(content)
    log = load(content, skip_bad_rows=True)
    assert log.histories.events == 10
    assert [(drop.rows, "line 15" in drop.first) for drop in log.report.dropped] == [(1, True)]


def test_two_stray_quotes_do_not_swallow_the_rows_between(load, block_sizes):
    with pytest.raises(InputError, match="line 10: a stray quote"):
        load(GOOD + 'u,"b,2\nu,c,3\nu,d",4\n')


def test_a_table_with_a_broken_row_is_not_taken_for_one_user_a_line(load):
    for content in ("a x\nb y z\nc x\n", "a,x,4.5\nb,y\nc,x,2.5\n"):
        with pytest.raises(InputError, match="line 2"):
            load(content)


@pytest.mark.parametrize("row", ['{"user": "u", "item": "b"', "[1]", '{"user": "u", "item": {"a": 1}}'])
def test_a_broken_json_line(row, load, block_sizes):
    with pytest.raises(InputError, match="line 4"):
        load('{"user": "u", "item": "a"}\n' * 3 + row + "\n")


def test_rows_that_lack_something_are_counted(load, block_sizes):
    log = load(GOOD + ",b,2\nNA,b,Total\n,,\nu,\\N,3\nu,b,\nuser,item,time\n")
    dropped = {drop.reason: (drop.rows, drop.first.split()[-1]) for drop in log.report.dropped}
    assert dropped == {
        "no user": (2, "10"),
        "no item": (1, "13"),
        "no time": (1, "14"),
        "the header again": (1, "15"),
    }
    assert (log.histories.events, len(log.items)) == (8, 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \n", "is empty"),
        (b"user,item\n", "has no rows"),
        (b"user,item,InvoiceDate\n", "has no rows"),
        (b"user,item,time\nu,a,\n", "--time-col none"),
        (b"a\nb\n", "one column"),
        (gzip.compress(GOOD.encode())[:-9], "damaged or cut off"),
        (b"PAR1 and no more", "damaged or cut off"),
        (b"PK\x03\x04 and no more", "damaged or cut off"),
        (bytes(range(256)), "is not utf-8 text"),
        (bytes(range(32)), "is not text"),
        (b"\xd0\xcf\x11\xe0", "is damaged, or is not a workbook"),
        (b"<!DOCTYPE html>", "web page"),
        ("user,item\nu,é\n".encode() + b"u,\xe9\n", r"is not utf-8 text: see .*u,\\xe9"),
        (GOOD.encode("utf-16")[:-1], "cut off"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_unusable_file_has_its_own_message(content, message, load):
    with pytest.raises(InputError, match=message):
        load(content)


def test_what_is_not_a_file(tmp_path):
    for source, message in [
        (tmp_path / "absent.csv", "does not exist"),
        (tmp_path, "holds no data files"),
        ("", "not a file's name"),
        ("x" * 5000, "cannot read"),
        (7, "must be a path or"),
        ({"user": [1], "item": []}, "differ in length"),
        ({"user": [[1]], "item": [1]}, "not single values"),
    ]:
        with pytest.raises(InputError, match=message):
            read_log(source)


@pytest.mark.parametrize(
    "original",
    [
        'user,item,rating,time\nu1,"a, b",4.5,13/01/2024 10:00\nu2,c,3,2024-01-14T10:00:00Z\n',
        "1::2::5::978300760\n1::3::4::978300761.5\n",
        "1 2 3 4\n2 3 4 5 6 7\n3 1\n",
        '{"user": 1, "item": [2, 3], "time": [4.5, 6]}\n{"user": "a", "item": "b", "time": 7}\n',
    ],
)
def test_mangled_files_load_or_are_refused_but_never_crash(original, load):
    chance = random.Random(0)
    pieces = [bytes([byte]) for byte in b'\n\r\t ,;:"#-/.09e[]{}\0\xff'] + [b"", b"null", "²٣".encode()]
    for _ in range(150):
        content = bytearray(original.encode())
        for _ in range(chance.randint(1, 4)):
            start = chance.randrange(len(content) + 1)
            content[start : start + chance.choice([0, 1, 1, 9])] = chance.choice(pieces)
        with contextlib.suppress(InputError):
            log = load(bytes(content), skip_bad_rows=chance.random() < 0.5)
            log.histories.check(len(log.items))
            assert log.histories.lengths.min() > 0


def test_lines_are_counted_past_cells_that_hold_line_breaks(load, block_sizes):
    log = load("user,item,note\n" + 'u,a,"one\n""two""\nthree"\n' * 9 + ",b,\n" + 'u,c,"x\ny"\n')
    assert (log.histories.events, log.report.dropped[0].first.split()[-1]) == (10, "29")


def test_a_long_cell_is_no_broken_row(read):
    assert read(f'user,item,note\nu,a,"{"x" * 200_000}"\nu,"b" c,\n') == {"u": ["a", '"b" c']}


def test_arrow_and_the_dialect_give_the_same_log(load, by_user, monkeypatch):
    cells = [
        "a",
        '"b"',
        '"c,d"',
        '"e\nf"',
        '"g""h"',
        '5"',
        r'"i\"j"',
        "k\\",
        '"l" m',
        ' "n"',
        '="0"',
        '"',
        "",
    ]
    chance = random.Random(0)
    rows = (["u,{},{}\n".format(*chance.choices(cells, k=2)) for _ in range(2)] for _ in range(150))
    contents = ["user,item,note\nv,a,\n" + "".join(pair) + ",z,\n" for pair in rows]

    def results():
        logs = (load(content, skip_bad_rows=True) for content in contents)
        return [(by_user(log), log.report.dropped) for log in logs]

    quick = results()
    monkeypatch.setattr(Dialect, "for_arrow", lambda *_: None)
    assert quick == results()
