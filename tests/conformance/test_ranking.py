"""Top-k and rank. Inputs are small whole numbers, so scores are exact, ties abound, and results are equal."""

import pytest
import torch

from sasrec_fast.ops.cpu import search as cpu_search
from sasrec_fast.ops.cpu.backend import CpuBackend
from sasrec_fast.ops.definition.ranking import MISS, Extras
from sasrec_fast.spec.packed import Ragged

from .cases import as_lists, cases, config_of, histories_of, learned, small, weights_of
from .harness import DEFINITION, assert_identical, threads

# (users, items, width, k)
SIZES = [
    (1, 3416, 50, 10),
    (3, 5000, 10, 1000),
    (15, 15, 1, 15),
    (16, 16, 64, 1),
    (17, 17, 200, 18),
    (33, 255, 17, 100),
    (65, 1025, 64, 20),
    (300, 64, 50, 10),
    (2, 40_000, 8, 10),
    (4, 1, 50, 2),
]
SMALL_SIZES = [(5, 150, 50, 10), (18, 7, 10, 12), (0, 20, 10, 3)]


def ranking_inputs(users, items, dim, spoiled):
    vectors, table = (torch.randint(-2, 3, (rows, dim)).float() for rows in (users, items + 1))
    if not spoiled:
        return vectors, table, None
    table[0] = 9  # the padding row would win if it were ranked
    table[2::11, 0] = torch.nan
    vectors[1::7] = 0  # every score ties
    vectors[3::13, -1] = torch.nan
    lengths = [(5 * user) % 23 for user in range(users)]
    rows = as_lists(histories_of(lengths, items))  # unsorted, with repeats
    if users > 2:
        rows[2] = list(range(items, -1, -1))
    return vectors, table, Ragged.from_lists(rows)


@pytest.mark.parametrize(("users", "items", "dim", "k"), cases(SIZES, SMALL_SIZES))
@pytest.mark.parametrize("options", ["plain", "exclusions+nan", "allowed"])
def test_top_k(subject, users, items, dim, k, options):
    vectors, table, exclude = ranking_inputs(users, items, dim, options != "plain")
    inputs = vectors, table, k, exclude, torch.rand(items + 1) < 0.5 if options == "allowed" else None
    assert_identical(subject.backend.top_k(*subject.place(inputs)), DEFINITION.backend.top_k(*inputs))


@pytest.mark.parametrize(("users", "items", "dim", "k"), cases(SIZES, SMALL_SIZES))
@pytest.mark.parametrize("options", ["plain", "exclusions+nan"])
def test_rank(subject, users, items, dim, k, options):
    vectors, table, exclude = ranking_inputs(users, items, dim, options != "plain")
    targets = torch.randint(1, items + 1, (users,), dtype=torch.int32)
    targets[4::9] = 0
    inputs = vectors, table, targets, exclude
    assert_identical(subject.backend.rank(*subject.place(inputs)), DEFINITION.backend.rank(*inputs))
    both = vectors, table, targets, k, exclude
    assert_identical(
        subject.backend.rank_and_top(*subject.place(both)), DEFINITION.backend.rank_and_top(*both)
    )


@pytest.mark.parametrize(("users", "items", "dim", "k"), cases(SIZES, SMALL_SIZES))
def test_a_bias_and_bonuses_are_added(subject, users, items, dim, k):
    vectors, table, exclude = ranking_inputs(users, items, dim, spoiled=True)
    favoured = Ragged.from_lists(
        as_lists(histories_of([(7 * user + 9) % 31 for user in range(users)], items))
    )
    bonuses = torch.randint(-30, 31, favoured.values.shape).float()
    extras = Extras(torch.randint(-3, 4, (items + 1,)).float(), favoured, bonuses)
    targets = torch.randint(1, items + 1, (users,), dtype=torch.int32)
    lucky = (favoured.lengths > 0) & (torch.arange(users) % 2 == 0)
    targets[lucky] = favoured.values[favoured.starts[lucky]]
    ops = {"top_k": (k, exclude, None), "rank": (targets, exclude), "rank_and_top": (targets, k, exclude)}
    for op, rest in ops.items():
        inputs = vectors, table, *rest, extras
        found = getattr(subject.backend, op)(*subject.place(inputs))
        assert_identical(found, getattr(DEFINITION.backend, op)(*inputs))


