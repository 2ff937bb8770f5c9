"""Reads other projects' files. Nothing is unpickled beyond what `weights_only=True` allows."""

import json
import os
import pickle
import textwrap
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ..data.text import decoded
from ..errors import InputError

# What DistributedDataParallel, torch.compile and Lightning put before every key.
_WRAPPERS = ("module.", "_orig_mod.", "torch_model.")
_NESTS = ("state_dict", "model_state_dict", "model")
_ZIP, _PICKLE = b"PK\x03\x04", b"\x80"


def read_state(path: str | os.PathLike[str], unwrap: str) -> Any:
    """What a `torch.save`, safetensors or `.npz` file holds. `unwrap` is the advice for a pickled object."""
    path = _existing(path)
    with path.open("rb") as file:
        head = file.read(9)
    cut_off = InputError(f"{path} is cut off or damaged ({path.stat().st_size:,} bytes): copy it again")
    zipped, is_safetensors = head.startswith(_ZIP), head[8:] == b"{"
    if _ZIP.startswith(head) or (zipped and not _is_whole_zip(path)):
        raise cut_off
    if not (zipped or is_safetensors or head.startswith(_PICKLE)):
        raise InputError(f"{path} is not a checkpoint: expected a torch.save, safetensors or .npz file")
    try:
        if is_safetensors:
            return safetensors.torch.load_file(path)
        if zipped and path.suffix == ".npz":
            with np.load(path, allow_pickle=False) as arrays:
                return {name: arrays[name] for name in arrays.files}
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # three parsers, each with failures of many types
        if isinstance(error, pickle.UnpicklingError) and (zipped or "GLOBAL" in str(error)):
            raise InputError(
                f"{path} holds Python objects, and loading them could run code. If you trust it, run this "
                "where the model was trained, then import the weights (and pass any ids.json as --ids):\n"
                + textwrap.indent(f"import json, pathlib, torch\nFILE = {str(path)!r}\n{unwrap}", "    ")
            ) from error
        if zipped:
            raise InputError(f"{path} is an archive, but not of tensors from torch.save or numpy") from error
        raise cut_off from error


def plain_tensors(saved: Any, name: str) -> dict[str, Tensor]:
    """The state_dict in `saved`, without the wrappers' prefixes."""
    while isinstance(saved, Mapping) and (nests := [k for k in _NESTS if isinstance(saved.get(k), Mapping)]):
        saved = saved[nests[0]]
    if not isinstance(saved, Mapping):
        raise InputError(f"{name} holds a {type(saved).__name__}, not a state_dict of named tensors")
    state = {}
    for key, value in saved.items():
        key = str(key)
        while key.startswith(_WRAPPERS):
            key = key.partition(".")[2]
        if isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind == "f"):
            state[key] = torch.as_tensor(value).detach().to_dense().cpu()
    return state


def read_ids(path: str | os.PathLike[str], encoding: str | None) -> list[Any]:
    """A JSON list from a `.json` file; from any other, one id a line."""
    path = _existing(path)
    with path.open("rb") as stream, decoded(stream, str(path), encoding) as content:
        text = content.read()
    try:
        ids = json.loads(text) if path.suffix.lower() == ".json" else text.rstrip("\n").split("\n")
    except (ValueError, RecursionError) as error:
        raise InputError(f"cannot read the ids in {path}: {error}") from error
    if not isinstance(ids, list) or not all(type(item) in (str, int) for item in ids):
        raise InputError(f"{path} must be a JSON list of item ids, in the order of the item table's rows")
    if "" in ids:
        raise InputError(f"id {ids.index('') + 1} of {path} is empty")
    return ids


def _existing(path: str | os.PathLike[str]) -> Path:
    path = Path(path)
    if not path.is_file():
        raise InputError(
            f"{path} is a folder: name a file in it" if path.is_dir() else f"{path} does not exist"
        )
    return path


def _is_whole_zip(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            # torch.load checks no checksum, and torch.save writes 0 if told not to compute them.
            return not any(entry.CRC for entry in archive.infolist()) or archive.testzip() is None
    except (zipfile.BadZipFile, OSError, EOFError, ValueError, RuntimeError):
        return False
