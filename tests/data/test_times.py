from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest

from sasrec_fast.data import dates, read_log
from sasrec_fast.errors import InputError


def timed(*times):
    return "user\titem\ttime\n" + "".join(f"u\t{'abcdefghijkl'[n]}\t{time}\n" for n, time in enumerate(times))


@pytest.mark.parametrize(
    "times",
    [
        (978300762, 978300761, 978300760),
        (1700000000000000003, 1700000000000000002, 1700000000000000001),
        ("1700000000.000000003", "1700000000.000000002", "1700000000"),
        ("1700000000000.3", "1700000000000.25", "1.7e12"),
        ("1700000002", "1700000001000", "1700000000"),
        ("10", "9,5", "-1.5"),
        ("2024-01-01T00:00:00.000000003Z", "2024-01-01T00:00:00.000000002Z", "2024-01-01T00:00:00Z"),
        ("2024-01-01 09:00:00-05:00", "2024-01-01 13:00", "2024-01-01T14:00:00+0200"),
        ("13/1/2024 1:05 PM", "13/1/2024 12:05 PM", "13/1/2024 12:05 AM"),
        ("10:00:01", "10:00:00.5", "9:59"),
        ("9999-01-01", "2024-01-01", "1500-01-01"),
    ],
)
def test_time_decides_at_full_precision(times, read, block_sizes):
    assert read(timed(*times)) == {"u": ["c", "b", "a"]}


@pytest.mark.parametrize(
    "pattern",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%S.%f%z",
        "%Y/%m/%d %H:%M:%S UTC",
        "%d/%m/%Y %H:%M:%S",
        "%m/%d/%Y %I:%M:%S %p",
        "%m/%d/%y %H:%M:%S",
        "%d.%m.%Y %H:%M:%S,%f",
        "%d-%b-%y %H:%M:%S",
        "%B %d, %Y at %I:%M:%S%p",
        "%a, %d %b %Y %H:%M:%S %z",
        "%a %b %d %H:%M:%S %z %Y",
        "%d/%b/%Y:%H:%M:%S %z",
        "%Y%m%dT%H%M%SZ",
        "%Y年%m月%d日 %H:%M:%S",
        "%H:%M:%S %d/%m/%Y",
    ],
)
def test_usual_spellings(pattern, load, block_sizes):
    # The first dates leave day and month open, so a later one has to settle them.
    start = datetime(2024, 1, 2, tzinfo=UTC)
    moments = [
        start + timedelta(days=days, hours=5 * n, seconds=n)
        for n, days in enumerate((0, 1, 31, 45, 200, 400))
    ]
    zone = timezone(timedelta(hours=5, minutes=30)) if "%z" in pattern else UTC
    log = load(timed(*(moment.astimezone(zone).strftime(pattern) for moment in moments)))
    assert (log.times / dates.TICKS[log.report.time_unit]).tolist() == [
        moment.timestamp() for moment in moments
    ]


@pytest.mark.parametrize("mark", "/.-")
def test_day_and_month_are_not_guessed(mark, read):
    content = timed("01/02/2024", "02/01/2024").replace("/", mark)
    with pytest.raises(InputError, match=r"(?s)'01.02.2024'.* is ambiguous.*order dmy or --date-order mdy"):
        read(content)
    assert read(content, date_order="mdy") == {"u": ["a", "b"]}
    assert read(content, date_order="dmy") == {"u": ["b", "a"]}
    assert read(content + "u\tc\t12/31/2024\n".replace("/", mark)) == {"u": ["a", "b", "c"]}


@pytest.mark.parametrize(
    "times",
    [
        ("13/01/2024", "01/13/2024"),
        ("2024-01-01", "2024-02-30"),
        ("2024-01-01 10:00", "2024-01-01 25:00"),
        ("2024-01-01 10:00", "2024-01-01 10:00 XYZ"),
        ("1", "soon"),
        ("1", "inf"),
        ("1", "1,234"),
        ("1", "9" * 20),
    ],
)
def test_a_bad_time_is_reported_by_line(times, load, block_sizes):
    with pytest.raises(InputError, match=r"line 3: cannot read"):
        load(timed(*times))


def test_a_pattern_reads_any_other_spelling(read):
    assert read(timed("day 40 of 2024", "day 9 of 2024"), time_format="day %j of %Y") == {"u": ["b", "a"]}


def test_two_time_columns(read, load, block_sizes):
    rows = "user,item,date,{}\nu,c,2024-01-14,{}\nu,b,2024-01-13,{}\nu,a,2024-01-13,{}\n"
    assert read(rows.format("time", "8:00", "10:00", "9:00")) == {"u": ["a", "b", "c"]}
    assert load(rows.format("time", "8:00", "10:00", "9:00")).times[0] == 1705136400
    assert read(rows.format("n", 1, 10, 9), time_col="date,n") == {"u": ["a", "b", "c"]}
    assert read(rows.format("n", 1, 10, 9), time_col="none") == {"u": ["c", "b", "a"]}


def test_ties_keep_the_files_order_unless_shuffled(read, load, block_sizes):
    items = [str(item) for item in np.random.default_rng(0).permutation(40)]
    content = "user,item,time\nu,last,9\n" + "".join(f"u,{item},5\nv,{item},{item}\n" for item in items)
    assert read(content)["u"] == [*items, "last"]
    assert load(content).report.tied_share == 40 / 81
    shuffled = read(content, shuffle_ties=1)
    assert shuffled == read(content, shuffle_ties=1) != read(content, shuffle_ties=2)
    assert shuffled["u"][-1] == "last" and shuffled["u"][:-1] != items and shuffled["v"] == read(content)["v"]


def test_typed_nanoseconds_survive(by_user):
    times = np.datetime64("2024-01-01", "ns") + np.array([2, 1, 0])
    assert by_user(read_log({"user": [1] * 3, "item": list("cba"), "time": times})) == {"1": list("abc")}


@pytest.mark.parametrize(
    "times",
    [
        (20240202, 20240201030000, 20240201),
        (2024020104, 202402010330, 20240201030000123),
        (202403, 20240202, "20240201030000.5"),
    ],
)
def test_dates_in_bare_digits_may_differ_in_length(times, read, by_user, block_sizes):
    assert read(timed(*times)) == {"u": ["c", "b", "a"]}
    table = {"user": ["u"] * 3, "item": list("abc"), "time": [int(float(time)) for time in times]}
    assert by_user(read_log(table)) == {"u": ["c", "b", "a"]}


def test_counters_that_happen_to_spell_dates_stay_numbers(read):
    assert read(timed(20240202, 500_000, 202403)) == {"u": ["c", "b", "a"]}


@pytest.mark.parametrize("written", [20240202, 20240202030000])
def test_dates_in_bare_digits_are_refused_among_counts_since_1970(written, load):
    with pytest.raises(InputError, match="'time' mixes dates such as"):
        load(timed(written, 1706745600, 1706945600))
