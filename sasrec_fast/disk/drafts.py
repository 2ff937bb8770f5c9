"""Hidden folders for what is still being written. The next write removes those that a kill has left."""

import glob
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_LOCK = "lock"  # held while the writer lives
_NO_LOCK = (OSError, NotImplementedError)  # it is taken, or the file system has no locks


@contextmanager
def draft_path(parent: Path, name: str) -> Iterator[Path]:
    """A free path on the file system of `parent`. Whatever is there afterwards is removed."""
    folder = parent / f".{name[:50]}.{secrets.token_hex(4)}.draft"
    remove_abandoned(parent, name)
    try:
        folder.mkdir()
        with ExitStack() as held:
            with suppress(*_NO_LOCK):
                held.enter_context(FileLock(folder / _LOCK))
            yield folder / "new"
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned(parent: Path, name: str | None = None) -> None:
    """The drafts of `name`, or all."""
    for folder in parent.glob(f".{glob.escape(name[:50]) if name else '*'}.{'[0-9a-f]' * 8}.draft"):
        with suppress(*_NO_LOCK):
            if folder.is_file():
                folder.unlink()
            elif any(entry.name != _LOCK for entry in folder.iterdir()):  # else its writer may be starting
                FileLock(folder / _LOCK).acquire(blocking=False).lock.release()
                shutil.rmtree(folder)
