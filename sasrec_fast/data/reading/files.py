"""From a path to its parts, and from a part's bytes to blocks of whole UTF-8 lines."""

import bz2
import codecs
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
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

import pyarrow as pa

from ...errors import InputError
from .source import Ledger, Reread

BLOCK_BYTES = 8 << 20
SAMPLE_BYTES = 1 << 18
LONGEST_LINE = 64 << 20

_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh91AY": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda raw: pa.CompressedInputStream(raw, "zstd"),
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)
_NOT_DATA = re.compile(r"(^|/)([._]|readme|licen[cs]e)|\.(crc|md|md5|sha256|pdf)$", re.IGNORECASE)
# In a data set's own folder or archive, the log lies beside tables of items and users.
_THE_LOG = re.compile(r"(^|/)((ratings?|events|interactions)\.[a-z.]+|u\.data|[^/]*\.inter)$", re.IGNORECASE)


def _as_latin_1(error: Any) -> tuple[str, int]:
    """Windows-1252 is Latin-1 with more letters. The five bytes that it lacks keep their Latin-1 meaning."""
    return chr(error.object[error.start]), error.start + 1


codecs.register_error("sasrec-latin-1", _as_latin_1)


@dataclass(frozen=True)
class Part:
    """One file, on its own or in a folder or an archive. It can be read any number of times."""

    name: str
    open_raw: Callable[[], IO[bytes]]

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


def find_parts(path: Path, stack: ExitStack, ledger: Ledger) -> list[Part]:
    """The files that `path` stands for, in natural order. `stack` keeps archives and piped input open."""
    if str(path) == "-" or (path.exists() and not path.is_file() and not path.is_dir()):
        copy = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "input"
        with copy.open("wb") as out:
            shutil.copyfileobj(
                sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb")), out
            )
        return [Part(str(path), partial(_open, copy))]
    if path.is_dir():
        names = [file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()]
        return [
            part for name in _choose(path, names, ledger) for part in find_parts(path / name, stack, ledger)
        ]
    file = next((place for place in (path, *path.parents) if place.is_file()), path)
    whole = Part(str(file), partial(_open, file))
    if file.is_file() and whole.head(4) in (b"PK\x03\x04", b"PK\x05\x06"):
        return _members(file, path.relative_to(file).as_posix(), stack, ledger)
    if not path.is_file():
        raise InputError(f"{path} does not exist")
    return [whole]


def _open(path: Path) -> IO[bytes]:
    return path.open("rb")


def _members(path: Path, inside: str, stack: ExitStack, ledger: Ledger) -> list[Part]:
    try:
        archive = stack.enter_context(zipfile.ZipFile(path))
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged or cut off: {error}") from error
    names = [entry.filename for entry in archive.infolist() if not entry.is_dir()]
    if "[Content_Types].xml" in names or "mimetype" in names:
        raise InputError(f"{path} is a spreadsheet or another office document. Save it as CSV")
    if any(entry.flag_bits & 1 for entry in archive.infolist()):
        raise InputError(f"{path} needs a password. Unpack it first")
    names = [name for name in names if inside == "." or PurePosixPath(name).is_relative_to(inside)]
    chosen = [inside] if inside in names else _choose(path / inside, names, ledger)
    try:
        archive.open(chosen[0]).close()
    except (NotImplementedError, *_DAMAGE) as error:
        raise InputError(f"cannot unpack {path}: {error}") from error
    return [Part(f"{path}/{name}", partial(archive.open, name)) for name in chosen]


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


def find_encoding(part: Part, given: str | None) -> str:
    """The given encoding, or the one that the first bytes show."""
    if given:
        try:
            b"\0\0\0\0".decode(given, "ignore")
        except (LookupError, ValueError) as error:
            raise InputError(f"unknown text encoding {given!r}") from error
        return codecs.lookup(given).name
    head = part.head(4096)
    for mark, name in _MARKS.items():
        if head.startswith(mark):
            return name
    if head.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{part.name} is a spreadsheet. Save it as CSV")
    if head[257:262] == b"ustar":
        raise InputError(f"{part.name} is a tar archive. Unpack it, and give the file or the folder")
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) < len(head) / 50:
        return "utf-16-le" if odd > even else "utf-16-be"
    if len(re.findall(rb"[\x02-\x08\x0e-\x19]", head)) > max(len(head) / 32, 2) or even + odd > len(head) / 2:
        raise InputError(f"{part.name} is not text, Parquet or an archive of those")
    return "utf-8"


@dataclass(frozen=True)
class Text:
    """A part that holds text."""

    part: Part
    encoding: str
    guessed: bool  # so it may still turn out to be Windows-1252

    def blocks(self, size: int | None = None) -> Iterator[tuple[int, bytes]]:
        """The number of the first line, and whole lines in UTF-8 that each end in a line feed."""
        line, rest, plain = 1, b"", True
        for piece in self._pieces(size or BLOCK_BYTES):
            data = rest + piece
            # A last CR may be the first half of a CRLF.
            cut = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1 if piece else len(data)
            block, rest = data[:cut], data[cut:]
            if len(rest) > LONGEST_LINE:
                raise InputError(
                    f"{self.part.name}, line {line}: longer than the limit, {LONGEST_LINE >> 20} MB"
                )
            if not piece:
                block = block.removesuffix(b"\x1a")  # the end-of-file mark of DOS
            if not block:
                continue
            if b"\r" in block:
                block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            if not block.isascii():
                block = block.replace(codecs.BOM_UTF8, b"")  # also where files were joined
                self._check_utf8(block, line, plain)
                plain = plain and block.isascii()
            yield line, block if block.endswith(b"\n") else block + b"\n"
            line += block.count(b"\n")

    def first_lines(self) -> list[str]:
        lines: list[str] = []
        size = 0
        for _, block in self.blocks(SAMPLE_BYTES):
            lines += block.decode().split("\n")[:-1]
            size += len(block)
            if size > SAMPLE_BYTES // 2 and len(lines) > 20:
                break
        return lines

    def _pieces(self, size: int) -> Iterator[bytes]:
        """UTF-8 in pieces, the last of them empty."""
        errors = "sasrec-latin-1" if self.encoding == "cp1252" else "strict"
        decoder = codecs.getincrementaldecoder(self.encoding)(errors)
        with self.part.open() as stream:
            try:
                while piece := stream.read(size):
                    if piece := (piece if self.encoding == "utf-8" else decoder.decode(piece).encode()):
                        yield piece
                decoder.decode(b"", final=True)
            except UnicodeError as error:
                raise InputError(
                    f"{self.part.name} is cut off, or is not {self.encoding} text. Give --encoding"
                ) from error
        yield b""

    def _check_utf8(self, block: bytes, line: int, plain: bool) -> None:
        try:
            block.decode()
        except UnicodeDecodeError as error:
            if self.guessed and plain and block[: error.start].isascii():
                raise Reread(not_utf8=self.part.name) from None
            line += block.count(b"\n", 0, error.start)
            raise InputError(
                f"{self.part.name}, line {line}: not valid UTF-8. Mend it, or give --encoding"
            ) from None


def seekable(stream: IO[bytes]) -> IO[bytes]:
    """Parquet is read from its end, which a compressed stream does slowly or not at all."""
    return stream if isinstance(stream, io.BufferedReader) else io.BytesIO(stream.read())
