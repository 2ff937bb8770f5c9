"""A NaN or an infinity stays in its own sequence, though kernels work on several sequences at once."""

import itertools
import math

import pytest
import torch

from sasrec_fast.ops.definition.layers import Sequences
from sasrec_fast.spec.packed import locate, pack

from .cases import KEY, cases, config_of, dropout, histories_of, learned, offsets_of, small, weights_of

# At every vector width, a spoilt sequence has clean ones on both sides in its vector. The long ones cross
# vectors and tiles, and the empty one follows a spoilt one.
LENGTHS = [1, 2, 1, 1, 1, 0, 2, 3, 35, 2, 19, 1]
SPOILT = torch.tensor([1, 4, 8, 11])
CLEAN = torch.tensor([row for row in range(len(LENGTHS)) if row not in SPOILT])
OFFSETS, TOKENS = offsets_of(LENGTHS), sum(LENGTHS)
SPOILT_TOKENS = OFFSETS[SPOILT + 1].long() - 1
CLEAN_TOKENS = torch.isin(locate(OFFSETS, TOKENS)[0], CLEAN)
# The last is finite, but its products are not.
POISONS = [math.nan, math.inf, -3e38]


def spoil(tensor, rows, poison):
    """In the last number of each of these rows."""
    tensor.detach().view(len(tensor), -1)[rows, -1] = poison


@pytest.mark.parametrize(
    ("where", "poison"),
    cases(
        list(itertools.product(["q", "k", "v", "upstream", "key_bias"], POISONS)),
        [("k", math.nan), ("v", math.inf), ("upstream", math.nan)],
    ),
)
def test_attention(agree, where, poison):
    def compute(backend, tensors, offsets, drop):
        spoil(tensors[where], SPOILT_TOKENS, poison)
        qkv = [tensors[name] for name in "qkv"]
        output = backend.causal_attention(*qkv, Sequences(offsets, max(LENGTHS), tensors["key_bias"]), drop)
        results = [output, *torch.autograd.grad(output, qkv, tensors["upstream"])]
        if not math.isfinite(poison):
            assert not sum(results)[SPOILT_TOKENS].isfinite().flatten(1).all(1).any(), "it must not be hidden"
        return [result[CLEAN_TOKENS] for result in results]

    tensors = {name: learned(TOKENS, 2, 5) for name in ("q", "k", "v", "upstream")}
    agree(compute, tensors | {"key_bias": torch.randn(TOKENS)}, OFFSETS, dropout(0.3, 2, TOKENS))


def network_inputs(**sizes):
    """Every token has an item of its own, whose row is the token's index plus 1."""
    config = config_of(items=TOKENS, max_len=max(LENGTHS), activation="gelu", **sizes)
    histories = histories_of(LENGTHS, TOKENS)._replace(values=torch.arange(TOKENS).int() + 1)
    return weights_of(config), config, pack(histories, config)


@pytest.mark.parametrize("poison", POISONS[:2])
def test_states_and_their_items_gradients(agree, poison):
    def compute(backend, weights, config, packed):
        spoil(weights.items.inputs, SPOILT_TOKENS + 1, poison)
        states = backend.hidden(weights, config, packed, KEY.to(packed.items.device))
        (gradient,) = torch.autograd.grad(states.sin().sum(), weights.items.inputs)
        assert states[SPOILT_TOKENS].isnan().all()
        return states[CLEAN_TOKENS], gradient[1:][CLEAN_TOKENS]

    agree(compute, *network_inputs())


@pytest.mark.parametrize(
    ("blocks", "poison"), cases(list(itertools.product([0, 1, 2], POISONS[:2])), [(1, math.nan)])
)
def test_last_states(agree, blocks, poison):
    @torch.no_grad()
    def compute(backend, weights, config, packed):
        spoil(weights.items.inputs, SPOILT_TOKENS + 1, poison)
        states = backend.last_hidden(weights, config, packed)
        assert states[SPOILT].isnan().all()
        return states[CLEAN]

    agree(compute, *network_inputs(blocks=blocks, heads=2))


@small
@pytest.mark.parametrize("poison", POISONS[:2])
def test_scores_and_ranks(any_subject, poison):
    users, table = (torch.randint(-3, 4, (rows, 10)).float() for rows in (len(LENGTHS), 40))
    ids = torch.randint(1, len(table), (len(users), 3), dtype=torch.int32)

    def results():
        backend, (hidden, rows, chosen) = any_subject.backend, any_subject.place((users, table, ids))
        scores = backend.sampled_scores(hidden, rows, chosen)
        found = [*backend.top_k(hidden, rows, 5), backend.rank(hidden, rows, chosen[:, 0]), scores]
        return [result[CLEAN].tolist() for result in found]

    expected = results()
    spoil(users, SPOILT, poison)
    assert results() == expected
