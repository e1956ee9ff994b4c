"""Opens data files, compressed or not, with limits on their unpacked size, rows and line length."""

import bz2
import codecs
import contextlib
import gzip
import importlib
import io
import lzma
import math
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import charset_normalizer
import numpy as np

from gradward._base.errors import ArtefactError, ConfigError
from gradward._base.text import printable
from gradward._data.readers.source import MAX_SAMPLES

_ALWAYS_ALLOWED = 128 << 20
_MAX_RATIO = 250  # Deflate reaches 1,032 on zeros. Real images and tables stay far below.

_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_XZ, _BZIP2 = b"\xfd7zXZ\0", tuple(b"BZh%d1AY&SY" % level for level in range(1, 10))
HELD_OUT = re.compile(
    r"(?<![a-z])(test(s|ing)?|val(id(ation)?)?|dev(el|test)?|eval(uation)?|t10k|holdout)"
    r"(set|data|split)?(?![a-z])",
    re.IGNORECASE,
)

MAX_LINE = 16 << 20
TOO_LONG = "\0too long\n"
UNDECODED = re.compile("[\udc80-\udcff]")
_BOMS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
# Excel's plain "CSV" is Windows-1252. With other scripts' encodings, a file with few accents is misread.
_GUESSED_ENCODINGS = ["utf_8", "cp1252", "latin_1"]
_HEAD = 1 << 20
_MAX_TITLE_LINES = 100  # Lines of titles and headers.


def check_unpacked(path: Path, size: int, allowed: int | None = None) -> None:
    """Refuses a zip bomb: a file whose unpacked `size` is large, and far larger than the file."""
    packed = path.stat().st_size
    if size > max(allowed or _ALWAYS_ALLOWED, _MAX_RATIO * packed):
        raise ArtefactError(
            f"{printable(path)} has {packed:,} bytes and unpacks to over {_MAX_RATIO} times that, as a zip "
            "bomb does. If the data is real, save it without compression."
        )


@contextlib.contextmanager
def open_data(path: Path) -> Iterator[IO[bytes]]:
    errors: tuple[type[Exception], ...] = (OSError, EOFError, zlib.error, lzma.LZMAError)
    try:
        with path.open("rb") as file:
            if file.peek(4).startswith(_ZSTD):
                zstd = import_zstd()
                errors += (zstd.ZstdError,)
                # `zstd --long=31` needs a larger window than is allowed by default.
                yield zstd.ZstdFile(file, options={zstd.DecompressionParameter.window_log_max: 31})
            elif codec := _codec(file.peek(10)):
                yield codec.open(file)
            else:
                yield file
    except errors as error:
        raise unreadable(path, error) from None


def import_zstd() -> Any:
    try:
        return importlib.import_module(
            "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
        )
    except ImportError:
        raise ConfigError("Zstandard needs an extra: pip install 'gradward[zstd]'") from None


def _codec(head: bytes) -> Any:
    if head.startswith(_ZSTD):
        return import_zstd()
    known = ((_GZIP, gzip), (_XZ, lzma), (_BZIP2, bz2))
    return next((module for magic, module in known if head.startswith(magic)), None)


def compression_of(path: Path) -> Any:
    """The module whose `open` reads and writes such a file, or None if it is not compressed."""
    with path.open("rb") as file:
        return _codec(file.read(10))


def is_compressed(path: Path) -> bool:
    return compression_of(path) is not None


def unreadable(path: Path, error: Exception) -> ArtefactError:
    cause = printable(getattr(error, "strerror", None) or error).rstrip(".")[:300]
    return ArtefactError(f"Cannot read {printable(path)}: {cause}.")


def suffix_of(path: Path) -> str:
    """In lower case, and the one before that of a compression."""
    return Path(re.sub(r"\.(gz|zstd?|xz|bz2)\Z", "", path.name.lower())).suffix


def check_size(path: Path, *, quoted: bool) -> None:
    """Refuses a file that is past a limit, at the speed of reading and not of parsing.

    With `quoted`, a line break between quotes ends no row.
    """
    size, rows, in_quotes, at_start = 0, 0, False, True
    with open_data(path) as file:
        while chunk := file.read(_HEAD):
            check_unpacked(path, size := size + len(chunk), MAX_LINE)
            data = np.frombuffer(chunk.replace(b"\0", b"") or b" ", np.uint8)  # UTF-16 has those between.
            ends = (data == ord("\n")) | (data == ord("\r"))
            if quoted and (in_quotes or b'"' in chunk):
                inside = np.logical_xor.accumulate(data == ord('"')) ^ in_quotes
                ends, in_quotes = ends & ~inside, bool(inside[-1])
            rows += int(np.count_nonzero(ends[1:] & ~ends[:-1])) + int(ends[0] and not at_start)
            at_start = bool(ends[-1])
            if rows > MAX_SAMPLES + _MAX_TITLE_LINES:
                raise ConfigError(
                    f"{printable(path)} has over {MAX_SAMPLES:,} rows, which is all that a scan takes. "
                    "Scan it in parts."
                )


def detect_encoding(path: Path) -> str:
    """The encoding that the byte order mark declares, or else UTF-8 or Windows-1252, which covers Latin-1."""
    with open_data(path) as file:
        head = file.read(_HEAD)
    if marked := next((name for mark, name in _BOMS.items() if head.startswith(mark)), None):
        return marked
    if head.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise ArtefactError(f"{printable(path)} is a workbook or a zip archive, not text. Save it as CSV.")
    if 4 * head[:1000].count(0) > len(head[:1000]):
        raise ArtefactError(
            f"{printable(path)} is binary, or UTF-16 without a byte order mark. Save it as UTF-8."
        )
    if head.isascii():
        return "utf-8-sig"
    guess = charset_normalizer.from_bytes(head, cp_isolation=_GUESSED_ENCODINGS, threshold=math.inf).best()
    return "cp1252" if guess and guess.encoding != "utf_8" and not _is_corrupt_utf8(head) else "utf-8-sig"


def _is_corrupt_utf8(head: bytes) -> bool:
    """Whether the invalid lines are few, or stand beside valid UTF-8. Each is then a corrupt sample.

    One planted byte must not change how the whole file reads, which would hide its invisible characters.
    """
    foreign = [line for line in head.decode(errors="surrogateescape").splitlines() if not line.isascii()]
    return len(foreign) < max(5, head.count(b"\n") // 25) or not all(map(UNDECODED.search, foreign))


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Bytes that are not text in the encoding become lone surrogates, or in UTF-16 U+FFFD."""
    errors = "replace" if encoding in _BOMS.values() else "surrogateescape"
    with open_data(path) as file:
        text = io.TextIOWrapper(file, encoding, errors)
        passing = False
        while line := text.readline(MAX_LINE):
            cut = len(line) == MAX_LINE and not line.endswith("\n")
            if not passing:
                yield TOO_LONG if cut else line
            passing = cut
