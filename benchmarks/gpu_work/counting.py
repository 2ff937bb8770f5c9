"""Counts the work of each launch while Triton's interpreter runs it. It knows nothing about the kernels."""

import contextlib
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder


@dataclass
class Count:
    kernel: str
    programs: int
    operations: int = 0  # two for each multiply-add of a matrix product, in whole tiles
    bytes: int = 0  # read but not first written by this launch, plus written; each place counts once


class _Memory:
    """For each address of a launch's tensors, the size of what was read or written there."""

    def __init__(self, arguments: tuple) -> None:
        storages = [each.untyped_storage() for each in arguments if torch.is_tensor(each) and each.numel()]
        sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
        self.starts = sorted(sizes)
        self.marks = [np.zeros((2, sizes[start]), np.uint8) for start in self.starts]

    def note(self, pointers, mask, reads: bool, writes: bool) -> None:
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if addresses.size:
            index = bisect_right(self.starts, int(addresses[0])) - 1
            (read, written), places = self.marks[index], addresses.astype(np.int64) - self.starts[index]
            size = pointers.get_element_ty().primitive_bitwidth // 8
            if reads:
                read[places[written[places] == 0]] = size
            if writes:
                written[places] = size

    def moved(self) -> int:
        return sum(int(marks.sum(dtype=np.int64)) for marks in self.marks)


@contextlib.contextmanager
def counting() -> Iterator[list[Count]]:
    """Gives the list that each launch's count is added to."""
    counts, memory = [], _Memory(())

    def around(owner, name, function):
        original = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *given, **named: function(original, *given, **named))

    def launch(original, executor, *arguments, **options):
        nonlocal memory
        memory = _Memory(arguments)
        counts.append(Count(executor.fn.__name__, int(np.prod(executor.grid))))
        original(executor, *arguments, **options)
        counts[-1].bytes = memory.moved()

    def dot(original, builder, a, b, *rest):
        counts[-1].operations += 2 * a.data.size * b.data.shape[1]
        return original(builder, a, b, *rest)

    def load(original, builder, pointers, mask, *rest):
        memory.note(pointers, mask, reads=True, writes=False)
        return original(builder, pointers, mask, *rest)

    def store(original, builder, pointers, values, mask, *rest):
        memory.note(pointers, mask, reads=False, writes=True)
        return original(builder, pointers, values, mask, *rest)

    def atomic(original, builder, operation, pointers, values, mask, *rest):
        memory.note(pointers, mask, reads=True, writes=True)
        return original(builder, operation, pointers, values, mask, *rest)

    with (
        around(GridExecutor, "__call__", launch),
        around(InterpreterBuilder, "create_dot", dot),
        around(InterpreterBuilder, "create_masked_load", load),
        around(InterpreterBuilder, "create_masked_store", store),
        around(InterpreterBuilder, "create_atomic_rmw", atomic),
    ):
        yield counts
