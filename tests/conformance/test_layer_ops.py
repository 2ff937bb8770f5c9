"""Each layer op, forward and backward, against float64."""

import itertools

import pytest
import torch

from sasrec_fast.ops.definition.layers import FfnForm, Sequences
from sasrec_fast.ops.weights import FfnWeights

from .cases import (
    LENGTHS,
    GateWatcher,
    cases,
    config_of,
    dropout,
    epsilon,
    histories_of,
    learned,
    linear,
    norm,
    offsets_of,
    packed_of,
    small,
    weights_of,
)
from .harness import with_gradients, without_gradients

WIRINGS = ("paper", "pre", "post")
# (tokens, width): every token count around a tile's edge, each with another width.
SIZES = [
    *zip(
        [0, 1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 199, 200, 207, 208, 209, 257, 1000],
        itertools.cycle([50, 10, 64, 17, 200, 1, 33]),
    ),
    (40, 2),
    (20, 512),
]
SMALL_SIZES = [(0, 50), (1, 10), (70, 50), (33, 64), (17, 1), (9, 200)]


def attention_inputs(lengths, heads, size, biased):
    lengths = LENGTHS[lengths]
    tokens, offsets = sum(lengths), offsets_of(lengths)
    key_bias = None
    if biased:
        # Positive biases are exempt from dropout; zero and negative ones are not.
        key_bias = torch.randn(tokens) * (torch.arange(tokens) % 3 == 0)
        key_bias[offsets[:-1][offsets[:-1] < tokens].long()] = 3.0
    q, k, v = (learned(tokens, heads, size) for _ in range(3))
    return q, k, v, Sequences(offsets, max(lengths), key_bias)


def ffn_inputs(tokens, dim, hidden, form, rates):
    weights = FfnWeights(norm(dim), linear(dim, hidden), linear(hidden, dim))
    inputs = learned(tokens, dim), weights, form, dropout(rates[0], 8, tokens), dropout(rates[1], 9, tokens)
    GateWatcher(steer=True).ffn(*inputs)
    return inputs


@pytest.mark.parametrize(("tokens", "dim"), cases(SIZES, SMALL_SIZES))
def test_layer_norm(agree, tokens, dim):
    agree(with_gradients("layer_norm"), learned(tokens, dim), norm(dim), epsilon(dim))


@small
def test_layer_norm_far_from_zero_and_of_equal_values(agree):
    agree(with_gradients("layer_norm"), learned(20, 50, mean=100.0), norm(50), 1e-8)
    agree(with_gradients("layer_norm"), torch.zeros(20, 50, requires_grad=True), norm(50), 1e-8)


@pytest.mark.parametrize(
    ("variant", "lengths", "dim", "rate"),
    cases(
        [
            *itertools.product(["default", "recbole"], ["edges", "short", "one"], [10, 64], [0.0, 0.3]),
            ("default", "long", 200, 0.3),
            ("default", "mixed", 1, 0.3),
            ("sinusoidal", "few", 17, 0.3),
            ("pmixer-2020", "edges", 50, 0.0),
        ],
        [
            ("default", "mixed", 50, 0.3),
            ("recbole", "mixed", 64, 0.3),
            ("no-positions", "few", 10, 0.0),
            ("pmixer-2024", "few", 50, 0.3),
            ("default", "empty", 10, 0.3),
            ("columns", "few", 50, 0.3),
            ("normed-column", "mixed", 10, 0.3),
        ],
    ),
)
def test_embed(agree, variant, lengths, dim, rate):
    config = config_of(variant, dim=dim, blocks=0, max_len=max(LENGTHS[lengths]) + 2)
    packed = packed_of(histories_of(LENGTHS[lengths], config.items), config)
    agree(with_gradients("embed"), weights_of(config), config, packed, dropout(rate, 1, len(packed.items)))


@pytest.mark.parametrize(
    ("tokens", "dim", "wiring"),
    cases(
        [(*size, wiring) for size, wiring in zip(SIZES, itertools.cycle(WIRINGS))]
        + [(70, dim, wiring) for dim in (1, 10, 50, 64, 200) for wiring in WIRINGS],
        [(*size, wiring) for size, wiring in zip(SMALL_SIZES, WIRINGS[1:] + WIRINGS * 2, strict=False)],
    ),
)
def test_qkv(agree, tokens, dim, wiring):
    agree(with_gradients("qkv"), learned(tokens, dim), norm(dim), linear(dim, 3 * dim), wiring, epsilon(dim))


ATTENTION = [
    *((lengths, 1, 50) for lengths in LENGTHS),
    *(
        ("edges", heads, size)
        for heads, size in [(1, 1), (1, 10), (1, 64), (1, 200), (2, 25), (8, 8), (3, 1)]
    ),
    ("near200", 2, 32),
    ("near256", 2, 5),
    ("short", 4, 16),
    ("tiles", 1, 64),
]


@pytest.mark.parametrize(
    ("lengths", "heads", "size", "rate", "biased"),
    cases(
        [(*shape, *options) for shape in ATTENTION for options in [(0.0, False), (0.3, True)]]
        + [("edges", 2, 16, 0.3, False), ("edges", 2, 16, 0.0, True), ("long", 2, 5, 0.3, False)],
        [
            ("mixed", 1, 50, 0.0, False),
            ("mixed", 2, 25, 0.3, True),
            ("mixed", 1, 64, 0.3, False),
            ("few", 3, 1, 0.0, True),
            ("few", 1, 200, 0.3, False),
            ("one", 1, 50, 0.0, False),
            ("empty", 1, 50, 0.3, True),
        ],
    ),
)
def test_causal_attention(agree, lengths, heads, size, rate, biased):
    inputs = attention_inputs(lengths, heads, size, biased)
    agree(with_gradients("causal_attention"), *inputs, dropout(rate, 6, sum(LENGTHS[lengths])))


