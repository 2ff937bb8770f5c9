"""How fast the machine can multiply, and how much memory a command takes on it."""

import os
import subprocess
import sys
from pathlib import Path

import torch

from sasrec_fast.kernels.cpu.loader import native
from sasrec_fast.ops.choice import load

BYTES_PER_RSS_UNIT = 1 if sys.platform == "darwin" else 1024

# A child's peak starts from its parent's size, so a small process stands between pytest and the command.
_LAUNCHER = """
import resource, subprocess, sys
code = subprocess.call(sys.argv[1:])
print("\\n", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, sep="")
sys.exit(code)
"""


def peak_gflops():
    """fp32, on torch's threads. None where the C++ kernels, which measure it, are not built."""
    if load("cpu").refusal(torch.device("cpu"), torch.float32):
        return None
    return max(native().peak_gflops(torch.get_num_threads()) for _ in range(8))


def run_python(*arguments, env=None):
    """Runs Python in a fresh process, on as many threads. Gives its stdout and its peak memory in GB."""
    command = [sys.executable, "-S", "-c", _LAUNCHER, sys.executable, *map(str, arguments)]
    env = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())} | (env or {})
    done = subprocess.run(command, capture_output=True, text=True, env=env, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr[-4000:]
    output, _, peak = done.stdout.rstrip().rpartition("\n")
    return output, int(peak) * BYTES_PER_RSS_UNIT / 1e9
