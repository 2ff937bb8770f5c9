"""What warehouses and data lakes export."""

import json
import shutil
import struct
import sys
from datetime import datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet
import pytest

from sasrec_fast.data import read_log
from sasrec_fast.data.ids import id_text
from sasrec_fast.errors import InputError, MissingExtraError

EVENTS = {"user": ["u", "u", "v"], "item": ["a", "b", "c"], "time": [1, 2, 3]}
HISTORIES = {"u": ["a", "b"], "v": ["c"]}
FAR_DATES = {
    "user": ["u"] * 3,
    "item": ["last", "second", "first"],
    "time": [datetime(9999, 12, 31), datetime(2024, 1, 1, microsecond=2), datetime(2024, 1, 1)],
}


@pytest.fixture
def delta(tmp_path):
    """Writes to one Delta Lake table, and gives its folder."""
    deltalake = pytest.importorskip("deltalake")

    def write(columns, **options):
        deltalake.write_deltalake(tmp_path / "my table", pa.table(columns), **options)
        return tmp_path / "my table"

    return write


@pytest.mark.parametrize("partition", [None, "user", "day"])
def test_a_delta_table_is_read_without_its_removed_files(partition, delta, by_user):
    events = EVENTS | {"day": ["1 May", "2/5", "3%"]}
    delta(events, partition_by=partition)
    log = read_log(delta(events, mode="overwrite", partition_by=partition))
    assert by_user(log) == HISTORIES and "Delta Lake, version 1" in log.report.lines()[0]


def test_a_delta_table_keeps_the_order_of_its_appends_and_may_gain_columns(delta, by_user):
    for item in "abcdef":
        delta({"user": [{"id": "u"}], "item": [item]}, mode="append")
    folder = delta(
        {"user": [{"id": "u"}], "item": ["g"], "note": ["new"]}, mode="append", schema_mode="merge"
    )
    assert by_user(read_log(folder)) == {"u": list("abcdefg")}


def test_a_delta_table_that_cannot_be_read_whole_is_refused(delta, tmp_path, monkeypatch):
    folder = delta(EVENTS, partition_by="user")
    for piece in (folder / "user=u", tmp_path, shutil.make_archive(tmp_path / "packed", "zip", folder)):
        with pytest.raises(InputError, match="give the folder that holds _delta_log"):
            read_log(piece)
    shutil.rmtree(folder / "user=v")
    with pytest.raises(InputError, match="is damaged"):
        read_log(folder)
    features = {"readerFeatures": ["deletionVectors"], "writerFeatures": ["deletionVectors"]}
    protocol = {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}}
    (folder / "_delta_log" / f"{1:020}.json").write_text(json.dumps(protocol))
    with pytest.raises(InputError, match=r"(?i)deletionVectors.*\n.*plain Parquet"):
        read_log(folder)
    (folder / "_delta_log" / f"{1:020}.json").write_text("{cut")
    with pytest.raises(InputError, match="is damaged"):
        read_log(folder)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(MissingExtraError, match=r"\[delta\]"):
        read_log(folder)


@pytest.mark.parametrize(
    ("mark", "kind"),
    [
        ("metadata/v2.metadata.json", "Iceberg"),
        ("metadata/00001-9c12d441-03fe.gz.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
    ],
)
def test_other_lake_tables_are_refused(mark, kind, write, tmp_path, by_user):
    write("{}", f"table/{mark}")
    part = write("user,item\nu,a\n", "table/data/day=1/part-0.csv")
    for folder in part.parents[:4]:
        with pytest.raises(InputError, match=f"{kind} table.*\n.*plain Parquet"):
            read_log(folder)
    assert by_user(read_log(part)) == {"u": ["a"]}


@pytest.mark.parametrize("scale", [0, 3, 9, 18])
def test_decimal_ids_are_whole_numbers(scale, tmp_path, by_user):
    def decimals(*values):
        return pa.array(
            [None if value is None else Decimal(value) for value in values], pa.decimal128(38, scale)
        )

    columns = {"user": decimals(17850, 17850, None), "item": decimals(100, 0, 7), "time": decimals(1, 0, 2)}
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "log.parquet")
    log = read_log(tmp_path / "log.parquet")
    assert by_user(log) == {"17850": ["0", "100"]} and not log.report.notes
    assert list(map(id_text, columns["item"].to_pylist())) == ["100", "0", "7"]


def test_sparks_far_dates_sort_last(tmp_path, by_user):
    as_spark = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pyarrow.parquet.write_table(pa.table(FAR_DATES), tmp_path / "log.parquet", **as_spark)
    assert by_user(read_log(tmp_path / "log.parquet")) == {"u": ["first", "second", "last"]}


def test_sparks_far_dates_sort_last_in_a_delta_table(delta, by_user):
    folder = delta(FAR_DATES)
    [file] = folder.glob("*.parquet")
    pyarrow.parquet.write_table(pa.table(FAR_DATES), file, use_deprecated_int96_timestamps=True)
    assert by_user(read_log(folder)) == {"u": ["first", "second", "last"]}


def test_pzstd_puts_an_index_before_each_frame(read):
    frames = [pa.compress(text, "zstd", asbytes=True) for text in (b"user,item\nu,a\nu,", b"b\nv,c\n")]
    assert read(b"".join(struct.pack("<3I", 0x184D2A50, 4, len(f)) + f for f in frames)) == HISTORIES
