"""Public logs that can be given by name: fetched once from their makers, checked, and kept."""

import hashlib
import os
import warnings
from dataclasses import dataclass
from pathlib import Path

from ..disk.atomic import replacing_file
from ..errors import InputError

CACHE_SETTING = "SASREC_FAST_CACHE"


@dataclass(frozen=True)
class Download:
    url: str
    size: int
    md5: str  # the makers publish no other kind
    events: str  # files in the archive
    items: str


DOWNLOADS = {
    "ml-1m": Download(
        "https://files.grouplens.org/datasets/movielens/ml-1m.zip",
        5_917_549,
        "c4d9eecfca2ab87c1945afe126590906",
        "ml-1m/ratings.dat",
        "ml-1m/movies.dat",
    ),
    "ml-100k": Download(
        "https://files.grouplens.org/datasets/movielens/ml-100k.zip",
        4_924_029,
        "0e33842e24a9c977be4e0107933c0723",
        "ml-100k/u.data",
        "ml-100k/u.item",
    ),
}


def by_name(source: object) -> Download | None:
    """The download that a name stands for. A Path, or a name such as ./ml-1m, is always a local file."""
    return DOWNLOADS.get(source) if isinstance(source, str) and not os.path.isfile(source) else None


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sasrec-fast"
    return Path(os.environ.get(CACHE_SETTING) or usual)


def fetch(download: Download) -> Path:
    """The archive's place in the cache."""
    import http.client
    import urllib.request

    path = cache_folder() / download.url.rpartition("/")[2]
    if path.is_file() and _md5(path.read_bytes()) == download.md5:
        return path
    warnings.warn(f"downloading {download.url} to {path}; the terms of use are in its README", stacklevel=2)
    try:
        with urllib.request.urlopen(download.url, timeout=30) as response:
            content = response.read(2 * download.size)
        if _md5(content) != download.md5:
            raise InputError(
                f"{download.url} gave {len(content):,} bytes with MD5 {_md5(content)}, "
                f"not {download.size:,} with {download.md5}. Nothing was kept: try again"
            )
        with replacing_file(path) as draft:
            draft.write_bytes(content)
    except (OSError, http.client.HTTPException) as error:
        raise InputError(
            f"cannot download {download.url}: {error}\n  fetch it another way and save it as {path}, "
            f"or set {CACHE_SETTING} to a folder that holds it"
        ) from error
    return path


def _md5(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()
