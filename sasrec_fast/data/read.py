"""From whatever the user gives as DATA to a Log or a Split."""

import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from ..errors import InputError
from . import downloads
from .cuts import OWN_FILES, joined, split_by_time
from .filters import filtered
from .ids import Ids
from .log import Log
from .options import ReadOptions, SplitOptions
from .prepared import check_destination, is_prepared, load_prepared, save_prepared
from .splits import Split, everything, leave_one_out, split_at
from .storage import IN_MEMORY, Storage

_PAPER_LEAST_EVENTS = 5
_LATER_FILTERS = ("drop_repeats", "min_user_events", "min_item_events", "min_count_mode")


def read_log(source: Any, options: ReadOptions | None = None) -> Log:
    """Reads a file, folder, archive, prepared log, "ml-1m" or "ml-100k", or a table."""
    return _read(source, options or ReadOptions(), IN_MEMORY)


def check_outside(source: Any, out: str | Path | None) -> None:
    """Every file in a folder of parts is read, so one that we wrote there would spoil the log."""
    if out is not None and isinstance(source, str | Path):
        folder, target = (Path(os.path.realpath(os.path.expanduser(path))) for path in (source, out))
        if folder in target.parents or (folder == target and folder.is_dir()):
            raise InputError(f"{out} is inside {source}, and would be read as part of it. Write it elsewhere")


def prepare(source: Any, out: str | Path, options: ReadOptions | None = None) -> Log:
    """Stores a log to be mapped. Events pass through scratch files beside `out`; ids stay in memory."""
    out = Path(os.path.expanduser(out))
    check_destination(out)
    check_outside(source, out)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        save_prepared(_read(source, options or ReadOptions(), Storage(out.parent)), out)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror or error}. Nothing was changed") from error
    return load_prepared(out)


def read_split(
    source: Any,
    options: ReadOptions | None = None,
    split: SplitOptions | None = None,
    *,
    catalogue: Ids | None = None,
    grow: bool = False,
) -> Split:
    """Reads and splits. With `catalogue`, items keep its rows; others are added to it (`grow`) or unknown."""
    options, split = options or ReadOptions(), split or SplitOptions()
    if split.method == "files" and max(options.min_user_events or 1, options.min_item_events or 1) > 1:
        raise InputError("your own split is used unchanged, so minimum counts cannot be applied to it")
    log, cuts = read_log(source, options), None
    if split.method == "files":
        held = (
            None if data is None else read_log(data, options)
            for data in (split.validation_data, split.test_data)
        )
        log, *cuts = joined(log, *held)
    if catalogue is not None:
        log = log.in_catalogue(catalogue.grown(log.items) if grow else catalogue)
    if cuts:
        return split_at(log, cuts[0], cuts[1], split.targets, OWN_FILES)
    if split.method == "time":
        return split_by_time(log, split, options.date_order)
    return everything(log) if split.method == "none" else leave_one_out(log)


def local_path(source: str | os.PathLike[str]) -> Path:
    if not str(source) or "\0" in str(source):
        raise InputError(f"{str(source)!r} is not a file's name")
    if "://" in str(source):
        raise InputError(f"{source} is an address. Download it, and give the file")
    return Path(os.path.expanduser(source))


def _read(source: Any, options: ReadOptions, storage: Storage) -> Log:
    if download := downloads.by_name(source):
        source = downloads.fetch(download) / download.events
        options = replace(
            options,
            min_user_events=options.min_user_events or _PAPER_LEAST_EVENTS,
            min_item_events=options.min_item_events or _PAPER_LEAST_EVENTS,
        )
    if isinstance(source, str | os.PathLike):
        source = local_path(source)
        source = load_prepared(source) if is_prepared(source) else source
    if isinstance(source, Log):
        for field in fields(options):
            if field.name not in _LATER_FILTERS and getattr(options, field.name) != field.default:
                flag = "--" + field.name.replace("_", "-")
                raise InputError(f"{source.report.source} has been read already, so {flag} comes too late")
        return filtered(source, options, storage)

    from .reading.reader import read_events

    return filtered(read_events(source, options, storage), options, storage)
