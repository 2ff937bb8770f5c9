"""The drop-in class against the same layers run padded, in stock PyTorch."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

from sasrec_fast import InputError
from sasrec_fast.compat import SASRec

ITEMS, MAXLEN = 12, 7
FORMS = [(2020, False), (2024, False), (2025, False), (2025, True)]
SEQS = np.array([[0, 0, 0, 3, 1, 4, 1], [5, 9, 2, 6, 5, 3, 5], [0] * 7, [0, 0, 0, 0, 0, 0, 8]])
POS, NEG = (SEQS + 1) * (SEQS > 0), (SEQS + 3) * (SEQS > 0)


class Encoder(SASRec):
    """A fork's own `log2feats`, through the stock layers."""

    def log2feats(self, log_seqs):
        ids = torch.as_tensor(log_seqs).long()
        real, columns, old = ids != 0, torch.arange(ids.shape[1]), self.generation == 2020
        x = self.item_emb(ids) * self.config.dim**0.5 + self.pos_emb(columns if old else (columns + 1) * real)
        x, kept = self.emb_dropout(x).transpose(0, 1), real.T[..., None] if old else 1
        norms = zip(self.attention_layernorms, self.forward_layernorms, strict=True)
        for (first, second), attend, feed in zip(
            norms, self.attention_layers, self.forward_layers, strict=True
        ):
            x, later = x * kept, columns > columns[:, None]
            if self.generation < 2025:
                x = feed(second(first(x) + attend(first(x), x, x, attn_mask=later)[0]))
            elif self.norm_first:
                x = x + attend(first(x), first(x), first(x), attn_mask=later)[0]
                x = x + feed(second(x))
            else:
                x = first(x + attend(x, x, x, attn_mask=later)[0])
                x = second(x + feed(x))
        return self.last_layernorm(x * kept).transpose(0, 1)


class Padded(Encoder):
    def forward(self, _, log_seqs, *targets):
        return tuple((self.log2feats(log_seqs) * self.item_emb(torch.tensor(t))).sum(2) for t in targets)

    def predict(self, _, log_seqs, items):
        return (self.item_emb(torch.tensor(items)) @ self.log2feats(log_seqs)[:, -1, :, None])[..., 0]


def arguments(**changes):
    sizes = {"hidden_units": 6, "num_heads": 2, "num_blocks": 2, "maxlen": MAXLEN, "dropout_rate": 0.0}
    return SimpleNamespace(**{"device": "cpu", **sizes, **changes})


def build(kind=SASRec, form=(2024, False), backend="auto", **changes):
    """Row 0 of the tables and every bias are not zero, which would hide mistakes about padding."""
    torch.manual_seed(0)
    model = kind(4, ITEMS, arguments(norm_first=form[1], **changes), generation=form[0], backend=backend)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    return model


def with_gradients(model, call):
    outputs = call(model)
    outputs = torch.stack(outputs) if isinstance(outputs, tuple) else outputs
    slopes = torch.arange(outputs.numel(), dtype=outputs.dtype).cos().view(outputs.shape)
    return outputs, *torch.autograd.grad(outputs, list(model.parameters()), slopes)


