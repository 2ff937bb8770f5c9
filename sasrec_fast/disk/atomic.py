"""Writes that either happen whole or leave what was there."""

import ctypes
import json
import os
import secrets
import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..errors import InputError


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
    draft = _draft_name(path.parent, path)
    try:
        with _blaming(path):
            yield draft
            _flush(draft)
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def replacing_folder(path: str | Path, own_names: Collection[str], last: str) -> Iterator[Path]:
    """Gives a folder to fill, which takes the place of `path`. Entries outside `own_names` are kept.

    A folder that cannot be moved has its files replaced one by one once all are written, `last` last.
    """
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_name(path if is_fixed(path) else path.parent, path)
    try:
        with _blaming(path):
            draft.mkdir()
            yield draft
            written = sorted(draft.iterdir(), key=lambda file: file.name == last)
            for file in written:
                _flush(file)
            if not path.exists():
                draft.rename(path)
            elif draft.parent == path:
                for name in set(own_names) - {file.name for file in written}:
                    (path / name).unlink(missing_ok=True)
                for file in written:
                    file.replace(path / file.name)
            else:
                _carry_over(path, draft, own_names)
                _exchange(draft, path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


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


def _draft_name(parent: Path, path: Path) -> Path:
    return parent / f".{path.name[:100]}.{secrets.token_hex(4)}.draft"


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
    aside = second.rename(first.with_suffix(".old"))
    try:
        first.rename(second)
    except BaseException:
        aside.rename(second)
        raise
    aside.rename(first)
