"""A GPU's 16-bit arithmetic on a CPU, to find out what it does to a model's quality."""

from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sasrec_fast.model.sasrec import SASRecLearner
from sasrec_fast.ops.backend import Backend
from sasrec_fast.ops.definition.adam import Gradients
from sasrec_fast.ops.step import Stepper

TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


class RoundedLearner(SASRecLearner):
    """Rounds as the Triton step does, in both passes: all that ops hand on, and the operands of products.

    As there, sums and the update are float32, and it is the summed loss that is differentiated. Attention and
    the loss run in the C++ kernels, as PyTorch takes ten times as long, so their probabilities stay float32.
    """

    def __init__(self, settings, items, users, precision):
        super().__init__(settings.changed(device="cpu", precision="fp32"), items, users)
        self.dtype = TYPES[precision]

    def make_stepper(self, settings, events):
        return _RoundedStepper(self, settings, events)


class _RoundedStepper(Stepper):
    def __init__(self, learner, settings, events):
        super().__init__(learner.backend, learner.network.weights(), learner.network.config, settings, events)
        self.layers = _RoundedLayers(learner.backend, learner.dtype)

    def loss(self, batch, key):
        """The sum over targets."""
        hidden = self.layers.hidden(self.weights, self.config, batch.packed, key)
        exact, cosine = self.weights.items.scored, self.config.scores == "cosine"
        table = exact + (self.layers.rounded(exact) - exact).detach()  # its gradient is summed in float32
        return self.backend.scoring_loss(hidden, table, batch, self.objective, cosine) * batch.target_count

    def gradients(self, plan, share, key):
        with _RoundedProducts(self.layers.rounded):
            loss, dense, rows, values = super().gradients(plan, share, key)
        count = share.target_count
        return Gradients(loss / count, dense / count, rows, values / count)


class _RoundedProducts(TorchDispatchMode):
    def __init__(self, rounded):
        super().__init__()
        self.rounded = rounded

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        args = (*args[:-2], *map(self.rounded, args[-2:])) if op in _PRODUCTS else args
        return op(*args, **kwargs or {})


class _RoundedLayers(Backend):
    def __init__(self, kernels, dtype):
        self.kernels, self.dtype = kernels, dtype

    def rounded(self, x):
        """A cast there and back, which rounds the gradient too."""
        return x.to(self.dtype).float()

    def embed(self, *arguments):
        return self.rounded(self.kernels.embed(*arguments))

    def qkv(self, *arguments):
        return tuple(map(self.rounded, super().qkv(*arguments)))

    def causal_attention(self, *arguments):
        return self.rounded(self.kernels.causal_attention(*arguments))

    def attention_out(self, *arguments):
        return self.rounded(super().attention_out(*arguments[:-1], self._quick(arguments[-1])))

    def ffn(self, *arguments):
        return self.rounded(super().ffn(*arguments[:-2], *map(self._quick, arguments[-2:])))

    def layer_norm(self, *arguments):
        return self.rounded(self.kernels.layer_norm(*arguments))

    def _quick(self, dropout):
        """The same masks, from a kernel."""
        if not dropout.rate:
            return dropout
        return SimpleNamespace(apply=lambda x: self.kernels.attention_out(x, None, None, None, 0.0, dropout))
