# mypy: allow-untyped-defs
"""Makes Triton's interpreter refuse what would go wrong on a GPU, and round as a GPU does.

Left alone, the interpreter runs programs one after another on raw memory, so races give the right answer
and stray accesses pass. Here every access must lie inside one of the launch's tensors, and two accesses to
one address, of which one writes, must both be atomic, or come from one program with a barrier in between.

This patches private names of Triton's. The planted bugs in the tests show whether it still holds.
"""

import dataclasses
import functools

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

LOAD, STORE, ATOMIC = "load", "store", "atomic"
_KINDS = (LOAD, STORE, ATOMIC)


class KernelFault(AssertionError):
    """The kernel would be wrong, or unpredictable, on a GPU."""


class _Launch:
    """Every access of one launch. Addresses are only compared, so a huge tensor costs nothing."""

    def __init__(self, name, tensors):
        self.name = name
        self.extents = [_extent(tensor) for tensor in tensors if tensor.numel()]
        self.addresses, self.marks = [], []
        self.barriers = 0
        self.patched = set()

    def note(self, builder, kind, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)].astype(
            np.int64
        )
        if not addresses.size:
            return
        low, high = addresses.min(), addresses.max()
        if not any(start <= low and high < end for start, end in self.extents):
            raise KernelFault(f"out-of-bounds {kind} in program {builder.grid_idx} of {self.name}")
        program = np.ravel_multi_index(builder.grid_idx, builder.grid_dim)
        self.addresses.append(addresses)
        self.marks.append((_KINDS.index(kind), program, self.barriers))

    def check_races(self):
        if not self.addresses:
            return
        addresses = np.concatenate(self.addresses)
        order = np.argsort(addresses, kind="stable")  # so one address's accesses stay in the order they ran
        calls = np.repeat(np.arange(len(self.marks)), [len(each) for each in self.addresses])[order]
        again = np.flatnonzero(np.diff(addresses[order]) == 0)
        before, after = calls[again], calls[again + 1]
        kinds, programs, barriers = np.array(self.marks).T
        clash = (kinds[before] != kinds[after]) | (kinds[after] == _KINDS.index(STORE))
        # An address is contested if any two of its accesses clash; then one program must have it alone.
        place = addresses[order][again]
        shared = programs[before] != programs[after]
        for faults, problem in (
            (shared & np.isin(place, place[clash]), "race between programs"),
            (clash & (barriers[before] == barriers[after]), "race within a program, which needs a barrier"),
        ):
            if faults.any():
                address = place[faults.argmax()]
                seen = sorted({_KINDS[kind] for kind in kinds[calls[addresses[order] == address]]})
                raise KernelFault(f"{problem} in {self.name}: {' and '.join(seen)} at one address")


_launches: list[_Launch] = []


def _extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _around(owner, name):
    """Replaces a function with the decorated one, which is given the original first."""

    def replace(function):
        original = getattr(owner, name)
        setattr(owner, name, lambda *arguments, **options: function(original, *arguments, **options))

    return replace


@functools.cache
def install(watching: bool = True) -> None:
    """Without `watching`, it only rounds as a GPU does: a full-size launch has too many accesses to keep."""
    _watch_launches()
    if watching:
        _watch_memory()
    _round_as_hardware()
    _mend_control_flow()
    _save_time()


def _watch_launches():
    @_around(interpreter.GridExecutor, "__call__")
    def launch(original, executor, *arguments, **options):
        tensors = [each for each in (*arguments, *options.values()) if isinstance(each, torch.Tensor)]
        _launches.append(_Launch(executor.fn.__name__, tensors))
        try:
            with np.errstate(all="ignore"):  # lanes that are masked off may hold anything
                original(executor, *arguments, **options)
            _launches[-1].check_races()
        finally:
            _launches.pop()


