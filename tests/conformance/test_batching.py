"""Packing and the drawing of negatives, bit for bit."""

import itertools

import pytest
import torch

from sasrec_fast.spec.packed import Ragged, pack

from .cases import KEY, LENGTHS, SHARINGS, as_lists, cases, config_of, distinct, histories_of, objective_of
from .harness import DEFINITION, assert_identical


@pytest.mark.parametrize(
    ("lengths", "order", "padding"),
    cases(
        itertools.product(
            ["edges", "short", "empty"], ["end", "start", "reversed"], ["masked", "zeroed", "constant"]
        ),
        [("mixed", "end", "masked"), ("mixed", "reversed", "zeroed"), ("few", "start", "constant")],
    ),
)
def test_pack(subject, lengths, order, padding):
    config = config_of(max_len=32, position_order=order, padding=padding)
    histories = histories_of(LENGTHS[lengths], config.items)
    histories = histories.take(torch.randint(histories.size, (histories.size + 2,)))  # out of order, repeated
    expected = pack(histories, config, 5)
    found = subject.backend.pack(subject.place(histories), config, 5)
    assert_identical(found._replace(key_bias=None), expected._replace(key_bias=None))
    assert expected.longest <= found.longest <= config.max_len
    if padding == "masked":
        assert found.key_bias is None
    else:  # a logarithm, so to the last bit only
        torch.testing.assert_close(found.key_bias.cpu(), expected.key_bias, rtol=2**-23, atol=0)


@pytest.mark.parametrize(
    ("lengths", "items", "count", "sharing", "source"),
    cases(
        [
            (*size, sharing, source)
            for size in [("edges", 70, 1), ("short", 4, 17), ("few", 2**30 - 1, 256), ("empty", 9, 3)]
            for sharing in SHARINGS
            for source in ["uniform", "unseen", "pool", "unseen pool"]
        ],
        [
            ("mixed", 70, 1, "position", "unseen"),
            ("few", 4, 3, "position", "unseen"),
            ("few", 2**30 - 1, 5, "position", "uniform"),
            ("few", 30, 40, "sequence", "unseen pool"),
            ("few", 30, 70, "batch", "unseen"),
        ],
    ),
)
def test_negatives(subject, lengths, items, count, sharing, source):
    config = config_of(items=items, max_len=70)
    histories = histories_of(LENGTHS[lengths], items)
    # Stored in another order than the batch's, as the users' sets are.
    backwards = torch.arange(histories.size).flip(0)
    seen = distinct(Ragged.from_lists(as_lists(histories)[::-1])).take(backwards)
    inputs = pack(histories, config, 11), config, objective_of("bce", count, sharing), KEY
    options = {
        "seen": seen if "unseen" in source else None,
        "pool": torch.randint(1, items + 1, (37,), dtype=torch.int32) if "pool" in source else None,
        "first_row": 11,
    }
    found = subject.backend.negatives(*subject.place(inputs), **subject.place(options))
    assert_identical(found, DEFINITION.backend.negatives(*inputs, **options))
