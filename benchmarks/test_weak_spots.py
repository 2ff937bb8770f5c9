"""How much of each ratio comes from PyTorch's matrix library and the system's allocator on this machine."""

import json
import platform

import pytest
import torch
import torch.nn.functional as F

from .harness.contenders import LABELS
from .harness.machine import peak_gflops, run_python


@pytest.mark.parametrize("library", ["PyTorch's default", "oneDNN"], ids=["default", "onednn"])
@pytest.mark.parametrize("shape", [(13_600, 50, 50), (512, 64, 3_416)], ids=str)
def test_matrix_product(case, shape, library):
    rows, inner, columns = shape
    plain = torch.randn(rows, inner), torch.randn(columns, inner)
    operands, result = plain, F.linear(*plain)
    if library == "oneDNN":
        if not torch.backends.mkldnn.is_available():
            pytest.skip("this PyTorch has no oneDNN")
        operands = [tensor.to_mkldnn() for tensor in plain]
    torch.testing.assert_close(F.linear(*operands).to_dense(), result, rtol=1e-4, atol=1e-4)
    facts = {"who": library, "flops": 2 * rows * inner * columns, "rounds": 30, "warmup": 3}
    case.time(f"[{rows:,} x {inner}] by [{inner} x {columns:,}]", lambda: F.linear(*operands), **facts)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes glibc's allocator")
def test_ratios_without_them(case, tmp_path, tiny):
    """The last ratio is an estimate: the time in matrix products is replaced by their work over the peak."""
    if not (peak := peak_gflops()):
        pytest.skip("the C++ kernels, which measure the peak, are not built")
    runs = json.loads(run_python("-m", "benchmarks.harness.weak_spots", tmp_path, tiny)[0])
    ours = {run["data"]: run for run in runs if run["model"] == "sasrec"}
    for run in runs:
        if run["model"] == "sasrec":
            continue
        facts, own = {"data": run["data"], "who": LABELS[run["model"]]}, ours[run["data"]]
        ideal = max(0, run["tuned"] - run["products"]) + run["flops"] / peak / 1e9
        ratio = run["scale"] / (min(own["stock"], own["tuned"]) * own["scale"])
        case.report("our lead as it is", run["stock"] * ratio, "x", **facts)
        case.report("with the allocator tuned", run["tuned"] * ratio, "x", **facts)
        case.report("and with matrix products at peak", ideal * ratio, "x", **facts)
