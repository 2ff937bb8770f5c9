"""Sources with typed columns: Parquet, and pandas, Polars and Arrow tables."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime
from typing import IO, Any

import numpy as np
import pyarrow as pa

from ...errors import InputError
from ..ids import id_text
from .files import Part, seekable
from .source import SAMPLE_ROWS, Chunk, Column, Roles, Source

_BATCH_ROWS = 1 << 19
INT96_UNIT = "us"  # Spark's times. In Arrow's usual nanoseconds, 9999-12-31 wraps round to 1816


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
        columns = [(series.name, series) for series in table.get_columns()]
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
    whole = flat(pa.table(arrays, [name if has_header else str(n) for n, (name, _) in enumerate(columns, 1)]))

    def batches(wanted: list[Column]) -> Iterator[pa.Table]:
        picked = whole.select([column.index for column in wanted])
        return (picked.slice(start, _BATCH_ROWS) for start in range(0, len(whole), _BATCH_ROWS))

    return table_source("the table", f"{len(whole):,} rows", whole, batches, has_header)


def _is_rectangle(rows: Any) -> bool:
    return all(isinstance(row, list | tuple | np.ndarray) for row in rows) and len(set(map(len, rows))) == 1


def _array(values: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(f"a column must hold many values, not be {values!r}")
    with suppress(pa.ArrowException, OverflowError, TypeError):  # of several types, or integers past 64 bits
        if hasattr(values, "to_arrow"):
            return values.to_arrow()
        array = pa.array(values, from_pandas=True)
        # After one plain date, Arrow cuts the time of day off the rest.
        if not (pa.types.is_date(array.type) and any(isinstance(value, datetime) for value in values)):
            return array
    absent = (value is None or (isinstance(value, float) and math.isnan(value)) for value in values)
    texts = [None if gap else id_text(value) for value, gap in zip(values, absent, strict=True)]
    return pa.array(texts, pa.string())


def flat(table: pa.Table) -> pa.Table:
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


def table_source(
    name: str,
    format: str,
    head: pa.Table,
    batches: Callable[[list[Column]], Iterator[pa.Table]],
    header: bool,
) -> Source:
    def chunks(roles: Roles) -> Iterator[Chunk]:
        row = 1
        for table in batches(list(roles.values())):
            columns = {
                role: column.combine_chunks() for role, column in zip(roles, table.columns, strict=True)
            }
            yield Chunk(columns, f"{name}, row", range(row, row + len(table)))
            row += len(table)

    return Source(name, format, head.column_names, _sample(head), chunks, header)


def open_parquet(part: Part) -> Source:
    from pyarrow.parquet import ParquetFile

    def opened(stream: IO[bytes]) -> ParquetFile:
        return ParquetFile(seekable(stream), pre_buffer=False, coerce_int96_timestamp_unit=INT96_UNIT)

    def batches(wanted: list[Column]) -> Iterator[pa.Table]:
        names = [column.name for column in wanted]
        with part.open() as stream:
            for batch in opened(stream).iter_batches(_BATCH_ROWS, columns=names):
                yield flat(pa.table(batch)).select(names)

    with part.open() as stream:
        file = opened(stream)
        head = next(file.iter_batches(SAMPLE_ROWS, use_threads=False), file.schema_arrow.empty_table())
        return table_source(part.name, "Parquet", flat(pa.table(head)), batches, header=True)
