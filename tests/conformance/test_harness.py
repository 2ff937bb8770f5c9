"""The suite's own rule: it lets through a second correct implementation, and stops planted faults."""

import pytest
import torch

from sasrec_fast.ops.backend import Backend
from sasrec_fast.ops.definition.counters import Dropout

from .cases import KEY, GateWatcher, config_of, learned, norm, objective_of
from .harness import Yardstick, convert, with_gradients
from .test_network import loss_inputs


class OtherArithmetic(Backend):
    """Correct, with other rounding."""

    def layer_norm(self, x, norm, eps):
        centred = x - x.mean(1, keepdim=True)
        return centred / (centred.square().mean(1, keepdim=True) + eps).sqrt() * norm.weight + norm.bias

    def causal_attention(self, q, k, v, sequences, dropout):
        return super().causal_attention(q.flip(2) / 3, k.flip(2) * 3, v * 7, sequences, dropout) / 7


class SlightlyOff(Backend):
    def layer_norm(self, x, norm, eps):
        return super().layer_norm(x, norm, eps) * (1 + 1e-5)


class WrongGradientAlone(Backend):
    def causal_attention(self, q, k, v, sequences, dropout):
        return super().causal_attention(q, k + 1e-4 * (k - k.detach()), v, sequences, dropout)


class WrongDropoutSite(Backend):
    def ffn(self, x, weights, form, inner, outer):
        return super().ffn(x, weights, form, inner, Dropout(outer.rate, inner.site, *outer[2:]))


class ForgetsKeyBias(Backend):
    def causal_attention(self, q, k, v, sequences, dropout):
        return super().causal_attention(q, k, v, sequences._replace(key_bias=None), dropout)


class LeavesNan(Backend):
    def layer_norm(self, x, norm, eps):
        return super().layer_norm(x, norm, eps).index_fill(0, torch.tensor([1]), torch.nan)


def check(backend, op, *inputs):
    compute = with_gradients(op)
    Yardstick(compute, inputs, torch.float32).check(compute(backend, *convert(inputs, torch.float32)))


@pytest.mark.parametrize("seed", range(5))
def test_other_rounding_passes(seed):
    torch.manual_seed(seed)
    check(OtherArithmetic(), "loss", *loss_inputs(config_of("pmixer-2024"), "few", objective_of(), KEY))
    for dim in (1, 3, 50):
        check(OtherArithmetic(), "layer_norm", learned(1, dim), norm(dim), 0.5)


@pytest.mark.parametrize(
    "fault", [SlightlyOff, WrongGradientAlone, WrongDropoutSite, ForgetsKeyBias, LeavesNan]
)
def test_planted_faults_fail(fault):
    with pytest.raises(AssertionError, match="too far from float64"):
        check(fault(), "loss", *loss_inputs(config_of("pmixer-2024"), "few", objective_of(), KEY))


def test_steered_gates_are_far_from_their_corner():
    weights, config, batch, _, key = loss_inputs(
        config_of(dim=50, max_len=210), "near200", objective_of(), KEY
    )
    watcher = GateWatcher()
    with torch.no_grad():
        watcher.hidden(convert(weights, torch.float64), config, batch.packed, key)
    assert 1e-3 < watcher.nearest < 1
