"""The counter hash: its exact bits, and whether they behave as random numbers.

Statistics are seeded and judged in standard deviations: at 5, a sound generator fails one check in a million.
"""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sasrec_fast.ops.definition import counters
from sasrec_fast.ops.definition.counters import HEAD_STRIDE, Dropout, below, block_site, draws, step_keys

WORD, LONG = 2**32 - 1, 2**64 - 1
ROWS, COLUMNS = torch.arange(2000), torch.arange(128)
KEY = step_keys(0, 0, 1)


def splitmix64(x):
    x = x + 0x9E3779B97F4A7C15 & LONG
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & LONG
    x = (x ^ x >> 27) * 0x94D049BB133111EB & LONG
    return x ^ x >> 31


def mix(x):
    x = (x ^ x >> 16) * 0x85EBCA6B & WORD
    x = (x ^ x >> 13) * 0xC2B2AE35 & WORD
    return x ^ x >> 16


def kept(key=KEY, site=1, rows=ROWS, columns=COLUMNS, rate=0.5):
    return Dropout(rate, site, key, rows).keep(columns).double()


def deviations_from_independent(first, second):
    return float(((2 * first - 1) * (2 * second - 1)).sum()) / math.sqrt(first.numel())


@given(
    st.integers(-(2**70), 2**70),
    st.integers(0, 2**40),
    st.integers(0, 99),
    st.integers(0, WORD),
    st.integers(0, WORD),
)
def test_draws_follow_the_formula(seed, step, site, row_id, column):
    site_key = splitmix64(splitmix64(splitmix64(seed & LONG) + step & LONG) + site & LONG)
    row = mix(mix(row_id ^ site_key & WORD) + (site_key >> 32) & WORD)
    found = draws(step_keys(seed, step, 1), site, torch.tensor([row_id]).int(), torch.tensor([column]))
    assert int(found) & WORD == mix(row + column * 0x9E3779B9 & WORD)


def test_every_dropout_has_a_site_of_its_own():
    sites = [counters.NEGATIVES_SITE, counters.EMBEDDING_SITE]
    sites += [block_site(block, letter) for block in range(9) for letter in "pahf"]
    assert len(set(sites)) == len(sites)


@pytest.mark.parametrize("rate", [0.05, 0.2, 0.5, 0.9])
@pytest.mark.parametrize("axis", [0, 1])
def test_rows_and_columns_are_kept_at_the_rate_with_a_binomial_spread(rate, axis):
    mask = kept(rate=rate)
    trials = mask.shape[axis]
    scores = (mask.sum(axis) - trials * (1 - rate)) / math.sqrt(trials * rate * (1 - rate))
    assert abs(scores.mean()) < 5 / math.sqrt(len(scores))
    assert abs(scores.var() - 1) < 5 * math.sqrt(2 / len(scores))


@pytest.mark.parametrize(
    "neighbour",
    [
        {"key": step_keys(0, 1, 1)},
        {"key": step_keys(1, 0, 1)},
        {"site": 2},
        *({"rows": ROWS + lag} for lag in (1, 2, 50, 200, 2**16)),
        *({"columns": COLUMNS + lag} for lag in (1, 2, 16, 64, HEAD_STRIDE)),
    ],
)
def test_neighbouring_masks_are_independent(neighbour):
    assert abs(deviations_from_independent(kept(), kept(**neighbour))) < 5


def test_the_test_of_independence_can_fail():
    assert deviations_from_independent(kept(), kept(rate=0.45)) > 5


def test_runs_of_eight_decisions_are_uniform():
    for mask in (kept(), kept().T):
        patterns = (mask.reshape(-1, 8) @ 2.0 ** torch.arange(8).double()).long()
        expected = len(patterns) / 256
        chi_square = ((torch.bincount(patterns, minlength=256) - expected) ** 2 / expected).sum()
        assert abs(chi_square - 255) < 5 * math.sqrt(2 * 255)


def test_dropout_keeps_the_mean():
    dropped = Dropout(0.2, 1, KEY, ROWS).apply(torch.ones(len(ROWS), 128))
    assert dropped.unique().tolist() == [0, 1.25]
    assert abs(dropped.mean() - 1) < 5 * 0.5 / math.sqrt(dropped.numel())


@given(st.integers(1, 2**31 - 1))
def test_below_covers_its_range(limit):
    assert below(torch.tensor([0, -1], dtype=torch.int32), limit).tolist() == [0, limit - 1]
