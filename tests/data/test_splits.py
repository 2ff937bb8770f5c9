import tracemalloc

import numpy as np
import pytest

from sasrec_fast.data import Histories, Ids, Log, SplitOptions, leave_one_out, read_log, read_split
from sasrec_fast.errors import InputError

DAY = 86_400
TEN_DAYS = {"user": ["u"] * 10, "item": list("abcdefghij"), "time": [1704067200 + DAY * n for n in range(10)]}


def table(**histories):
    return [{"user": user, "item": item} for user, items in histories.items() for item in items]


def shown(split):
    """The training histories, then each held-out set as "input>target"."""

    def letters(rows):
        return "".join(split.log.items.texts([row])[0] if row else "?" for row in rows)

    held = (
        [
            f"{letters(items)}>{letters([target])}"
            for items, target in zip(cases.inputs, cases.targets, strict=True)
        ]
        for cases in (split.validation, split.test)
    )
    return [letters(items) for items in split.train], *held


def test_leave_one_out():
    split = read_split(table(u="a", v="abcde", w="ab", x="cba"))
    assert shown(split) == (["a", "abc", "ab", "c"], ["abc>d", "c>b"], ["abcd>e", "cb>a"])
    assert split.log.users.texts(split.test.users) == ["v", "x"]
    assert shown(split.refit()) == (["a", "abcde", "ab", "cba"], [], [])


def test_the_order_of_users_in_the_file_changes_nothing():
    one, other = read_log(table(u="abc", v="dca")), read_log(table(v="dca", u="abc"))
    assert (one.histories, one.items, one.fingerprint) == (other.histories, other.items, other.fingerprint)
    assert one.fingerprint != read_log(table(u="abc", v="dac")).fingerprint


def test_an_unknown_target_stays_the_target():
    split = read_split(table(u="azbcy"), catalogue=Ids("cba"))
    assert shown(split) == (["ab"], ["ab>c"], ["abc>?"])
    assert (split.log.unknown_events, split.log.unknown_items) == (2, 2)


def test_new_items_leave_old_rows_alone():
    split = read_split(table(u="azbcy"), catalogue=Ids("cxba"), grow=True)
    assert split.log.items.tolist() == list("cxbayz")
    assert shown(split) == (["azb"], ["azb>c"], ["azbc>y"])


@pytest.mark.parametrize(
    "cuts",
    [
        (0.7, 0.8),
        ("70%", "80%"),
        ("2024-01-08", "8 Jan 2024 0:00:00.5"),
        (1704067200 + 7 * DAY, "1704758400"),
    ],
)
@pytest.mark.parametrize(
    ("targets", "tested"),
    [("last", ["abcdefghi>j"]), ("first", ["abcdefgh>i"]), ("every", ["abcdefgh>i", "abcdefghi>j"])],
)
def test_ten_events_cut_seven_one_two(cuts, targets, tested):
    split = read_split(
        TEN_DAYS, split=SplitOptions(validation_from=cuts[0], test_from=cuts[1], targets=targets)
    )
    assert shown(split) == (["abcdefg"], ["abcdefg>h"], tested)


def test_a_cut_in_time_is_the_same_for_everyone():
    rows = {"user": list("uuuvvwwwx"), "item": list("abcdefghi"), "time": [1, 2, 3, 1, 9, 5, 6, 9, 9]}
    split = read_split(rows, split=SplitOptions(validation_from=5, test_from=9))
    assert shown(split) == (["abc", "d", "", ""], ["f>g"], ["d>e", "fg>h"])


def test_the_default_cuts_hold_out_a_tenth_each():
    assert shown(read_split(TEN_DAYS, split=SplitOptions("time"))) == (
        ["abcdefgh"],
        ["abcdefgh>i"],
        ["abcdefghi>j"],
    )


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (table(u="abc"), {"method": "time"}, "no time column"),
        (TEN_DAYS, {"test_from": "2030-01-01"}, "a period is empty. The log runs from 2024-01-01"),
        (TEN_DAYS, {"validation_from": 0.9, "test_from": 0.5}, "after the test"),
        (TEN_DAYS, {"test_from": "01/02/2024"}, "ambiguous"),
        (TEN_DAYS, {"test_from": "120%"}, "between 0% and 100%"),
        (TEN_DAYS | {"time": range(10)}, {"test_from": "2024-01-05"}, "plain numbers"),
        (TEN_DAYS, {"method": "none", "test_from": 0.5}, "belong to --split time"),
        (table(u="abc"), {"test_data": table(u="abcd")}, "training events again"),
    ],
)
def test_impossible_splits(source, options, message):
    with pytest.raises(InputError, match=message):
        read_split(source, split=SplitOptions(**options))


def test_own_files_are_used_unchanged():
    options = SplitOptions(validation_data=table(v="x", u="y"), test_data=table(new="a", u="z", w="a"))
    split = read_split(table(u="abc", v="b", w="cb"), split=options)
    assert shown(split) == (["abc", "b", "cb", ""], ["abc>y", "b>x"], ["abcy>z", "cb>a"])


def test_own_files_that_overlap_in_time_are_pointed_out():
    split = read_split(
        TEN_DAYS, split=SplitOptions(test_data={"user": ["u"], "item": ["z"], "time": [1704067201]})
    )
    assert "older than their last training event" in split.log.report.notes[-1]


def test_samples_and_blocks_of_held_out_cases():
    test = read_split(table(**{user: "abcde" for user in "pqrstuvw"})).test
    assert np.concatenate([block.users for block in test.blocks(8)]).tolist() == list(range(8))
    assert [len(block) for block in test.blocks(8)] == [2] * 4
    assert len(set(test.sample(3, seed=1).users)) == 3
    assert test.sample(3, seed=1).users.tolist() == test.sample(3, seed=1).users.tolist()


def test_a_split_holds_one_copy_of_the_events():
    histories = Histories(np.ones(100 * 200, np.int32), np.arange(101) * 200)
    log = Log(histories, Ids.numbered(100, first=0), Ids("a"))
    leave_one_out(log)  # loads whatever NumPy imports on first use
    tracemalloc.start()
    split = leave_one_out(log)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert split.train.items.nbytes <= held < 1.2 * histories.items.nbytes
