"""JSON: one object a line, or one list of objects."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from ...errors import InputError
from .files import LONG_LINE, Text
from .source import SAMPLE_ROWS, Chunk, Ledger, Roles, Source

_DECODER = json.JSONDecoder(parse_float=str, parse_constant=str)  # which keeps every digit

Record = dict[str, Any]


def open_json(text: Text, lines: list[str], ledger: Ledger) -> Source:
    if len(lines) == 1 and len(lines[0]) > LONG_LINE and text.unit == "line":
        raise InputError(
            f"{text.part.name} is one long line, but not a JSON list: {lines[0][:60]!r}\n"
            '  save one object a line, or a list of objects: in pandas, to_json(orient="records")'
        )
    records = [record for line in lines[:SAMPLE_ROWS] if isinstance(record := _record(line), dict)]
    if not records:
        raise InputError(f"{text.place} 1: expected one JSON object a line, or a list of objects")

    def chunks(roles: Roles) -> Iterator[Chunk]:
        keys = {role: column.name for role, column in roles.items()}
        for line, block in text.blocks():
            quick = _quickly(block, keys, records[0], text.place, line)
            yield quick or _carefully(block, keys, ledger, text.place, line)

    names = list(dict.fromkeys(key for record in records for key in record))
    samples = [[_cell(record.get(key), first=True) or "" for record in records] for key in names]
    return Source(text.part.name, "JSON Lines" if text.unit == "line" else "JSON", names, samples, chunks)


def _record(line: str) -> Record | str:
    """The line's object, or what is wrong with it."""
    try:
        record = _DECODER.decode(line)
        return _flatten(record) if isinstance(record, dict) else "not a JSON object"
    except (ValueError, RecursionError) as error:
        return f"not valid JSON ({getattr(error, 'msg', 'too large')})"


def _flatten(record: Record) -> Record:
    for key in [key for key, value in record.items() if isinstance(value, dict)]:
        record |= {f"{key}.{inner}": value for inner, value in _flatten(record.pop(key)).items()}
    return record


def _cell(value: Any, first: bool = False) -> Any:
    if isinstance(value, list):
        cells = [_cell(inner, first=True) for inner in value]
        return next(iter(cells), None) if first else cells
    return None if value is None else str(value).encode(errors="replace").decode()


def _carefully(block: bytes, keys: dict[str, str], ledger: Ledger, place: str, line: int) -> Chunk:
    rows = {}
    for number, written in enumerate(block.decode().split("\n"), line):
        if isinstance(record := _record(written), str):
            if written.strip() and not written.startswith("```"):
                ledger.broken(f"{place} {number}", f"{record}: {written[:80]!r}")
            continue
        nested = any(
            name.startswith(f"{key}.") for key in keys.values() if key not in record for name in record
        )
        if nested or isinstance(record.get(keys.get("user", "")), list):
            ledger.broken(f"{place} {number}", "a list or an object stands where one value should")
        else:
            rows[number] = {key: _cell(record.get(key)) for key in keys.values()}
    columns = {}
    for role, key in keys.items():
        cells = [row[key] for row in rows.values()]
        listed = any(isinstance(cell, list) for cell in cells)
        cells = [cell if isinstance(cell, list) or not listed else [cell] for cell in cells]
        columns[role] = pa.array(cells, pa.list_(pa.string()) if listed else pa.string())
    return Chunk(columns, place, np.fromiter(rows, np.int64))


def _quickly(block: bytes, keys: dict[str, str], example: Record, place: str, line: int) -> Chunk | None:
    """Arrow parses a block whose wanted fields are plain, and keep the types that they have in `example`."""
    kinds = {key: {str: pa.string(), int: pa.int64()}.get(type(example.get(key))) for key in keys.values()}
    if None in kinds.values() or any("." in key for key in kinds):
        return None
    parsing = pyarrow.json.ParseOptions(explicit_schema=pa.schema(kinds), unexpected_field_behavior="ignore")
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1)
    lines = block.count(b"\n")
    if block.count(b"\n{") != lines - 1 or not block.startswith(b"{"):
        return None
    try:
        table = pyarrow.json.read_json(pa.py_buffer(block), reading, parsing)
    except pa.ArrowInvalid:
        return None
    columns = {role: table[key].combine_chunks() for role, key in keys.items()}
    return Chunk(columns, place, range(line, line + lines)) if len(table) == lines else None
