"""From a file or a table to a Log."""

from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from .histories import Histories, offsets_of
from .ids import Ids
from .log import Log, Report
from .options import ReadOptions, SplitOptions
from .splits import Split, everything, leave_one_out


def read_log(source: Any, options: ReadOptions | None = None) -> Log:
    if isinstance(source, Log):
        return source
    import pyarrow as pa
    import pyarrow.csv as csv

    if isinstance(source, str | Path):
        if not Path(source).is_file():
            raise InputError(f"{source} does not exist")
        plain = ".txt" in Path(source).suffixes
        table = csv.read_csv(
            source, csv.ReadOptions(autogenerate_column_names=plain), csv.ParseOptions(delimiter=" " if plain else ",")
        )
    else:
        table = pa.table(source)
    coded = []
    for first in (0, 1):
        column = table[first].cast(pa.string()).combine_chunks().dictionary_encode()
        names = column.dictionary.to_pylist()
        ids = Ids(sorted(names, key=lambda name: (len(name), name)), first)
        coded.append((ids, ids.rows(names)[column.indices.to_numpy()]))
    (users, owners), (items, rows) = coded
    times = table[table.num_columns - 1].to_numpy() if table.num_columns > 2 else None
    order = np.lexsort((owners,) if times is None else (times, owners))
    histories = Histories(rows[order], offsets_of(np.bincount(owners)))
    return Log(
        histories, users, items, None if times is None else times[order], Report(str(source)[:80], "csv")
    )


def read_split(
    source: Any,
    options: ReadOptions | None = None,
    split: SplitOptions | None = None,
    *,
    catalogue: Ids | None = None,
    grow: bool = False,
) -> Split:
    log = read_log(source, options)
    if catalogue is not None:
        log = log.in_catalogue(catalogue.grown(log.items) if grow else catalogue)
    if split and split.method in ("time", "files"):
        raise InputError(f"the {split.method} split is not available yet")
    return everything(log) if split and split.method == "none" else leave_one_out(log)
