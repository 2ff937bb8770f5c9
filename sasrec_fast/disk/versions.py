"""The check of a stored file's format version."""

from collections.abc import Sequence
from pathlib import Path

from ..errors import InputError


class VersionError(InputError):
    """The file is whole, but another release wrote it."""


def check_version(path: Path, found: object, readable: Sequence[object], otherwise: str = "") -> None:
    if found not in readable:
        known = " or ".join(map(str, readable))
        raise VersionError(
            f"{path} has format version {found}, and this sasrec-fast reads version {known}. "
            f"Upgrade sasrec-fast{otherwise and ', or '}{otherwise}"
        )
