import pytest
import torch

from sasrec_fast.baselines.losses import StockLoss
from sasrec_fast.ops.definition.losses import scoring_loss
from sasrec_fast.spec.config import LOSSES, SAMPLINGS, SHARINGS, Objective, SASRecConfig
from sasrec_fast.spec.packed import Batch, Packed, Ragged, spread

HISTORIES = [[1, 2, 3, 4, 5, 6], [7, 2], [9, 8, 3, 3]]
SEEN = Ragged.from_lists([sorted(set(history)) for history in HISTORIES])
TARGETS = torch.tensor([item for history in HISTORIES for item in history[1:]])
ROWS = spread(torch.tensor([len(history) - 1 for history in HISTORIES]))[0]


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("sharing", SHARINGS)
@pytest.mark.parametrize(
    ("items", "sampling", "exclude_seen", "tile", "cosine"),
    [
        (12, "uniform", True, 4, False),
        (400, "popularity", False, None, True),
        (12, "in-batch", True, None, False),
    ],
)
def test_value_and_gradients_match_the_definition(loss, sharing, items, sampling, exclude_seen, tile, cosine):
    torch.manual_seed(0)
    objective = Objective(
        loss, 10, sampling=sampling, sharing=sharing, exclude_seen=exclude_seen, temperature=0.7
    )
    stock = StockLoss(objective, items, TARGETS, cosine, tile)
    leaves = [torch.randn(rows, 5, requires_grad=True) for rows in (len(TARGETS), items + 1)]
    drawn = stock.draw(TARGETS, ROWS, SEEN)
    found = stock.given(*leaves, TARGETS, ROWS, SEEN, drawn)

    packed = Packed.from_histories([history[:-1] for history in HISTORIES], SASRecConfig(items))
    if drawn is not None:
        drawn = drawn[packed.offsets[:-1]] if sharing == "sequence" else drawn.view(-1, 10)
    batch = Batch(packed, TARGETS, drawn, len(TARGETS), SEEN if exclude_seen else None, stock.log_q)
    expected = scoring_loss(*leaves, batch, objective, cosine)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, leaves), torch.autograd.grad(expected, leaves))


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_draws_avoid_the_history(sampling):
    torch.manual_seed(0)
    drawn = StockLoss(Objective("bce", 50, sampling=sampling), 12, TARGETS, False, None).draw(
        TARGETS, ROWS, SEEN
    )
    for row, negatives in zip(ROWS.tolist(), drawn.tolist(), strict=True):
        assert any(negatives) and not set(negatives) & set(HISTORIES[row])
