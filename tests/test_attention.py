import pytest
import torch

from sasrec_fast import Packed, ReferenceSASRec, SASRec, SASRecConfig
from sasrec_fast.model.attention import attention_maps


@pytest.mark.parametrize("form", [{}, {"positions": "rotary"}, {"attention_span": 1}, {"attention_span": 3}])
@pytest.mark.parametrize("kind", [SASRec, ReferenceSASRec])
def test_maps_are_the_weights_that_the_reference_uses(kind, form, monkeypatch):
    config = SASRecConfig(items=9, dim=8, heads=2, max_len=4, **form)
    network, reference, used = kind(config), ReferenceSASRec(config).eval(), []
    reference.load_state_dict(network.state_dict())

    def attend(q, k, v, visible, rate):
        used.append((q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~visible, -torch.inf).softmax(-1))
        return used[-1] @ v

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
    reference([[1, 2, 3, 4], [0, 0, 5, 6]])
    maps = attention_maps(network, Packed.from_histories([[1, 2, 3, 4], [5, 6]], config))
    torch.testing.assert_close(maps[:, 0], torch.stack(used)[:, 0])
    torch.testing.assert_close(maps[:, 1, :, :2, :2], torch.stack(used)[:, 1, :, 2:, 2:])
    assert not maps[:, 1, :, 2:].any()


def test_no_blocks_and_no_items():
    config = SASRecConfig(items=9, blocks=0)
    assert attention_maps(SASRec(config), Packed.from_histories([[1, 2]], config)).shape == (0, 1, 1, 2, 2)
    config = SASRecConfig(items=9)
    assert attention_maps(SASRec(config), Packed.from_histories([[]], config)).shape == (2, 1, 1, 0, 0)
