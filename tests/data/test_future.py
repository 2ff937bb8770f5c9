"""The auto split, and finding the events that a model has learnt."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sasrec_fast.data import SplitOptions, read_log, read_split
from sasrec_fast.data.footprint import Footprint
from sasrec_fast.data.visits import reshuffled

AUTO, START, DAY = SplitOptions().for_visits(), 1_700_000_000, 86_400


def baskets(users=300, visits=8, size=3, seed=0):
    random = np.random.default_rng(seed)
    return [
        {"user": f"u{user}", "item": f"i{item}", "time": START + DAY * int(day)}
        for user in range(users)
        for day in random.choice(100, visits, replace=False)
        for item in random.choice(50, size, replace=False)
    ]


def times_of(split, cases):
    starts = split.log.histories.offsets[cases.users] + cases.places
    return split.log.times[starts - 1], split.log.times[starts], split.log.times[starts + cases.sizes - 1]


def test_cases_are_whole_visits_after_every_training_event():
    split = read_split(baskets(), split=AUTO)
    newest = (
        split.log.histories.with_columns(time=split.log.times).head(split.train.lengths).columns["time"].max()
    )
    assert split.description.startswith("by time") and 0.88 < split.train.events / 7200 < 0.92
    assert not set(split.validation.users) & set(split.test.users)
    for cases in (split.validation, split.test):
        before, first, last = times_of(split, cases)
        assert (before < first).all() and (first == last).all() and (first > newest).all()
        assert (cases.answers.lengths == 3).all() and len(set(cases.users)) == len(cases) > 50


def test_the_files_order_changes_nothing():
    rows = baskets()
    one, other = (read_split(each, split=AUTO) for each in (rows, rows[::-1]))
    assert one.train == other.train and one.test.inputs == other.test.inputs
    assert one.test.answers == other.test.answers


def test_a_second_time_column_keeps_its_order():
    rows = [{"user": n // 6, "item": n % 6, "date": "2024-01-31", "position": n % 6} for n in range(60)]
    log = read_split(rows[::-1], split=AUTO).log
    assert log.histories.tolist() == [[1, 2, 3, 4, 5, 6]] * 10
    assert reshuffled(log.histories, np.random.default_rng(0)) == log.histories
    in_baskets = [row | {"position": row["position"] // 3} for row in rows]
    assert "tied" in read_split(in_baskets, split=AUTO).log.histories.columns


def test_reshuffling_keeps_each_event_in_its_visit():
    train = read_split(baskets(), split=AUTO).train
    train = train.with_columns(own=train.items * 7)
    again = reshuffled(train, np.random.default_rng(0))
    assert again != train and (again.columns["own"] == again.items * 7).all()
    assert (np.sort(again.items.reshape(-1, 3)) == np.sort(train.items.reshape(-1, 3))).all()


@pytest.mark.parametrize(
    ("rows", "description", "answers"),
    [
        (baskets(users=20), "leave one visit out: a cut in time leaves only", 3),
        (baskets(visits=1), "leave one out: a cut in time leaves only 0 cases, and few users", 1),
        ([{"user": n // 9, "item": n % 7, "step": n % 9} for n in range(9000)], "times are places", 1),
        ([{"user": n // 9, "item": n % 7} for n in range(90)], "leave one out", 1),
    ],
)
def test_a_fallback_says_why(rows, description, answers):
    split = read_split(rows, split=AUTO)
    assert description in split.description
    assert len(split.test) == len(split.log.users) and (split.test.answers.lengths == answers).all()


def test_a_bot_does_not_move_the_cut():
    bot = [{"user": "bot", "item": "i1", "time": START + second} for second in range(50_000)]
    plain, with_bot = (read_split(baskets() + extra, split=AUTO) for extra in ([], bot))
    assert len(plain.test) == len(with_bot.test)


def test_a_bot_gives_the_mixer_no_cases():
    bots = [{"user": f"bot{n % 2}", "item": "i1", "time": START + 1000 * n} for n in range(8600)]
    plain, with_bots = (read_split(baskets() + extra, split=AUTO) for extra in ([], bots))
    assert len(with_bots.validation) > len(plain.validation)
    assert len(with_bots.every_validation) == len(plain.every_validation)


@pytest.mark.parametrize("timed", [True, False])
def test_rows_that_a_test_file_copies_are_no_targets(timed):
    random, columns = np.random.default_rng(0), ("user", "item", "time")[: 2 + timed]
    rows = [dict(zip(columns, (n % 200, random.integers(400), START + n), strict=False)) for n in range(4200)]
    train, new = rows[:4000], rows[4000:]
    split = read_split(train, split=SplitOptions(test_data=train[3000:3200] + new, targets="every"))
    assert 180 < len(split.test) <= 200 and "repeat rows of an earlier file" in " ".join(
        split.log.report.notes
    )
    assert len(read_split(train, split=SplitOptions(test_data=new, targets="every")).test) == 200


histories = st.lists(st.lists(st.integers(1, 4), min_size=1, max_size=12), min_size=2, max_size=5)


@given(histories, st.data(), st.booleans())
def test_a_footprint_covers_what_was_learnt_and_no_more(lists, data, timed):
    rows = [
        {"user": user, "item": item} | ({"time": START + 100_001 * place} if timed else {})
        for user, items in enumerate(lists)
        for place, item in enumerate(items)
    ]
    log = read_log(rows)
    lengths = np.array([data.draw(st.integers(0, len(items))) for items in lists])
    half = Footprint.of(log, lengths // 2)
    assert (half.joined(Footprint.of(log, lengths)).covered(log) == lengths).all()


@pytest.mark.parametrize("first_day", [1, 100])
def test_a_file_of_one_numbered_day_is_new_until_it_is_learnt(first_day):
    rows = [{"user": n % 20, "item": n, "time": first_day + n // 20} for n in range(120)]
    past, day, whole = map(read_log, (rows[:80], rows[80:100], rows))
    footprint = Footprint.of(past, past.histories.lengths)
    assert not footprint.covered(day).any()
    assert (footprint.joined(Footprint.of(day, day.histories.lengths)).covered(whole) == 5).all()


@pytest.mark.parametrize(
    "export",
    [
        lambda row: row | {"time": row["time"] * 1000},
        lambda row: row | {"time": row["time"] + 3600},
        lambda row: row | {"time": row["time"] // DAY * DAY},
        lambda row: {"user": row["user"], "item": row["item"]},
    ],
)
def test_another_export_of_the_same_events_has_nothing_new(export):
    log = read_log(rows := baskets(users=20))
    other = read_log([export(row) for row in rows[5:]])
    assert (Footprint.of(log, log.histories.lengths).covered(other) == other.histories.lengths).all()
