"""The two files of one log, and the order in which they are written.

A head comes before the log exists, and then after each line. So wherever the process is killed, there is
a head, and it promises nothing that the log lacks.
"""

import contextlib
import errno
import os
from pathlib import Path
from typing import NamedTuple

from gradward._audit import files, heads, lines, locks, opening
from gradward._audit.backlog import Entry
from gradward._signing import Signer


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
        opening.refuse_newer(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as undo:
            # Both are locked, so that deleting one does not let a second writer in.
            self._head, self.locked = locks.take(self._head_path)
            undo.callback(locks.release, self._head)
            if not os.path.lexists(path) and os.fstat(self._head).st_size == 0:
                self._announce()
            self._log, _ = locks.take(path)
            undo.callback(locks.release, self._log)
            self.found = opening.resume(path, self._log, self._head)
            self.tip = Tip(self.found.records, self.found.size, self.found.seal)
            if not (self.found.records or self.found.damage):
                self._announce()
            undo.pop_all()

    def begin(self, start: Entry) -> None:
        """The old head is overwritten only when the record that tells of it is on the disk."""
        self.write(start)
        files.sync(self._log)
        self.synced = self.tip.records
        self.write_head()
        os.ftruncate(self._head, heads.SIZE)
        files.sync(self._head)
        self._sync_folder()

    def write(self, entry: Entry) -> None:
        """Add a line, or raise OSError and leave none of it."""
        tip = self.tip
        if entry is tip.entry:
            return
        if self._ragged:
            self._trim()
        if not self.locked and os.fstat(self._log).st_size != tip.size:
            raise OSError(errno.EBUSY, "Another writer has taken it over")
        line = lines.sealed(tip.seal, tip.records, entry.time, entry.shared, entry.content, self._signer)
        self._ragged = True
        try:
            files.write_at(self._log, line, tip.size)
        except OSError:
            with contextlib.suppress(OSError):
                self._trim()
            raise
        self.tip = Tip(tip.records + 1, tip.size + len(line), line[-lines.SEAL :], entry)
        self._ragged = False

    def write_head(self) -> None:
        if self._head_shows == (state := (self.tip.records, self.synced)):
            return
        if self.locked or not self.tip.records or os.fstat(self._log).st_size == self.tip.size:
            files.write_at(self._head, self.signed_head(self.tip), 0)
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

    def is_in_place(self) -> bool:
        """False if the log or its head was deleted or replaced, so that writing reaches nobody."""
        try:
            pairs = ((self._log, self.path), (self._head, self._head_path))
            return all(os.path.samestat(os.fstat(held), path.stat()) for held, path in pairs)
        except OSError:
            return False

    def release(self) -> None:
        locks.release(self._log)
        locks.release(self._head)

    def _announce(self) -> None:
        files.write_at(self._head, self.signed_head(self.tip), 0)
        files.sync(self._head)

    def _trim(self) -> None:
        os.ftruncate(self._log, self.tip.size)
        self._ragged = False

    def _sync_folder(self) -> None:
        with contextlib.suppress(OSError):
            folder = os.open(self.path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
