"""Finished work, one file for each piece, found by everything that decided it."""

import hashlib
import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from .. import __version__
from ..disk.atomic import replacing_file
from ..disk.tensors import read_notes, read_tensors, write_tensors
from ..errors import InputError

_FORMAT = 1


class Entry(NamedTuple):
    facts: dict[str, Any]
    tensors: dict[str, Tensor]


class Cache:
    """Several processes may share one. A file is whole or absent, and a damaged one counts as absent."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def read(self, key: Mapping[str, Any]) -> Entry | None:
        path = self._path(key)
        try:
            notes = read_notes(path)
            return (
                Entry(json.loads(notes["facts"]), read_tensors(path)) if notes["key"] == _text(key) else None
            )
        except (FileNotFoundError, InputError, KeyError, ValueError):
            return None

    def write(self, key: Mapping[str, Any], entry: Entry) -> None:
        with replacing_file(self._path(key)) as draft:
            write_tensors(draft, entry.tensors, {"key": _text(key), "facts": json.dumps(entry.facts)})

    @contextmanager
    def claim(self, key: Mapping[str, Any], wait: bool) -> Iterator[bool]:
        """Whether the work is ours to do. The system drops the claim of a process that dies."""
        if sys.platform == "win32":
            yield True
            return
        import fcntl

        with self._path(key).with_suffix(".lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                ours = True
            except OSError as error:  # without locks on this file system, work may be done twice
                ours = not isinstance(error, BlockingIOError)
            yield ours

    def _path(self, key: Mapping[str, Any]) -> Path:
        return self.folder / f"{hashlib.sha256(_text(key).encode()).hexdigest()[:32]}.safetensors"


def _text(key: Mapping[str, Any]) -> str:
    return json.dumps({"format": _FORMAT, "version": __version__, **key}, sort_keys=True)
