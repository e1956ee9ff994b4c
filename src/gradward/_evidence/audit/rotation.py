"""Reads a log that was rotated into several files as one, and writes the record that opens each new file.

The chain runs on from file to file, and offsets count from the start of the first. A file that begins in the
middle opens with a record whose `after` gives its offset and the seal before it. So it can be checked when
the older files are gone.
"""

import contextlib
import importlib
import json
import os
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from gradward._base.errors import ArtefactError, ConfigError, explaining_os_errors
from gradward._base.files import read_at
from gradward._base.text import printable
from gradward._evidence.audit import files, lines
from gradward._evidence.audit.backlog import PendingRecord
from gradward._evidence.audit.lines import Record

FORMAT = "gradward-audit-part"
VERSION = 1
_DECOMPRESSORS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}  # Python can be built without any of them.
_CONTINUED = "continued"
_REPEATED = {"named", "pardoned", "group_named", "group_pardoned", "resumed", "rolled_back", "joined"}
_RECAP_BYTES = 2**20
_MOST_PIECES = 16  # Of one overlong line. A sparse file could go on for terabytes.


class Continuation(NamedTuple):
    """The offset and the seal that come before a file's first record."""

    offset: int = 0
    seal: bytes = b""

    def fields(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "version": VERSION,
            "bytes": self.offset,
            "seal": self.seal.decode("latin-1"),
        }


class LogFile(NamedTuple):
    """One file of a log. Its whole lines are the bytes from `start` up to `end`, and `rest` follows them."""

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
class LogFiles:
    """The files of one log, oldest first. Some may be missing before or between them."""

    files: tuple[LogFile, ...] = ()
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


def find_files(log: Path) -> LogFiles:
    """The file `log`, and the rotated ones that lead up to it. Raises FileNotFoundError if there are none."""
    try:
        current: LogFile | None = _measure(log)
    except FileNotFoundError:
        current = None
    found = [current] if current and current.end else []
    older = [] if found and not found[0].start else _older(log)
    while before := [part for part in older if not found or part.start < found[0].start]:
        wanted = found[0].start if found else None
        found.insert(0, max(before, key=lambda part: (part.end == wanted, part.start, part.end)))
    return LogFiles(tuple(found or [_measure(log)]), current.rest if current else b"")


def rotated_files(log: Path, compressed: bool = False) -> list[Path]:
    """Those named as logrotate names them: `audit.jsonl.1`, or `audit.jsonl-20270115`."""
    pattern = re.compile(re.escape(log.name) + r"[.-]\d[\d._-]*" + r"\.(gz|bz2|xz|zst)" * compressed)
    return [path for path in log.parent.iterdir() if pattern.fullmatch(path.name)]


def compressed_end(log: Path, size: int, digest: str) -> tuple[int, bytes] | None:
    """Where a compressed file ends, and its last line, if it has the record of that hash up to `size`."""
    for path in sorted(rotated_files(log, compressed=True), key=lambda path: -path.lstat().st_mtime):
        # Each decompressor has errors of its own, and any of them means that this file does not help.
        with contextlib.suppress(Exception), files.open_plain(path) as packed:
            file = importlib.import_module(_DECOMPRESSORS[path.suffix]).open(packed)
            line = file.readline(lines.LONGEST_LINE)
            end, last, found = _continuation(line).offset, b"", False
            # A writer that was killed may have got one line further than its head.
            while line.endswith(b"\n") and end <= size:
                end, last = end + len(line), line
                found |= end == size and lines.hash_in(line) == digest.encode()
                line = file.readline(lines.LONGEST_LINE)
            if found and not line.endswith(b"\n"):
                return end, last
    return None


def _older(log: Path) -> list[LogFile]:
    found = []
    for path in rotated_files(log):
        with contextlib.suppress(OSError):  # Its records then count as missing.
            found.append(_measure(path))
    return [part for part in found if part.end]


