"""A model as one folder of safetensors and JSON, written atomically. docs/model-folder.md has the format."""

import hashlib
import json
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data import Ids, ItemInfo
from ..data.footprint import Footprint
from ..disk.atomic import damaged, read_json, replacing_folder, write_json
from ..disk.tensors import grouped, read_tensors, ungrouped, write_tensors
from ..disk.versions import check_version
from ..errors import InputError
from ..features.catalogue import Features
from ..model.learner import Learner
from ..signals.scores import Signals
from ..spec.settings import MACHINE_SETTINGS
from ..training.capacity import model_bytes
from ..training.hardware import auto_device, check_device
from ..training.models import all_finite, make_learner, settings_from
from ..version import __version__
from .model import Measured, Model

FORMAT, VERSION = "sasrec-fast model", 2
MANIFEST, WEIGHTS, SIGNALS, FEATURES, ITEMS, USERS, RECORD, METRICS = OWN_FILES = (
    "model.json",
    "weights.safetensors",
    "signals.safetensors",
    "features.safetensors",
    "items.json",
    "users.json",
    "record.safetensors",
    "metrics.jsonl",
)
# Where an unfinished run keeps its files, if the model's folder has no usable parent.
INNER_WORK_FOLDER = ".training"


def is_model(folder: Path) -> bool:
    try:
        manifest = read_json(folder / MANIFEST)
    except (OSError, InputError):
        return all((folder / name).is_file() for name in (WEIGHTS, ITEMS))
    return isinstance(manifest, dict) and manifest.get("format") == FORMAT


def check_destination(path: str | Path) -> Path:
    """A model may take the place of nothing, of an empty folder or of another model."""
    if not str(path):
        raise InputError("the model's folder needs a name")
    folder = Path(os.path.expanduser(path)).resolve()
    existing = next(place for place in (folder, *folder.parents) if place.exists())
    if not existing.is_dir():
        raise InputError(f"{existing} is a file, and a model is a folder. Choose another --out")
    if existing == folder and not is_model(folder):
        ours = (INNER_WORK_FOLDER, ".draft")
        if any(not entry.name.endswith(ours) for entry in folder.iterdir()):
            raise InputError(
                f"{path} holds other files and is not a model, so it is left alone. Choose another --out"
            )
    if not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"{existing} cannot be written to. Choose another --out")
    return folder


def save_model(model: Model, path: str | Path) -> None:
    learner = model.learner
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "written_by": __version__,
        "items": learner.items,
        "added_items": model.added,
        "users": learner.users,
        "settings": learner.settings.to_dict() | model.trained_with,
        "data_options": model.data_options,
        "report": {key: value for key, value in model.report.items() if key != "settings"},
    }
    items = {"ids": model.items.tolist(), "events": model.counts[1:].tolist(), "titles": model.titles}
    items |= {"categories": model.categories, "available": model.available}
    with replacing_folder(check_destination(path), OWN_FILES, last=MANIFEST) as draft:
        write_tensors(draft / WEIGHTS, learner.network.state_dict())
        if learner.signals:
            write_tensors(draft / SIGNALS, learner.signals.state())
        if model.features:
            write_tensors(draft / FEATURES, model.features.state(model.items))
        write_json(draft / ITEMS, items)
        if model.users is not None:
            write_json(draft / USERS, model.users.tolist())
        if record := _record(model):
            write_tensors(draft / RECORD, record)
        checksums = {file.name: _checksum(file) for file in sorted(draft.iterdir())}
        if model.epochs:
            (draft / METRICS).write_text("".join(json.dumps(epoch) + "\n" for epoch in model.epochs))
        write_json(draft / MANIFEST, manifest | {"checksums": checksums}, indent=1)
    model.version = _version(checksums)


def copy_files(source: Path, draft: Path) -> None:
    """A model's own files. They keep their times, which tell its age."""
    for name in OWN_FILES:
        if (source / name).is_file():
            shutil.copy2(source / name, draft / name)


