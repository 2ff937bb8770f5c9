"""What the machine is, how fast it can multiply, and how much memory a command takes on it."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import torch

from sasrec_fast.ops.choice import load

BYTES_PER_RSS_UNIT = 1 if sys.platform == "darwin" else 1024

# A child's peak starts from its parent's size, so a small process stands between pytest and the command.
_LAUNCHER = """
import resource, subprocess, sys
code = subprocess.call(sys.argv[1:])
print("\\n", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, sep="")
sys.exit(code)
"""


def describe():
    facts = {
        "processor": _processor(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "python": platform.python_version(),
    }
    return facts | ({"gpu": torch.cuda.get_device_name()} if torch.cuda.is_available() else {})


def peak_gflops():
    """fp32, on torch's threads. None where the C++ kernels, which measure it, are not built."""
    backend = load("cpu")
    usable = hasattr(backend, "peak_gflops") and not backend.refusal(torch.device("cpu"), torch.float32)
    return backend.peak_gflops() if usable else None


def run_python(*arguments, env=None):
    """Runs Python in a fresh process, on as many threads. Gives its stdout and its peak memory in GB."""
    command = [sys.executable, "-S", "-c", _LAUNCHER, sys.executable, *map(str, arguments)]
    env = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())} | (env or {})
    done = subprocess.run(command, capture_output=True, text=True, env=env, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr[-4000:]
    output, _, peak = done.stdout.rstrip().rpartition("\n")
    return output, int(peak) * BYTES_PER_RSS_UNIT / 1e9


def _processor():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()
