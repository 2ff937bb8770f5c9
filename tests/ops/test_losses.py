"""The definition of each loss against its textbook formula, one position at a time in Python floats."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from sasrec_fast import Batch, Objective, Packed, SASRecConfig
from sasrec_fast.ops.definition import losses
from sasrec_fast.spec.config import LOSSES, SHARINGS
from sasrec_fast.spec.packed import Ragged

ITEMS, NEGATIVES = 12, 6
HISTORIES, OWNERS = [[1, 2, 3], [], [4], [5, 6, 5]], [0, 0, 0, 2, 3, 3, 3]


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def textbook(objective, positive, negatives):
    if objective.loss in ("softmax", "sampled-softmax"):
        return -math.log(math.exp(positive) / sum(map(math.exp, [positive, *negatives])))
    if objective.loss == "bpr":
        return -sum(math.log(sigmoid(positive - negative)) for negative in negatives) / NEGATIVES
    alpha = NEGATIVES / (ITEMS - 1)  # Petrov and Macdonald's equation for beta
    beta = alpha * (objective.calibration * (1 - 1 / alpha) + 1 / alpha) if objective.loss == "gbce" else 1
    return -math.log(sigmoid(positive) ** beta) - sum(math.log(1 - sigmoid(score)) for score in negatives)


def problem(objective, masks):
    torch.manual_seed(0)
    rows = {"position": len(OWNERS), "sequence": len(HISTORIES), "batch": 1}[objective.sharing]
    batch = Batch(
        Packed.from_histories(HISTORIES, SASRecConfig(ITEMS)),
        torch.tensor([2, 3, 9, 0, 6, 5, 12], dtype=torch.int32),
        None if objective.loss == "softmax" else torch.randint(0, ITEMS + 1, (rows, NEGATIVES)).int(),
        10,
        Ragged.from_lists([sorted(set(history)) for history in HISTORIES]) if masks else None,
        torch.randn(ITEMS + 1).log_softmax(0) if masks else None,
    )
    hidden, table = (
        torch.randn(count, 3, dtype=torch.float64, requires_grad=True) for count in (7, ITEMS + 1)
    )
    return hidden, table, batch


@pytest.mark.parametrize(
    ("loss", "sharing", "extras"), list(itertools.product(LOSSES, SHARINGS, [False, True]))
)
def test_textbook_formulas(loss, sharing, extras):
    objective = Objective(loss, NEGATIVES, sharing=sharing, temperature=0.5 if extras else 1)
    hidden, table, batch = problem(objective, masks=extras)
    scores = F.cosine_similarity(hidden[:, None], table, 2) if extras else hidden @ table.T
    scores = scores / objective.temperature - (batch.log_q if extras and loss == "sampled-softmax" else 0)
    total = 0.0
    for token, (owner, target, row) in enumerate(
        zip(OWNERS, batch.targets.tolist(), scores.tolist(), strict=True)
    ):
        own = {"position": token, "sequence": owner, "batch": 0}[sharing]
        drawn = range(ITEMS + 1) if loss == "softmax" else batch.negatives[own].tolist()
        barred = {0, target, *(HISTORIES[owner] if extras else [])}
        if target:
            total += textbook(objective, row[target], [row[item] for item in drawn if item not in barred])
    assert losses.scoring_loss(hidden, table, batch, objective, extras).item() == pytest.approx(
        total / 10, rel=1e-11
    )


def test_softmax_is_torchs_cross_entropy():
    objective = Objective("softmax")
    hidden, table, batch = problem(objective, masks=False)
    expected = F.cross_entropy(
        hidden @ table[1:].T, batch.targets.long() - 1, ignore_index=-1, reduction="sum"
    )
    torch.testing.assert_close(losses.scoring_loss(hidden, table, batch, objective, False), expected / 10)


@pytest.mark.parametrize(("loss", "sharing"), list(itertools.product(LOSSES, SHARINGS)))
def test_tiles_change_nothing(monkeypatch, loss, sharing):
    objective = Objective(loss, NEGATIVES, sharing=sharing)
    hidden, table, batch = problem(objective, masks=True)

    def results():
        value = losses.scoring_loss(hidden, table, batch, objective, True)
        with torch.no_grad():
            untracked = losses.scoring_loss(hidden, table, batch, objective, True)
        return value, untracked, torch.autograd.grad(3 * value, (hidden, table))

    whole = results()
    monkeypatch.setattr(losses, "_TILE_ELEMENTS", 40)
    torch.testing.assert_close(results(), whole, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("loss", ["bce", "bpr", "sampled-softmax", "softmax"])
def test_logits_of_100_the_wrong_way_round(loss):
    table = torch.tensor([[0.0], [-100.0], [100.0]], requires_grad=True)
    packed, ids = Packed.from_histories([[1]], SASRecConfig(2)), torch.tensor([[1], [2]], dtype=torch.int32)
    batch = Batch(packed, ids[0], None if loss == "softmax" else ids[1:], 1)
    value = losses.scoring_loss(torch.ones(1, 1), table, batch, Objective(loss), False)
    value.backward()
    assert value.item() == 200
    assert table.grad[:, 0].tolist() == [0, -1, 1]