def load_model(
    path: str | Path, backend: str = "auto", device: str = "cpu", recorded: bool = True, block: str = ""
) -> Model:
    """Without its record, a model can recommend, but must not be evaluated, continued or saved.

    `block` is the `Code` for a model whose blocks are the user's own.
    """
    folder = Path(os.path.expanduser(path))
    manifest = _read_manifest(folder)
    device = auto_device(backend) if device == "auto" else device
    check_device(device)
    try:
        stored = {name: value for name, value in manifest["settings"].items() if name not in MACHINE_SETTINGS}
        settings = settings_from(stored)
        size, user_count, report = int(manifest["items"]), int(manifest["users"]), dict(manifest["report"])
        manifest = _from_version_1(manifest, folder) if manifest["version"] == 1 else manifest
        checksums, data_options = dict(manifest["checksums"]), dict(manifest["data_options"])
        added = range(size)[int(manifest.get("added_items", 0))]
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise damaged(folder / MANIFEST, error) from error
    items, counts, info = _read_items(_part(folder, ITEMS))
    if len(items) != size:
        raise InputError(
            f"{folder / ITEMS} lists {len(items):,} items, but the model has {size:,}: "
            "the two come from different catalogues"
        )
    weights = read_tensors(_part(folder, WEIGHTS))
    if model_bytes(settings, size) > sum(4 * tensor.numel() for tensor in weights.values()):
        raise InputError(
            f"{folder / WEIGHTS} belongs to another model or catalogue: it is too small for this one"
        )
    block = settings.block and (block or settings.block)
    learner = make_learner(settings.changed(backend=backend, device=device, block=block), size, user_count)
    _load_weights(learner, weights, folder / WEIGHTS)
    if SIGNALS in checksums:
        learner.signals = _read_signals(_part(folder, SIGNALS), learner)
    users = _read_users(_part(folder, USERS), user_count) if learner.knows_users else None
    record = read_tensors(_part(folder, RECORD)) if recorded and RECORD in checksums else {}
    features = _read_features(_part(folder, FEATURES), items) if recorded and FEATURES in checksums else None
    learner.warm = counts > 0 if counts.any() else None
    # After the reading, so that a folder which is replaced meanwhile cannot give a mixture.
    for name in checksums.keys() & OWN_FILES | {WEIGHTS, ITEMS}:
        if _checksum(_part(folder, name)) != checksums.get(name):
            raise InputError(
                f"{folder / name} does not match its checksum in {MANIFEST}: it is damaged or edited, or "
                "belongs to another model. Copy the whole folder again"
            )
    if report:
        report["settings"] = manifest["settings"]
    epochs, version = _read_epochs(folder / METRICS), _version(checksums)
    model = Model(learner, items, counts, users, info.titles, report, epochs, data_options, version=version)
    model.categories, model.available = info.categories, info.available
    model.features, model.added = features, added
    return _with_record(model, record, folder / RECORD)


def is_whole(folder: Path) -> bool:
    """By its checksums alone, so also for a model that needs a later release or the user's own block."""
    with suppress(OSError, InputError, LookupError, TypeError, AttributeError):
        checksums = read_json(folder / MANIFEST)["checksums"]
        names = (checksums.keys() & OWN_FILES) | {WEIGHTS}
        return all(_checksum(folder / name) == checksums[name] for name in names)
    return False


def own_block_version(folder: Path) -> str | None:
    """Of a model that is whole, but that cannot be loaded without the user's block."""
    with suppress(OSError, InputError, LookupError, TypeError):
        manifest = read_json(folder / MANIFEST)
        if manifest["settings"]["block"] and is_whole(folder):
            return _version(manifest["checksums"])
    return None


def _from_version_1(manifest: dict[str, Any], folder: Path) -> dict[str, Any]:
    """It has no checksums, and no record of its events."""
    files = (folder / name for name in (ITEMS, USERS, WEIGHTS))
    return manifest | {"checksums": {f.name: _checksum(f) for f in files if f.is_file()}, "data_options": {}}


