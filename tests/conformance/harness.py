"""Runs one computation on a back end and on its definition, and holds the two together.

A result may be as far from float64 as 4 times the torch back end is in the same type, plus one unit of
rounding. So the bound comes from the definition's own rounding, and there is no tolerance to loosen.
"""

import contextlib
import os
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_only

from sasrec_fast.kernels.cpu import loader
from sasrec_fast.ops.backend import Backend
from sasrec_fast.ops.choice import load

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# The rounding of a handful of numbers can be zero by luck, so the definition's is the worst of a few draws.
DRAWS = 8


class Subject(NamedTuple):
    """A back end on a device, with one instruction set."""

    name: str
    device: str = "cpu"
    instruction_set: str | None = None

    def __str__(self):
        return f"{self.name}-{self.instruction_set or ('interpreted' if INTERPRETED else self.device)}"

    @property
    def backend(self):
        return load(self.name)

    def selected(self):
        return loader.using(self.instruction_set) if self.instruction_set else contextlib.nullcontext()

    def place(self, inputs):
        return convert(inputs, torch.float32, self.device)


DEFINITION = Subject("torch")


def kernel_subjects():
    if INTERPRETED:
        return [Subject("triton")]
    cpu = load("cpu")
    # With no kernels built there is still one subject, whose tests fail with the reason.
    names = [None] if cpu.refusal(torch.device("cpu"), torch.float32) else loader.instruction_sets()
    subjects = [Subject("cpu", "cpu", name) for name in names]
    return subjects + ([Subject("triton", "cuda")] if torch.cuda.is_available() else [])


def convert(inputs, dtype, device="cpu"):
    """A copy of nested inputs. Tensors that require a gradient take `dtype`; the rest keep their type."""

    def one(tensor):
        if tensor.requires_grad:
            return tensor.detach().to(device, dtype, copy=True).requires_grad_()
        return tensor.to(device, copy=True)

    return tree_map_only(Tensor, one, inputs)


def named(nested):
    leaves = tree_flatten_with_path(nested)[0]
    return {keystr(path): leaf for path, leaf in leaves if isinstance(leaf, Tensor)}


def with_gradients(op):
    """The op's outputs, and the gradients of all its inputs under a fixed random upstream gradient."""

    def compute(backend, *inputs):
        outputs = named(getattr(backend, op)(*inputs))
        learned = {name: tensor for name, tensor in named(inputs).items() if tensor.requires_grad}
        generator = torch.Generator().manual_seed(0)
        # Exact in every type, so that all runs are given the same numbers.
        upstream = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in outputs.values()]
        found = torch.autograd.grad(
            list(outputs.values()), list(learned.values()), upstream, materialize_grads=True
        )
        return {"output": outputs, "gradient of input": dict(zip(learned, found, strict=True))}

    return compute


def without_gradients(op):
    def compute(backend, *inputs):
        with torch.no_grad():
            return {"output": getattr(backend, op)(*inputs)}

    return compute


class Yardstick:
    """The exact results of `compute(backend, *inputs)`, and how far the definition strays from them.

    Where the computation itself chooses a lower precision, `exactly` is the same one without that choice.
    """

    def __init__(self, compute, inputs, dtype, exactly=None):
        self.compute, self.exactly, self.dtype = compute, exactly or compute, dtype
        self.inputs = convert(inputs, dtype)
        self.exact, self.rounding = self._draw(self.inputs)
        self.draws = 1

    def check(self, found):
        found = _results(found)
        assert found.keys() == self.exact.keys()
        for name, value in found.items():
            assert value.shape == self.exact[name].shape, f"{name} has the wrong shape"
        errors = {name: _distance(value, self.exact[name]) for name, value in found.items()}
        while self._faults(errors) and self.draws < DRAWS:
            rounding = self._draw(_jittered(self.inputs, self.draws))[1]
            self.rounding = {name: max(error, rounding[name]) for name, error in self.rounding.items()}
            self.draws += 1
        faults = self._faults(errors)
        assert not faults, "\n".join(["too far from float64:", *(self._report(n, found[n]) for n in faults)])

    def _draw(self, inputs):
        exact = _results(self.exactly(Backend(), *convert(inputs, torch.float64)))
        rounded = _results(self.compute(Backend(), *convert(inputs, self.dtype)))
        rounding = {name: _distance(rounded[name], value) for name, value in exact.items()}
        assert all(error < torch.inf for error in rounding.values()), "the definition itself is not finite"
        return exact, rounding

    def _size(self, name):
        """A result that cancels to zero has no size of its own: its terms are those of its neighbours."""
        largest = max(float(value.norm()) for value in self.exact.values())
        own = float(self.exact[name].norm())
        return own if own > 1e-12 * largest else largest

    def _allowed(self, name):
        return 4 * self.rounding[name] + torch.finfo(self.dtype).eps * self._size(name)

    def _faults(self, errors):
        return [name for name, error in errors.items() if not error <= self._allowed(name)]

    def _report(self, name, found):
        exact, size = self.exact[name], self._size(name) or 1.0
        worst = (found - exact).abs().nan_to_num(torch.inf).argmax()
        where = tuple(int(index) for index in torch.unravel_index(worst, exact.shape)) if exact.ndim else ()
        return (
            f"{name} {tuple(exact.shape)}: relative error {_distance(found, exact) / size:.2e}, allowed "
            f"{self._allowed(name) / size:.2e}; at {where} it is {found[where]:.8g}, not {exact[where]:.8g}"
        )


def assert_identical(found, expected):
    found, expected = named(found), named(expected)
    assert found.keys() == expected.keys()
    for name, value in found.items():
        torch.testing.assert_close(
            value.cpu(), expected[name].cpu(), rtol=0, atol=0, msg=lambda text, name=name: f"{name}: {text}"
        )


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _results(nested):
    plain = str.maketrans({"[": " ", "]": None, "'": None, '"': None})
    found = named(nested).items()
    return {name.translate(plain).strip(): value.detach().cpu().double() for name, value in found}


def _distance(found, exact):
    return float((found - exact).norm())


def _jittered(inputs, seed):
    """The same problem with other last bits."""
    generator = torch.Generator().manual_seed(seed)

    def one(tensor):
        if not tensor.requires_grad:
            return tensor
        steps = torch.randint(-2, 3, tensor.shape, generator=generator)
        return (tensor.detach() * (1 + steps * torch.finfo(tensor.dtype).eps)).to(tensor).requires_grad_()

    return tree_map_only(Tensor, one, inputs)
