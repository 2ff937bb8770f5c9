"""Every loss and its gradients, against float64."""

import itertools

import pytest
import torch

from .cases import LENGTHS, SAMPLED_LOSSES, SHARINGS, batch_of, cases, config_of, learned, objective_of
from .harness import with_gradients, without_gradients

KINDS = [*itertools.product(SAMPLED_LOSSES, SHARINGS), ("softmax", "position")]
SMALL_KINDS = [
    ("bce", "position"),
    ("gbce", "sequence"),
    ("bpr", "batch"),
    ("sampled-softmax", "position"),
    ("sampled-softmax", "batch"),
    ("softmax", "position"),
]


def loss_inputs(lengths, objective, *, dim=50, items=60, masks=False):
    config = config_of(items=items, max_len=max(LENGTHS[lengths]) + 1)
    batch = batch_of(LENGTHS[lengths], config, objective, masks=masks)
    return learned(len(batch.targets), dim), learned(items + 1, dim, scale=dim**-0.5), batch, objective


@pytest.mark.parametrize(("loss", "sharing"), cases(KINDS, SMALL_KINDS))
@pytest.mark.parametrize("options", ["plain", "masks+cosine+temperature"])
def test_loss(agree, loss, sharing, options):
    plain = options == "plain"
    objective = objective_of(loss, 19, sharing, temperature=1.0 if plain else 0.2)
    agree(with_gradients("scoring_loss"), *loss_inputs("few", objective, masks=not plain), not plain)


@pytest.mark.parametrize(("loss", "sharing"), KINDS)
@pytest.mark.parametrize(
    ("lengths", "dim", "items", "negatives", "masks"),
    [
        ("edges", 50, 300, 1, False),
        ("edges", 64, 64, 65, True),
        ("short", 10, 15, 16, True),
        ("near256", 17, 1000, 4, True),
        ("mixed", 200, 3416, 256, False),
        ("mixed", 1, 31, 2, False),
        ("one", 50, 1, 3, True),
        ("empty", 50, 60, 3, True),
    ],
)
def test_loss_sizes(agree, loss, sharing, lengths, dim, items, negatives, masks):
    inputs = loss_inputs(lengths, objective_of(loss, negatives, sharing), dim=dim, items=items, masks=masks)
    agree(with_gradients("scoring_loss"), *inputs, False)


@pytest.mark.parametrize("sharing", ["sequence", "batch"])
@pytest.mark.parametrize("negatives", [200, 1400], ids=["gathered once", "too many to keep"])
def test_shared_rows_serve_several_strips_of_tokens(agree, sharing, negatives):
    objective = objective_of("sampled-softmax", negatives, sharing, temperature=0.2)
    agree(with_gradients("scoring_loss"), *loss_inputs("near256", objective, dim=200, items=900), True)


@pytest.mark.parametrize(("loss", "sharing"), cases(KINDS, [SMALL_KINDS[0], *SMALL_KINDS[-2:]]))
def test_logits_of_plus_and_minus_100(agree, loss, sharing):
    hidden, table, batch, objective = loss_inputs("few", objective_of(loss, 5, sharing), dim=10)
    with torch.no_grad():
        hidden[:, 0], table[:, 0] = 10 * hidden[:, 0].sign(), 10 * table[:, 0].sign()
    agree(with_gradients("scoring_loss"), hidden, table, batch, objective, False)


@pytest.mark.parametrize(("loss", "sharing"), cases(KINDS, SMALL_KINDS[-1:]))
def test_loss_without_gradients(agree, loss, sharing):
    agree(without_gradients("scoring_loss"), *loss_inputs("few", objective_of(loss, 5, sharing)), False)


@pytest.mark.parametrize(("loss", "sharing"), cases(KINDS, SMALL_KINDS[:1]))
def test_padding_row_and_unscored_tokens_get_no_gradient(any_subject, loss, sharing):
    hidden, table, batch, objective = any_subject.place(loss_inputs("few", objective_of(loss, 30, sharing)))
    any_subject.backend.scoring_loss(hidden, table, batch, objective, False).backward()
    assert table.grad[1:].any() and not table.grad[0].any()
    assert (batch.targets == 0).any() and not hidden.grad[batch.targets == 0].any()
