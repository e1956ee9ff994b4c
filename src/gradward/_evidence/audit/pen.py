"""The two files of one log, and the order in which they are written.

A head comes before the log exists, and then after each line. So wherever the process is killed, there is
a head, and it promises nothing that the log lacks.

If the log is moved away or emptied, as logrotate does, the chain goes on in a new file of the same name.
"""

import contextlib
import errno
import os
import time
from pathlib import Path
from typing import NamedTuple

from gradward._base.files import read_at, sync_folder
from gradward._base.signing import Signer
from gradward._evidence.audit import files, heads, lines, locks, opening, parts
from gradward._evidence.audit.backlog import Entry
from gradward._evidence.audit.recap import Recap

_TAKEN = "Another writer has taken it over"
_GONE = "Its head was deleted, moved or replaced"


class Tip(NamedTuple):
    """The end of the log. It is replaced in one assignment, so an interrupt cannot leave it half moved."""

    records: int
    size: int
    seal: bytes
    entry: Entry | None = None


class Pen:
    """Not thread-safe, except that `sync` may run beside the rest."""

    def __init__(self, path: Path, signer: Signer, attempt: str) -> None:
        self.path, self._signer, self._attempt = path, signer, attempt
        self._name, self._head_path = path.name, path.with_name(files.head_name(path.name))
        self.tip, self.synced = Tip(0, 0, b""), 0
        self._head_shows: tuple[int, int] | None = None
        self._ragged = False
        self._recap, self._step = Recap(), 0
        self.rotations: list[str] = []  # The kinds of event that the owner has yet to tell.
        opening.refuse_newer(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as undo:
            self.lock = locks.Lock(path)
            undo.callback(self.lock.release)
            self._head = files.open_to_write(self._head_path)
            undo.callback(os.close, self._head)
            if not os.path.lexists(path) and os.fstat(self._head).st_size == 0:
                self._announce()
            self._log = files.open_to_write(path, os.O_APPEND)
            undo.callback(os.close, self._log)
            self.found = opening.resume(path, self._log, self._head)
            self.tip = Tip(self.found.records, self.found.size, self.found.seal)
            self._base = self.found.base  # The offset in the whole log at which the open file begins.
            if not (self.found.records or self.found.damage):
                self._announce()
            undo.pop_all()

    @property
    def after(self) -> parts.After | None:
        """What the next record must say of the earlier ones, if it is the first of a new file."""
        tip = self.tip
        return parts.After(tip.size, tip.seal) if tip.size == self._base > 0 else None

    def begin(self, start: Entry) -> None:
        """The old head is overwritten only when the record that tells of it is on the disk."""
        if not self._append(start):
            raise OSError(errno.EBUSY, _TAKEN)
        files.sync(self._log)
        self.synced = self.tip.records
        self.write_head()
        os.ftruncate(self._head, heads.SIZE)
        files.sync(self._head)
        sync_folder(self.path.parent)
        self.lock.mark(behind=False)

    def write(self, entry: Entry) -> None:
        """Add a line, or raise OSError and leave none of it."""
        if entry is self.tip.entry:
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
        if self._ragged:
            self._trim()
        if self._excess() or (by_name and not files.is_at(self._log, self.path)):
            self._reopen()
        if after := self.after:
            opener = Entry(-1, time.time(), None, self._step, self._recap.content(self._step, after))
            self._append(opener, stands_for=self.tip.entry)

    def write_head(self) -> None:
        if self._head_shows == (state := (self.tip.records, self.synced)):
            return
        if self.lock.locked or not self.tip.records or self._excess() <= 0:
            files.overwrite(self._head, self.signed_head(self.tip))
        self._head_shows = state

    def signed_head(self, tip: Tip) -> bytes:
        digest = lines.hash_in(tip.seal).decode() if tip.records else heads.NO_HASH
        head = heads.Head(
            self._name, self._attempt, tip.records, tip.size, self.synced, digest, self._signer.public
        )
        return heads.signed(head, self._signer)

    def sync(self) -> Tip:
        """The head goes first, so that lost power nearly always finds the log at least as far as the head."""
        self.sync_head()
        tip = self.tip
        files.sync(self._log)
        self.synced = tip.records
        return tip

    def sync_head(self) -> None:
        files.sync(self._head)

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

    def _append(self, entry: Entry, stands_for: Entry | None = None) -> bool:
        """False, with nothing written, if the file was cut just before."""
        tip = self.tip
        line = lines.sealed(tip.seal, tip.records, entry.time, entry.shared, entry.content, self._signer)
        self._ragged = True
        try:
            files.append(self._log, line)
        except OSError:
            with contextlib.suppress(OSError):
                self._trim()
            raise
        began = os.lseek(self._log, 0, os.SEEK_CUR) - len(line)
        if in_place := began == tip.size - self._base:
            self._recap.note(tip.records, entry)
            self.tip = Tip(tip.records + 1, tip.size + len(line), line[-lines.SEAL :], stands_for or entry)
        else:
            os.ftruncate(self._log, min(max(began, 0), os.fstat(self._log).st_size))
        self._ragged = False
        return in_place

    def _reopen(self) -> None:
        if not files.is_at(self._head, self._head_path):
            raise OSError(errno.ENOENT, _GONE)
        head = heads.claimed(read_at(self._head, heads.SIZE, 0))
        if (head and head.attempt != self._attempt) or (self._excess() > 0 and not self.lock.locked):
            raise OSError(errno.EBUSY, _TAKEN)
        kept = not self._excess() and any(
            files.is_at(self._log, path) for path in parts.rotated_files(self.path)
        )
        files.sync(self._log)
        descriptor = files.open_to_write(self.path, os.O_APPEND)
        try:
            if (size := os.fstat(descriptor).st_size) and read_at(descriptor, 1, size - 1) != b"\n":
                files.append(descriptor, b"\n")
                size += 1
            os.dup2(descriptor, self._log, inheritable=False)  # `sync` may be using that number.
        finally:
            os.close(descriptor)
        self._base = self.tip.size - size
        self.rotations.append("log_rotated" if kept and not size else "log_truncated")
        sync_folder(self.path.parent)

    def _excess(self) -> int:
        """How much longer the open file is than this writer has made it."""
        return os.fstat(self._log).st_size - (self.tip.size - self._base)

    def _announce(self) -> None:
        files.overwrite(self._head, self.signed_head(self.tip))
        files.sync(self._head)

    def _trim(self) -> None:
        if self._excess() > 0:  # Lengthening a file that was cut would fill it with zeros.
            os.ftruncate(self._log, self.tip.size - self._base)
        self._ragged = False
