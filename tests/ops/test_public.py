"""The three public ops, as a user's own model would call them."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from sasrec_fast import InputError, Packed, SASRec, SASRecConfig
from sasrec_fast.ops import causal_attention, ffn, sampled_scores

OFFSETS = torch.tensor([0, 5, 5, 6, 23])
BACKENDS = pytest.mark.parametrize("backend", ["torch", "cpu"])


def tensors(*shapes):
    torch.manual_seed(0)
    return [(torch.randn(shape) * 0.5).requires_grad_() for shape in shapes]


def qkv():
    return tensors(*[(23, 2, 6)] * 3)


def ffn_arguments():
    return tensors((3, 5, 6), 6, 6, (9, 6), 9, (6, 9), 6)


def assert_same_with_gradients(found, expected, inputs):
    upstream = torch.randn_like(expected)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(output, inputs, upstream) for output in (found, expected)))


@BACKENDS
def test_attention_is_torchs_on_each_sequence(backend):
    inputs = qkv()
    pieces = zip(*(part.transpose(0, 1).split(OFFSETS.diff().tolist(), 1) for part in inputs), strict=True)
    expected = torch.cat([F.scaled_dot_product_attention(*piece, is_causal=True) for piece in pieces], 1)
    found = causal_attention(*inputs, OFFSETS, backend=backend)
    assert_same_with_gradients(found, expected.transpose(0, 1), inputs)


@BACKENDS
@pytest.mark.parametrize("span", [1, 3, 9, 2**70])
def test_a_span_is_a_banded_mask(backend, span):
    inputs, places = qkv(), torch.arange(23)
    sequence = torch.bucketize(places, OFFSETS, right=True)
    visible = (sequence[:, None] == sequence).tril().triu(1 - min(span, 23))
    expected = F.scaled_dot_product_attention(*(part.transpose(0, 1) for part in inputs), visible)
    found = causal_attention(*inputs, OFFSETS, span=span, backend=backend)
    assert_same_with_gradients(found, expected.transpose(0, 1), inputs)


@BACKENDS
def test_a_key_bias_of_log_p_stands_for_p_equal_keys(backend):
    inputs, key_bias = qkv(), torch.tensor([math.log(4)] + [0.0] * 22)
    copies = (torch.cat([part[:1]] * 3 + [part]) for part in inputs)
    expected = causal_attention(*copies, torch.tensor([0, 26]), backend=backend)[3:]
    found = causal_attention(*inputs, torch.tensor([0, 23]), key_bias=key_bias, backend=backend)
    assert_same_with_gradients(found, expected, inputs)


@BACKENDS
@pytest.mark.parametrize("wiring", ["paper", "pre", "post"])
def test_ffn_is_its_formula(backend, wiring):
    inputs = x, gain, shift, w1, b1, w2, b2 = ffn_arguments()

    def norm(y):
        return F.layer_norm(y, (6,), gain, shift, 1e-8)

    def layer(y):
        return F.linear(F.gelu(F.linear(y, w1, b1)), w2, b2)

    expected = {"paper": norm(x) + layer(norm(x)), "pre": x + layer(norm(x)), "post": norm(x + layer(x))}
    found = ffn(*inputs, wiring=wiring, activation="gelu", backend=backend)
    assert_same_with_gradients(found, expected[wiring], inputs)


@BACKENDS
@pytest.mark.parametrize("shape", [(7, 4), (4,)])
def test_sampled_scores_are_gathered_dot_products(backend, shape):
    inputs = hidden, table = tensors((7, 6), (10, 6))
    ids = torch.randint(10, shape)
    expected = (hidden[:, None] * table[ids]).sum(-1)
    assert_same_with_gradients(sampled_scores(hidden, table, ids, backend=backend), expected, inputs)


@BACKENDS
def test_dropout_follows_torchs_seed(backend):
    attention, feed_forward = qkv(), ffn_arguments()
    for call in (
        lambda: causal_attention(*attention, OFFSETS, dropout=0.5, backend=backend),
        lambda: ffn(*feed_forward, dropout=0.5, backend=backend),
    ):
        torch.manual_seed(1)
        first, second = call(), call()
        torch.manual_seed(1)
        assert torch.equal(call(), first) and not torch.equal(second, first)


@pytest.mark.parametrize("autocast", [False, True])
def test_one_graph_under_torch_compile(autocast, backend="torch"):
    """tests/gpu/test_torch_compile.py does the same for the kernels."""
    config = SASRecConfig(9, dim=6, heads=2, blocks=1, max_len=5, dropout=0.0, activation="gelu")
    model, packed = SASRec(config, backend=backend), Packed.from_histories([[1, 2, 3], [4]], config)
    attention, feed_forward, ids = qkv(), ffn_arguments(), torch.tensor([2, 0, 5])

    def everything():
        with torch.autocast("cpu", enabled=autocast):
            mixed = causal_attention(*attention, OFFSETS, longest=17, backend=backend).flatten(0, 1)
            states = ffn(
                torch.cat([mixed, model(packed)]), *feed_forward[1:], activation="gelu", backend=backend
            )
            return sampled_scores(states, model.items.weight, ids, backend=backend).float()

    compiled = torch.compile(everything, fullgraph=True, backend="aot_eager")
    try:
        assert_same_with_gradients(
            compiled(), everything(), [*attention, *feed_forward[1:], *model.parameters()]
        )
    finally:
        torch.compiler.reset()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q: causal_attention(q[:, 0], q, q, OFFSETS), "q must have shape"),
        (lambda q: causal_attention(q, q[1:], q, OFFSETS), "k has shape"),
        (lambda q: causal_attention(q, q, q.double(), OFFSETS), "one type"),
        (lambda q: causal_attention(q, q, q, OFFSETS[:-1]), "rise from 0"),
        (lambda q: causal_attention(q, q, q, torch.tensor([0, 9, 4, 23])), "rise from 0"),
        (lambda q: causal_attention(q, q, q, OFFSETS.float()), "must be integers"),
        (lambda q: causal_attention(q, q, q, OFFSETS, longest=16), "a sequence has 17"),
        (lambda q: causal_attention(q, q, q, OFFSETS, span=0), "span must be at least 1"),
        (lambda q: causal_attention(q, q, q, OFFSETS, span=2.5), "span must be a whole number"),
        (lambda q: causal_attention(q, q, q, OFFSETS, dropout=1.0), "below 1"),
        (lambda q: causal_attention(q, q, q, OFFSETS, key_bias=q[:, 0, 0]), "no gradient"),
        (lambda q: causal_attention(q, q, q, OFFSETS, backend="trition"), "Did you mean 'triton'"),
        (lambda q: ffn(*ffn_arguments(), wiring="pree"), "Did you mean 'pre'"),
        (lambda q: ffn(*ffn_arguments()[:-1], q[0, 0, :5]), "b2 has shape"),
        (lambda q: ffn(*ffn_arguments(), eps=-1.0), "eps"),
        (lambda q: ffn(*ffn_arguments()[:-1], None), "b2 must be of type Tensor"),
        (lambda q: causal_attention(q.detach().numpy(), q, q, OFFSETS), "q must be of type Tensor"),
        (lambda q: sampled_scores(q[0], torch.nn.Embedding(3, 6), [1]), "table must be of type Tensor"),
        (lambda q: sampled_scores(q[0], q[:, 0], torch.tensor([23])), "out of range"),
        (lambda q: sampled_scores(q[0], q[:, 0], torch.tensor([2**32 + 1])), "out of range"),
        (lambda q: sampled_scores(q[0], q[:, 0], torch.tensor([[1]] * 3)), "ids must be"),
        (lambda q: sampled_scores(q[0], q[:, 0], torch.tensor([0.5])), "must be integers"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(InputError, match=message):
        call(qkv()[0])
