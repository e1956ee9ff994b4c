"""The lines of a text file, with a bound on their length."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gradward._base.errors import ArtefactError, ConfigError
from gradward._base.text import printable
from gradward._data.scanner.readers.opening import check_unpacked, opened
from gradward._data.scanner.source import MOST_SAMPLES

LONGEST = 16 << 20
TOO_LONG = "\0too long\n"
UNDECODED = re.compile("[\udc80-\udcff]")
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_HEAD = 1 << 20
_MOST_ABOVE = 100  # Lines of titles and headers.


def check_size(path: Path, *, quoted: bool) -> None:
    """Refuses a file that is past a limit, at the speed of reading and not of parsing.

    With `quoted`, a line break between quotes ends no row.
    """
    size, rows, in_quotes, at_start = 0, 0, False, True
    with opened(path) as file:
        while chunk := file.read(_HEAD):
            check_unpacked(path, size := size + len(chunk), LONGEST)
            data = np.frombuffer(chunk.replace(b"\0", b"") or b" ", np.uint8)  # UTF-16 has those between.
            ends = (data == ord("\n")) | (data == ord("\r"))
            if quoted and (in_quotes or b'"' in chunk):
                inside = np.logical_xor.accumulate(data == ord('"')) ^ in_quotes
                ends, in_quotes = ends & ~inside, bool(inside[-1])
            rows += int(np.count_nonzero(ends[1:] & ~ends[:-1])) + int(ends[0] and not at_start)
            at_start = bool(ends[-1])
            if rows > MOST_SAMPLES + _MOST_ABOVE:
                raise ConfigError(
                    f"{printable(path)} has over {MOST_SAMPLES:,} rows, which is all that a scan takes. "
                    "Scan it in parts."
                )


def encoding_of(path: Path) -> str:
    with opened(path) as file:
        head = file.read(_HEAD)
    if marked := next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
        return marked
    if head.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise ArtefactError(f"{printable(path)} is a workbook or a zip archive, not text. Save it as CSV.")
    if 4 * head[:1000].count(0) > len(head[:1000]):
        raise ArtefactError(
            f"{printable(path)} is binary, or UTF-16 without a byte order mark. Save it as UTF-8."
        )
    # Excel's plain "CSV". A few bad lines, or bad lines beside good UTF-8, are damage instead.
    foreign = [line for line in head.decode(errors="surrogateescape").splitlines() if not line.isascii()]
    bad = sum(bool(UNDECODED.search(line)) for line in foreign)
    return "cp1252" if bad == len(foreign) >= max(5, head.count(b"\n") // 25) else "utf-8-sig"


def lines_of(path: Path, encoding: str) -> Iterator[str]:
    """Bytes that are not text in the encoding become lone surrogates, or in UTF-16 U+FFFD."""
    errors = "replace" if encoding in _MARKS.values() else "surrogateescape"
    with opened(path) as file:
        text = io.TextIOWrapper(file, encoding, errors)
        passing = False
        while line := text.readline(LONGEST):
            cut = len(line) == LONGEST and not line.endswith("\n")
            if not passing:
                yield TOO_LONG if cut else line
            passing = cut
