"""An attention span: each token sees itself and the span - 1 before it."""

import pytest
import torch
from torch.testing import assert_close

from sasrec_fast.ops.backend import Backend
from sasrec_fast.ops.definition.band import Band
from sasrec_fast.spec.packed import Ragged, pack

from .cases import KEY, LENGTHS, cases, config_of, dropout, learned, objective_of, weights_of
from .harness import assert_identical, convert, with_gradients, without_gradients
from .test_layer_ops import attention_inputs
from .test_network import loss_inputs

# (lengths, heads, size, span). Spans lie around a vector's edge, a panel's, and the longest sequence.
SHAPES = [
    *(("edges", 2, 5, span) for span in (1, 2, 4, 15, 16, 17, 33, 64)),
    ("short", 1, 10, 2),
    ("near200", 1, 50, 70),
    ("long", 2, 5, 37),
    ("long", 2, 5, 400),  # too many weights for the C++ kernels to keep
    ("empty", 1, 5, 3),
]
SMALL_SHAPES = [("mixed", 1, 10, 20), ("few", 1, 10, 1)]


def spanned(lengths, heads, size, span, biased=False):
    *qkv, sequences = attention_inputs(lengths, heads, size, biased)
    return *qkv, sequences._replace(span=span)


@pytest.mark.parametrize(("lengths", "heads", "size", "span"), cases(SHAPES, SMALL_SHAPES))
def test_attention(agree, lengths, heads, size, span):
    inputs = spanned(lengths, heads, size, span, biased=span % 2 == 0)
    drop = dropout(0.0 if span in (16, 17) else 0.3, 6, len(inputs[0]))
    agree(with_gradients("causal_attention"), *inputs, drop)
    last = learned(len(LENGTHS[lengths]), heads, size)
    agree(without_gradients("last_query_attention"), last, *inputs[1:])


@pytest.mark.parametrize("span", [1, 7, 32])
def test_the_band_is_the_masked_square_with_the_same_dropout(span, monkeypatch):
    inputs = convert((*spanned("mixed", 2, 5, span, biased=True), dropout(0.3, 6, 106)), torch.float64)
    banded = with_gradients("causal_attention")(Backend(), *inputs)
    monkeypatch.setattr(Band, "of", Band.square)
    assert_close(banded, with_gradients("causal_attention")(Backend(), *inputs), rtol=1e-9, atol=1e-11)


def test_the_definition_keeps_memory_linear_in_length():
    def kept_for_backward(length):
        config, sizes = config_of("span", max_len=length), []
        packed = pack(Ragged.from_lists([[1] * length]), config)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda _: None):
            Backend().hidden(weights_of(config), config, packed, KEY)
        return sum(sizes)

    assert kept_for_backward(400) <= 4 * kept_for_backward(100)


def test_a_span_that_holds_every_sequence_changes_nothing(any_subject):
    *qkv, sequences = any_subject.place(attention_inputs("few", 2, 5, biased=True))
    drop = any_subject.place(dropout(0.3, 6, len(qkv[0])))
    attend, backend = with_gradients("causal_attention"), any_subject.backend
    found = attend(backend, *qkv, sequences._replace(span=sequences.longest), drop)
    assert_identical(found, attend(backend, *qkv, sequences, drop))


@pytest.mark.parametrize(("heads", "span"), [(1, 1), (1, 21), (2, 40)])  # one head is folded
def test_long_histories_through_the_network(agree, heads, span):
    config = config_of(heads=heads, attention_span=span, max_len=130)
    weights, _, batch, objective, key = loss_inputs(config, "tiles", objective_of(), KEY)
    agree(with_gradients("loss"), weights, config, batch, objective, key)
    agree(without_gradients("last_hidden"), weights, config, batch.packed)


@pytest.mark.parametrize(("blocks", "span"), [(1, 1), (1, 17), (3, 7)])
@torch.no_grad()
def test_an_event_reaches_blocks_times_span_less_one_events_on(any_subject, blocks, span):
    config, reach = config_of(blocks=blocks, attention_span=span, max_len=50), blocks * (span - 1)
    weights, backend = any_subject.place(weights_of(config)), any_subject.backend
    history = torch.randint(2, config.items + 1, (50,)).tolist()

    def run(changed=None):
        events = [1 if place == changed else item for place, item in enumerate(history)]
        packed = any_subject.place(pack(Ragged.from_lists([events]), config))
        return backend.hidden(weights, config, packed, None), backend.last_hidden(weights, config, packed)

    states, last = run()
    for changed in (48 - reach, 49 - reach):
        new_states, new_last = run(changed)
        moved = (new_states != states).any(1).nonzero().flatten().tolist()
        assert moved == list(range(changed, changed + reach + 1))
        assert torch.equal(new_last, last) == (changed + reach < 49)
