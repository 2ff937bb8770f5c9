"""Native code never trusts an index, and survives threads and forks."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sasrec_fast.ops.definition.adam import Gradients
from sasrec_fast.ops.definition.layers import Sequences
from sasrec_fast.ops.step import StepSettings
from sasrec_fast.spec.config import AdamSettings
from sasrec_fast.spec.packed import Ragged, pack

from .cases import KEY, LENGTHS, batch_of, config_of, dropout, histories_of, objective_of, plan_of, weights_of
from .harness import assert_identical, threads

CONFIG = config_of("1-block", columns={"type": 3})
REFUSED = (ValueError, IndexError, RuntimeError)


@pytest.fixture
def native(subject):
    if subject.instruction_set is None:
        pytest.skip("for the C++ kernels")
    return subject.backend


def spoil(tensor, limit, how):
    """Makes one entry an index that `limit` entries do not have."""
    tensor.view(-1)[tensor.numel() // 2] = {"negative": -1, "past the end": limit, "huge": 2**31 - 1}[how]


BAD_INDICES = pytest.mark.parametrize("how", ["negative", "past the end", "huge"])


@BAD_INDICES
@pytest.mark.parametrize(
    ("op", "field"),
    [
        *(
            (op, field)
            for op in ("hidden", "last_hidden", "loss")
            for field in ("items", "positions", "type", "offsets")
        ),
        *((op, field) for op in ("loss", "scoring_loss") for field in ("targets", "negatives", "seen ends")),
    ],
)
def test_bad_batches(native, op, field, how):
    objective, weights = objective_of("bce", 3, "batch"), weights_of(CONFIG)
    batch = batch_of(LENGTHS["few"], CONFIG, objective, masks=True)
    packed, rows = batch.packed, CONFIG.items + 1
    fields = {
        "items": (packed.items, rows),
        "positions": (packed.positions, CONFIG.max_len),
        "type": (packed.columns["type"], 3),
        "offsets": (packed.offsets, len(packed.items) + 1),
        "targets": (batch.targets, rows),
        "negatives": (batch.negatives, rows),
        "seen ends": (batch.seen.ends, len(batch.seen.values) + 1),
    }
    arguments = {
        "hidden": (weights, CONFIG, packed, KEY),
        "last_hidden": (weights, CONFIG, packed),
        "loss": (weights, CONFIG, batch, objective, KEY),
        "scoring_loss": (
            torch.randn(len(packed.items), CONFIG.dim),
            weights.items.inputs,
            batch,
            objective,
            False,
        ),
    }[op]
    getattr(native, op)(*arguments)
    spoil(*fields[field], how)
    with pytest.raises(REFUSED):
        getattr(native, op)(*arguments)


@pytest.mark.parametrize("offsets", [[0, 7, 3, 10], [0, 4, 11], [-2, 4, 10], [0, 2**31 - 1]])
def test_bad_offsets(native, offsets):
    q, sequences = torch.randn(10, 1, 8), Sequences(torch.tensor(offsets, dtype=torch.int32), 10, None)
    with pytest.raises(REFUSED):
        native.causal_attention(q, q, q, sequences, dropout(0.0, 0, 10))


@pytest.mark.parametrize("span", [0, -1, -(2**31)])
def test_bad_spans(native, span):
    q, sequences = torch.randn(10, 1, 8), Sequences(torch.tensor([0, 10], dtype=torch.int32), 10, None, span)
    with pytest.raises(REFUSED):
        native.causal_attention(q, q, q, sequences, dropout(0.0, 0, 10))


def test_a_longest_that_is_too_small_is_refused_or_ignored(native):
    q, offsets = torch.randn(300, 1, 8), torch.tensor([0, 300], dtype=torch.int32)
    expected = native.causal_attention(q, q, q, Sequences(offsets, 300, None), dropout(0.0, 0, 300))
    try:
        found = native.causal_attention(q, q, q, Sequences(offsets, 2, None), dropout(0.0, 0, 300))
    except REFUSED:
        return
    assert_identical(found, expected)


@BAD_INDICES
@pytest.mark.parametrize("shape", [(6, 3), (3,)])
def test_bad_ids_to_score(native, shape, how):
    ids = torch.ones(shape, dtype=torch.int32)
    spoil(ids, 20, how)
    with pytest.raises(REFUSED):
        native.sampled_scores(torch.randn(6, 8), torch.randn(20, 8), ids)


@BAD_INDICES
@pytest.mark.parametrize(
    ("op", "field"),
    [("rank", "targets"), *((op, field) for op in ("rank", "top_k") for field in ("ends", "values"))],
)
def test_bad_ranking(native, op, field, how):
    targets, exclude = torch.ones(3, dtype=torch.int32), Ragged.from_lists([[1], [2, 3], [4]])
    spoil(*{"targets": (targets, 20), "ends": (exclude.ends, 5), "values": (exclude.values, 20)}[field], how)
    with pytest.raises(REFUSED):
        getattr(native, op)(torch.randn(3, 8), torch.randn(20, 8), targets if op == "rank" else 5, exclude)


@pytest.mark.parametrize("item", [-1, CONFIG.items + 1, 2**31 - 1])
def test_bad_search(native, item):
    weights = weights_of(CONFIG)
    search = native.searcher(weights, CONFIG, weights.items.inputs)
    with pytest.raises(REFUSED):
        search([1, item], 3, [])
    with pytest.raises(REFUSED):
        search([1], 3, [item])


@BAD_INDICES
@pytest.mark.parametrize("field", ["events", "window ends", "seen ends"])
def test_bad_plans(native, field, how):
    weights, (plan, events) = weights_of(CONFIG), plan_of([3, 8, 3], CONFIG, batch_size=3)
    stepper = native.stepper(
        weights, CONFIG, StepSettings(objective=objective_of(), adam=AdamSettings()), events
    )
    fields = {
        "events": (events, CONFIG.items + 1),
        "window ends": (plan.windows.ends, len(events) + 1),
        "seen ends": (plan.seen.ends, len(plan.seen.values) + 1),
    }
    spoil(*fields[field], how)
    before = weights.items.inputs.detach().clone()
    with pytest.raises(REFUSED):
        stepper.run(plan)
    assert torch.equal(weights.items.inputs, before)


@BAD_INDICES
@pytest.mark.parametrize("lazy", [False, True])
def test_bad_rows_to_update(native, lazy, how):
    weights, rows = weights_of(CONFIG), torch.tensor([1, 2], dtype=torch.int32)
    dense = torch.zeros(sum(part.numel() for part in weights.dense(CONFIG)))
    spoil(rows, CONFIG.items + 1, how)
    adam = native.adam(weights, CONFIG, AdamSettings(lazy=lazy))
    with pytest.raises(REFUSED):
        adam.apply(Gradients(1.0, dense, rows, torch.ones(2, CONFIG.dim)), 0.1, 0)


def test_tensors_of_the_wrong_size(native):
    weights, users = weights_of(CONFIG), torch.randn(3, 8)
    packed = pack(histories_of([5], CONFIG.items), CONFIG)
    narrow = weights._replace(columns=weights.columns | {"positions": weights.columns["positions"][:, :-1]})
    for call in (
        lambda: native.hidden(narrow, CONFIG, packed, None),
        lambda: native.last_hidden(narrow, CONFIG, packed),
        lambda: native.hidden(weights, CONFIG, packed._replace(row_ids=packed.row_ids[:2]), KEY),
        lambda: native.top_k(users, torch.randn(20, 7), 2),
        lambda: native.top_k(users, torch.randn(20, 8), 2, Ragged.from_lists([[1], [2]])),
        lambda: native.top_k(users, torch.randn(20, 8), 2, None, torch.ones(5, dtype=torch.bool)),
        lambda: native.rank(users, torch.randn(20, 8), torch.ones(2, dtype=torch.int32)),
    ):
        with pytest.raises(REFUSED):
            call()


def test_searches_from_several_threads(native):
    weights = weights_of(CONFIG)
    search = native.searcher(weights, CONFIG, weights.items.inputs)
    histories = [list(range(1, 2 + index % 25)) for index in range(200)]
    expected = [search(history, 5, history) for history in histories]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda history: search(history, 5, history), histories)) == expected


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_hang(native):
    """OpenMP's threads do not survive a fork, and a child that waits for them waits for ever."""
    config = config_of("1-block", max_len=70)
    weights, packed = weights_of(config), pack(histories_of(LENGTHS["edges"] * 3, config.items), config)

    @torch.no_grad()
    def work():
        return native.top_k(native.last_hidden(weights, config, packed), weights.items.inputs, 5)[1].tolist()

    def child():
        raise SystemExit(work() != expected)

    with threads(2):
        expected = work()
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
    process.join(120)
    process.kill()
    assert process.exitcode == 0
