"""RecBole's rows of prefixes give each event once."""

import pytest

from sasrec_fast.data import SplitOptions, read_log, read_split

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


def test_held_out_files_repeat_no_event_and_keep_a_new_users_prefix(write, by_user):
    train, validation = write(inter("1|1|2", "1|1 2|3"), "a"), write(inter("1|1 2 3|4"), "b")
    files = SplitOptions(validation_data=validation, test_data=write(inter("1|1 2 3 4|5", "2|3 1|2"), "c"))
    split = read_split(train, split=files)
    assert by_user(split.log) == {"1": list("12345"), "2": list("312")}
    assert split.log.items.texts(split.test.targets) == ["5", "2"]
