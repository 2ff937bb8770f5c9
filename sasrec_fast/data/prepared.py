"""A log in one file that is mapped into memory instead of parsed, and that processes share.

The layout: MAGIC, the length of a JSON header in 8 bytes, the header, then the arrays that it lists,
little-endian and each starting on a multiple of 64 bytes.
"""

import json
import os
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ..disk.atomic import damaged, replacing_file
from ..disk.versions import VersionError, check_version
from ..errors import InputError
from ..spec.columns import TYPE
from .histories import Histories, blocks_of, offsets_of
from .ids import Ids
from .log import Counts, Dropped, Log, Report
from .splits import training_lengths

MAGIC = b"\x89sasrec-fast log"
VERSION = 1
_ALIGNMENT = 64
_TYPES = {
    "offsets": "<i8",
    "items": "<i4",
    "train_items": "<i4",  # under leave one out, so that training needs no private copy
    "times": "<i8",
    "user_offsets": "<i8",
    "user_utf8": "u1",
    "item_offsets": "<i8",
    "item_utf8": "u1",
    "types": "<u4",
    "descriptions": "u1",  # JSON
}
_OPTIONAL = ("types", "descriptions")  # a file may lack them


def is_prepared(path: Path) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def check_destination(path: Path) -> None:
    if path.exists() and not is_prepared(path):
        raise InputError(
            f"{path} exists and is not a prepared log, so it is left alone. Give a new file's name"
        )


def save_prepared(log: Log, path: Path) -> None:
    """Replaces `path` in one step, or not at all."""
    check_destination(path)
    if log.unknown_events:
        raise InputError("a log with items outside its catalogue cannot be stored")
    histories, lengths = log.histories, training_lengths(log.histories)
    arrays = {
        "offsets": histories.offsets,
        "items": histories.items,
        "times": np.zeros(0, np.int64) if log.times is None else log.times,
        "user_offsets": log.users.offsets,
        "user_utf8": log.users.utf8,
        "item_offsets": log.items.offsets,
        "item_utf8": log.items.utf8,
        "types": histories.columns.get(TYPE, np.zeros(0, np.uint32)),
        "descriptions": np.frombuffer(
            json.dumps(log.descriptions).encode() if log.descriptions else b"", np.uint8
        ),
    }
    sizes = {name: len(array) for name, array in arrays.items()} | {"train_items": int(lengths.sum())}
    pieces: dict[str, Iterable[np.ndarray]] = {name: [array] for name, array in arrays.items()}
    pieces["train_items"] = _training_items(histories)
    facts = {"version": VERSION, "sizes": sizes, "fingerprint": log.fingerprint, "report": asdict(log.report)}
    facts["checksum"] = _checksum(_training_items(histories), arrays)
    header = json.dumps(facts).encode()
    with replacing_file(path) as draft, draft.open("wb") as file:
        file.write(MAGIC + len(header).to_bytes(8, "little") + header)
        for name, kind in _TYPES.items():
            file.write(bytes(-file.tell() % _ALIGNMENT * bool(sizes[name])))
            for piece in pieces[name]:
                file.write(np.ascontiguousarray(piece, kind).data)


def _training_items(histories: Histories) -> Iterator[np.ndarray]:
    lengths = training_lengths(histories)
    for first, last in blocks_of(histories.offsets):
        yield histories.select(slice(first, last)).head(lengths[first:last]).items


def _checksum(train_items: Iterable[np.ndarray], arrays: dict[str, np.ndarray]) -> int:
    """Of the arrays that a log's fingerprint leaves out."""
    total = 0
    for name in ("times", *_OPTIONAL):
        total = zlib.crc32(np.ascontiguousarray(arrays[name], _TYPES[name]).data, total)
    for piece in train_items:
        total = zlib.crc32(np.ascontiguousarray(piece, _TYPES["train_items"]).data, total)
    return total


def load_prepared(path: Path) -> Log:
    """Checks every array, so that no damage is trained on, and no bad index reaches native code."""
    mapped = np.asarray(np.memmap(path, np.uint8, "r"))
    start = len(MAGIC) + 8
    end = start + int.from_bytes(mapped[len(MAGIC) : start], "little")
    try:
        facts = json.loads(mapped[start : min(end, 1 << 24)].tobytes())
        check_version(path, facts["version"], [VERSION], "run `sasrec-fast prepare` again")
        return _checked_log(mapped, end, facts, path)
    except VersionError:
        raise
    except (ValueError, KeyError, TypeError, IndexError) as error:
        raise damaged(path, error) from error


def _checked_log(mapped: np.ndarray, end: int, facts: dict[str, Any], path: Path) -> Log:
    arrays, sizes = {}, dict.fromkeys(_OPTIONAL, 0) | facts["sizes"]
    for name, kind in _TYPES.items():
        start = end + -end % _ALIGNMENT * bool(sizes[name])
        end = start + sizes[name] * np.dtype(kind).itemsize
        if not start <= end <= len(mapped):
            raise ValueError(f"it has {len(mapped):,} bytes, and its {name} end at {end:,}")
        arrays[name] = mapped[start:end].view(kind)
    report = facts["report"] | {
        "source": str(path),
        "format": f"prepared from {facts['report']['source']}",
        "dropped": tuple(Dropped(**drop) for drop in facts["report"]["dropped"]),
        "steps": tuple(Counts(**step) for step in facts["report"]["steps"]),
        "notes": tuple(facts["report"]["notes"]),
        "event_types": tuple(facts["report"].get("event_types", ())),
    }
    histories = Histories(
        arrays["items"], arrays["offsets"], {TYPE: arrays["types"]} if sizes["types"] else {}
    )
    train = Histories(arrays["train_items"], offsets_of(training_lengths(histories)))
    users = Ids.from_buffers(arrays["user_utf8"], arrays["user_offsets"], first=0)
    items = Ids.from_buffers(arrays["item_utf8"], arrays["item_offsets"])
    times = arrays["times"] if len(arrays["times"]) else None
    texts = json.loads(arrays["descriptions"].tobytes() or "{}")
    log = Log(
        histories,
        users,
        items,
        times,
        Report(**report),
        stored_train=None if sizes["types"] else train,
        descriptions=texts,
    )
    if log.fingerprint != facts["fingerprint"]:
        raise ValueError("its contents do not match its fingerprint")
    if facts["checksum"] != _checksum([train.items], arrays):
        raise ValueError("its times or training events do not match their checksum")
    if len(users) != len(histories) or len(arrays["times"]) not in (0, histories.events):
        raise ValueError("its arrays disagree in size")
    histories.check(len(items))
    train.check(len(items))
    return log