def _measure(path: Path) -> LogFile:
    with files.open_plain(path) as file:
        identity, after = os.fstat(file.fileno()), _continuation(file.readline(lines.LONGEST_LINE))
        size = identity.st_size
        end = files.line_start(file.fileno(), size)
        rest = b"" if end is None else read_at(file.fileno(), size - end, end)
    end = after.offset + (size if end is None else end)
    # A writer may have put a whole line in place of the broken one since.
    return LogFile(path, identity, after.offset, end, after.seal, b"" if b"\n" in rest else rest)


def _continuation(line: bytes) -> Continuation:
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        if FORMAT.encode() in line:
            after = lines.parse(line)["data"]["after"]
            offset, seal = after["bytes"], after["seal"].encode("latin-1")
            if type(offset) is int and 0 < offset < 10**18 and after == Continuation(offset, seal).fields():
                return Continuation(offset, seal)
    return Continuation()


class Recap:
    """The records that each new file repeats, so that deleting old files loses no verdict.

    They are the attempt's start record, and the latest of those that say who takes part and who is named.
    """

    def __init__(self) -> None:
        self._start = b""
        self._records = deque[bytes]()
        self._size = 0
        self._joined: set[str] = set()

    def note(self, seq: int, entry: PendingRecord) -> None:
        kind = entry.kind
        if kind != "start" and (kind not in _REPEATED or (kind == "joined" and not self._is_new(entry))):
            return
        record = b'{"seq":%d,"time":%.3f,%b}' % (seq, entry.time, entry.content)
        if kind == "start":
            self._start = record
            return
        self._records.append(record)
        self._size += len(record) + 1
        while self._records and self._size > min(_RECAP_BYTES, lines.LONGEST_LINE - len(self._start) - 1024):
            self._size -= len(self._records.popleft()) + 1

    def content(self, step: int, after: Continuation) -> bytes:
        """Of the record that opens a new file."""
        return (
            b'"kind":"%b","step":%d,"message":"The log goes on in a new file.","workers":[],'
            b'"data":{"after":%b,"recap":[%b]}'
        ) % (
            _CONTINUED.encode(),
            step,
            lines.strict_dumps(after.fields()),
            b",".join([self._start, *self._records]),
        )

    def _is_new(self, joined: PendingRecord) -> bool:
        known = len(self._joined)
        self._joined.update(map(repr, json.loads(b"{%b}" % joined.content)["workers"]))
        return len(self._joined) > known


def repeated_in(record: Record, since: int = 0) -> Iterator[Record]:
    """The earlier records that this one repeats, in order, from the record `since` on."""
    repeated = record["data"].get("recap") if record["kind"] == _CONTINUED else None
    for place, earlier in enumerate(repeated if isinstance(repeated, list) else ()):
        with contextlib.suppress(ValueError):
            lines.check_fields(earlier)
            if since <= earlier["seq"] < record["seq"] and (earlier["kind"] == "start") == (place == 0):
                since = earlier["seq"] + 1
                yield earlier


def read(path: str | os.PathLike[str]) -> Iterator[lines.Record]:
    """Read a log's records without verifying them.

    They come in order, in constant memory. Lines that are no record are skipped.

    Those of rotated files come first. For a file that is gone come the records that the next one repeats.
    """
    with explaining_os_errors(f"Cannot read the audit log {printable(path)}", kind=ArtefactError):
        pieces = expected = 0
        for _, line in find_files(Path(path)).lines():
            record = None
            if not pieces and line.endswith(b"\n"):
                with contextlib.suppress(ValueError):
                    record = lines.parse(line.rstrip() + b"\n")
            pieces = 0 if line.endswith(b"\n") else pieces + 1
            if record:
                if record["seq"] > expected:
                    yield from repeated_in(record, expected)
                expected = record["seq"] + 1
                yield record
            elif pieces == _MOST_PIECES:
                return
