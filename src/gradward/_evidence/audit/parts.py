"""A log that was rotated: its files, read as one.

The chain runs on from file to file, and offsets count from the start of the first. A file that begins in
the middle opens with a record whose `after` gives its offset and the seal before it. So it can be checked
when the older files are gone.
"""

import contextlib
import importlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from gradward._base.errors import ConfigError
from gradward._base.files import read_at
from gradward._base.text import printable
from gradward._evidence.audit import files, lines

FORMAT = "gradward-audit-part"
VERSION = 1
_UNPACKERS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}  # Python can be built without any of them.


class After(NamedTuple):
    """What comes before a file's first record."""

    offset: int = 0
    seal: bytes = b""

    def fields(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "version": VERSION,
            "bytes": self.offset,
            "seal": self.seal.decode("latin-1"),
        }


class Part(NamedTuple):
    """A file whose whole lines are the log's bytes from `start` up to `end`. `rest` follows them."""

    path: Path
    identity: os.stat_result
    start: int
    end: int
    seal: bytes  # Of the record before `start`.
    rest: bytes

    def open(self) -> BinaryIO:
        with contextlib.suppress(FileNotFoundError):
            file = files.open_plain(self.path)
            if os.path.samestat(os.fstat(file.fileno()), self.identity):
                return file
            file.close()
        raise self.rotated()

    def rotated(self) -> ConfigError:
        return ConfigError(f"{printable(self.path)} was rotated or cut while it was being read. Try again.")


@dataclass(frozen=True)
class Parts:
    """The files of one log, oldest first. Some may be missing before or between them."""

    files: tuple[Part, ...] = ()
    rest: bytes = b""  # What follows the last whole line of the file that is being written.

    @property
    def end(self) -> int:
        return self.files[-1].end if self.files else 0

    def lines(self, offset: int = 0) -> Iterator[tuple[int, bytes]]:
        """Each line from `offset` on, with its own offset. One that is too long comes in pieces."""
        for part in self.files:
            if (position := max(offset, part.start)) < part.end:
                with part.open() as file:
                    file.seek(position - part.start)
                    while position < part.end:
                        if not (line := file.readline(lines.LONGEST_LINE)):
                            raise part.rotated()
                        yield position, line
                        position += len(line)

    def line_start(self, position: int) -> int:
        """The offset of the line that has the byte at `position`."""
        for part in self.files:
            if part.start <= position < part.end:
                with part.open() as file:
                    return part.start + (files.line_start(file.fileno(), position - part.start) or 0)
        return 0

    def seal_before(self, offset: int) -> bytes:
        for part in self.files:
            if part.start < offset <= part.end:
                with part.open() as file:
                    return files.seal_before(file.fileno(), offset - part.start)
        return next((part.seal for part in self.files if part.start == offset), b"")


def find(log: Path) -> Parts:
    """The file `log`, and the rotated ones that lead up to it. Raises FileNotFoundError if there are none."""
    try:
        current: Part | None = _measure(log)
    except FileNotFoundError:
        current = None
    found = [current] if current and current.end else []
    older = [] if found and not found[0].start else _older(log)
    while before := [part for part in older if not found or part.start < found[0].start]:
        wanted = found[0].start if found else None
        found.insert(0, max(before, key=lambda part: (part.end == wanted, part.start, part.end)))
    return Parts(tuple(found or [_measure(log)]), current.rest if current else b"")


def rotated_files(log: Path, compressed: bool = False) -> list[Path]:
    """Those named as logrotate names them: `audit.jsonl.1`, or `audit.jsonl-20270115`."""
    pattern = re.compile(re.escape(log.name) + r"[.-]\d[\d._-]*" + r"\.(gz|bz2|xz|zst)" * compressed)
    return [path for path in log.parent.iterdir() if pattern.fullmatch(path.name)]


def packed_end(log: Path, size: int, digest: str) -> tuple[int, bytes] | None:
    """Where a compressed file ends, and its last line, if it has the record of that hash up to `size`."""
    for path in sorted(rotated_files(log, compressed=True), key=lambda path: -path.lstat().st_mtime):
        # Each decompressor has errors of its own, and any of them means that this file does not help.
        with contextlib.suppress(Exception), files.open_plain(path) as packed:
            file = importlib.import_module(_UNPACKERS[path.suffix]).open(packed)
            line = file.readline(lines.LONGEST_LINE)
            end, last, found = _after(line).offset, b"", False
            # A writer that was killed may have got one line further than its head.
            while line.endswith(b"\n") and end <= size:
                end, last = end + len(line), line
                found |= end == size and lines.hash_in(line) == digest.encode()
                line = file.readline(lines.LONGEST_LINE)
            if found and not line.endswith(b"\n"):
                return end, last
    return None


def _older(log: Path) -> list[Part]:
    found = []
    for path in rotated_files(log):
        with contextlib.suppress(OSError):  # Its records then count as missing.
            found.append(_measure(path))
    return [part for part in found if part.end]


def _measure(path: Path) -> Part:
    with files.open_plain(path) as file:
        identity, after = os.fstat(file.fileno()), _after(file.readline(lines.LONGEST_LINE))
        size = identity.st_size
        end = files.line_start(file.fileno(), size)
        rest = b"" if end is None else read_at(file.fileno(), size - end, end)
    end = after.offset + (size if end is None else end)
    # A writer may have put a whole line in place of the broken one since.
    return Part(path, identity, after.offset, end, after.seal, b"" if b"\n" in rest else rest)


def _after(line: bytes) -> After:
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        if FORMAT.encode() in line:
            after = lines.parse(line)["data"]["after"]
            offset, seal = after["bytes"], after["seal"].encode("latin-1")
            if type(offset) is int and 0 < offset < 10**18 and after == After(offset, seal).fields():
                return After(offset, seal)
    return After()
