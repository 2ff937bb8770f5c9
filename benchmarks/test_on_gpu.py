"""On a GPU, an epoch in the card's 16 bits, beside the best that stock PyTorch can do there."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from sasrec_fast.ops.backend import has_bf16

from .harness.contenders import Training, on

FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
SPEEDUP = 3


@pytest.mark.parametrize("model", ["sasrec", "graphed"])
def test_epoch_in_16_bits(case, dataset, model, device):
    if device == "cpu":
        pytest.skip("CUDA graphs need a GPU")
    precision = "bf16" if has_bf16(torch.device(device)) else "fp16"
    with sdpa_kernel(FUSED):  # so that unfused attention is an error, and not a slow rival
        training = Training(model, dataset, device=device, precision=precision).checked()
        training.epoch()  # which compiles and captures whatever one step did not
        assert model != "graphed" or training.learner.graph is not None or case.tiny
        assert model != "sasrec" or training.learner.backend.name == "triton"
        target = SPEEDUP if (model, dataset.kind) == ("graphed", "dense") else None
        training.time_epoch(case, on(f"epoch in {precision}", device), rounds=7, speedup_at_least=target)


@pytest.mark.full
def test_the_rival_compiles_whole(case, sparse):
    """What needs no GPU: its step is traced as one graph, and learns. There is no figure."""
    Training("graphed", sparse, precision="bf16").checked()
