"""The public ops and SASRec on packed input, under torch.compile(fullgraph=True) and autocast.

On `triton` under the interpreter or on a GPU, and otherwise on `cpu`.
"""

import os
from functools import partial

import pytest
import torch

from sasrec_fast import Packed, SASRec, SASRecConfig
from sasrec_fast.ops import causal_attention, ffn, sampled_scores

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
PLACES = [pytest.param(("triton", "cpu"), marks=pytest.mark.triton)] if INTERPRETED else [("cpu", "cpu")]
PLACES += [("triton", "cuda")] * (torch.cuda.is_available() and not INTERPRETED)
CASES = ["causal_attention", "ffn", "sampled_scores", "shared_scores", "SASRec"]


@pytest.fixture(params=PLACES, ids="-".join)
def place(request):
    torch.compiler.reset()
    return request.param


def problem(case, backend, device, dropout, lengths=(5, 1, 3)):
    """A function, its arguments, and the tensors that get gradients."""
    torch.manual_seed(0)
    tokens = sum(lengths)

    def learned(*shapes):
        return [(torch.randn(shape) / 2).to(device).requires_grad_() for shape in shapes]

    if case == "SASRec":
        config = SASRecConfig(9, 8, 2, 1, 8, dropout, activation="gelu")
        model = SASRec(config, backend).to(device)
        packed = Packed.from_histories([range(1, length + 1) for length in lengths], config).to(device)
        return model, [packed], list(model.parameters())
    if case == "causal_attention":
        leaves, offsets = learned(*[(tokens, 2, 4)] * 3), torch.tensor([0, *lengths]).cumsum(0).to(device)
        attend = partial(causal_attention, dropout=dropout, span=3, backend=backend)
        return lambda *x: attend(*x), [*leaves, offsets], leaves
    if case == "ffn":
        leaves = learned((tokens, 8), 8, 8, (12, 8), 12, (8, 12), 8)
        return lambda *x: ffn(*x, activation="gelu", dropout=dropout, backend=backend), leaves, leaves
    leaves = learned((tokens, 8), (7, 8))
    ids = torch.randint(7, (tokens, 3) if case == "sampled_scores" else (3,)).to(device)
    return lambda *x: sampled_scores(*x, backend=backend), [*leaves, ids], leaves


def results(function, arguments, leaves, autocast=False):
    torch.manual_seed(1)
    with torch.autocast(leaves[0].device.type, torch.bfloat16, autocast):
        out = function(*arguments)
    upstream = torch.arange(out.numel()).view(out.shape).cos().to(out)
    return [out, *torch.autograd.grad(out, leaves, upstream)]


@pytest.mark.parametrize(
    "autocast", [pytest.param(False, marks=pytest.mark.slow), True], ids=["fp32", "autocast"]
)
@pytest.mark.parametrize("case", CASES)
def test_compiled_is_the_same_as_eager(place, case, autocast):
    """With dropout on, and a second number of tokens, which makes the compiler treat it as a symbol."""
    function, *rest = problem(case, *place, dropout=0.3)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(results(compiled, *rest, autocast), results(function, *rest, autocast))
    if not autocast:
        _, arguments, leaves = problem(case, *place, dropout=0.3, lengths=(2, 4, 7, 1))
        rest = arguments, rest[1] if case == "SASRec" else leaves
        torch.testing.assert_close(results(compiled, *rest), results(function, *rest))


@pytest.mark.parametrize("case", CASES)
def test_autocast_is_about_as_accurate_as_on_the_torch_back_end(place, case):
    def error(backend):
        found = results(*problem(case, backend, place[1], dropout=0.3), autocast=True)
        assert all(gradient.dtype == torch.float32 for gradient in found[1:])
        return torch.cat([(a.float() - b).flatten() for a, b in zip(found, exact, strict=True)]).norm()

    exact = results(*problem(case, "torch", place[1], dropout=0.3))
    assert error(place[0]) <= 4 * error("torch")


def test_one_tensor_may_be_given_several_times(place):
    attend, (q, _, _, offsets), _ = problem("causal_attention", *place, dropout=0.0)

    def function(x):
        return attend(x, x, x, offsets)

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(results(compiled, [q], [q]), results(function, [q], [q]))


def test_sizes_may_be_symbols_from_the_start(place):
    function, *rest = problem("ffn", *place, dropout=0.0)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(results(compiled, *rest), results(function, *rest))