def test_the_definition_adds_them_as_written():
    extras = Extras(torch.tensor([9.0, 0, 1, 0]), Ragged.from_lists([[3, 1], []]), torch.tensor([5.0, -4]))
    scores, items = DEFINITION.backend.top_k(torch.ones(2, 1), torch.ones(4, 1), 3, extras=extras)
    assert (items.tolist(), scores.tolist()) == ([[3, 2, 1], [2, 1, 3]], [[6, 2, -3], [2, 1, 1]])


@pytest.mark.parametrize("users", [1, 70])
def test_several_threads(subject, users):
    vectors, table, exclude = ranking_inputs(users, 9000, 16, spoiled=True)
    targets = torch.randint(1, 9001, (users,), dtype=torch.int32)
    for op, wanted in (("top_k", 25), ("rank", targets)):
        expected = getattr(DEFINITION.backend, op)(vectors, table, wanted, exclude)
        with threads(3):
            found = getattr(subject.backend, op)(*subject.place((vectors, table, wanted, exclude)))
        assert_identical(found, expected)


def hard_table(kind, items, dim):
    table = torch.randn(items + 1, dim)
    if kind == "closer than bf16":
        return (table[:1] + 1e-4 * table).contiguous()
    if kind == "cut off the most":  # each number is just under one that bf16 has
        return (table.view(torch.int32) & ~0x7F0000 | 0xFF00 | torch.randint(256, table.shape).int()).view(
            torch.float32
        )
    if kind == "not finite":
        table[3::41, 0], table[5::43, -1], table[7::47, 0] = torch.nan, torch.inf, -torch.inf
    if kind == "near underflow":
        return (1 + torch.rand(table.shape) / 128) * 2.0**-63
    return table * {"tiny": 1e-30, "huge": 1e30}.get(kind, 1)


@pytest.mark.parametrize(("items", "dim"), [(1000, 50), (333, 1), (333, 3), (17, 129)])
def test_a_sketch_of_the_table_changes_no_result(subject, monkeypatch, items, dim):
    if not isinstance(subject.backend, CpuBackend):
        pytest.skip("only the cpu back end sketches")
    config = config_of("1-block", items=items, dim=dim)
    weights, histories = weights_of(config), as_lists(histories_of(range(1, 9), items))
    monkeypatch.setattr(cpu_search, "SKETCH_FROM_CALL", 1)
    for kind in (
        "plain",
        "closer than bf16",
        "cut off the most",
        "not finite",
        "tiny",
        "huge",
        "near underflow",
    ):
        if kind == "near underflow":
            weights.final_norm.weight.data.zero_(), weights.final_norm.bias.data.fill_(2.0**-63)
        table, allowed = hard_table(kind, items, dim), torch.rand(items + 1) < 0.8
        searchers = []
        for least in (table.nbytes + 1, 0):
            monkeypatch.setattr(cpu_search, "SKETCH_FROM_BYTES", least)
            searchers.append(subject.backend.searcher(weights, config, table))
        for history in histories:
            exact, sketched = (search(history, 5, history, allowed) for search in searchers)
            assert sketched == exact, kind
            if len(history) == 3:  # a change that torch counts, then one to every row that it does not
                table[items] = table[exact[1][0]] * 1.001
            elif len(history) == 6:
                table.numpy()[:] *= -1
        assert [len(search.sketch) > 0 for search in searchers] == [False, True]


@small
def test_top_scores_of_real_vectors(agree):
    def compute(backend, users, table):
        scores, items = backend.top_k(users.detach(), table.detach(), 10)
        # Two items a rounding apart may swap, so the items are compared by their exact scores.
        return scores, (users.double() @ table.double().T).gather(1, items.long())

    agree(compute, learned(20, 50), learned(200, 50))


@small
def test_rank_is_the_place_in_top_k(any_subject):
    """With real vectors: a target scored by other arithmetic than its rivals would be off by one."""
    users, table = any_subject.place((torch.randn(40, 50), torch.randn(101, 50)))
    items = any_subject.backend.top_k(users, table, 100)[1]
    places = (torch.arange(40, device=users.device) * 7 % 100).int()
    targets = items.gather(1, places[:, None].long())[:, 0]
    assert_identical(any_subject.backend.rank(users, table, targets), places)


@small
def test_ties_never_favour_the_target(any_subject):
    users, table = torch.randn(40, 50), torch.randn(1, 50).repeat(41, 1)
    targets = torch.arange(40, dtype=torch.int32)
    ranks = any_subject.backend.rank(*any_subject.place((users, table, targets)))
    assert ranks.tolist() == [MISS] + [39] * 39
