import json
import tracemalloc

import pytest

from sasrec_fast.data.reading import files
from sasrec_fast.data.reading.json_list import JsonList
from sasrec_fast.errors import InputError

LONG = files.LONG_LINE + 1


@pytest.mark.parametrize("size", [140_000, LONG])
@pytest.mark.parametrize("piece", ["x", "a, b ", 'say ""hi"" ', "a line, " * 40 + "\n"])
@pytest.mark.parametrize("rows_before", [0, 30])
def test_a_long_cell_is_read(size, piece, rows_before, read):
    cell = piece * (size // len(piece) + 1)
    content = "user,note,item\n" + "v,,c\n" * rows_before + f'u,"{cell}",a\nu,,b\n'
    assert read(content) == {"u": ["a", "b"]} | ({"v": ["c"] * rows_before} if rows_before else {})


@pytest.mark.parametrize("header", ["", "user,item,time,", "user,item,time\n"])
@pytest.mark.parametrize("row", ["u1,i2,3,", "u1,i2,3 ", "u1,i2,3\\n", '"u1","i2","3",'])
def test_a_table_with_no_line_breaks_is_refused(header, row, load):
    with pytest.raises(InputError, match="a line break after each row"):
        load(header + row * (LONG // 7))


def test_a_long_history_is_read(load):
    history = "1 " + "7 8 " * (LONG // 4)
    assert load(history, format="sequences").histories.events == LONG // 4 * 2
    assert load(history + "\n2 7 8\n3 7 8 9\n4 7\n").histories.events == LONG // 4 * 2 + 6


def test_one_long_json_object_is_refused(load):
    with pytest.raises(InputError, match='orient="records"'):
        load(json.dumps({"user": dict.fromkeys(range(LONG // 10), "u")}))


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_list_may_be_longer_than_a_line(indent, read, block_sizes, monkeypatch):
    monkeypatch.setattr(files, "LONGEST_LINE", 300)
    monkeypatch.setattr(files, "SAMPLE_BYTES", 64)
    items = ["}, {", 'a"], [', "b\\", "é\nf"] * 10
    records = [{"user": "u", "item": item, "seen": [{"a": 1}, {"b": 2.5}]} for item in items]
    assert read(" \n" + json.dumps(records, indent=indent, ensure_ascii=False) + "\n") == {"u": items}


def test_a_json_list_is_never_held_whole(write):
    path = write(json.dumps([{"user": "u", "item": "a" * 200}] * 10_000))
    text = JsonList(files.Part(path.name, lambda: path.open("rb")))
    tracemalloc.start()
    try:
        assert sum(block.count(b"\n") for _, block in text.blocks(size=10_000)) == 10_000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("end", "message"),
    [
        ("", "object 2: cut off"),
        (', {"user": "u", "it', "object 3: cut off"),
        (", {'user': 1}]", "object 3: cut off or not valid JSON"),
        (", 7]", "object 3: not a JSON object"),
        ("][]", "goes on after its JSON list"),
    ],
)
def test_a_broken_json_list(end, message, load, block_sizes):
    with pytest.raises(InputError, match=message):
        load('[{"user": "u", "item": "a"}, {"user": "u", "item": "b"}' + end)
