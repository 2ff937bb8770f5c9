"""A GPU made of CPU tensors: it computes real values, and refuses what CUDA refuses about their place.

A tensor is on it if its storage is marked, so views follow their base. Every call into PyTorch is checked,
but for those inside a backward pass. It says nothing of CUDA's kernels, streams or graphs.
"""

import contextlib
from dataclasses import dataclass
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sasrec_fast.ops import choice
from sasrec_fast.ops.backend import Backend
from sasrec_fast.ops.triton.backend import TritonBackend
from sasrec_fast.spec.config import PRECISIONS

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
# Their tensors may be anywhere, and each result is where the first is; a GRU's sizes stay on the CPU.
_FOLLOW_THE_FIRST = {
    "gru",
    "copy_",
    "view_as",
    "expand_as",
    "reshape_as",
    "_has_compatible_shallow_copy_type",
}
_INDEXING = {"__getitem__", "__setitem__", "index_put_", "index_put"}


class MixedDevicesError(AssertionError):
    """No RuntimeError, so that nothing in the product can take it for a fault to fall back from."""


@dataclass
class Card:
    capability: tuple[int, int] = (9, 0)
    free: int = 80 << 30  # as the driver sees it
    reserved: int = 0  # by PyTorch
    allocated: int = 0  # of that, to tensors
    broken: bool = False  # every use fails, as when another process has it alone
    full: bool = False  # every use runs out of memory
    calls: int = 0


def is_on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.layout == torch.strided and getattr(tensor.untyped_storage(), "pretends", False)


def tensors_among(*parts):
    for part in parts:
        if isinstance(part, Tensor):
            yield part
        elif isinstance(part, tuple | list):
            yield from tensors_among(*part)


class _Mode(TorchFunctionMode):
    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):
            return self.attribute(function, args)
        if name in ("to", "cpu", "cuda", "type_as") and args and isinstance(args[0], Tensor):
            return self.moved(name, args, kwargs)
        if name in ("numpy", "__array__") and is_on_gpu(args[0]) and not kwargs.get("force"):
            raise MixedDevicesError("a tensor on the GPU cannot become a NumPy array")
        if name == "grad":
            found = function(*args, **kwargs)
            for gradient, leaf in zip(found, tensors_among(args[1]), strict=True):
                self.mark(gradient, is_on_gpu(leaf))
            return found
        if name in ("_parse_to", "device", "backward"):
            return function(*args, **kwargs)
        there = self.place(name, args, kwargs)
        if kwargs.get("device") is not None:
            there = torch.device(kwargs["device"]).type == "cuda"
            kwargs["device"] = CPU if there else kwargs["device"]
            if name in ("as_tensor", "asarray"):
                result = function(*args, **kwargs)
                return result if is_on_gpu(result) == there else self.mark(result.clone(), there)
        if there and (generator := kwargs.get("generator")) and not getattr(generator, "pretends", False):
            raise MixedDevicesError(f"{name} draws on the GPU from a generator of the CPU")
        return self.mark(function(*args, **kwargs), there)

    def place(self, name, args, kwargs):
        """Whether the result is on the GPU."""
        tensors = list(tensors_among(*args, *kwargs.values()))
        if not any(map(is_on_gpu, tensors)):
            return False
        first = is_on_gpu(tensors[0])
        if name in _FOLLOW_THE_FIRST:
            return first
        if name in _INDEXING:
            index = list(tensors_among(args[1]))
            if not index:  # a plain copy
                return first
            # The GPU takes indices from the CPU, but not the other way round.
            tensors = [tensors[0], *tensors[1 + len(index) :]] if first else tensors
        written = name.endswith("_") and not name.endswith("__") and not first
        # A number of the CPU may stand beside the GPU's tensors.
        if written or any(tensor.ndim and not is_on_gpu(tensor) for tensor in tensors):
            places = [(tuple(tensor.shape), "GPU" if is_on_gpu(tensor) else "CPU") for tensor in tensors]
            raise MixedDevicesError(f"{name} was given tensors on two devices: {places}")
        return True

    def attribute(self, function, args):
        name, there = getattr(function.__self__, "__name__", ""), is_on_gpu(args[0])
        if there and name in ("device", "is_cuda", "is_cpu"):
            return {"device": GPU, "is_cuda": True, "is_cpu": False}[name]
        found = function(*args)
        return self.mark(found, there) if name == "grad" else found

    def moved(self, name, args, kwargs):
        tensor, copy = args[0], kwargs.pop("copy", False)
        other = next((each for each in args[1:] if isinstance(each, Tensor)), None)
        if other is not None:
            there, dtype = is_on_gpu(other), other.dtype
        elif name == "to":
            device, dtype, *_ = torch._C._nn._parse_to(*args[1:], **kwargs)
            if device is not None and device.type == "meta":
                return tensor.to(device, dtype)
            there = is_on_gpu(tensor) if device is None else device.type == "cuda"
        else:
            there, dtype = name == "cuda", None
        return self.mark(tensor.to(dtype or tensor.dtype, copy=copy or there != is_on_gpu(tensor)), there)

    def mark(self, result, there):
        if there:
            self.card.calls += 1
            if self.card.broken:
                raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
            if self.card.full:
                raise torch.OutOfMemoryError("CUDA out of memory")
            for tensor in tensors_among(result):
                tensor.untyped_storage().pretends = True
        return result


class _Definitions(Backend):
    """Decides as the Triton back end does, and computes by the definitions."""

    name, precisions, implements = "triton", PRECISIONS, TritonBackend.implements
    refusal, fast_precision = TritonBackend.refusal, TritonBackend.fast_precision


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.pretends = torch.device(device).type == "cuda"
        return generator

    def __init__(self, device="cpu"):
        pass


class _Autocast(torch.autocast):
    def __init__(self, device_type, *args, **kwargs):
        super().__init__("cpu", *args, **kwargs)


@contextlib.contextmanager
def pretend_gpu(backend=None, **facts):
    """Gives the `Card`, whose facts may be changed meanwhile. `backend` stands for the Triton back end."""
    card, states = Card(**facts), [torch.get_rng_state()]
    cuda = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_name": lambda device=None: "the pretend GPU",
        "get_device_capability": lambda device=None: card.capability,
        "mem_get_info": lambda device=None: (card.free, card.free),
        "memory_reserved": lambda device=None: card.reserved,
        "memory_allocated": lambda device=None: card.allocated,
        "max_memory_allocated": lambda device=None: 0,
        "get_rng_state": lambda device=None: states[-1],
        "set_rng_state": lambda state, device=None: states.append(state),
        "is_current_stream_capturing": lambda: False,
        "device": lambda device: contextlib.nullcontext(),
        "synchronize": lambda device=None: None,
    }
    accelerator = {
        "current_accelerator": lambda check_available=False: torch.device("cuda"),
        "device_count": lambda: 1,
        "current_stream": lambda device=None: mock.Mock(is_capturing=lambda: False),
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.multiple(torch.accelerator, **accelerator),
        mock.patch.object(torch.nn.GRU, "flatten_parameters"),  # for cuDNN
        mock.patch.multiple(torch, Generator=_Generator, autocast=_Autocast),
        mock.patch.dict(choice._loaded, triton=backend or _Definitions()),
        mock.patch.dict("os.environ", SASREC_FAST_DEVICE=""),
        _Mode(card),
    ):
        choice._on_device.cache_clear()
        try:
            yield card
        finally:
            choice._on_device.cache_clear()
