"""Finished work, one file for each piece, found by everything that decided it."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from filelock import BaseFileLock, FileLock
from torch import Tensor

from ..disk.atomic import replacing_file
from ..disk.tensors import read_notes, read_tensors, write_tensors
from ..errors import InputError
from ..version import __version__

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

    def claim(self, key: Mapping[str, Any], wait: bool) -> BaseFileLock:
        """A lock on the work, which without `wait` may raise `Timeout`. It ends with its process."""
        return FileLock(self._path(key).with_suffix(".lock"), blocking=wait)

    def _path(self, key: Mapping[str, Any]) -> Path:
        return self.folder / f"{hashlib.sha256(_text(key).encode()).hexdigest()[:32]}.safetensors"


def _text(key: Mapping[str, Any]) -> str:
    return json.dumps({"format": _FORMAT, "version": __version__, **key}, sort_keys=True)
