"""Writes a log's two files, the records and the signed head, in an order that survives a crash.

A head is written before the log exists, and then after each line. So wherever the process is killed, there is
a head, and it promises nothing that the log lacks.

If the log is moved away or emptied, as logrotate does, the chain goes on in a new file of the same name.
"""

import contextlib
import errno
import os
import time
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from gradward._base.errors import ArtefactError
from gradward._base.files import read_at, sync_file, sync_folder, write_atomically
from gradward._base.signing import Signer
from gradward._evidence.audit import files, heads, lines, locks
from gradward._evidence.audit.backlog import PendingRecord
from gradward._evidence.audit.rotation import (
    Continuation,
    LogFiles,
    Recap,
    compressed_end,
    find_files,
    rotated_files,
)

_TAKEN = "Another writer has taken it over"
_GONE = "Its head was deleted, moved or replaced"


class LogEnd(NamedTuple):
    """The end of the log. It is replaced in one assignment, so an interrupt cannot leave it half moved."""

    records: int
    size: int
    seal: bytes
    entry: PendingRecord | None = None


class LogWriter:
    """Appends signed lines to a log, keeps its head current, and follows a rotation.

    Not thread-safe, except that `sync` may run beside the rest.
    """

    def __init__(self, path: Path, signer: Signer, attempt: str) -> None:
        self.path, self._signer, self._attempt = path, signer, attempt
        self._name, self._head_path = path.name, files.head_path(path)
        self.end, self.synced = LogEnd(0, 0, b""), 0
        self._head_state: tuple[int, int] | None = None
        self._may_have_partial_line = False
        self._recap, self._step = Recap(), 0
        self.rotations: list[str] = []  # The kinds of event that the owner has yet to report.
        _refuse_newer(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as undo:
            self.lock = locks.WriterLock(path)
            undo.callback(self.lock.release)
            self._head = files.open_to_write(self._head_path)
            undo.callback(os.close, self._head)
            if not os.path.lexists(path) and os.fstat(self._head).st_size == 0:
                self._sync_first_head()
            self._log = files.open_to_write(path, os.O_APPEND)
            undo.callback(os.close, self._log)
            self.found = _resume(path, self._log, self._head)
            self.end = LogEnd(self.found.records, self.found.size, self.found.seal)
            self._base = self.found.base  # The offset in the whole log at which the open file begins.
            if not (self.found.records or self.found.damage):
                self._sync_first_head()
            undo.pop_all()

    @property
    def after(self) -> Continuation | None:
        """What the next record must say of the earlier ones, if it is the first of a new file."""
        end = self.end
        return Continuation(end.size, end.seal) if end.size == self._base > 0 else None

    def begin(self, start: PendingRecord) -> None:
        """The old head is overwritten only when the record that describes it is on the disk."""
        if not self._append(start):
            raise OSError(errno.EBUSY, _TAKEN)
        sync_file(self._log)
        self.synced = self.end.records
        self.write_head()
        os.ftruncate(self._head, heads.SIZE)
        sync_file(self._head)
        sync_folder(self.path.parent)
        self.lock.mark(behind=False)

    def write(self, entry: PendingRecord) -> None:
        """Add a line, or raise OSError and leave none of it."""
        if entry is self.end.entry:
            return
        self._step = entry.step
        for _ in range(2):
            # Looking up the name is slow on a network, and steps lose nothing by going to a moved file.
            self.follow(by_name=entry.kind != "step")
            if self._append(entry):
                return
        raise OSError(errno.EBUSY, _TAKEN)

    def follow(self, by_name: bool) -> None:
        """Go on in the file that has the log's name, if the open one was cut or, `by_name`, has lost it."""
        if self._may_have_partial_line:
            self._trim()
        if self._excess() or (by_name and not files.is_at(self._log, self.path)):
            self._reopen()
        if after := self.after:
            opener = PendingRecord(-1, time.time(), None, self._step, self._recap.content(self._step, after))
            self._append(opener, replaces=self.end.entry)

    def write_head(self) -> None:
        if self._head_state == (state := (self.end.records, self.synced)):
            return
        if self.lock.locked or not self.end.records or self._excess() <= 0:
            files.overwrite(self._head, self.signed_head(self.end))
        self._head_state = state

    def signed_head(self, end: LogEnd) -> bytes:
        digest = lines.hash_in(end.seal).decode() if end.records else heads.NO_HASH
        head = heads.Head(
            self._name, self._attempt, end.records, end.size, self.synced, digest, self._signer.public
        )
        return heads.signed(head, self._signer)

    def sync(self) -> LogEnd:
        """The head goes first, so that lost power nearly always finds the log at least as far as the head."""
        self.sync_head()
        end = self.end
        sync_file(self._log)
        self.synced = end.records
        return end

    def sync_head(self) -> None:
        sync_file(self._head)

    def has_moved(self) -> bool:
        """Whether `follow` may have work to do. Raises OSError if the head is gone."""
        if not files.is_at(self._head, self._head_path):
            raise OSError(errno.ENOENT, _GONE)
        return bool(self.after or self._excess()) or not files.is_at(self._log, self.path)

    def release(self) -> None:
        for descriptor in self._log, self._head:
            with contextlib.suppress(OSError):
                os.close(descriptor)
        self.lock.release()

    def _append(self, entry: PendingRecord, replaces: PendingRecord | None = None) -> bool:
        """False, with nothing written, if the file was cut just before."""
        end = self.end
        line = lines.sealed(end.seal, end.records, entry.time, entry.shared, entry.content, self._signer)
        self._may_have_partial_line = True
        try:
            files.append(self._log, line)
        except OSError:
            with contextlib.suppress(OSError):
                self._trim()
            raise
        began = os.lseek(self._log, 0, os.SEEK_CUR) - len(line)
        if in_place := began == end.size - self._base:
            self._recap.note(end.records, entry)
            self.end = LogEnd(end.records + 1, end.size + len(line), line[-lines.SEAL :], replaces or entry)
        else:
            os.ftruncate(self._log, min(max(began, 0), os.fstat(self._log).st_size))
        self._may_have_partial_line = False
        return in_place

    def _reopen(self) -> None:
        if not files.is_at(self._head, self._head_path):
            raise OSError(errno.ENOENT, _GONE)
        head = heads.claimed(read_at(self._head, heads.SIZE, 0))
        if (head and head.attempt != self._attempt) or (self._excess() > 0 and not self.lock.locked):
            raise OSError(errno.EBUSY, _TAKEN)
        kept = not self._excess() and any(files.is_at(self._log, path) for path in rotated_files(self.path))
        sync_file(self._log)
        descriptor = files.open_to_write(self.path, os.O_APPEND)
        try:
            if (size := os.fstat(descriptor).st_size) and read_at(descriptor, 1, size - 1) != b"\n":
                files.append(descriptor, b"\n")
                size += 1
            os.dup2(descriptor, self._log, inheritable=False)  # `sync` may be using that number.
        finally:
            os.close(descriptor)
        self._base = self.end.size - size
        self.rotations.append("log_rotated" if kept and not size else "log_truncated")
        sync_folder(self.path.parent)

    def _excess(self) -> int:
        """How much longer the open file is than this writer has made it."""
        return os.fstat(self._log).st_size - (self.end.size - self._base)

    def _sync_first_head(self) -> None:
        files.overwrite(self._head, self.signed_head(self.end))
        sync_file(self._head)

    def _trim(self) -> None:
        if self._excess() > 0:  # Lengthening a file that was cut would fill it with zeros.
            os.ftruncate(self._log, self.end.size - self._base)
        self._may_have_partial_line = False


@dataclass(frozen=True)
class ResumePoint:
    """Where an existing log goes on. `account` is for the start record, and None for a new log."""

    records: int = 0
    size: int = 0
    seal: bytes = b""
    base: int = 0  # How much of the log is in rotated files.
    account: dict[str, Any] | None = None
    damage: str | None = None


def _refuse_newer(path: Path) -> None:
    versions = []
    with contextlib.suppress(OSError), files.open_plain(path) as file:
        versions.append(lines.newer_version(b"", file.readline(lines.LONGEST_LINE)))
    with contextlib.suppress(OSError), files.open_plain(files.head_path(path)) as file:
        versions.append(heads.newer_version(file.read(heads.SIZE)))
    if version := max(filter(None, versions), default=None):
        raise ArtefactError(
            f"The audit log {path} has format version {version}, and this gradward writes version "
            f"{lines.VERSION}. Use another run_dir. Or: {lines.UPGRADE}"
        )


def _resume(path: Path, log: int, head_file: int) -> ResumePoint:
    """Make an old log ready for the next line, looking at its two ends only.

    Bytes that must go are first copied to a file beside it. What is found goes into the start record, so that
    a restart hides no damage from the verifier.
    """
    text = read_at(head_file, lines.LONGEST_LINE, 0)
    head = heads.checked(text)
    length, rest = _end_on_a_line(log)
    # Without a head that counts them, rotated files beside an empty log are of a run that was cleared away.
    found = find_files(path) if length or (head and head.records) else LogFiles()
    size, seal = found.end, found.seal_before(found.end)
    records = _count_records(found, head)
    damage = _damage(found, head, path.name)
    packed = head and head.size > size and not length and compressed_end(path, head.size, head.hash)
    if packed and (match := lines.PREFIX.match(packed[1])):
        records, size, seal, damage = int(match[1]) + 1, packed[0], packed[1][-lines.SEAL :], None
    torn = lines.is_torn(rest, seal, head.key if head else "")
    damage = damage or (None if torn else "it ends in bytes that are no record")
    if not (damage or records or rest):
        return ResumePoint()
    account: dict[str, Any] = {"head": heads.as_fields(head) if head else "damaged" if text else "missing"}
    if locks.is_behind(path):
        account["unwritten"] = True
    if damage and text:
        write_atomically(files.aside(files.head_path(path), "found"), text)
    if rest:
        write_atomically(copy := files.aside(path, "dropped"), rest)
        digest = sha256(rest).hexdigest()
        account["dropped"] = {"bytes": len(rest), "sha256": digest, "torn": torn, "file": copy.name}
        os.ftruncate(log, length)
    return ResumePoint(records, size, seal, size - length, account, damage)


def _end_on_a_line(log: int) -> tuple[int, bytes]:
    """Where the whole lines end, and what comes after them."""
    size = os.fstat(log).st_size
    if (end := files.line_start(log, size)) is None:
        # Too much to copy, so it stays as a line that will not verify.
        files.append(log, b"\n")
        return size + 1, b""
    return end, read_at(log, size - end, end)


def _count_records(log: LogFiles, head: heads.Head | None) -> int:
    if log.end == 0:
        return 0
    offset, line = next(log.lines(log.line_start(log.end - 1)))
    if offset + len(line) == log.end and (match := lines.PREFIX.match(line)):
        return int(match[1]) + 1
    return max(head.records if head else 0, 1)


def _damage(log: LogFiles, head: heads.Head | None, name: str) -> str | None:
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
