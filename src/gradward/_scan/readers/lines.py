"""The lines of a text file, with a bound on their length."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path

from gradward._errors import ArtefactError
from gradward._scan.readers.opening import check_unpacked, opened
from gradward._text import printable

LONGEST = 16 << 20
TOO_LONG = "\0too long\n"
UNDECODED = re.compile("[\udc80-\udcff]")
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_HEAD = 1 << 20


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
    size, checked = 0, 0
    with opened(path) as file:
        text = io.TextIOWrapper(file, encoding, errors)
        passing = False
        while line := text.readline(LONGEST):
            if (size := size + len(line)) > checked + LONGEST:
                check_unpacked(path, checked := size)
            cut = len(line) == LONGEST and not line.endswith("\n")
            if not passing:
                yield TOO_LONG if cut else line
            passing = cut
