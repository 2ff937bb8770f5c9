"""From whatever the user gives as DATA to a Log or a Split."""

import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from . import downloads
from .cuts import split_by_time
from .filters import filtered
from .footprint import Footprint
from .future import split_for_future
from .ids import Ids
from .log import Log
from .options import ReadOptions, SplitOptions
from .own_split import OWN_FILES, joined
from .prepared import check_destination, is_prepared, load_prepared, save_prepared
from .splits import Split, everything, leave_one_out, split_at
from .storage import IN_MEMORY, Storage
from .types import aimed_at
from .visits import in_visits

_PAPER_LEAST_EVENTS = 5
LATER_FILTERS = ("events", "drop_repeats", "min_user_events", "min_item_events", "min_count_mode")


def read_log(source: Any, options: ReadOptions | None = None) -> Log:
    """Reads a file, folder, archive, prepared log, table, or a data set by name, such as "ml-1m"."""
    return _read(source, options or ReadOptions(), IN_MEMORY)


def check_outside(source: Any, out: str | Path | None) -> None:
    """Every file in a folder of parts is read, so one that we wrote there would spoil the log."""
    if out is not None and isinstance(source, str | Path):
        folder, target = (Path(os.path.realpath(os.path.expanduser(path))) for path in (source, out))
        if folder in target.parents or (folder == target and folder.is_dir()):
            raise InputError(f"{out} is inside {source}, and would be read as part of it. Write it elsewhere")


def check_not_input(out: str | Path | None, *sources: Any) -> None:
    """For a result that would be no substitute for the events that it replaced."""
    for source in sources:
        check_outside(source, out)
        if out is not None and isinstance(source, str | Path):
            source, target = (os.path.realpath(os.path.expanduser(path)) for path in (source, out))
            if source == target:
                raise InputError(f"{out} holds the events that are read. Write to another file")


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
    learnt: Footprint | None = None,
) -> Split:
    """Reads and splits. With `catalogue`, items keep its rows; others are added to it (`grow`) or unknown.

    No event in `learnt` becomes a target.
    """
    options, split = options or ReadOptions(), split or SplitOptions()
    log, cuts = read_parts(source, options, split)
    if catalogue is not None:
        log = log.in_catalogue(catalogue.grown(log.items) if grow else catalogue)
    return split_log(log, cuts, split, options.date_order, 0 if learnt is None else learnt.covered(log))


def read_parts(source: Any, options: ReadOptions, split: SplitOptions) -> tuple[Log, list[np.ndarray]]:
    """The log as `split` takes it, and where in each history the user's own held-out files start."""
    if split.method == "files" and max(options.min_user_events or 1, options.min_item_events or 1) > 1:
        raise InputError("your own split is used unchanged, so minimum counts cannot be applied to it")
    log = read_log(source, options)
    by_visits = split.method != "leave-one-out" and (split.method == "auto" or split.targets == "visit")
    arranged = in_visits if by_visits else lambda log: log
    if split.method == "files":
        files = (split.validation_data, split.test_data)
        held = [
            None if data is None else arranged(_read(data, options, IN_MEMORY, log.users)) for data in files
        ]
        log, *cuts = joined(arranged(log), *held)
        return (in_visits(log, reorder=False) if by_visits else log), cuts
    return arranged(log), []


def split_log(
    log: Log, cuts: list[np.ndarray], split: SplitOptions, date_order: str, learnt: np.ndarray | int
) -> Split:
    log = log if split.target_event is None else aimed_at(log, split.target_event)
    if cuts:
        return split_at(log, cuts, split.targets or "last", OWN_FILES, learnt)
    if split.method == "time":
        return split_by_time(log, split, date_order, learnt)
    if split.method == "auto":
        return split_for_future(log, split.targets or "visit", learnt)
    return everything(log) if split.method == "none" else leave_one_out(log, learnt)


def local_path(source: str | os.PathLike[str]) -> Path:
    if not str(source) or "\0" in str(source):
        raise InputError(f"{str(source)!r} is not a file's name")
    if "://" in str(source):
        raise InputError(f"{source} is an address. Download it, and give the file")
    return Path(os.path.expanduser(source))


def _read(source: Any, options: ReadOptions, storage: Storage, trained: Ids | None = None) -> Log:
    """`trained` are the users of the training file, where this one holds the events that follow."""
    if download := downloads.by_name(source):
        source = downloads.fetch(source) / download.events
    if download and download.events:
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
            if field.name not in LATER_FILTERS and getattr(options, field.name) != field.default:
                flag = "--" + field.name.replace("_", "-")
                raise InputError(f"{source.report.source} has been read already, so {flag} comes too late")
        return filtered(source, options, storage)

    from .reading.events import read_events

    return filtered(read_events(source, options, storage, trained), options, storage)
