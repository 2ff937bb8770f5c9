"""Compiles the real launch path for GPUs that are not here, and reads the machine code.

By default a covering set. With SASREC_FAST_COMPILE=tiles, every tile on offer for every NVIDIA target; with
`all`, also many more widths, types and losses.
"""

import itertools
import os
import re
from dataclasses import fields, replace
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from sasrec_fast.kernels import gpu
from sasrec_fast.kernels.gpu.fusion import Launch, compile_together
from sasrec_fast.kernels.gpu.tiles import OFFERS, Tile
from sasrec_fast.ops.step import StepSettings
from sasrec_fast.ops.triton.backend import TritonBackend
from sasrec_fast.ops.triton.probes import StepVariant, Variant
from sasrec_fast.spec.config import PRECISIONS, AdamSettings, Objective, SASRecConfig

from .stand_in_driver import has_product, standing_in, usage

pytestmark = pytest.mark.usefixtures("compiler")

CPU = torch.device("cpu")
MOST_SPILLED = 32
NVIDIA = ["sm_90", "sm_80", "sm_89", "sm_75"]
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
OBJECTIVES = {
    "one": Objective(),
    "many": Objective(negatives=16),
    "softmax": Objective("softmax"),
    "batch": Objective("sampled-softmax", 64, sampling="popularity", sharing="batch"),
    "sequence": Objective("sampled-softmax", 64, sampling="popularity", sharing="sequence"),
}
# Each kind's launches in a step. The chains between two blocks have every product that any chain has.
KINDS = {
    "attention": "^attention",
    "linear": "ffn__qkv|qkv_backward__ffn",
    "loss": "^token_loss|^candidate_gradient",
    "weight_gradient": "^all_weight",
    "muon": "^muon",
}
TILED, PAIRED = "|".join(KINDS.values()), "|".join([KINDS["attention"], KINDS["loss"]])


class Case(NamedTuple):
    target: str
    variant: Variant | StepVariant
    only: str = ""  # a pattern for the kernels' names
    choice: int = 0
    may_spill: bool = False


def step(precision, dim, heads=1, objective="one", blocks=2):
    """With a shared sampled softmax, it has the form of the `best` presets."""
    best = objective in ("batch", "sequence")
    adam = AdamSettings(lazy=True, muon=float(best))
    form = {"wiring": "pre", "activation": "gelu", "scores": "cosine"} if best else {}
    settings = StepSettings(objective=OBJECTIVES[objective], adam=adam, precision=precision)
    return StepVariant.of(SASRecConfig(1, dim, heads, blocks, **form), settings, CPU)


def op(name, dtype, dim, size=1, learned=FP32):
    return Variant(name, CPU, dtype, learned, dim, size)


def covering():
    """Every kernel, with the types and the targets spread over them."""
    yield Case("sm_90", step("bf16", 128, objective="batch", blocks=1))
    yield Case("sm_80", step("fp32", 50, objective="many"), "^gathered|^attention")
    yield Case("sm_75", step("fp16", 50), "ffn__qkv|^all_weight")
    yield Case("sm_89", step("bf16", 50), "^attention$", choice=3)
    yield Case("sm_80", op("shared_loss", BF16, 50))  # the nearest to spilling
    yield Case("sm_90", op("qkv", BF16, 64))
    yield Case("sm_90", op("causal_attention", BF16, 50, 2, BF16))
    yield Case("sm_89", op("ffn", FP16, 512, 2048), "^ffn$")
    yield Case("sm_89", op("sampled_scores", FP16, 512, 16))
    yield Case("sm_89", op("gathered_loss", FP16, 512))
    yield Case("gfx942", op("causal_attention", BF16, 512, 8, BF16), "^attention|^lower")
    yield Case("sm_90", op("top_k_with_bonuses", FP32, 50, 128))
    yield Case("sm_80", op("rank_with_bonuses", FP32, 50))
    yield Case("sm_89", op("last_query_attention", FP32, 50))


def every_tile():
    """At width 128, where tiles are largest but for those of the widest models, which have fewer rows."""
    for target in NVIDIA:
        half, arithmetic = ("fp16", "scalar half") if target == "sm_75" else ("bf16", "half")
        dtype = FP16 if target == "sm_75" else BF16
        best = step(half, 128, objective="batch")
        yield Case(target, best)
        for kind, only in KINDS.items():
            yield from (
                Case(target, best, only, choice) for choice in range(1, len(OFFERS[kind][arithmetic]))
            )
        for precision in ["fp32", "tf32"][: 1 if target == "sm_75" else 2]:
            yield Case(target, step(precision, 128, objective="batch"), TILED)
        yield Case(target, step(half, 50), "^attention|^gathered")
        # Without tensor cores, rows this wide leave too few registers for the products' terms.
        yield Case(target, step(half, 1024, objective="sequence"), PAIRED, may_spill=target == "sm_75")
        yield Case(target, op("causal_attention", dtype, 50, 2, dtype), "^attention")
        yield Case(target, op("shared_loss", dtype, 50), KINDS["loss"])
        yield Case(target, op("ffn", dtype, 50, 50), "^ffn$|^weight")
        for choice, kind in itertools.product(range(len(OFFERS["ranking"][arithmetic])), (dtype, FP32)):
            yield Case(target, op("rank_with_bonuses", kind, 128), "^rank", choice)
            yield Case(target, op("top_k_with_bonuses", kind, 128, 16), "^best", choice)


