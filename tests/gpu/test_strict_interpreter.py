"""Planted bugs: each gives the right answer, or none at all, in Triton's own interpreter."""

import pytest
import torch
import triton
import triton.language as tl

pytestmark = pytest.mark.usefixtures("interpreter")


@triton.jit
def _planted(x_ptr, y_ptr, ids_ptr, BUG: tl.constexpr):
    """Two programs of 8 lanes, on 16 numbers each."""
    lanes = tl.arange(0, 8)
    own = tl.program_id(0) * 8 + lanes
    x = tl.load(x_ptr + own)
    if BUG == "mask off by one":
        tl.store(y_ptr + own + 1, x, mask=own + 1 <= 16)
    elif BUG == "row before the first":
        tl.store(y_ptr + own, tl.load(x_ptr + own - 1))
    elif BUG == "gather out of range":
        tl.atomic_add(y_ptr + tl.load(ids_ptr + own) + 13, x)
    elif BUG == "scatter without atomics":
        tl.store(y_ptr + tl.program_id(0) * 8 + tl.load(ids_ptr + own), x)
    elif BUG == "shared accumulator":
        total = tl.load(y_ptr + lanes)
        tl.debug_barrier()
        tl.store(y_ptr + lanes, total + x)
    elif BUG == "reads another program's result":
        tl.store(y_ptr + own, x)
        tl.debug_barrier()
        tl.load(y_ptr + lanes)
    elif BUG == "reads a sum that is under way":
        tl.atomic_add(y_ptr + lanes, x)
        tl.debug_barrier()
        tl.load(y_ptr + lanes)
    elif BUG == "reads back with no barrier":
        tl.store(y_ptr + own, x)
        tl.load(y_ptr + own)
    elif BUG == "overwrites with no barrier":
        tl.store(x_ptr + own, x + 1)
    else:
        tl.store(x_ptr + own, x, mask=own < 0)
        tl.debug_barrier()
        tl.store(x_ptr + own, x + 1)
        tl.debug_barrier()
        tl.atomic_add(y_ptr + tl.load(ids_ptr + own), tl.load(x_ptr + own))


def launch(bug):
    x, y = torch.zeros(64)[16:32], torch.zeros(64)[16:32]  # so that a stray access stays harmless
    _planted[(2,)](x, y, torch.arange(16, dtype=torch.int32) % 4, bug)
    return y


@pytest.mark.parametrize(
    ("bug", "complaint"),
    [
        ("mask off by one", "out-of-bounds store in program .1, 0, 0."),
        ("row before the first", "out-of-bounds load in program .0, 0, 0."),
        ("gather out of range", "out-of-bounds atomic"),
        ("scatter without atomics", "race within a program"),
        ("shared accumulator", "race between programs"),
        ("reads another program's result", "race between programs"),
        ("reads a sum that is under way", "race between programs"),
        ("reads back with no barrier", "race within a program"),
        ("overwrites with no barrier", "race within a program"),
    ],
)
def test_a_planted_bug_is_found(bug, complaint):
    with pytest.raises(Exception, match=complaint):
        launch(bug)


def test_atomics_and_barriers_raise_no_alarm():
    assert launch("none").tolist() == [4] * 4 + [0] * 12


@triton.jit
def _square(a_ptr, out_ptr, TYPE: tl.constexpr, PRECISION: tl.constexpr):
    cells = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    a = tl.load(a_ptr + cells).to(TYPE)
    tl.store(out_ptr + cells, tl.dot(a, a, input_precision=PRECISION))


@pytest.mark.parametrize(
    ("kind", "precision", "rounded"),
    [
        (tl.float32, "ieee", lambda a: a),
        (tl.float32, "tf32", lambda a: (a.view(torch.int32) & -(1 << 13)).view(torch.float32)),
        (tl.bfloat16, "ieee", torch.Tensor.bfloat16),
        (tl.float16, "ieee", torch.Tensor.half),
    ],
)
def test_products_round_their_operands_as_a_gpu_does(kind, precision, rounded):
    a, out = torch.randn(16, 16, generator=torch.Generator().manual_seed(0)), torch.empty(16, 16)
    _square[(1,)](a, out, kind, precision)
    torch.testing.assert_close(out, (rounded(a).double() @ rounded(a).double()).float())
