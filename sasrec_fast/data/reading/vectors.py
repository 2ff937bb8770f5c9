"""The user's own vectors for items, as a table or as NumPy arrays."""

import json
import zipfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError
from ..options import ReadOptions
from .catalogue import ID_NAMES
from .formats import open_sources
from .names import called
from .source import Chunk, Column, Ledger, Roles, Source, listing
from .values import as_numbers, as_text, respelt

_VECTOR = ("vectors?|embeddings?|emb|features?",)


def read_arrays(path: Path, listed: Sequence[str]) -> tuple[list[Any], np.ndarray]:
    """A .npz file holds ids and a matrix. A .npy file's ids are in item_ids.json, or else `listed`."""
    try:
        if path.suffix.lower() == ".npy":
            beside = path.with_name("item_ids.json")
            return json.loads(beside.read_bytes()) if beside.is_file() else list(listed), np.load(path)
        with np.load(path) as archive:
            ids, vectors = sorted(archive.values(), key=np.ndim)
        return ids.tolist(), vectors
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(
            f"cannot read {path}: {error}\n"
            "  save it with numpy.savez(path, ids=np.array(ids, str), vectors=matrix)"
        ) from error


def read_table(data: Any, encoding: str | None, header: bool | None = None) -> tuple[list[Any], np.ndarray]:
    """A column of ids, and either a column of lists or a column for each number."""
    ids, rows = [], []
    with closing(
        open_sources(data, ReadOptions(header=header, encoding=encoding), Ledger(), _roles)
    ) as sources:
        for source in sources:
            # A header such as item,0,1,2 looks like a row.
            if not (source.has_header or header) and _is_header(source.samples[0][0]):
                return read_table(data, encoding, header=True)
            for chunk in (chunk for chunk in source.chunks(_roles(source)) if len(chunk.numbers)):
                ids += respelt(as_text(chunk.columns["id"], "id")).to_pylist()
                rows.append(np.hstack([_numbers(chunk, role) for role in chunk.columns if role != "id"]))
    if len({part.shape[1] for part in rows}) != 1:
        raise InputError("the item vectors differ in length" if rows else "there are no item vectors")
    return ids, np.concatenate(rows)


def _is_header(first_cell: str) -> bool:
    return not first_cell or bool(called([Column(0, first_cell, [])], ID_NAMES))


def _numbers(chunk: Chunk, role: str) -> np.ndarray:
    column = chunk.columns[role]
    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
        return column.to_numpy(zero_copy_only=False).astype(np.float32)[:, None]
    if not pa.types.is_nested(column.type):
        text = pc.utf8_trim(as_text(column, role), "[]{}() ")
        if role != "vector":
            return as_numbers(text).astype(np.float32)[:, None]
        column = pc.split_pattern_regex(text, r"[\s,;]+")
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    if (uneven := lengths != lengths[0]).any():
        raise InputError(f"{chunk.where(int(uneven.argmax()))}: the item vectors differ in length")
    return as_numbers(column.flatten().cast(pa.string())).astype(np.float32).reshape(len(column), -1)


def _roles(source: Source) -> Roles:
    item = (called(source.columns, ID_NAMES) or source.columns)[0]
    others = [column for column in source.columns if column is not item and column.name]
    if whole := called(others, _VECTOR) or (others if len(others) == 1 else []):
        return {"id": item, "vector": whole[0]}
    numeric = [column for column in others if column.mostly(lambda cell: cell.lstrip("-+.")[:1].isdigit())]
    if not numeric:
        raise InputError(
            f"{source.name} has no column of numbers.\n  columns: {listing(source.columns[:40])}\n"
            "  call them item and vector"
        )
    return {"id": item} | {str(column.index): column for column in numeric}