def everything():
    """A width matters in whether 16 divides it and in its next power of two."""
    yield from every_tile()
    gathering = [50, 64, 100, 128, 200, 256, 500, 512]
    for target in [*NVIDIA, "gfx942"]:
        for precision, (dim, heads), objective in itertools.product(
            PRECISIONS, [(50, 1), (50, 2), (512, 8)], ["one", "many", "softmax"]
        ):
            yield Case(target, step(precision, dim, heads, objective))
        for dtype, dim in itertools.product([FP32, BF16, FP16], [50, 512]):
            for learned in dict.fromkeys([FP32, dtype]):
                for name in ("qkv", "attention_out", "layer_norm", "shared_loss"):
                    yield Case(target, op(name, dtype, dim, learned=learned))
                yield Case(target, op("ffn", dtype, dim, dim, learned))
            for name in ("embed", "causal_attention", "last_query_attention", "top_k", "rank"):
                yield Case(target, op(name, dtype, dim, learned=dtype))
        yield Case(target, op("ffn", FP32, 1))  # Triton makes a constant of a 1
        for dtype in (FP32, BF16):
            yield Case(target, op("ffn", dtype, 50, 128))
            yield Case(target, op("ffn", dtype, 64, 100))
            for dim, size in itertools.product(gathering, [1, 16]):
                yield Case(target, op("gathered_loss", dtype, dim, size))
                yield Case(target, op("sampled_scores", dtype, dim, size))


SETS = {"covering": covering, "tiles": every_tile, "all": everything}
CHOSEN = os.environ.get("SASREC_FAST_COMPILE", "covering")
CASES = list(SETS[CHOSEN]())


def name_of(case):
    variant = case.variant
    if isinstance(variant, StepVariant):
        objective = variant.settings.objective
        rest = ["step", variant.config.dim, variant.config.heads, objective.loss, objective.negatives]
    else:
        rest = [variant.op, variant.dim, variant.size, str(variant.learned)[6:]]
    only = re.findall(r"\w+", case.only)[:1]
    return "-".join(map(str, [case.target, variant.precision, *rest, *only, f"tile{case.choice}"]))


def launches_of(case):
    """What it would start, were the card the one that stands in."""
    launches, backend = [], TritonBackend(checks=False, tiles=dict.fromkeys(OFFERS, case.choice))
    results = case.variant.one_step if isinstance(case.variant, StepVariant) else case.variant.results
    with mock.patch.object(Launch, "start", lambda launch: launches.append(launch)):
        results(backend, False, (5, 3), 120)
    return [each for each in launches if re.search(case.only, each.kernel.fn.__name__)]


def faults(launch, tensor_cores, default=True):
    """A tile that spills only loses its race. Folding multiplies in float32."""
    found, name = usage(launch), launch.kernel.name
    if default and found.spilled > MOST_SPILLED:
        yield f"{name} spills {found.spilled} bytes"
    if default and found.wgmma and name != "muon":
        yield f"{name} uses wgmma"
    if tensor_cores and has_product(launch) and not found.tensor_cores and "fold" not in name:
        yield f"{name} misses the tensor cores"


@pytest.fixture(scope="module")
def compiled():
    """The kernels that have been read so far, by their hash."""
    return {}


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_kernels_compile_and_fit(case, compiled):
    """Too much shared memory is Triton's own error, by which the tuner leaves a tile out."""
    with standing_in(case.target) as started:
        for launch in launches_of(case):
            try:
                launch.start()
            except triton.OutOfResources as error:
                if not case.choice:
                    raise
                pytest.skip(f"left out on {case.target}: {launch.kernel.fn.__name__}: {error.required} bytes")
    assert started
    found = []
    for launch in started:
        if launch.kernel.hash not in compiled:
            compiled[launch.kernel.hash] = launch.kernel.name
            tensor_cores = case.variant.precision != "fp32" and case.target != "sm_75"
            found += faults(launch, tensor_cores, default=not case.choice and not case.may_spill)
    assert not found


def test_no_kernel_was_left_out(compiled, request):
    selected = sum(item.originalname == "test_kernels_compile_and_fit" for item in request.session.items)
    if selected < len(CASES) or CHOSEN == "tiles":
        pytest.skip("only some cases were selected")
    modules = [module for module in vars(gpu).values() if getattr(module, "__package__", "") == gpu.__name__]
    kernels = {name for module in modules for name in vars(module) if re.fullmatch("[a-z].*_kernel", name)}
    parts = {part for name in compiled.values() for part in name.removeprefix("fused_").split("__")}
    assert kernels == {f"{part}_kernel" for part in parts}


def test_sizes_and_options_compile_nothing_new():
    def variants(dim, lengths):
        with standing_in("sm_90") as launches:
            op("qkv", BF16, dim).results(TritonBackend(checks=False), False, lengths, 20)
        return {launch.kernel.hash for launch in launches}

    first = variants(64, (5, 3))
    assert len(first) == 4  # for three wirings: forward, norm, backward and weight gradient
    assert variants(64, (1,)) == variants(16, (16,)) == variants(512, (40, 0, 7)) == first


def test_launches_that_were_compiled_together_need_no_further_compile():
    with standing_in("sm_75") as started:
        launches = launches_of(Case("sm_75", step("fp16", 16, blocks=0), "^squares|^claim"))
        compile_together(launches)
        assert len(launches) == 2 and not started
        with mock.patch.object(triton.JITFunction, "_do_compile", side_effect=AssertionError):
            for launch in launches:
                launch.start()
    assert len(started) == 2


@triton.jit
def _nothing(TILE: tl.constexpr):
    pass


def test_tiles_that_differ_in_any_field_are_cached_apart():
    tile = Tile(32, 64, 16)
    changed = [replace(tile, **{field.name: 2 * getattr(tile, field.name)}) for field in fields(tile)]
    with standing_in("sm_90") as launches:
        for each in (tile, *changed):
            _nothing[(1,)](each, enable_fp_fusion=True)
    assert len({launch.kernel.hash for launch in launches}) == 1 + len(changed)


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
