"""From a path to its parts, and from a part's bytes to blocks of whole UTF-8 lines."""

import bz2
import gzip
import io
import lzma
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any
from urllib.parse import unquote

import pyarrow as pa

from ...errors import InputError
from ..text import decoded
from .lakes import check_no_table
from .source import Ledger

BLOCK_BYTES = 8 << 20
SAMPLE_BYTES = 1 << 18
LONG_LINE = 1 << 20  # no header is this long, and few rows
LONGEST_LINE = 64 << 20

_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh91AY": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda raw: pa.CompressedInputStream(raw, "zstd"),
    b"\x50\x2a\x4d\x18": lambda raw: pa.CompressedInputStream(raw, "zstd"),  # pzstd starts with an index
}
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)
_NOT_DATA = re.compile(r"(^|/)([._]|~\$|readme|licen[cs]e)|\.(crc|md|md5|sha256|pdf)$", re.IGNORECASE)
# In a data set's own folder or archive, the log lies beside tables of items and users.
_THE_LOG = re.compile(r"(^|/)((ratings?|events|interactions)\.[a-z.]+|u\.data|[^/]*\.inter)$", re.IGNORECASE)


@dataclass(frozen=True)
class Part:
    """One file, on its own or in a folder or an archive. It can be read any number of times."""

    name: str
    open_raw: Callable[[], IO[Any]]
    partition: dict[str, str] = field(default_factory=dict)  # the values in its folders' names
    sheet: str | None = None  # where its path went on into a workbook

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Its bytes, uncompressed."""
        try:
            with self.open_raw() as raw:
                magic = raw.read(8)
                raw.seek(0)
                magic = re.sub(rb"^BZh\d", b"BZh9", magic)
                unpack = next((f for mark, f in _COMPRESSIONS.items() if magic.startswith(mark)), None)
                yield unpack(raw) if unpack else raw
        except PermissionError as error:
            raise InputError(f"cannot read {self.name}: {error.strerror}") from error
        except _DAMAGE as error:
            raise InputError(f"{self.name} is damaged or cut off: {error}") from error

    def head(self, size: int) -> bytes:
        with self.open() as stream:
            return stream.read(size)

    def is_workbook(self) -> bool:
        if self.head(4) != b"PK\x03\x04":
            return self.head(4) == b"\xd0\xcf\x11\xe0"
        with self.open() as stream, zipfile.ZipFile(seekable(stream)) as archive:
            return not {"[Content_Types].xml", "mimetype"}.isdisjoint(archive.namelist())


def find_parts(path: Path, stack: ExitStack, ledger: Ledger) -> list[Part]:
    """The files that `path` stands for, in natural order. `stack` keeps archives and piped input open."""
    if str(path) == "-" or (path.exists() and not path.is_file() and not path.is_dir()):
        copy = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "input"
        with copy.open("wb") as out:
            shutil.copyfileobj(
                sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb")), out
            )
        return [Part(str(path), partial(open, copy, "rb"))]
    if path.is_dir():
        names = [file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()]
        check_no_table(path, names)
        return [
            replace(part, partition=_partition(name) | part.partition)
            for name in _choose(path, names, ledger)
            for part in find_parts(path / name, stack, ledger)
        ]
    file = next((place for place in (path, *path.parents) if place.is_file()), path)
    whole = Part(str(file), partial(open, file, "rb"))
    if file.is_file() and file != path and whole.is_workbook():
        return [replace(whole, sheet=path.relative_to(file).as_posix())]
    if file.is_file() and whole.head(4) in (b"PK\x03\x04", b"PK\x05\x06") and not whole.is_workbook():
        return _members(file, path.relative_to(file).as_posix(), stack, ledger)
    if not path.is_file():
        raise InputError(f"{path} does not exist")
    return [whole]


def _members(path: Path, inside: str, stack: ExitStack, ledger: Ledger) -> list[Part]:
    try:
        archive = stack.enter_context(zipfile.ZipFile(path))
        names = [entry.filename for entry in archive.infolist() if not entry.is_dir()]
        if inside not in names:
            check_no_table(path, names)
        names = [name for name in names if inside == "." or PurePosixPath(name).is_relative_to(inside)]
        chosen = [inside] if inside in names else _choose(path / inside, names, ledger)
        for name in chosen:
            archive.open(name).close()
    except RuntimeError as error:  # it needs a password, or a method that zipfile lacks
        raise InputError(f"cannot unpack {path}: {error}. Unpack it first") from error
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged or cut off: {error}") from error
    return [Part(f"{path}/{name}", partial(archive.open, name), _partition(name)) for name in chosen]


def _partition(name: str) -> dict[str, str]:
    """The values in a path such as user=7/day=2024-01-31/part-0.parquet, as Hive and Spark write them."""
    pairs = re.findall(r"([^/=]+)=([^/]*)/", name.replace("__HIVE_DEFAULT_PARTITION__", ""))
    values = {unquote(key): unquote(value) for key, value in pairs}
    if values.keys() >= {"year", "month", "day"}:
        values.setdefault("date", "-".join(values.pop(key) for key in ("year", "month", "day")))
    return values


def _choose(path: Path, names: list[str], ledger: Ledger) -> list[str]:
    names = [name for name in names if not _NOT_DATA.search(name)]
    names.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    if not names:
        raise InputError(f"{path} holds no data files")
    logs = [name for name in names if _THE_LOG.search(name)]
    stem = PurePosixPath(logs[0]).name.split(".")[0] if logs else ""
    sequel = re.compile(rf"(^|/){re.escape(stem)}[-_ (.]*\d.*\.(csv|tsv|txt|json|parquet)")  # events-2.csv
    if len(logs) == 1 and len(names) > 1 and not any(map(sequel.search, names)):
        ledger.note(f"of the {len(names)} files in {path}, only {logs[0]} is read")
        return logs
    if all(any(word in PurePosixPath(name).name.lower() for name in names) for word in ("train", "test")):
        raise InputError(
            f"{path} holds a split, not the parts of one log: {', '.join(names[:6])}\n"
            "  give the training file as DATA, and the others with --validation-data and --test-data"
        )
    return names


@dataclass(frozen=True)
class Text:
    """A part that holds text."""

    part: Part
    encoding: str | None = None
    unit: str = "line"

    @property
    def place(self) -> str:
        return f"{self.part.name}, {self.unit}"

    def blocks(self, skip: int = 0, size: int | None = None) -> Iterator[tuple[int, bytes]]:
        """After `skip` lines: a line's number, and from it whole UTF-8 lines that end in a line feed."""
        name, line = self.part.name, skip + 1
        with self.part.open() as stream, decoded(stream, name, self.encoding) as text:
            for _ in range(skip):
                text.readline()
            while start := text.read(size or BLOCK_BYTES):
                rest = text.readline(LONGEST_LINE)
                if len(rest) == LONGEST_LINE:
                    line += start.count("\n")
                    raise InputError(
                        f"{name}, line {line}: longer than the limit, {LONGEST_LINE >> 20} MB.\n"
                        "  save it with a line break after each row"
                    )
                # Joined files have byte-order marks inside, and DOS ends a file with Ctrl-Z.
                block = (start + rest).replace("\ufeff", "").removesuffix("\x1a").encode()
                yield line, block if block.endswith(b"\n") else block + b"\n"
                line += block.count(b"\n")

    def opening(self) -> str:
        """The first characters, however long their line is."""
        if self.part.head(262)[257:] == b"ustar":
            raise InputError(f"{self.part.name} is a tar archive. Unpack it, and give the file or the folder")
        with self.part.open() as stream, decoded(stream, self.part.name, self.encoding) as text:
            return text.read(4096)

    def first_lines(self) -> list[str]:
        lines: list[str] = []
        size = 0
        for _, block in self.blocks(size=SAMPLE_BYTES):
            lines += block.decode().split("\n")[:-1]
            size += len(block)
            if size > SAMPLE_BYTES // 2 and len(lines) > 20:
                break
        return lines


def seekable(stream: IO[bytes]) -> IO[bytes]:
    """Parquet is read from its end, which a compressed stream does slowly or not at all."""
    return stream if isinstance(stream, io.BufferedReader) else io.BytesIO(stream.read())
