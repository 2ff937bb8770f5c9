"""Public logs that can be given by name: fetched once from where they were published, checked, and kept."""

import hashlib
import os
import warnings
from dataclasses import dataclass
from pathlib import Path

from ..disk.atomic import replacing_file
from ..errors import InputError

CACHE_SETTING = "SASREC_FAST_CACHE"
_LARGEST_BYTES = 64 << 20


@dataclass(frozen=True)
class Download:
    url: str
    checksum: str  # "KIND:digits"
    terms: str
    events: str = ""  # files in the archive; the others are single files that are filtered already
    items: str = ""


_GROUPLENS = "https://files.grouplens.org/datasets/movielens"
_PAPER = "https://raw.githubusercontent.com/kang205/SASRec/e3738967fddab206d6eeb4fda433e7a7034dd8b1/data"
_S3REC = "https://raw.githubusercontent.com/RUCAIBox/CIKM2020-S3Rec/master/data"
_MOVIELENS = "GroupLens's terms apply: see https://grouplens.org/datasets/movielens/"
_MCAULEY = "the McAuley lab's terms apply: see https://cseweb.ucsd.edu/~jmcauley/datasets.html"

DOWNLOADS = {
    "ml-1m": Download(
        f"{_GROUPLENS}/ml-1m.zip",
        "md5:c4d9eecfca2ab87c1945afe126590906",  # the makers publish no other kind
        _MOVIELENS,
        "ml-1m/ratings.dat",
        "ml-1m/movies.dat",
    ),
    "ml-100k": Download(
        f"{_GROUPLENS}/ml-100k.zip",
        "md5:0e33842e24a9c977be4e0107933c0723",
        _MOVIELENS,
        "ml-100k/u.data",
        "ml-100k/u.item",
    ),
    "paper-ml-1m": Download(
        f"{_PAPER}/ml-1m.txt",
        "sha256:b725f3acb3986fe3130bffd1e77a74d182a1f51799567a236dbd60270f95b0a2",
        _MOVIELENS,
    ),
    "paper-games": Download(
        f"{_PAPER}/Video.txt",
        "sha256:b7376fe24430743f411dc7f567285657b2adb3f74361cc7ba0aee94f3024b651",
        _MCAULEY,
    ),
    "paper-beauty": Download(
        f"{_PAPER}/Beauty.txt",
        "sha256:3cd3d56cee682f5118f22d0443d5d27116075c719ec83bfdfa3e45df33a95e12",
        _MCAULEY,
    ),
    "paper-steam": Download(
        f"{_PAPER}/Steam.txt",
        "sha256:4df1f5feac169a522008956ba5a50fee4e9ce2c0c817cabfd463ac36df05f023",
        _MCAULEY,
    ),
    "beauty-5core": Download(
        f"{_S3REC}/Beauty.txt",
        "sha256:226cce9c3105299ca0db9615d7d3fb32b3175e90da43100ae352599f0f0107b8",
        _MCAULEY,
    ),
    "sports-5core": Download(
        f"{_S3REC}/Sports_and_Outdoors.txt",
        "sha256:2a095e0648872beb9982408958290f5d655db5be2911c3756b5446de9f0b8de2",
        _MCAULEY,
    ),
    "toys-5core": Download(
        f"{_S3REC}/Toys_and_Games.txt",
        "sha256:176c680c688d497598c4a89a03b402c0fe78d795e5db335c2e78dd5f2d778a3f",
        _MCAULEY,
    ),
}


def by_name(source: object) -> Download | None:
    """The download that a name stands for. A Path, or a name such as ./ml-1m, is always a local file."""
    return DOWNLOADS.get(source) if isinstance(source, str) and not os.path.isfile(source) else None


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sasrec-fast"
    return Path(os.environ.get(CACHE_SETTING) or usual)


def fetch(name: str) -> Path:
    """The file's place in the cache."""
    import http.client
    import urllib.request

    download = DOWNLOADS[name]
    path, (kind, wanted) = cache_folder() / f"{name}{Path(download.url).suffix}", download.checksum.split(":")
    if path.is_file() and _digest(kind, path.read_bytes()) == wanted:
        return path
    warnings.warn(f"downloading {download.url} to {path}; {download.terms}", stacklevel=2)
    try:
        with urllib.request.urlopen(download.url, timeout=30) as response:
            content = response.read(_LARGEST_BYTES)
        if (found := _digest(kind, content)) != wanted:
            raise InputError(
                f"{download.url} gave {len(content):,} bytes with {kind.upper()} {found}, "
                f"not {wanted}. Nothing was kept: try again"
            )
        with replacing_file(path) as draft:
            draft.write_bytes(content)
    except (OSError, http.client.HTTPException) as error:
        raise InputError(
            f"cannot download {download.url}: {error}\n  fetch it another way and save it as {path}, "
            f"or set {CACHE_SETTING} to a folder that holds it"
        ) from error
    return path


def _digest(kind: str, content: bytes) -> str:
    return hashlib.new(kind, content, usedforsecurity=False).hexdigest()
