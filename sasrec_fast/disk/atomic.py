"""Writes that either happen whole or leave what was there."""

import ctypes
import errno
import json
import os
import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..errors import InputError
from .drafts import draft_path, remove_abandoned


@contextmanager
def replacing_file(path: str | Path) -> Iterator[Path]:
    """Gives a path to write to, which takes the place of `path` if the block ends well."""
    path = Path(os.path.expanduser(path))
    if path.is_dir():
        raise InputError(f"{path} is a folder: name a file")
    if path.exists() and not path.is_file():  # a pipe or a device
        yield path
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with _blaming(path), draft_path(path.parent, path.name) as draft:
        draft.touch()
        yield draft
        _flush(draft)
        draft.replace(path)


@contextmanager
def replacing_folder(path: str | Path, own_names: Collection[str], last: str) -> Iterator[Path]:
    """Gives a folder to fill, which takes the place of `path`. Entries outside `own_names` are kept.

    A folder that cannot be moved has its files replaced one by one once all are written, `last` last.
    """
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    for place in (path, path.parent):
        remove_abandoned(place, path.name)
    fixed = is_fixed(path)
    with _blaming(path), draft_path(path if fixed else path.parent, path.name) as draft:
        draft.mkdir()
        yield draft
        written = sorted(draft.iterdir(), key=lambda file: file.name == last)
        for file in written:
            _flush(file)
        if not path.exists():
            draft.rename(path)
        elif fixed or not _swapped(draft, path, own_names):
            _replace_files(written, path, own_names)


def is_fixed(folder: Path) -> bool:
    """Whether a folder must stay where it is: a mount, one that we stand in, or one in a read-only parent."""
    return folder.is_dir() and (
        os.path.ismount(folder) or Path.cwd().is_relative_to(folder) or not os.access(folder.parent, os.W_OK)
    )


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    path.write_text(json.dumps(value, indent=indent, allow_nan=False) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(path, error) from error


def damaged(path: Path, cause: object) -> InputError:
    return InputError(f"{path} is cut off or damaged ({cause}). Copy or make it again")


def _swapped(draft: Path, path: Path, own_names: Collection[str]) -> bool:
    """False for a folder that proves to be fixed: one in a container's image, or a bind mount."""
    _carry_over(path, draft, own_names)
    try:
        _exchange(draft, path)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EBUSY):
            raise
        return False
    return True


def _replace_files(written: list[Path], path: Path, own_names: Collection[str]) -> None:
    with draft_path(path, path.name) as inside:  # so that any copying is over before the first is replaced
        inside.mkdir()
        for file in written:
            shutil.move(file, inside / file.name)
            _flush(inside / file.name)
        for name in set(own_names) - {file.name for file in written}:
            (path / name).unlink(missing_ok=True)
        for file in written:
            (inside / file.name).replace(path / file.name)


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """An error then names the user's path, not the draft's or none."""
    try:
        yield
    except OSError as error:
        if isinstance(error, BrokenPipeError) or not (
            error.filename is None or ".draft" in str(error.filename)
        ):
            raise
        raise OSError(error.errno, f"{error.strerror or error}; nothing was replaced", str(path)) from error


def _flush(file: Path) -> None:
    with file.open("rb+") as handle:
        os.fsync(handle.fileno())


def _carry_over(old: Path, new: Path, own_names: Collection[str]) -> None:
    def link_or_copy(source: str, target: str) -> None:
        with suppress(OSError):
            return os.link(source, target)
        shutil.copy2(source, target)

    def ignored(folder: str, names: list[str]) -> Collection[str]:
        return own_names if Path(folder) == old else ()

    shutil.copytree(old, new, symlinks=True, ignore=ignored, copy_function=link_or_copy, dirs_exist_ok=True)


def _exchange(first: Path, second: Path) -> None:
    """In one system call where the file system has it, so that no kill can fall between two renames."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "renameat2"):
        here, exchange = -100, 2  # AT_FDCWD, RENAME_EXCHANGE
        if libc.renameat2(here, os.fsencode(first), here, os.fsencode(second), exchange) == 0:
            return
    aside = second.rename(first.parent.with_suffix(".old"))  # outside the draft, so never taken for waste
    try:
        first.rename(second)
    except BaseException:
        aside.rename(second)
        raise
    aside.rename(first)
