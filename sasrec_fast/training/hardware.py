"""What `auto` means for `device` and `precision` on this machine."""

import logging
import os

import torch

from ..errors import BackendError, InputError
from ..ops.backend import Backend, has_bf16
from ..ops.choice import expected, load
from ..spec.settings import COUNTING_MODELS, Settings

DEVICE_SETTING = "SASREC_FAST_DEVICE"

logger = logging.getLogger("sasrec_fast")


def settled(settings: Settings) -> Settings:
    """With a device and a precision in place of `auto`."""
    if settings.device == "auto":
        settings = settings.changed(device=auto_device(settings.backend, settings.model))
    if settings.precision == "auto":
        kernels_only = settings.model == "sasrec" and not (settings.block or settings.own_loss)
        fast = _backend(settings).fast_precision(parse_device(settings.device)) if kernels_only else "fp32"
        # Such pads start as zeros, whose gradient a norm multiplies by 1 / sqrt(eps): past float16's range.
        overflows = fast == "fp16" and settings.padding == "constant"
        settings = settings.changed(precision="fp32" if overflows else fast)
    return settings


def named_device(name: str) -> str:
    """The environment may name a device in place of `auto`."""
    return (os.environ.get(DEVICE_SETTING) or name) if name == "auto" else name


def auto_device(backend: str = "auto", model: str = "sasrec") -> str:
    """The GPU, if there is one that answers and that the kernels run on."""
    if (named := named_device("auto")) != "auto":
        return named
    if backend == "cpu" or model in COUNTING_MODELS or not torch.cuda.is_available():
        return "cpu"
    try:
        refusal = load("triton").refusal(torch.device("cuda"), torch.float32)
        if refusal is None:
            torch.ones(1, device="cuda").item()
            return "cuda"
    except RuntimeError as error:  # it is full, another process has it alone, or this PyTorch lacks its code
        refusal = str(error).strip().partition("\n")[0]
    logger.info(f"the GPU is left unused: {refusal}")
    return "cpu"


def can_train(settings: Settings) -> bool:
    """Whether their device is here, and has their precision."""
    if not has_device(settings.device):
        return False
    device = parse_device(settings.device)
    if device.type == "cuda" and settings.precision in ("bf16", "tf32") and not has_bf16(device):
        return False
    return settings.precision in _backend(settings).precisions


def has_device(name: str) -> bool:
    device = parse_device(name)
    if device.type == "cpu":
        return True
    found = torch.accelerator.current_accelerator(check_available=True)
    return bool(
        found and found.type == device.type and (device.index or 0) < torch.accelerator.device_count()
    )


def check_device(name: str) -> torch.device:
    if not has_device(name):
        raise BackendError(f"this PyTorch finds no device {name}. Use --device cpu; `doctor` says more")
    return parse_device(name)


def parse_device(name: str) -> torch.device:
    try:
        return torch.device(name)
    except RuntimeError:
        raise InputError(f"unknown device {name!r}: use auto, cpu, cuda or cuda:N") from None


def _backend(settings: Settings) -> Backend:
    if settings.model != "sasrec":
        return load("torch")
    specs = settings.config(1), settings.objective(), settings.adam()
    return expected(settings.backend, check_device(settings.device), *specs)