def _watch_memory():
    builder_class = interpreter.InterpreterBuilder

    @_around(builder_class, "create_masked_load")
    def load(original, builder, pointers, mask, *rest):
        _launches[-1].note(builder, LOAD, pointers, mask)
        return original(builder, pointers, mask, *rest)

    @_around(builder_class, "create_masked_store")
    def store(original, builder, pointers, values, mask, *rest):
        _launches[-1].note(builder, STORE, pointers, mask)
        return original(builder, pointers, values, mask, *rest)

    @_around(builder_class, "create_atomic_rmw")
    def atomic(original, builder, operation, pointers, values, mask, *rest):
        _launches[-1].note(builder, ATOMIC, pointers, mask)
        return original(builder, operation, pointers, values, mask, *rest)

    @_around(builder_class, "create_barrier")
    def barrier(original, builder):
        _launches[-1].barriers += 1


def _widened(handle, tf32=False):
    """As float32. The interpreter keeps bfloat16 as its bits; a tf32 product ignores the lowest 13."""
    if handle.dtype.scalar == tl.bfloat16:
        bits = handle.data.astype(np.uint32) << 16
    elif handle.dtype.scalar == tl.float32 and tf32:
        bits = handle.data.view(np.uint32) >> 13 << 13
    else:
        return handle
    return interpreter.TensorHandle(bits.view(np.float32), tl.float32)


def _round_as_hardware():
    builder_class = interpreter.InterpreterBuilder

    @_around(builder_class, "cast_impl")
    def cast(original, builder, handle, wanted):
        if wanted.scalar == tl.bfloat16 and handle.dtype.scalar == tl.float32:
            nearest = torch.from_numpy(handle.data.copy()).bfloat16().view(torch.uint16)
            return interpreter.TensorHandle(nearest.numpy(), tl.bfloat16)
        return original(builder, _widened(handle), wanted)

    @_around(builder_class, "create_dot")
    def dot(original, builder, a, b, total, precision, *rest):
        # Not NumPy's float32 product, whose rounding depends on where in the tile a result lies.
        tf32 = precision.name == "TF32"
        left, right = (_widened(operand, tf32).data.astype(np.float64) for operand in (a, b))
        result = total.data
        if a.dtype.scalar == tl.float32 and not tf32:
            for column, row in zip(left.T, right, strict=True):  # a chain of fused multiply-adds
                result = (result + column[:, None] * row).astype(np.float32)
        else:
            result = (result + left @ right).astype(np.float32)
        return interpreter.TensorHandle(result, tl.float32)

    @_around(builder_class, "binary_op")
    def arithmetic(original, builder, a, b, operation):
        if a.dtype.scalar == tl.bfloat16:
            raise KernelFault("the interpreter gets bfloat16 arithmetic wrong: widen to float32 first")
        result = original(builder, a, b, operation)
        # A comparison keeps its operands' type, which a broadcast would turn it back into.
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


def _mend_control_flow():
    @_around(interpreter, "_patch_lang_tensor")
    def loop_bounds(original, tensor, scope):
        # Triton 3.6 cannot turn a scalar into a loop bound with NumPy 2.4.
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    @_around(interpreter.InterpretedFunction, "__call__")
    def device_function(original, function, *arguments, **options):
        # Triton patches its language anew at every call, which takes most of a kernel's time.
        language = function.fn.__module__.startswith("triton.")
        if language in _launches[-1].patched:
            return function.rewrite()(*arguments, **options)
        _launches[-1].patched.add(language)
        return original(function, *arguments, **options)


def _save_time():
    """Most of the interpreter's time goes into checks that only debug mode reads, and into making types."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    known, numpy_types = {}, {}

    @_around(tl.block_type, "__init__")
    def block_type(original, made, element, shape):
        key = (element.name, *shape)
        if key not in known:
            original(made, element, shape)
            known[key] = vars(made)
        made.__dict__ = known[key]

    @_around(tl.tensor, "__init__")
    def tensor(original, made, handle, type):
        if type.name not in known:
            original(made, None, type)
            known[type.name] = dict(vars(made))
        vars(made).update(known[type.name], handle=handle)

    @_around(interpreter, "_get_np_dtype")
    def numpy_type(original, type):
        if type.name not in numpy_types:
            numpy_types[type.name] = original(type)
        return numpy_types[type.name]
