import pytest
import torch

from sasrec_fast import SASRec, SASRecConfig
from sasrec_fast.ops.definition.adam import Adam, Gradients
from sasrec_fast.ops.definition.muon import orthogonalised
from sasrec_fast.spec.config import AdamSettings


@pytest.mark.parametrize("shape", [(8, 8), (24, 8), (8, 24)])
def test_directions_stay_and_their_lengths_come_near_one(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    inner = left.T @ orthogonalised((left * torch.logspace(0, -1.3, 8) @ right)[None] * 1e-4)[0] @ right.T
    torch.testing.assert_close(inner, inner.diag().diag(), atol=1e-4, rtol=0)
    assert 0.6 < inner.diag().min() <= inner.diag().max() < 1.25


def test_no_gradient_is_no_move():
    assert not orthogonalised(torch.zeros(2, 3, 4)).any()


def test_only_the_blocks_matrices_move_otherwise_than_under_adam():
    config, states = SASRecConfig(9, dim=4, blocks=1, ffn_dim=6), []
    for muon in (0.0, 5.0):
        torch.manual_seed(0)
        model = SASRec(config)
        adam = Adam(model.weights(), config, AdamSettings(muon=muon))
        dense = torch.randn(adam.dense_moments.shape[1])
        adam.apply(Gradients(1.0, dense, torch.tensor([3], dtype=torch.int32), torch.randn(1, 4)), 0.01, 0)
        states.append(model.state_dict())
    differing = {name for name, tensor in states[0].items() if not torch.equal(tensor, states[1][name])}
    assert differing == {f"blocks.0.{name}.weight" for name in ("qkv", "out", "up", "down")}
