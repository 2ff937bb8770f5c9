"""Locks between processes. A lock goes with its process, however that ends."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout


@contextmanager
def locked(path: Path, wait: bool = False) -> Iterator[bool]:
    """Whether the lock is ours."""
    with ExitStack() as stack:
        try:
            ours = bool(stack.enter_context(FileLock(path).acquire(blocking=wait)))
        except Timeout:
            ours = False
        yield ours