@settings(max_examples=40)
@given(st.sampled_from(FORMS), st.integers(1, MAXLEN), st.integers(0, 2), st.booleans(), st.integers(0, 999))
def test_any_batch_gets_the_padded_answer(form, width, blocks, targets_on_pads, seed):
    """Narrow batches, empty rows, zeros in the middle of a row, and row 0's gradient."""
    random = np.random.default_rng(seed)
    seqs, pos, neg = random.integers(0, ITEMS + 1, (3, 4, width)) * (random.random((3, 4, width)) > 0.2)
    seqs *= np.arange(width) >= random.integers(0, width + 1, (4, 1))
    if not targets_on_pads:
        pos, neg = pos * (seqs > 0), neg * (seqs > 0)
    ours, padded = (build(kind, form, num_blocks=blocks).double() for kind in (SASRec, Padded))
    for call in (
        lambda model: model.log2feats(seqs),
        lambda model: model(None, seqs, pos, neg),
        lambda model: model.predict(None, seqs, pos[0]),
        lambda model: model.predict(None, seqs, pos),
        lambda model: model.predict(None, seqs, pos[:1]),
        lambda model: model.predict(None, seqs[:1], pos),
    ):
        assert_close(with_gradients(ours, call), with_gradients(padded, call), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("form", FORMS)
def test_the_kernels_take_odd_batches_too(form):
    seqs = np.array([[0, 3, 0, 4, 0], [1, 0, 0, 2, 5], [0, 0, 0, 0, 0], [0, 0, 0, 7, 7]])
    pos, neg = seqs[::-1].copy(), seqs[:, ::-1].copy()
    for call in (lambda model: model(None, seqs, pos, neg), lambda model: model.predict(None, seqs, pos)):
        exact = with_gradients(build(Padded, form).double(), call)
        found = with_gradients(build(form=form, backend="cpu"), call)
        assert_close(found, exact, check_dtype=False, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("passes", [1, 2])
def test_a_large_catalogue_gets_an_ordinary_dense_gradient(passes):
    ours, padded = build(backend="cpu"), build(Padded)
    table = nn.Embedding(1000, 6, padding_idx=0)
    nn.init.normal_(table.weight)
    for model in (ours, padded):
        model.item_emb = copy.deepcopy(table)
        sum(torch.stack(model(None, SEQS, POS, NEG)).sin().sum() for _ in range(passes)).backward()
    assert_close(*([p.grad for p in model.parameters()] for model in (ours, padded)), rtol=1e-4, atol=1e-4)


def test_a_subclass_with_its_own_encoder_is_obeyed():
    class Doubled(Encoder):
        def log2feats(self, log_seqs):
            return 2 * super().log2feats(log_seqs)

    fork, ours = build(Doubled), build()
    assert_close(fork(None, SEQS, POS, NEG)[1], 2 * ours(None, SEQS, POS, NEG)[1])
    assert_close(fork.predict(None, SEQS, [1, 2]), 2 * ours.predict(None, SEQS, [1, 2]))


def test_predict_is_the_same_with_and_without_a_graph():
    model = build().eval()
    scores = model.predict(None, SEQS, [1, 2, 3])
    with torch.no_grad():
        assert torch.equal(scores, model.predict(None, SEQS, [1, 2, 3]))
    calls = []
    model.pos_emb.weight.register_hook(lambda gradient: calls.append(gradient))
    model.item_emb.requires_grad_(False)
    model.predict(None, SEQS, [1, 2, 3]).mul_(2).sum().backward()
    assert len(calls) == 1 and model.item_emb.weight.grad is None and model.pos_emb.weight.grad.any()


def test_predict_refuses_a_gradient_at_weights_that_have_changed():
    model = build()
    scores = model.predict(None, SEQS, [1, 2])
    nn.init.zeros_(model.last_layernorm.bias)
    with pytest.raises(RuntimeError, match="inplace"):
        scores.sum().backward()


def test_torch_compile_changes_nothing():
    model = build()
    compiled = torch.compile(model, backend="eager")
    assert_close(*(with_gradients(m, lambda m: m(None, SEQS, POS, NEG)) for m in (compiled, model)))


def test_the_generation_follows_args():
    assert SASRec(1, 5, arguments()).config.wiring == "paper"
    assert SASRec(1, 5, arguments(norm_first=False)).config.wiring == "post"
    assert SASRec(1, 5, arguments(norm_first=True)).config.wiring == "pre"
    assert SASRec(1, 5, arguments(), generation=2020).pos_emb.num_embeddings == MAXLEN


@pytest.mark.parametrize(("saved", "loading"), [(2020, 2024), (2024, 2020)])
def test_a_checkpoint_of_another_generation_is_named(saved, loading):
    with pytest.raises(RuntimeError, match=f"generation={saved}"):
        build(form=(loading, False)).load_state_dict(build(form=(saved, False)).state_dict())


@pytest.mark.parametrize("changes", [{}, {"norm_first": True}])
def test_a_checkpoint_of_2020_is_recognised(changes):
    old, model = build(form=(2020, False)).eval(), SASRec(4, ITEMS, arguments(**changes)).eval()
    own, before = copy.deepcopy(model.state_dict()), model.log2feats(SEQS)
    optimizer = torch.optim.Adam(model.parameters())
    model.load_state_dict(old.state_dict())
    assert model.generation == 2020 and torch.equal(model.log2feats(SEQS), old.log2feats(SEQS))
    model.log2feats(SEQS).square().sum().backward()
    optimizer.step()
    assert not torch.equal(model.pos_emb.weight, old.pos_emb.weight)
    model.load_state_dict(own)
    assert torch.equal(model.log2feats(SEQS), before)
    with pytest.raises(RuntimeError, match="check maxlen"):
        SASRec(4, ITEMS, arguments(maxlen=MAXLEN + 1)).load_state_dict(own)


def test_each_dropout_layer_has_its_own_rate_and_mode():
    model = build(dropout_rate=0.5)
    assert not torch.equal(model.predict(None, SEQS, [1]), model.predict(None, SEQS, [1]))
    model.eval().forward_layers[1].dropout2.train()
    assert not torch.equal(model.log2feats(SEQS), model.log2feats(SEQS))
    for layer in model.train().modules():
        layer.p = layer.dropout = 0.25
    assert torch.equal(*(seeded.log2feats(SEQS) for seeded in reseeded(model, build(dropout_rate=0.25))))


def doubled(layer, inputs, output):
    return 2 * output


CHANGES = {
    "eps": lambda m: setattr(m.forward_layernorms[1], "eps", 0.5),
    "heads": lambda m: setattr(m.attention_layers[0], "num_heads", 3),
    "one rate": lambda m: setattr(m.forward_layers[0].dropout2, "p", 1.0),
    "attention's rate": lambda m: setattr(m.attention_layers[1], "dropout", 1.0),
    "kind": lambda m: setattr(m, "last_layernorm", nn.RMSNorm(6)),
    "no bias": lambda m: setattr(m.forward_layers[1].conv2, "bias", None),
    "activation": lambda m: setattr(m.forward_layers[0], "relu", nn.GELU()),
    "wrapped table": lambda m: setattr(m, "item_emb", nn.Sequential(m.item_emb, nn.Tanh())),
    "own forward": lambda m: setattr(m.emb_dropout, "forward", torch.tanh),
    "hook": lambda m: m.forward_layers[0].conv1.register_forward_hook(doubled),
    "table's hook": lambda m: m.item_emb.register_forward_hook(doubled),
    "pre-hook": lambda m: m.forward_layers[1].register_forward_pre_hook(lambda _, inputs: inputs[0].sin()),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_layer_is_honoured(form, change):
    ours, padded, unchanged = (build(kind, form).double() for kind in (SASRec, Padded, SASRec))
    for model in (ours, padded):
        CHANGES[change](model)
        model.double()
    for call in (lambda m: m(None, SEQS, POS, NEG)[0], lambda m: m.predict(None, SEQS, POS)):
        assert_close(with_gradients(ours, call), with_gradients(padded, call))
        assert not torch.allclose(call(ours), call(unchanged))


def test_the_kernels_run_except_while_a_hook_is_there(monkeypatch):
    model, calls = build(), []
    monkeypatch.setattr(nn.LayerNorm, "forward", lambda _, x: calls.append(x) or x)
    for register in (model.pos_emb.register_forward_hook, nn.modules.module.register_module_forward_hook):
        with register(lambda *_: None):
            model.log2feats(SEQS)
        copy.deepcopy(model)(None, SEQS, POS, NEG)
    assert len(calls) == 2 * 5


def test_a_changed_wiring_is_honoured():
    model = build(form=(2025, False))
    model.norm_first = True
    assert_close(model.log2feats(SEQS), build(form=(2025, True)).log2feats(SEQS), rtol=1e-4, atol=1e-4)


def reseeded(*models):
    for model in models:
        torch.manual_seed(1)
        yield model


def test_replaced_and_parametrised_layers_are_used():
    class Halved(nn.Module):
        def forward(self, weight):
            return weight / 2

    ours, padded = build(), build(Padded)
    table = nn.Embedding(ITEMS + 9, 6, padding_idx=0)
    for model in (ours, padded):
        model.item_emb = copy.deepcopy(table)
        parametrize.register_parametrization(model.forward_layers[0].conv1, "weight", Halved())
    seqs = SEQS * 2
    assert_close(
        *(with_gradients(m, lambda m: m.predict(None, seqs, [1, ITEMS + 8])) for m in (ours, padded))
    )


def test_an_empty_batch_gives_empty_results():
    model, empty = build(), np.zeros((0, MAXLEN), np.int32)
    assert model(None, empty, empty, empty)[0].shape == (0, MAXLEN)
    assert model.predict(None, empty, [1, 2]).shape == (0, 2)
    assert model.predict(None, SEQS, []).shape == (4, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.log2feats(SEQS + ITEMS), "out of range"),
        (lambda m: m.log2feats(-SEQS), "out of range"),
        (lambda m: m.log2feats(SEQS + 2**32), "out of range"),
        (lambda m: m.log2feats(SEQS / 1), "integers"),
        (lambda m: m.log2feats(SEQS[0]), "shape"),
        (lambda m: m.log2feats([[1, 2], [3]]), "pad them"),
        (lambda m: m.log2feats(np.ones((1, MAXLEN + 1), int)), "maxlen is 7"),
        (lambda m: m(None, SEQS, POS[:, 1:], NEG), "pos_seqs"),
        (lambda m: m(None, SEQS, POS, NEG + ITEMS), "out of range"),
        (lambda m: m.predict(None, SEQS, [ITEMS + 1]), "out of range"),
        (lambda m: m.predict(None, SEQS, POS[:2]), "item_indices"),
        (lambda m: SASRec(1, 5, arguments(), generation=2023), "2020, 2024 or 2025"),
        (lambda m: SASRec(1, 5, SimpleNamespace(maxlen=5)), "lacks hidden_units"),
        (lambda m: SASRec(1, 5, arguments(num_heads=4)), "heads"),
        (lambda m: SASRec(1, 5, arguments(), backend="cuda"), "back end"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call(build())
