"""The pretend GPU refuses what a real one does, and finds faults that are planted in the product."""

import numpy as np
import pytest
import torch

from sasrec_fast import Recommender
from sasrec_fast.spec.packed import Ragged

from .pretend_gpu import MixedDevicesError


@pytest.mark.parametrize(
    "fault",
    [
        lambda there, here: there + here,
        lambda there, here: here[there.long()],
        lambda there, here: there.index_select(0, here.long()),
        lambda there, here: there.__setitem__(here > 0, here),
        lambda there, here: here.sum().add_(there.sum()),
        lambda there, here: torch.cat([there[:1].exp(), here]),
        lambda there, here: torch.nn.Linear(2, 2).cuda()(here),
        lambda there, here: torch.rand(2, device="cuda", generator=torch.Generator()),
        lambda there, here: there.numpy(),
        lambda there, here: np.asarray(there),
    ],
)
def test_it_refuses(gpu, fault):
    with pytest.raises(MixedDevicesError):
        fault(torch.ones(2, device="cuda"), torch.ones(2))


def test_it_allows(gpu):
    here = torch.ones(2, requires_grad=True)
    there = here.to("cuda")
    results = [
        there * here.sum(),
        there[here.long()],
        there.new_zeros(1),
        torch.as_tensor([1], device="cuda"),
    ]
    assert all(each.is_cuda for each in results) and here.is_cpu and there.cpu().is_cpu
    there.sum().backward()
    assert here.grad.numpy().tolist() == [1, 1]


def test_it_finds_a_batch_that_is_left_on_the_cpu(gpu, log, quick, monkeypatch):
    monkeypatch.setattr(Ragged, "to", lambda self, device: self)
    with pytest.raises(MixedDevicesError):
        Recommender(**quick).fit(log)
