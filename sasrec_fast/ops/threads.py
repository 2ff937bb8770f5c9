"""How many CPU threads run. The kernels take PyTorch's number."""

import os

import torch

from .cgroups import cpu_quota


def keep_within_quota() -> None:
    """PyTorch counts the host's cores. Under a quota, threads that spin at a barrier spend it on waiting."""
    if "OMP_NUM_THREADS" in os.environ or "MKL_NUM_THREADS" in os.environ:
        return
    if (quota := cpu_quota()) is not None and quota < torch.get_num_threads():
        torch.set_num_threads(max(1, int(quota)))


def set_threads(count: int) -> None:
    """Overrules the quota, which importing this package has applied already."""
    torch.set_num_threads(count)
