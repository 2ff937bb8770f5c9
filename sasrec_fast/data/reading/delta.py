"""The newest version of a Delta Lake table."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import pyarrow as pa

from ...errors import InputError, require
from .lakes import EXPORT
from .source import SAMPLE_ROWS, Column, Source
from .tables import INT96_UNIT, flat, table_source


def open_delta(path: Path) -> Source:
    """Files are read oldest first. deltalake's own scan has no fixed order, which would reorder ties."""
    from pyarrow import dataset, fs

    deltalake = require("deltalake", "delta")
    with _explaining(path):
        table = deltalake.DeltaTable(path.resolve())
        rows = table.to_pyarrow_dataset(
            filesystem=fs.SubTreeFileSystem(str(path.resolve()), fs.LocalFileSystem()),
            parquet_read_options=dataset.ParquetReadOptions(coerce_int96_timestamp_unit=INT96_UNIT),
        )
        added = pa.table(table.get_add_actions()).select(["path", "modification_time"]).to_pydict()
        written = {PurePosixPath(name).name: time for name, time in sorted(zip(*added.values(), strict=True))}
        files = sorted(
            rows.get_fragments(), key=lambda file: (written[PurePosixPath(file.path).name], file.path)
        )
        rows = dataset.FileSystemDataset(files, rows.schema, rows.format, rows.filesystem)
        head = flat(rows.head(SAMPLE_ROWS))

    def batches(wanted: list[Column]) -> Iterator[pa.Table]:
        names = [column.name for column in wanted]
        outer = [top for top in rows.schema.names if any(f"{name}.".startswith(f"{top}.") for name in names)]
        with _explaining(path):
            for batch in rows.to_batches(columns=outer, batch_readahead=1, fragment_readahead=1):
                if len(batch):
                    yield flat(pa.table(batch)).select(names)

    return table_source(str(path), f"Delta Lake, version {table.version()}", head, batches, header=True)


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    from deltalake.exceptions import DeltaError, DeltaProtocolError

    try:
        yield
    except Exception as error:
        # Some of deltalake's releases raise a plain Exception for a damaged log.
        if type(error) is not Exception and not isinstance(error, DeltaError | OSError | pa.ArrowException):
            raise
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        if isinstance(error, DeltaProtocolError) or "reader feature" in cause:  # such as deletion vectors
            raise InputError(f"cannot read the Delta Lake table {path}: {cause}\n  {EXPORT}") from error
        raise InputError(f"the Delta Lake table {path} is damaged: {cause}\n  copy it again") from error
