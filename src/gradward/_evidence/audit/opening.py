"""Opening a log, new or old, by looking at its two ends only.

What the writer finds goes into its start record, so that a restart hides no damage from the verifier.
"""

import contextlib
import os
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from gradward._base.errors import ArtefactError
from gradward._base.files import read_at, write_atomically
from gradward._evidence.audit import files, heads, lines, locks, parts


@dataclass(frozen=True)
class Found:
    """Where to go on from. `account` is for the start record, and None for a new log."""

    records: int = 0
    size: int = 0
    seal: bytes = b""
    base: int = 0  # How much of the log is in rotated files.
    account: dict[str, Any] | None = None
    damage: str | None = None


def refuse_newer(path: Path) -> None:
    versions = []
    with contextlib.suppress(OSError), files.open_plain(path) as file:
        versions.append(lines.newer_version(b"", file.readline(lines.LONGEST_LINE)))
    with contextlib.suppress(OSError), files.open_plain(path.with_name(files.head_name(path.name))) as file:
        versions.append(heads.newer_version(file.read(heads.SIZE)))
    if version := max(filter(None, versions), default=None):
        raise ArtefactError(
            f"The audit log {path} has format version {version}, and this gradward writes version "
            f"{lines.VERSION}. Use another run_dir. Or: {lines.UPGRADE}"
        )


def resume(path: Path, log: int, head_file: int) -> Found:
    """Make an old log ready for the next line. Bytes that must go are first copied to a file beside it."""
    text = read_at(head_file, lines.LONGEST_LINE, 0)
    head = heads.checked(text)
    length, rest = _end_on_a_line(log)
    # Without a head that counts them, rotated files beside an empty log are of a run that was cleared away.
    found = parts.find(path) if length or (head and head.records) else parts.Parts()
    size, seal = found.end, found.seal_before(found.end)
    records = _count(found, head)
    damage = _damage(found, head, path.name)
    packed = head and head.size > size and not length and parts.packed_end(path, head.size, head.hash)
    if packed and (match := lines.PREFIX.match(packed[1])):
        records, size, seal, damage = int(match[1]) + 1, packed[0], packed[1][-lines.SEAL :], None
    torn = lines.is_torn(rest, seal, head.key if head else "")
    damage = damage or (None if torn else "it ends in bytes that are no record")
    if not (damage or records or rest):
        return Found()
    account: dict[str, Any] = {"head": _unsigned(head) if head else "damaged" if text else "missing"}
    if locks.is_behind(path):
        account["unwritten"] = True
    if damage and text:
        write_atomically(files.aside(path.with_name(files.head_name(path.name)), "found"), text)
    if rest:
        write_atomically(copy := files.aside(path, "dropped"), rest)
        digest = sha256(rest).hexdigest()
        account["dropped"] = {"bytes": len(rest), "sha256": digest, "torn": torn, "file": copy.name}
        os.ftruncate(log, length)
    return Found(records, size, seal, size - length, account, damage)


def _unsigned(head: heads.Head) -> dict[str, Any]:
    """With its signature, anyone could put it back in the head file and cut off the later attempts."""
    return {"bytes" if name == "size" else name: value for name, value in head._asdict().items()}


def _end_on_a_line(log: int) -> tuple[int, bytes]:
    """Where the whole lines end, and what comes after them."""
    size = os.fstat(log).st_size
    if (end := files.line_start(log, size)) is None:
        # Too much to copy, so it stays as a line that will not verify.
        files.append(log, b"\n")
        return size + 1, b""
    return end, read_at(log, size - end, end)


def _count(log: parts.Parts, head: heads.Head | None) -> int:
    if log.end == 0:
        return 0
    offset, line = next(log.lines(log.line_start(log.end - 1)))
    if offset + len(line) == log.end and (match := lines.PREFIX.match(line)):
        return int(match[1]) + 1
    return max(head.records if head else 0, 1)


def _damage(log: parts.Parts, head: heads.Head | None, name: str) -> str | None:
    if head is None:
        return "its signed head is missing or altered"
    if head.log != name:
        return f"its head is that of {head.log}"
    if head.size > log.end:
        return "it is shorter than its signed head says"
    if head.records and lines.hash_in(log.seal_before(head.size)) != head.hash.encode():
        return "it does not end as its signed head says"
    if log.end and not lines.has_seal(log.seal_before(log.end)):
        return "its last line is no record"
    return None
