"""Whole networks: op by op, the fused loss and the inference paths, against float64 op by op."""

import pytest
import torch

from sasrec_fast.ops.backend import Backend
from sasrec_fast.spec.packed import Ragged, pack

from .cases import (
    KEY,
    LENGTHS,
    SAMPLED_LOSSES,
    SHARINGS,
    VARIANTS,
    GateWatcher,
    as_lists,
    batch_of,
    cases,
    config_of,
    epsilon,
    histories_of,
    objective_of,
    packed_of,
    small,
    weights_of,
)
from .harness import assert_identical, threads, with_gradients, without_gradients

SMALL_VARIANTS = ["default", "recbole", "pre-everything", "post-bare"]
# (variant, lengths, width, heads)
SIZES = [
    *(("default", lengths, 50, 1) for lengths in LENGTHS if lengths != "long"),
    ("1-block", "long", 10, 2),
    ("default", "edges", 1, 1),
    ("default", "edges", 64, 4),
    ("default", "mixed", 200, 2),
    ("pmixer-2024", "near256", 17, 1),
    ("rectools", "short", 64, 8),
    ("recbole", "tiles", 10, 2),
    ("pmixer-2020", "empty", 10, 1),
]


def sized_config(variant, lengths, dim, heads):
    narrow = {"eps": epsilon(dim)} if dim <= 2 else {}
    return config_of(variant, dim=dim, heads=heads, max_len=max(LENGTHS[lengths]) + 1, **narrow)


def loss_inputs(config, lengths, objective, key, masks=False):
    weights, batch = weights_of(config), batch_of(LENGTHS[lengths], config, objective, masks=masks)
    with torch.no_grad():
        GateWatcher(steer=True).hidden(weights, config, batch.packed, key)
    return weights, config, batch, objective, key


@pytest.mark.parametrize("variant", cases(VARIANTS, SMALL_VARIANTS))
def test_hidden(agree, variant):
    weights, config, batch, _, key = loss_inputs(config_of(variant), "few", objective_of(), KEY)
    agree(with_gradients("hidden"), weights, config, batch.packed, key)


@pytest.mark.parametrize(
    ("variant", "dropout"),
    cases(
        [(variant, dropout) for variant in VARIANTS for dropout in ("dropout", "no dropout")],
        [("default", "no dropout"), ("pmixer-2024", "dropout"), ("0-blocks", "dropout")],
    ),
)
def test_fused_loss(agree, variant, dropout):
    key = KEY if dropout == "dropout" else None
    agree(with_gradients("loss"), *loss_inputs(config_of(variant), "few", objective_of(), key))


@pytest.mark.parametrize(("variant", "lengths", "dim", "heads"), SIZES)
def test_fused_loss_sizes(agree, variant, lengths, dim, heads):
    config = sized_config(variant, lengths, dim, heads)
    agree(with_gradients("loss"), *loss_inputs(config, lengths, objective_of(), KEY))


@pytest.mark.parametrize(
    ("loss", "sharing"),
    [*((loss, sharing) for loss in SAMPLED_LOSSES for sharing in SHARINGS), ("softmax", "batch")],
)
@pytest.mark.parametrize("variant", ["1-block", "pre-everything"])
def test_fused_loss_objectives(agree, variant, loss, sharing):
    plain = variant == "1-block"
    objective = objective_of(loss, 21, sharing, temperature=1.0 if plain else 0.3)
    config = config_of(variant, blocks=1)
    agree(with_gradients("loss"), *loss_inputs(config, "edges", objective, KEY, masks=not plain))


@pytest.mark.parametrize("op", ["hidden", "loss"])
def test_several_threads(agree, subject, op):
    weights, config, batch, objective, key = loss_inputs(config_of(max_len=130), "tiles", objective_of(), KEY)

    def compute(backend, *inputs):
        with threads(3 if backend is subject.backend else 1):
            return with_gradients(op)(backend, *inputs)

    agree(compute, weights, config, *([batch, objective] if op == "loss" else [batch.packed]), key)


