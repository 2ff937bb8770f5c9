"""Compiles the real launch path for GPUs that are not here, and reads the machine code.

By default a covering set; with SASREC_FAST_COMPILE=all, every variant for every target.
"""

import itertools
import os

import pytest
import torch
import triton
import triton.language as tl

from sasrec_fast.kernels import gpu
from sasrec_fast.ops.step import StepSettings
from sasrec_fast.ops.triton.backend import TritonBackend
from sasrec_fast.ops.triton.probes import StepVariant, Variant
from sasrec_fast.spec.config import PRECISIONS, AdamSettings, Objective, SASRecConfig

from .stand_in_driver import has_product, standing_in, usage

pytestmark = pytest.mark.usefixtures("compiler")

CPU = torch.device("cpu")
MOST_SPILLED = 32
TARGETS = ["sm_90", "sm_80", "sm_89", "gfx942"]
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
OBJECTIVES = {"one": Objective(), "many": Objective(negatives=16), "softmax": Objective("softmax")}


def step(precision, dim, heads=1, objective="one"):
    settings = StepSettings(
        objective=OBJECTIVES[objective], adam=AdamSettings(lazy=True), precision=precision
    )
    return StepVariant.of(SASRecConfig(1, dim, heads), settings, CPU)


def op(name, dtype, dim, size=1, learned=FP32):
    return Variant(name, CPU, dtype, learned, dim, size)


def covering():
    """Every kernel, with the types and the targets spread over them."""
    for objective in ("one", "softmax"):
        yield "sm_90", step("bf16", 50, objective=objective)
    yield "sm_80", step("fp32", 50, objective="many")
    yield "sm_80", op("shared_loss", BF16, 50)  # the nearest to spilling
    yield "sm_90", op("qkv", BF16, 64)
    yield "sm_90", op("causal_attention", BF16, 50, 2, BF16)
    yield "sm_89", op("ffn", FP16, 512, 2048)
    yield "sm_89", op("sampled_scores", FP16, 512, 16)
    yield "sm_89", op("gathered_loss", FP16, 512)
    yield "gfx942", op("causal_attention", BF16, 512, 8, BF16)
    for target, name in zip(TARGETS, ("top_k", "rank", "last_query_attention"), strict=False):
        yield target, op(name, FP32, 50)


def everything():
    """A width matters in whether 16 divides it and, to the kernels that gather, in its next power of two."""
    gathering = [50, 64, 100, 128, 200, 256, 500, 512]
    for target in TARGETS:
        for precision, (dim, heads), objective in itertools.product(
            PRECISIONS, [(50, 1), (50, 2), (512, 8)], OBJECTIVES
        ):
            yield target, step(precision, dim, heads, objective)
        for dtype, dim in itertools.product([FP32, BF16, FP16], [50, 512]):
            for learned in dict.fromkeys([FP32, dtype]):
                for name in ("qkv", "attention_out", "layer_norm", "shared_loss"):
                    yield target, op(name, dtype, dim, learned=learned)
                yield target, op("ffn", dtype, dim, dim, learned)
            for name in ("embed", "causal_attention", "last_query_attention", "top_k", "rank"):
                yield target, op(name, dtype, dim, learned=dtype)
        yield target, op("ffn", FP32, 1)  # Triton makes a constant of a 1
        for dtype in (FP32, BF16):
            yield target, op("ffn", dtype, 50, 128)
            yield target, op("ffn", dtype, 64, 100)
            for dim, size in itertools.product(gathering, [1, 16]):
                yield target, op("gathered_loss", dtype, dim, size)
                yield target, op("sampled_scores", dtype, dim, size)


CASES = list(everything() if os.environ.get("SASREC_FAST_COMPILE") == "all" else covering())


def name_of(case):
    target, variant = case
    if isinstance(variant, StepVariant):
        objective = variant.settings.objective
        rest = ["step", variant.config.dim, variant.config.heads, objective.loss, objective.negatives]
    else:
        rest = [variant.op, variant.dim, variant.size, str(variant.learned)[6:]]
    return "-".join(map(str, [target, variant.precision, *rest]))


def faults(launch, tensor_cores):
    found = usage(launch)
    if found.spilled > MOST_SPILLED:
        yield f"{launch.kernel.name} spills {found.spilled} bytes"
    if found.wgmma:
        yield f"{launch.kernel.name} uses wgmma"
    if tensor_cores and has_product(launch) and not found.tensor_cores:
        yield f"{launch.kernel.name} misses the tensor cores"


@pytest.fixture(scope="module")
def compiled():
    """The kernels that have been read so far, by their hash."""
    return {}


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_kernels_compile_and_fit(case, compiled):
    """Too much shared memory is Triton's own error."""
    target, variant = case
    with standing_in(target) as launches:
        variant.results(TritonBackend(checks=False), False, (5, 3), 20)
    assert launches
    found = []
    for launch in launches:
        if launch.kernel.hash not in compiled:
            compiled[launch.kernel.hash] = launch.kernel.name
            found += faults(launch, tensor_cores=variant.precision != "fp32")
    assert not found


def test_no_kernel_was_left_out(compiled, request):
    if sum(item.originalname == "test_kernels_compile_and_fit" for item in request.session.items) < len(
        CASES
    ):
        pytest.skip("only some cases were selected")
    modules = [module for module in vars(gpu).values() if getattr(module, "__package__", "") == gpu.__name__]
    kernels = {name for module in modules for name in vars(module) if name.endswith("_kernel")}
    assert kernels == set(compiled.values())


def test_sizes_and_options_compile_nothing_new():
    def variants(dim, lengths):
        with standing_in("sm_90") as launches:
            op("qkv", BF16, dim).results(TritonBackend(checks=False), False, lengths, 20)
        return {launch.kernel.hash for launch in launches}

    first = variants(64, (5, 3))
    assert len(first) == 4  # for three wirings: forward, norm, backward and weight gradient
    assert variants(64, (1,)) == variants(16, (16,)) == variants(512, (40, 0, 7)) == first


@triton.jit
def _product(a_ptr, out_ptr, ROWS: tl.constexpr, PRECISION: tl.constexpr):
    cells = tl.arange(0, ROWS)[:, None] * ROWS + tl.arange(0, ROWS)[None, :]
    a = tl.load(a_ptr + cells)
    tl.store(out_ptr + cells, tl.dot(a, a, input_precision=PRECISION))


@pytest.mark.parametrize(
    ("dtype", "rows", "limit", "fault"),
    [(BF16, 64, None, "uses wgmma"), (FP32, 16, None, "misses the tensor cores"), (FP32, 32, 24, "spills")],
)
def test_planted_faults_are_found(dtype, rows, limit, fault):
    with standing_in("sm_90") as launches:
        _product[(1,)](
            torch.empty(1, dtype=dtype),
            torch.empty(1),
            rows,
            "ieee",
            maxnreg=limit,
            num_warps=4 if limit is None else 1,
        )
    assert any(fault in each for each in faults(launches[0], tensor_cores=True))


def test_too_much_shared_memory_is_an_error():
    with standing_in("sm_89"), pytest.raises(triton.OutOfResources, match="shared memory"):
        _product[(1,)](torch.empty(1), torch.empty(1), 128, "tf32", num_warps=32)
