"""A container's or a job's limits, in a made-up tree of control groups."""

import importlib
import sys

import pytest
import torch
from click.testing import CliRunner

from sasrec_fast import ops
from sasrec_fast.cli import main
from sasrec_fast.data import shop_log, write_csv
from sasrec_fast.ops import cgroups

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")

V1 = "4:memory:/slurm/job/step\n3:cpu,cpuacct:/docker/abc\n1:name=systemd:/\n0::/\n"
V2 = "0::/slurm/job/step\n"
GB = 10**9


@pytest.fixture
def tree(tmp_path, monkeypatch):
    def plant(membership, files):
        for name, content in (files | {"membership": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(content))
        monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
        monkeypatch.setattr(cgroups, "MOUNTS", tmp_path)

    return plant


@pytest.fixture
def start_on_16_cores(monkeypatch):
    def start():
        torch.set_num_threads(16)
        importlib.reload(ops)
        return torch.get_num_threads()

    before = torch.get_num_threads()
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    yield start
    torch.set_num_threads(before)


def train(folder, *flags):
    write_csv(shop_log(30), folder / "log.csv")
    command = ["train", folder / "log.csv", "--out", folder / "model", "--preset", "paper-sparse", *flags]
    return CliRunner().invoke(main, [*map(str, command), "--epochs", "1"]).stderr


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/\n", {"cpu.max": "250000 100000"}, 2),
        ("0::/\n", {"cpu.max": "20000 100000"}, 1),
        ("0::/\n", {"cpu.max": "6400000 100000"}, 16),
        ("0::/\n", {"cpu.max": "max 100000"}, 16),
        (V2, {"slurm/cpu.max": "300000 100000", "slurm/job/step/cpu.max": "800000 100000"}, 3),
        (V2, {"slurm/other/cpu.max": "100000 100000"}, 16),
        (V1, {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 50000}, 4),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 16),
    ],
)
def test_threads_keep_within_a_quota(membership, files, threads, tree, start_on_16_cores):
    tree(membership, files)
    assert start_on_16_cores() == threads


def test_training_takes_one_thread_on_one_core_unless_told(tree, start_on_16_cores, tmp_path, monkeypatch):
    tree("0::/\n", {"cpu.max": "100000 100000"})
    start_on_16_cores()
    assert " 1 thread" in train(tmp_path)
    assert " 2 threads" in train(tmp_path, "--threads", 2)
    monkeypatch.setenv("OMP_NUM_THREADS", "16")
    assert start_on_16_cores() == 16


@pytest.mark.parametrize(
    ("membership", "files", "left"),
    [
        (V2, {"slurm/job/step/memory.max": "max"}, None),
        (V2, {"slurm/job/memory.max": 8 * GB, "slurm/job/step/memory.max": "max"}, 7 * GB),
        (V2, {"slurm/memory.max": 8 * GB, "slurm/memory.stat": f"anon {3 * GB}\nfile {4 * GB}"}, 5 * GB),
        (V1, {"memory/memory.limit_in_bytes": 2**63, "memory/slurm/memory.limit_in_bytes": 2 * GB}, GB),
        (V1, {"memory/memory.limit_in_bytes": 4 * GB, "memory/memory.stat": f"total_rss {2 * GB}"}, 2 * GB),
    ],
)
def test_the_tightest_memory_limit_counts(membership, files, left, tree):
    tree(membership, files)
    assert cgroups.memory_left(own=GB) == left


def test_a_job_too_large_for_its_group_is_refused(tree, tmp_path):
    tree(V2, {"slurm/job/memory.max": 8 * GB, "slurm/job/memory.stat": f"anon {8 * GB - 1000}"})
    assert "this job needs at least" in train(tmp_path)
