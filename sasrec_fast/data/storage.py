"""Where arrays with one value for each event live while a log is built: in memory, or in scratch files."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np


class Storage:
    """With a `folder`, arrays are files there that have no name, so nothing is left behind by a crash."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder

    def array(self, length: int, dtype: Any) -> np.ndarray:
        """Its values are undefined."""
        if self.folder is None or not length:
            return np.empty(length, dtype)
        with tempfile.TemporaryFile(dir=self.folder) as file:
            if hasattr(os, "posix_fallocate"):  # a full disk is then an error here, not a bus error later
                os.posix_fallocate(file.fileno(), 0, length * np.dtype(dtype).itemsize)
            return np.asarray(np.memmap(file, dtype, "r+", shape=length))

    def spool(self) -> "Spool":
        return Spool(None if self.folder is None else tempfile.TemporaryFile(dir=self.folder))


IN_MEMORY = Storage()


class Spool:
    """Arrays that are appended one by one, and then read back in order."""

    def __init__(self, file: IO[bytes] | None) -> None:
        self._file = file
        self._arrays: list[np.ndarray] = []
        self._stored: list[tuple[np.dtype, int]] = []

    def append(self, values: np.ndarray) -> None:
        if self._file is None:
            self._arrays.append(values)
        else:
            self._file.write(np.ascontiguousarray(values).data)
            self._stored.append((values.dtype, values.nbytes))

    def __iter__(self) -> Iterator[np.ndarray]:
        yield from self._arrays
        if self._file is not None:
            self._file.seek(0)
            yield from (np.frombuffer(self._file.read(size), dtype) for dtype, size in self._stored)

    def close(self) -> None:
        self._arrays.clear()
        if self._file is not None:
            self._file.close()

    __del__ = close


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole and on the disk, and otherwise disappears."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
