"""Tells a data lake's table from a folder of parts. It keeps removed rows, which only its log tells apart."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...errors import InputError

DELTA_LOG = "_delta_log"
EXPORT = "export the table as plain Parquet, and give that"
_KINDS = {  # a file or folder that only this kind has, and the remedy
    "a Delta Lake": (rf"{DELTA_LOG}(/|$)", f"give the folder that holds {DELTA_LOG}, unpacked"),
    "an Iceberg": (r"metadata/(v\d+|\d+-[\w-]+)(\.gz)?\.metadata\.json", EXPORT),
    "a Hudi": (r"\.hoodie", EXPORT),
}


def check_no_table(path: Path, names: Iterable[str]) -> None:
    """`names` are the files in the folder or archive at `path`."""
    listed = "\n".join([*names, *_marks_above(path)])
    for kind, (mark, remedy) in _KINDS.items():
        if re.search(f"(^|/){mark}", listed, re.MULTILINE):
            raise InputError(
                f"{path} holds files of {kind} table, among which are its deleted and replaced rows.\n"
                f"  {remedy}"
            )


def _marks_above(path: Path) -> Iterator[str]:
    """A partition's folder lies below its table's log."""
    for folder in (inner := Path(os.path.realpath(path)), *inner.parents):
        yield from (name for name in (DELTA_LOG, ".hoodie") if os.path.isdir(folder / name))
        if folder.name == "data":
            yield from (f"metadata/{file.name}" for file in folder.parent.glob("metadata/*.json*"))
