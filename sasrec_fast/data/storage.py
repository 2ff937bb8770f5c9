"""Where arrays with one value for each event live while a log is built: in memory, or in scratch files."""

import io
import os
import tempfile
from collections.abc import Iterator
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
        return Spool(io.BytesIO() if self.folder is None else tempfile.TemporaryFile(dir=self.folder))


IN_MEMORY = Storage()


class Spool:
    """Arrays that are appended one by one, and then read back in order."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._count = file, 0

    def append(self, values: np.ndarray) -> None:
        np.save(self._file, values)
        self._count += 1

    def __iter__(self) -> Iterator[np.ndarray]:
        self._file.seek(0)
        return (np.load(self._file) for _ in range(self._count))

    def __del__(self) -> None:
        self._file.close()
