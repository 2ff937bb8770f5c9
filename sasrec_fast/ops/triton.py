"""The `triton` back end."""

import torch

from .native import NativeBackend


class TritonBackend(NativeBackend):
    name = "triton"
    package = "gpu"

    def refusal(self, device: torch.device, dtype: torch.dtype) -> str | None:
        return "its kernels are not written yet"