@pytest.mark.parametrize(
    ("variant", "lengths", "dim", "heads"),
    cases(
        SIZES + [(variant, "few", 12, VARIANTS[variant].get("heads", 1)) for variant in VARIANTS],
        [("default", "mixed", 50, 1), ("rectools", "few", 12, 2), ("0-blocks", "few", 12, 1)],
    ),
)
def test_last_hidden(agree, variant, lengths, dim, heads):
    config = sized_config(variant, lengths, dim, heads)
    packed = packed_of(histories_of(LENGTHS[lengths], config.items), config)
    agree(without_gradients("last_hidden"), weights_of(config), config, packed)


@pytest.mark.parametrize("variant", cases(VARIANTS, ["pre-everything"]))
def test_searcher(agree, variant):
    config = config_of(variant)
    histories = as_lists(histories_of([1, 7, 20, 45], config.items))

    @torch.no_grad()
    def compute(backend, weights, allowed):
        table = weights.items.scored
        table = torch.nn.functional.normalize(table) if config.scores == "cosine" else table
        search = backend.searcher(weights, config, table)
        # Laid out by item: two items a rounding apart may change places.
        by_item = torch.zeros(len(histories), config.items + 1, dtype=torch.float64)
        for row, history in enumerate(histories):
            options = history * (row % 2), allowed if row > 1 else None
            scores, items = search(history, config.items + 5, *options)
            assert scores == sorted(scores, reverse=True)
            assert search(history, 3, *options) == (scores[:3], items[:3])
            by_item[row, items] = torch.tensor(scores, dtype=torch.float64)
        return by_item

    agree(compute, weights_of(config), torch.rand(config.items + 1) < 0.7)


@pytest.mark.parametrize(
    ("variant", "length"), cases([("default", 300), ("pmixer-2024", 70), ("recbole", 17)], [("1-block", 40)])
)
def test_a_later_item_never_changes_an_earlier_state(any_subject, variant, length):
    config = config_of(variant, max_len=length + 5)
    weights, histories = any_subject.place((weights_of(config), histories_of([3, length, 2], config.items)))

    @torch.no_grad()
    def states():
        return any_subject.backend.hidden(weights, config, packed, any_subject.place(KEY))

    packed = pack(histories, config)
    before, end = states(), int(packed.offsets[2])
    for token in (end - 1, end - length // 2):
        packed.items[token] = packed.items[token] % config.items + 1
        after = states()
        assert_identical((after[:token], after[end:]), (before[:token], before[end:]))
        assert not torch.equal(after[token], before[token])


@pytest.mark.parametrize("variant", cases(["default", "pmixer-2020", "recbole"], ["1-block"]))
def test_a_history_scores_the_same_alone_and_in_a_batch(agree, subject, variant):
    config = config_of(variant, max_len=40)

    @torch.no_grad()
    def compute(backend, weights, histories):
        if backend is not subject.backend:
            return backend.last_hidden(weights, config, pack(histories, config))
        alone = (histories.take(slice(row, row + 1)) for row in range(histories.size))
        return torch.cat([backend.last_hidden(weights, config, pack(one, config)) for one in alone])

    agree(compute, weights_of(config), histories_of([3, 40, 0, 17], config.items))


@small
def test_edits_to_parameters_are_seen(any_subject):
    """Users write to `.data`, which no version counter shows, so nothing repacked may be cached."""
    config = config_of("1-block")
    weights = any_subject.place(weights_of(config))
    packed = pack(Ragged.from_lists([[1, 2, 3]]).to(any_subject.device), config)
    backend: Backend = any_subject.backend
    with torch.no_grad():
        for run in (
            lambda: backend.hidden(weights, config, packed, None),
            lambda: backend.last_hidden(weights, config, packed),
        ):
            before = run()
            weights.blocks[0].down.weight.data.mul_(2)
            assert not torch.equal(run(), before)
