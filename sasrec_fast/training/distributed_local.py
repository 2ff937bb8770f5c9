"""How ranks on one Linux machine exchange gradients: through shared memory, in the calling thread.

gloo hands every message to threads of its own. Where each core already runs a rank, those wait for the
scheduler, and an exchange that copies for 0.2 ms takes 5.
"""

import mmap
import os
import socket
import tempfile
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor


class NoSharedMemoryError(Exception):
    """Raised on every rank if rank 0 cannot set it up, so that all fall back together."""


class SharedMemory:
    """Every other rank has a socket to rank 0. It orders their turns, and it closes if a process dies."""

    def __init__(self, rank: int, size: int, from_first: Callable[[bytes], bytes], timeout: float) -> None:
        """`from_first` gives every rank the bytes that rank 0 passes to it."""
        self.rank, self.size = rank, size
        self._cleanup = ExitStack()
        self._memory = torch.empty(0, dtype=torch.uint8)
        self._links = (self._visit if rank else self._host)(from_first, timeout)

    def _host(self, from_first: Callable[[bytes], bytes], timeout: float) -> list[socket.socket]:
        with ExitStack() as meanwhile:
            try:
                # A short path, as a socket's must be, in a folder that only this user can enter.
                folder = meanwhile.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
                door = meanwhile.enter_context(socket.socket(socket.AF_UNIX))
                door.settimeout(timeout)
                door.bind(f"{folder}/socket")
                door.listen(self.size)
                self._file = os.memfd_create("sasrec-fast")
            except (OSError, AttributeError) as error:
                from_first(b"")
                raise NoSharedMemoryError from error
            self._cleanup.callback(os.close, self._file)
            from_first(os.fsencode(door.getsockname()))
            arrived = [self._cleanup.enter_context(door.accept()[0]) for _ in range(1, self.size)]
        for link in arrived:
            link.settimeout(timeout)
            socket.send_fds(link, [b"."], [self._file])
        return sorted(arrived, key=lambda link: int(_receive(link, torch.tensor([0]))))

    def _visit(self, from_first: Callable[[bytes], bytes], timeout: float) -> list[socket.socket]:
        if not (address := from_first(b"")):
            raise NoSharedMemoryError
        link = self._cleanup.enter_context(socket.socket(socket.AF_UNIX))
        link.settimeout(timeout)
        link.connect(address)
        [self._file] = socket.recv_fds(link, 1, 1)[1]
        self._cleanup.callback(os.close, self._file)
        _send(link, torch.tensor([self.rank]))
        return [link]

    def close(self) -> None:
        self._cleanup.close()

    def gather(self, message: Tensor) -> Tensor:
        messages = message.new_empty(self.size, message.shape[0])
        if self.rank:
            _send(self._links[0], message)
            return _receive(self._links[0], messages)
        messages[0] = message
        for link, place in zip(self._links, messages[1:], strict=True):
            _receive(link, place)
        for link in self._links:
            _send(link, messages)
        return messages

    def term(self, count: int, like: Tensor) -> Tensor:
        """Only valid after a `gather`, which shows that no rank is still reading the last sum's terms."""
        needed = self.size * count * like.itemsize
        if needed > self._memory.shape[0]:
            os.ftruncate(self._file, 2 * needed)  # every rank, with the same size
            self._memory = torch.frombuffer(mmap.mmap(self._file, 2 * needed), dtype=torch.uint8)
        self._terms = self._memory[:needed].view(like.dtype).view(self.size, count)
        return self._terms[self.rank]

    def total(self) -> Tensor:
        self.gather(torch.zeros(1))
        total = self._terms[0] + self._terms[1]
        for term in self._terms[2:]:
            total += term
        return total


def _send(link: socket.socket, tensor: Tensor) -> None:
    link.sendall(tensor.numpy().data)


def _receive(link: socket.socket, tensor: Tensor) -> Tensor:
    room = tensor.numpy().data.cast("B")
    while room:
        count = link.recv_into(room)
        if not count:
            raise ConnectionError("a peer closed its connection")
        room = room[count:]
    return tensor
