"""Sources with typed columns: Parquet, JSON, and pandas, Polars and Arrow tables."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime
from typing import Any

import numpy as np
import pyarrow as pa

from ...errors import InputError
from ..ids import id_text
from .files import Part, Text, seekable
from .source import SAMPLE_ROWS, Chunk, Ledger, Source

_BATCH_ROWS = 1 << 19


def open_table(table: Any) -> Source:
    """A data frame, an Arrow table, a dict of columns, or a list of dicts or tuples."""
    has_header = True
    if hasattr(table, "collect_schema") and hasattr(table, "collect"):  # a Polars LazyFrame
        table = table.collect()
    # Data frames are converted column by column, since one that is not wanted may have no Arrow type.
    if hasattr(table, "iloc") and hasattr(table, "columns"):  # pandas
        levels = [table.index.get_level_values(level) for level in range(table.index.nlevels)]
        named = [(str(level.name), level) for level in levels if level.name not in (None, *table.columns)]
        has_header = bool(named) or list(table.columns) != list(range(table.shape[1]))
        columns = named + [(str(name), table.iloc[:, index]) for index, name in enumerate(table.columns)]
        columns += [("index", level) for level in levels if level.name is None and level.dtype.kind == "M"]
    elif hasattr(table, "get_columns"):  # Polars
        columns = [(series.name, _from_polars(series)) for series in table.get_columns()]
    elif isinstance(table, Mapping):
        columns = [(str(name), values) for name, values in table.items()]
    elif hasattr(table, "__arrow_c_stream__") or hasattr(table, "to_arrow"):
        table = table.to_arrow() if hasattr(table, "to_arrow") else table
        try:
            table = pa.table(table)
        except (pa.ArrowException, TypeError) as error:
            raise InputError(f"cannot read a {type(table).__name__} as a table: {error}") from error
        columns = list(zip(table.column_names, table.columns, strict=True))
    elif isinstance(table, list | tuple) and all(isinstance(row, Mapping) for row in table):
        names = dict.fromkeys(name for row in table for name in row)
        columns = [(str(name), [row.get(name) for row in table]) for name in names]
    elif isinstance(table, list | tuple | np.ndarray) and _is_rectangle(table):
        has_header, columns = False, [("", list(values)) for values in zip(*table, strict=True)]
    else:
        raise InputError(
            f"DATA must be a path or a pandas, Polars or Arrow table, not {type(table).__name__}"
        )
    arrays = [_array(values) for _, values in columns]
    if len({len(array) for array in arrays}) > 1:
        raise InputError("the table's columns differ in length")
    if not arrays or not len(arrays[0]):
        raise InputError("the table has no rows")
    whole = _flat(
        pa.table(arrays, [name if has_header else str(n + 1) for n, (name, _) in enumerate(columns)])
    )

    def chunks(wanted: dict[str, int]) -> Iterator[Chunk]:
        starts, indices = range(0, len(whole), _BATCH_ROWS), list(wanted.values())
        tables = (whole.slice(start, _BATCH_ROWS).select(indices) for start in starts)
        return _numbered(tables, wanted, "the table, row")

    return Source("the table", f"{len(whole):,} rows", whole.column_names, _sample(whole), chunks, has_header)


def _from_polars(series: Any) -> Any:
    try:
        return series.to_arrow()
    except pa.ArrowException:
        return series.to_list()


def _is_rectangle(rows: Any) -> bool:
    return all(isinstance(row, list | tuple | np.ndarray) for row in rows) and len(set(map(len, rows))) == 1


def _array(values: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(f"a column must hold many values, not be {values!r}")
    with suppress(pa.ArrowException, OverflowError, TypeError):  # of several types, or integers past 64 bits
        array = pa.array(values, from_pandas=True)
        # After one plain date, Arrow cuts the time of day off the rest.
        if not (pa.types.is_date(array.type) and any(isinstance(value, datetime) for value in values)):
            return array
    absent = (value is None or (isinstance(value, float) and math.isnan(value)) for value in values)
    texts = [None if gap else id_text(value) for value, gap in zip(values, absent, strict=True)]
    return pa.array(texts, pa.string())


def _flat(table: pa.Table) -> pa.Table:
    """Nested fields become columns such as "user.id"."""
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    return table


def _sample(table: pa.Table) -> list[list[str]]:
    def text(value: object) -> str:
        value = value[0] if isinstance(value, list) and value else value
        return (
            "" if value is None else value.isoformat() if isinstance(value, date) else id_text(value).strip()
        )

    def values(column: pa.ChunkedArray) -> list[object]:
        if pa.types.is_timestamp(column.type):  # nanoseconds and zones would need other libraries
            column = column.cast(pa.timestamp(column.type.unit)).cast(pa.string())
        try:
            return column.to_pylist()
        except (ValueError, OverflowError):
            return [None] * len(column)

    return [[text(value) for value in values(column)] for column in table.slice(0, SAMPLE_ROWS // 5).columns]


def _numbered(tables: Iterable[pa.Table], roles: Iterable[str], place: str) -> Iterator[Chunk]:
    row = 1
    for table in tables:
        columns = {role: column.combine_chunks() for role, column in zip(roles, table.columns, strict=True)}
        yield Chunk(columns, place, range(row, row + len(table)))
        row += len(table)


def open_parquet(part: Part) -> Source:
    import pyarrow.parquet

    with part.open() as stream:
        file = pyarrow.parquet.ParquetFile(seekable(stream), pre_buffer=False)
        first = next(file.iter_batches(SAMPLE_ROWS, use_threads=False), None)
        head = _flat(pa.Table.from_batches([first] if first else [], file.schema_arrow))
        roots = file.schema_arrow.names

    def chunks(wanted: dict[str, int]) -> Iterator[Chunk]:
        names = [head.column_names[index] for index in wanted.values()]
        needed = [
            root for root in roots if any(name == root or name.startswith(root + ".") for name in names)
        ]
        with part.open() as stream:
            batches = pyarrow.parquet.ParquetFile(seekable(stream), pre_buffer=False).iter_batches(
                _BATCH_ROWS, columns=needed
            )
            tables = (_flat(pa.Table.from_batches([batch])).select(names) for batch in batches)
            yield from _numbered(tables, wanted, f"{part.name}, row")

    return Source(part.name, "Parquet", head.column_names, _sample(head), chunks)


def open_json(text: Text, lines: list[str], ledger: Ledger) -> Source:
    """One object a line, or one list of objects."""
    name = text.part.name
    if next(line for line in lines if line.strip()).lstrip().startswith("["):
        try:
            listed = _DECODER.decode(b"".join(block for _, block in text.blocks()).decode())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name} is not valid JSON: {error}") from error
        if not listed or not all(isinstance(record, dict) for record in listed):
            raise InputError(f"{name} must be a list of objects, one for each event")
        records = [_flatten(record) for record in listed]
    else:
        listed = None
        records = [record for line in lines[:SAMPLE_ROWS] if isinstance(record := _record(line), dict)]
        if not records:
            raise InputError(f"{name}, line 1: expected one JSON object a line, or a list of objects")
    names = list(dict.fromkeys(key for record in records[:SAMPLE_ROWS] for key in record))

    def chunks(wanted: dict[str, int]) -> Iterator[Chunk]:
        keys, place = {role: names[index] for role, index in wanted.items()}, f"{name}, line"
        if listed:
            yield _from_records(dict(enumerate(records, 1)), keys, f"{name}, object", ledger)
            return
        for line, block in text.blocks():
            if chunk := _json_quickly(block, keys, records[0], place, line):
                yield chunk
                continue
            parsed = {}
            for number, written in enumerate(block.decode().split("\n"), line):
                if isinstance(record := _record(written), dict):
                    parsed[number] = record
                elif written.strip() and not written.startswith("```"):
                    ledger.broken(f"{place} {number}", f"{record}: {written[:80]!r}")
            yield _from_records(parsed, keys, place, ledger)

    sample = [
        [str(_cell(record.get(key), first=True) or "") for record in records[:SAMPLE_ROWS]] for key in names
    ]
    return Source(name, "JSON" if listed else "JSON Lines", names, sample, chunks)


_DECODER = json.JSONDecoder(parse_float=str, parse_constant=str)  # which keeps every digit


def _record(line: str) -> dict[str, Any] | str:
    """The line's object, or what is wrong with it."""
    try:
        record = _DECODER.decode(line)
        return _flatten(record) if isinstance(record, dict) else "not a JSON object"
    except (ValueError, RecursionError) as error:
        return f"not valid JSON ({getattr(error, 'msg', 'too large')})"


