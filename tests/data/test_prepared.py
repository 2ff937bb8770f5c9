import errno
import os

import numpy as np
import pytest

from sasrec_fast.data import (
    Ids,
    ReadOptions,
    generated_like,
    leave_one_out,
    prepare,
    read_log,
    read_split,
    write_csv,
)
from sasrec_fast.errors import InputError

CONTENT = "user,item,time\nv,b,2.5\nu,é,3\nu,b,1\n,b,1\nu,a,2\nu,b,4\n"


@pytest.fixture
def stored(write, tmp_path):
    prepare(write(CONTENT), tmp_path / "out" / "log")
    return tmp_path / "out" / "log"


@pytest.mark.parametrize("options", [ReadOptions(), ReadOptions(drop_repeats=True, min_item_events=2)])
def test_prepared_is_the_same_as_read(options, tmp_path, block_sizes):
    write_csv(generated_like("large", 1e-5), tmp_path / "log.csv")
    prepare(tmp_path / "log.csv", tmp_path / "log", options)
    direct, mapped = read_log(tmp_path / "log.csv", options), read_log(tmp_path / "log")
    assert (mapped.histories, mapped.users, mapped.items) == (direct.histories, direct.users, direct.items)
    assert np.array_equal(mapped.times, direct.times)
    assert (mapped.report.dropped, mapped.report.steps) == (direct.report.dropped, direct.report.steps)
    assert leave_one_out(mapped).train == leave_one_out(direct).train
    assert sorted(os.listdir(tmp_path)) == ["log", "log.csv"]


def test_training_events_are_mapped_not_copied(stored):
    assert not read_split(stored).train.items.flags.writeable


def test_filters_and_other_catalogues_do_not_use_the_stored_training_events(stored):
    assert read_split(stored, catalogue=Ids("ba")).train.tolist() == [[1, 2], [1]]
    assert read_split(stored, ReadOptions(min_item_events=2)).train.tolist() == [[1, 1], [1]]
    with pytest.raises(InputError, match="--time-col comes too late"):
        read_log(stored, ReadOptions(time_col="none"))


def test_format_1_stays_readable(write, by_user):
    header = (
        b'{"version": 1, "checksum": 2337085335, "fingerprint": "ff90199575b1bbc3c456238b4900d968", '
        b'"sizes": {"offsets": 2, "items": 3, "train_items": 1, "times": 0, '
        b'"user_offsets": 2, "user_utf8": 1, "item_offsets": 3, "item_utf8": 2}, '
        b'"report": {"source": "a.csv", "dropped": [], "steps": [], "notes": []}}'
    )
    content = b"\x89sasrec-fast log" + len(header).to_bytes(8, "little") + header
    arrays = [
        ([0, 3], "<i8"),
        ([2, 1, 2], "<i4"),
        ([2], "<i4"),
        ([], "<i8"),
        ([0, 1], "<i8"),
        (list(b"u"), "u1"),
    ]
    for values, kind in [*arrays, ([0, 1, 2], "<i8"), (list(b"ab"), "u1")]:
        content += bytes(-len(content) % 64) + np.array(values, kind).tobytes()
    assert by_user(read_log(write(content))) == {"u": ["b", "a", "b"]}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-1], "cut off"),
        (lambda content: content[:30], "cut off"),
        (lambda content: content[:-1] + b"x", "fingerprint"),
        (lambda content: content.replace(b'"version": 1', b'"version": 2'), "format version 2"),
    ],
)
def test_damage_is_noticed(damage, message, stored):
    stored.write_bytes(damage(stored.read_bytes()))
    with pytest.raises(InputError, match=message):
        read_log(stored)


def test_a_full_disk_leaves_the_old_file_whole(stored, write, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = stored.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="No space left"):
        prepare(write("user,item\nx,y\n"), stored)
    assert stored.read_bytes() == before and os.listdir(stored.parent) == ["log"]


def test_only_a_prepared_log_is_replaced(stored, write, by_user):
    source, open_log = write("user,item\nx,y\n"), read_log(stored)
    assert by_user(prepare(source, stored)) == {"x": ["y"]}
    assert by_user(open_log)["u"] == ["b", "a", "é", "b"]
    for other in (source, stored.parent):
        with pytest.raises(InputError, match="left alone"):
            prepare(source, other)


@pytest.mark.parametrize("array", ["times", "training events"])
def test_damage_that_leaves_every_index_valid_is_noticed(array, write, tmp_path):
    rows = "".join(f"u,{item},{time}\n" for time, item in enumerate("abcdef", 100))
    log = prepare(write("user,item,time\n" + rows), tmp_path / "whole.log")
    values = log.times if array == "times" else log.stored_train.items
    whole, part = (tmp_path / "whole.log").read_bytes(), values.tobytes()
    start = whole.rindex(part)
    damaged = whole[:start] + values[::-1].tobytes() + whole[start + len(part) :]
    with pytest.raises(InputError, match="do not match their checksum"):
        read_log(write(damaged, "damaged.log"))