def _checksum(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _version(checksums: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(checksums, sort_keys=True).encode()).hexdigest()[:12]


def _record(model: Model) -> dict[str, Tensor]:
    groups = {} if model.measured is None else model.measured.to_groups()
    if model.footprint is not None:
        groups["footprint"] = {
            name: torch.from_numpy(part) for name, part in model.footprint.arrays().items()
        }
    return ungrouped(groups)


def _with_record(model: Model, record: Mapping[str, Tensor], path: Path) -> Model:
    groups = grouped(record)
    try:
        footprint = Footprint.from_arrays(groups["footprint"]) if "footprint" in groups else None
        return replace(model, footprint=footprint, measured=Measured.from_groups(groups))
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(path, error) from error


def _read_manifest(folder: Path) -> dict[str, Any]:
    if not folder.exists():
        raise InputError(f"there is no model at {folder}: the folder does not exist")
    if not folder.is_dir():
        raise InputError(
            f"{folder} is a file, and a model is a folder. `import` converts others' checkpoints"
        )
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder} is not a model: it has no {MANIFEST}")
    manifest = read_json(folder / MANIFEST)
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise InputError(f"{folder} is not a sasrec-fast model: its {MANIFEST} is another program's")
    check_version(folder, manifest.get("version"), [1, VERSION])
    return manifest


def _part(folder: Path, name: str) -> Path:
    if not (folder / name).is_file():
        raise InputError(f"the model at {folder} lacks its {name}. Copy the whole folder")
    return folder / name


def _read_items(path: Path) -> tuple[Ids, np.ndarray, ItemInfo]:
    stored = read_json(path)
    try:
        items, counts = Ids(stored["ids"]), np.array([0, *stored["events"]], np.int64)
        titles = {item: str(title) for item, title in stored["titles"].items()}
        categories = {item: tuple(map(str, names)) for item, names in stored.get("categories", {}).items()}
        available = {item: bool(flag) for item, flag in stored.get("available", {}).items()}
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise damaged(path, error) from error
    if len(counts) != len(items) + 1:
        raise damaged(path, f"{len(items):,} ids beside {len(counts) - 1:,} counts")
    return items, counts, ItemInfo(titles, categories, available)


def _read_signals(path: Path, learner: Learner) -> Signals:
    # Copies: the tensors map the file, and a server must outlive somebody writing over it.
    state = {name: tensor.clone() for name, tensor in read_tensors(path).items()}
    if not all_finite(state):
        raise damaged(path, "it holds values that are not finite")
    try:
        return Signals.from_state(state, learner.items, learner.device)
    except (KeyError, ValueError, IndexError) as error:
        raise damaged(path, error) from error


def _read_features(path: Path, items: Ids) -> Features:
    state = read_tensors(path)
    if not all_finite(state):
        raise damaged(path, "it holds values that are not finite")
    try:
        return Features.from_state(state, items)
    except (KeyError, ValueError) as error:
        raise damaged(path, error) from error


def _read_users(path: Path, count: int) -> Ids:
    stored = read_json(path)
    if not isinstance(stored, list) or len(stored) != count:
        raise damaged(path, f"it should list {count:,} users")
    return Ids(stored, first=0)


def _read_epochs(path: Path) -> list[dict[str, Any]]:
    """The log is only a record, so a model loads without it."""
    try:
        return [json.loads(line) for line in path.read_text().splitlines()]
    except (OSError, ValueError):
        return []


def _load_weights(learner: Learner, weights: dict[str, Any], path: Path) -> None:
    wanted = learner.network.state_dict()
    for name in sorted(wanted.keys() | weights.keys()):
        found, needed = (
            tuple(state[name].shape) if name in state else "absent" for state in (weights, wanted)
        )
        if found != needed:
            raise InputError(
                f"{path} belongs to another model or catalogue: its {name} is {found}, "
                f"where {learner.items:,} items and the settings in {MANIFEST} make it {needed}"
            )
    if not all_finite(weights):
        raise damaged(path, "it holds values that are not finite")
    learner.network.load_state_dict(weights)
    learner.network.eval()
