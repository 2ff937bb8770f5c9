import random
from collections import Counter

import pytest

from sasrec_fast.data import ReadOptions, read_log
from sasrec_fast.errors import InputError


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("mode", ["one-pass", "fixed-point"])
def test_reading_and_filtering_agree_with_plain_python(seed, mode, by_user, block_sizes):
    chance = random.Random(seed)
    rows = [
        (f"u{chance.randrange(12)}", f"i{chance.randrange(14)}", chance.randint(1, 5), chance.randrange(9))
        for _ in range(80)
    ]
    options = ReadOptions(
        min_rating=2, drop_repeats=True, min_user_events=4, min_item_events=3, min_count_mode=mode
    )
    log = read_log([dict(zip(("user", "item", "rating", "time"), row, strict=True)) for row in rows], options)

    rows = sorted((row for row in rows if row[2] >= 2), key=lambda row: (len(row[0]), row[0], row[3]))
    rows = [row for n, row in enumerate(rows) if not n or row[:2] != rows[n - 1][:2]]
    for _ in range(1 if mode == "one-pass" else len(rows)):
        users, items = Counter(row[0] for row in rows), Counter(row[1] for row in rows)
        rows = [row for row in rows if users[row[0]] >= 4 and items[row[1]] >= 3]
    assert by_user(log) == {user: [row[1] for row in rows if row[0] == user] for user, *_ in rows}
    assert log.times.tolist() == [row[3] for row in rows]
    assert set(log.items) == {row[1] for row in rows}
    assert sum(drop.rows for drop in log.report.dropped) == 80 - len(rows)


def test_one_pass_and_fixed_point_differ_and_show_their_counts(load):
    rows = [f"u{user},{item}" for user in range(5) for item in "abcde"] + [f"v,{item}" for item in "abcdz"]
    for mode, after in (("one-pass", (29, 6, 5)), ("fixed-point", (25, 5, 5))):
        log = load("\n".join(["user,item", *rows]), min_user_events=5, min_item_events=5, min_count_mode=mode)
        assert [(step.events, step.users, step.items) for step in log.report.steps] == [(30, 6, 6), after]


def test_filtering_everything_away_is_an_error(load):
    with pytest.raises(InputError, match="nothing is left after dropping users with under 9 events"):
        load("user,item\nu,a\n", min_user_events=9)


def test_a_rating_that_is_not_a_number(load):
    with pytest.raises(InputError, match="line 3: the rating 'good' is not a number"):
        load("user;item;stars\nu;a;4,5\nu;b;good\n", min_rating=4)