@pytest.mark.parametrize("lengths", cases(["near256"], ["mixed"]))
def test_attention_with_logits_beyond_100(agree, lengths):
    q, k, v, sequences = attention_inputs(lengths, 1, 16, biased=False)
    q = (q.detach() * 50).requires_grad_()
    agree(with_gradients("causal_attention"), q, k, v, sequences, dropout(0.3, 2, len(q)))


@small
def test_attention_on_strided_views(agree):
    def compute(backend, fused, sequences, drop):
        output = backend.causal_attention(*fused.unbind(1), sequences, drop)
        return output, torch.autograd.grad(output.sum(), fused)  # an upstream gradient with strides of 0

    sequences = attention_inputs("few", 2, 8, biased=False)[3]
    tokens = sum(LENGTHS["few"])
    agree(compute, learned(tokens, 3, 2, 8), sequences, dropout(0.3, 2, tokens))


@pytest.mark.parametrize(
    ("lengths", "heads", "size", "biased"),
    cases(
        [(*shape, index % 2 == 0) for index, shape in enumerate(ATTENTION)],
        [("mixed", 2, 25, True), ("few", 1, 64, False)],
    ),
)
def test_last_query_attention(agree, lengths, heads, size, biased):
    _, k, v, sequences = attention_inputs(lengths, heads, size, biased)
    q = learned(len(LENGTHS[lengths]), heads, size)
    agree(without_gradients("last_query_attention"), q, k, v, sequences)


# r residual, p projection, n norm, d dropout
PARTS = ["".join(chosen) for chosen in itertools.product(*((letter, "") for letter in "rpnd"))]


@pytest.mark.parametrize(
    ("tokens", "dim", "parts"),
    cases(
        [(*size, parts) for size, parts in zip(SIZES, itertools.cycle(["rpnd", "rp", "rpd"]))]
        + [(70, 50, parts) for parts in PARTS],
        [
            (*size, parts)
            for size, parts in zip(SMALL_SIZES, ["rp", "n", "rpnd", "rp", "rd", "pd"], strict=True)
        ],
    ),
)
def test_attention_out(agree, tokens, dim, parts):
    agree(
        with_gradients("attention_out"),
        learned(tokens, dim),
        learned(tokens, dim) if "r" in parts else None,
        linear(dim, dim) if "p" in parts else None,
        norm(dim) if "n" in parts else None,
        epsilon(dim),
        dropout(0.3 * ("d" in parts), 3, tokens),
    )


@pytest.mark.parametrize(("tokens", "dim"), cases(SIZES, SMALL_SIZES))
def test_ffn_sizes(agree, tokens, dim):
    form = FfnForm(WIRINGS[tokens % 3], "relu", True, epsilon(dim))
    hidden = [dim, dim, 4 * dim if dim < 100 else 7][tokens // 3 % 3]
    agree(with_gradients("ffn"), *ffn_inputs(tokens, dim, hidden, form, (0.3, 0.3)))


@pytest.mark.parametrize(
    ("wiring", "activation", "residual", "inner", "outer"),
    cases(
        [
            (*form, *rates)
            for form in itertools.product(WIRINGS, ["relu", "gelu"], [True, False])
            for rates in [(0.0, 0.0), (0.3, 0.3)]
        ],
        [
            ("paper", "relu", False, 0.3, 0.0),
            ("pre", "gelu", True, 0.0, 0.0),
            ("post", "gelu", True, 0.0, 0.3),
        ],
    ),
)
def test_ffn_forms(agree, wiring, activation, residual, inner, outer):
    form = FfnForm(wiring, activation, residual, 0.01)
    agree(with_gradients("ffn"), *ffn_inputs(70, 50, 83, form, (inner, outer)))


@pytest.mark.parametrize(
    ("tokens", "dim", "count", "shared"),
    cases(
        [
            (*size, count, shared)
            for size, count in zip(SIZES, itertools.cycle([1, 17, 64, 3, 100]))
            for shared in (False, True)
        ]
        + [(9, 50, 3000, True), (9, 50, 0, False)],
        [(40, 50, 1, False), (9, 64, 70, False), (40, 10, 70, True), (0, 50, 3, False), (3, 200, 2, True)],
    ),
)
def test_sampled_scores(agree, tokens, dim, count, shared):
    ids = torch.randint(0, 90, (count,) if shared else (tokens, count), dtype=torch.int32)
    agree(with_gradients("sampled_scores"), learned(tokens, dim), learned(90, dim), ids)


@small
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_public_ops_in_half_precision(agree, subject, dtype):
    refusal = subject.backend.refusal(torch.device(subject.device), dtype)
    if refusal:
        pytest.skip(refusal)
    attention = attention_inputs("few", 2, 25, biased=True)
    tokens = len(attention[0])
    agree(with_gradients("causal_attention"), *attention, dropout(0.3, 2, tokens), dtype=dtype)
    form = FfnForm("pre", "gelu", True, 1e-5)
    agree(with_gradients("ffn"), *ffn_inputs(tokens, 50, 50, form, (0.3, 0.3)), dtype=dtype)
    ids = torch.randint(0, 90, (tokens, 5), dtype=torch.int32)
    agree(with_gradients("sampled_scores"), learned(tokens, 50), learned(90, 50), ids, dtype=dtype)
