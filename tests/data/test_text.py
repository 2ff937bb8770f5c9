"""No encoding is guessed, in a log, an items file or a list of ids."""

import gzip

import pytest

from sasrec_fast.cli.options import listed
from sasrec_fast.data import ReadOptions, read_items, read_log
from sasrec_fast.errors import InputError

READERS = {
    "log": (
        "user,item\nu,{}\n",
        lambda path, name: read_log(path, ReadOptions(encoding=name)).items.tolist(),
    ),
    "items": ("item,title\n{},x\n", lambda path, name: list(read_items(path, encoding=name).titles)),
    "list": ("{}\r\n\r\n", lambda path, name: listed((), str(path), name)),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("encoding", "item"),
    [
        ("cp1251", "чай"),
        ("cp866", "пиво"),
        ("cp1250", "żółć"),
        ("shift_jis", "緑茶"),
        ("mac_roman", "café"),
        ("cp1252", "café"),
        ("utf-16-le", "café"),
        ("utf-16-be", "tea"),
    ],
)
def test_another_encoding_must_be_named(reader, encoding, item, write):
    content, read = READERS[reader]
    path = write(content.format(item).encode(encoding))
    with pytest.raises(InputError, match="--encoding"):
        read(path, None)
    assert read(path, encoding) == [item]


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_names_it(reader, encoding, write):
    content, read = READERS[reader]
    path = write(content.format("чай").encode(encoding))
    assert read(path, None) == read(path, "cp1251") == ["чай"]


def test_a_late_byte_is_refused_too(load):
    with pytest.raises(InputError, match=r"(?s)caf\\xe9.*--encoding"):
        load(gzip.compress(b"user,item\n" + b"a,x\n" * 70_000 + b"b,caf\xe9\n"))


@pytest.mark.parametrize("encoding", ["klingon", "rot13", "a\0"])
def test_an_unknown_encoding(encoding, load):
    with pytest.raises(InputError, match="unknown text encoding"):
        load("user,item\nu,a\n", encoding=encoding)
