"""The logic of `make gpu-check`, at a tiny size."""

import json
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).parents[2]))
from benchmarks.gpu_check import accuracy, runner, timing, workload
from benchmarks.gpu_check.workload import Workload
from sasrec_fast import ReferenceSASRec, SASRecConfig
from sasrec_fast.data import Shape, generate
from sasrec_fast.kernels.gpu import layer_norm

pytestmark = pytest.mark.usefixtures("interpreter")


def rows_of(checks):
    rows = []
    runner.run_checks(checks, rows.append)
    return rows


@pytest.mark.parametrize(
    "part", [part for part in runner.PARTS if part not in ("kernels-fp32", "kernels-fp16", "training")]
)
@pytest.mark.slow
def test_each_part_passes(part):
    rows = rows_of(runner.PARTS[part].checks(Workload(tiny=True)))
    assert rows and [row for row in rows if not row["ok"]] == []


def test_the_command_writes_one_results_file(tmp_path, capsys):
    assert (
        runner.main(["--tiny", "--only", "training", "--patience", "9", "--out", str(tmp_path / "out.json")])
        == 0
    )
    results = json.loads((tmp_path / "out.json").read_text())
    assert results["parts"]["training"]["rows"][0]["first losses apart from PyTorch's"] < 1e-5
    assert "All parts passed" in capsys.readouterr().out


@pytest.mark.parametrize(("factors", "figure"), [([1.01, 1.01], "error"), ([1, 1.0001], "between runs")])
def test_a_wrong_or_unsteady_kernel_fails(monkeypatch, factors, figure):
    forward, remaining = layer_norm.forward, iter(factors)
    monkeypatch.setattr(layer_norm, "forward", lambda *arguments: forward(*arguments) * next(remaining))
    checks = accuracy.kernels(Workload(tiny=True), "fp32")
    (row,) = rows_of(check for check in checks if check[0].startswith("layer_norm"))
    assert not row["ok"] and row[figure] == pytest.approx(factors[1] - 1, rel=0.05)


def test_the_fused_rival_gives_the_same_states_from_heads_that_fused_kernels_take():
    model, ids = ReferenceSASRec(SASRecConfig(9, 50, max_len=4)).eval(), torch.tensor([[0, 3, 1, 7]])
    expected = model(ids)
    with (
        mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as stock,
        timing.fused_attention(ids.device),
    ):
        torch.testing.assert_close(model(ids), expected)
    assert stock.call_args.args[0].shape[-1] == 56


def test_a_t4_is_timed_in_fp16(monkeypatch):
    """PyTorch has no fused attention in bf16 there."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    monkeypatch.setattr(workload, "generated_like", lambda name: generate(Shape(4, 12, 28, longest=9)))
    work = Workload(tiny=True)
    work.half = Workload(tiny=False).half
    with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as stock:
        rows = rows_of(check for check in timing.epochs(work) if check[0].endswith("fused SDPA"))
        rows += rows_of(check for check in timing.kernels(work) if check[0].endswith("fused SDPA"))
    assert [row["ok"] for row in rows] == [True, True]
    queries = [call.args[0] for call in stock.call_args_list]
    assert {(q.dtype, q.shape[-1]) for q in queries} == {(torch.float16, 16)}


def test_an_installed_package_called_benchmarks_does_not_hide_ours(tmp_path):
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "benchmarks" / "__init__.py").touch()
    code = f"import sys; sys.path.append({str(tmp_path)!r}); import benchmarks.gpu_check"
    assert runner.run_process([sys.executable, "-S", "-c", code], 99)["failure"] is None


def test_a_failed_check_hides_no_other():
    rows = rows_of([("first", lambda: 1 / 0), ("second", lambda: {"ok": True})])
    assert [row["ok"] for row in rows] == [False, True] and "ZeroDivisionError" in rows[0]["failure"]


@pytest.mark.parametrize(
    ("ending", "failure"), [("os._exit(3)", "exit status 3"), ("time.sleep(99)", "stopped")]
)
def test_a_part_that_dies_or_hangs_keeps_its_rows(ending, failure):
    code = f"""import os, time; print('row: {{"name": "a", "ok": true}}', flush=True); {ending}"""
    result = runner.run_process([sys.executable, "-S", "-c", code], 2 if "sleep" in ending else 99)
    assert not result["ok"] and failure in result["failure"] and result["rows"] == [{"name": "a", "ok": True}]
    assert "FAILED" in runner.describe("part", result)


@pytest.mark.parametrize(("cores", "gigabytes", "most"), [(2, 80, 1), (16, 15, 1), (16, 40, 4), (16, 80, 6)])
def test_parts_run_together_as_far_as_cores_and_memory_allow(monkeypatch, tmp_path, cores, gigabytes, most):
    def run_process(command, seconds):
        running.append(command)
        counts.append(len(running))
        time.sleep(0.05)
        running.remove(command)
        return {"ok": True, "failure": None, "seconds": 0, "rows": []}

    running, counts = [], []
    monkeypatch.setattr(runner, "run_process", run_process)
    monkeypatch.setattr(runner.TritonBackend, "refusal", lambda *_: None)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(cores))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (gigabytes << 30, 80 << 30))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a card")
    assert runner.main(["--out", str(tmp_path / "out.json")]) == 0
    assert len(counts) == len(runner.PARTS) and min(2, most) <= max(counts) <= most


def test_with_no_gpu_it_says_so(capsys):
    assert runner.main([]) == 2 and "cannot run" in capsys.readouterr().err