def _flatten(record: dict[str, Any]) -> dict[str, Any]:
    for key in [key for key, value in record.items() if isinstance(value, dict)]:
        record |= {f"{key}.{inner}": value for inner, value in _flatten(record.pop(key)).items()}
    return record


def _cell(value: Any, first: bool = False) -> Any:
    if isinstance(value, list):
        return _cell(value[0]) if first and value else [_cell(inner, first=True) for inner in value]
    return None if value is None else str(value).encode(errors="replace").decode()


def _from_records(
    records: dict[int, dict[str, Any]], keys: dict[str, str], place: str, ledger: Ledger
) -> Chunk:
    rows = {}
    for number, record in records.items():
        row = [record.get(key) for key in keys.values()]
        nested = None in row and any(
            name.startswith(f"{key}.") for key in keys.values() for name in record if key not in record
        )
        if nested or isinstance(record.get(keys.get("user", "")), list):
            ledger.broken(f"{place} {number}", "a list or an object stands where one value should")
        else:
            rows[number] = [_cell(value) for value in row]
    columns = {}
    for index, role in enumerate(keys):
        cells = [row[index] for row in rows.values()]
        listed = any(isinstance(cell, list) for cell in cells)
        cells = [cell if isinstance(cell, list) or not listed else [cell] for cell in cells]
        columns[role] = pa.array(cells, pa.list_(pa.string()) if listed else pa.string())
    return Chunk(columns, place, list(rows))


def _json_quickly(
    block: bytes, keys: dict[str, str], example: dict[str, Any], place: str, line: int
) -> Chunk | None:
    """Arrow parses a block whose wanted fields are plain, and keep the types that they have in `example`."""
    import pyarrow.json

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
