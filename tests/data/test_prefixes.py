"""RecBole's rows of prefixes give each event once."""

import pytest

from sasrec_fast.data import read_log

HEADER = "user_id:token\titem_id_list:token_seq\titem_id:token\n"


def inter(*rows):
    return HEADER + "".join(row.replace("|", "\t") + "\n" for row in rows)


@pytest.mark.parametrize(
    "rows",
    [
        ("1|1|2", "1|1 2|3", "1|1 2 3|4"),
        ("1||1", "1|1|2", "1|1 2|3", "1|1 2 3|4"),
        ("1|1 2 3|4", "1|1 2|3", "1|1|2"),
        ("1|1 2|3", "1|1|2", "1|1 2 3|4"),
        ("1|1|2", "1|1 2|3", "1|2 3|4"),
        ("1|1 2 3|4",),
        ("1|1|2", "1|3|4"),
    ],
    ids=["in order", "from nothing", "longest first", "shuffled", "windows", "one row", "two sessions"],
)
def test_no_item_is_lost_or_doubled(rows, read, block_sizes):
    assert read(inter(*rows, "2|5|5", "2|5 5|5")) == {"1": list("1234"), "2": list("555")}


def test_typed_lists_with_times(by_user):
    log = read_log({"user_id": [1, 1], "item_id_list": [[9], [9, 2]], "item_id": [2, 3], "ts": [5, 6]})
    assert (by_user(log), log.times.tolist()) == ({"1": ["9", "2", "3"]}, [5, 5, 6])


def test_a_held_out_file_gives_only_its_targets(write, by_user):
    assert by_user(read_log(write(inter("1|1 2 3|4")), held_out=True)) == {"1": ["4"]}
