"""The audit log as a guard uses it: thread-safe appends, a background sync, and reports of failures."""

import dataclasses
import errno
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path

from gradward._base.errors import ConfigError
from gradward._base.events import Event
from gradward._base.signing import Signer
from gradward._base.text import matches
from gradward._evidence.audit import lines
from gradward._evidence.audit.backlog import LIMIT, Backlog, PendingRecord
from gradward._evidence.audit.lines import WriterIdentity
from gradward._evidence.audit.replicator import HeadReplicator, Wakeup
from gradward._evidence.audit.writer import LogWriter

SYNC_EVERY = 5.0
CLOSE_WITHIN = 5.0
_SYNC_PAUSE = 0.2  # Between syncs, however many records ask for one.
_FIXES = {
    errno.ENOSPC: "Free some space on that disk",
    errno.EDQUOT: "Free some space, or raise the quota",
    errno.EFBIG: "Raise the limit on file size (ulimit -f)",
    errno.EBUSY: "Give each guard its own run_dir",
}
_ROTATIONS = {
    "log_rotated": "The audit log {path} was rotated, and goes on in a new file.",
    "log_truncated": (
        "The audit log {path} was truncated, deleted or replaced while it was being written. It goes on from "
        "here, and earlier records may be lost. To rotate it, rename it to {path.name}.1 instead."
    ),
}

OnTrouble = Callable[[str, str], object]


class AuditLog:
    """Appends one attempt's events to one log file. Thread-safe, and inert in a forked child.

    `on_trouble(kind, message)` may be called from any thread, also before the constructor returns. It may
    append. Its kinds are log_failed, log_recovered, log_rotated, log_truncated, log_damaged, log_unlocked
    and heads_failed.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        name: str,
        signer: Signer,
        *,
        attempt: str,
        writers: Iterable[WriterIdentity] = (),
        start: Event,
        heads_dir: str | os.PathLike[str] | None = None,
        on_trouble: OnTrouble | None = None,
    ) -> None:
        self.path = Path(folder).absolute() / name
        self._pid, self._on_trouble = os.getpid(), on_trouble
        # A signal handler or the garbage collector may append or close on a thread in the middle of a write.
        # So the lock is re-entrant, and such a call only leaves its record in the inbox.
        self._lock = threading.RLock()
        self._inbox, self._backlog = deque[tuple[Event, bytes, bool]](), Backlog()
        self._busy = self._failing = self._closed = self._moved = False
        self._write_error: OSError | None = None
        self._sync_error: OSError | None = None
        self._wake, self._closing = Wakeup(), Wakeup()
        self._writer = _open_writer(
            self.path, signer, attempt, list(writers) or [WriterIdentity(name, signer.public)], start
        )
        self._replicator = (
            None if heads_dir is None else HeadReplicator(Path(heads_dir).absolute(), name, self._report)
        )
        if self._replicator:
            self._replicator.send(self._writer.signed_head(self._writer.end))
        self._thread = threading.Thread(target=self._sync_loop, name="gradward-audit", daemon=True)
        self._thread.start()
        self._report_opening()

    @property
    def failing(self) -> bool:
        return self._failing

    def append(self, event: Event, shared: bool = True) -> None:
        """Write a record. It outlives this process once this returns, unless `failing`. Never raises.

        `shared`: every writer of the attempt appends this same event, in the same order.
        """
        if self._add(event, shared) and event.kind != "step":
            self._wake.notify()

    def close(self, end: Event) -> None:
        """Write the end record, and wait a few seconds at most for the disk and for `heads_dir`."""
        if not self._add(dataclasses.replace(end, kind="end"), shared=False):
            return
        self._wake.notify()
        self._closing.notify()
        # A call that interrupted the log's own work cannot wait for it. The thread finishes alone.
        if self._thread is threading.current_thread() or self._lock._is_owned():  # type: ignore[attr-defined]  # noqa: SLF001
            return
        deadline = time.monotonic() + CLOSE_WITHIN
        self._thread.join(CLOSE_WITHIN)
        if self._thread.is_alive():
            self._report_unwritten()
        if self._replicator:
            self._replicator.wait(deadline - time.monotonic())

    def _add(self, event: Event, shared: bool) -> bool:
        """False if the log is closed, or is another process's."""
        if os.getpid() != self._pid:
            return False
        content = lines.content_of(event)
        with self._lock:
            if self._closed:
                return False
            if event.kind == "end":
                self._closed = True
            self._inbox.append((event, content, shared))
            reports = self._flush()
        for kind, message in reports:
            self._report(kind, message)
        return True

    def _flush(self) -> list[tuple[str, str]]:
        """Write what waits. Returns what to report once the lock is free."""
        if self._busy:
            return []
        try:
            self._busy = True
            error = self._write()
            if (error is None) != (self._write_error is None):
                self._writer.lock.mark(behind=error is not None)
            self._write_error = error
            rotations, self._writer.rotations = self._writer.rotations, []
            reports = [(kind, _ROTATIONS[kind].format(path=self.path)) for kind in rotations]
            return [*reports, change] if (change := self._failure_change()) else reports
        finally:
            self._busy = False

    def _write(self) -> OSError | None:
        try:
            if self._moved and not self._closed:  # Nothing may follow an end record.
                self._writer.follow(by_name=True)
                self._moved = False
            while entry := self._next():
                self._writer.write(entry)
                self._backlog.remove(entry)
        except OSError as error:
            return error.with_traceback(None)
        return None

    def _next(self) -> PendingRecord | None:
        """The record to write next, once the head covers those before it."""
        while self._inbox:
            self._backlog.add(*self._inbox.popleft())
        self._writer.write_head()
        return self._backlog.first()

    def _failure_change(self) -> tuple[str, str] | None:
        error = self._write_error or self._sync_error
        if self._failing == (error is not None):
            return None
        self._failing = error is not None
        if error is None:
            return "log_recovered", f"The audit log {self.path} is being written again."
        waiting = "Training goes on."
        if self._write_error:
            waiting += f" Up to {LIMIT // 2**20} MiB of records wait in memory."
        return "log_failed", (
            f"Cannot write the audit log {self.path}: {error.strerror}. "
            f"{_FIXES.get(error.errno or 0, 'Check that disk and the run folder')}. {waiting}"
        )

    def _sync_loop(self) -> None:
        try:
            while not self._closed:
                self._wake.wait(SYNC_EVERY)
                self._sync()
                self._closing.wait(_SYNC_PAUSE)
            self._sync(last=True)
            self._report_unwritten()
        finally:
            self._writer.release()
            if self._replicator:
                self._replicator.finish()

    def _sync(self, last: bool = False) -> None:
        self._retry()
        writer = self._writer
        try:
            if writer.synced != writer.end.records or self._sync_error:
                end = writer.sync()
                # Only what is on the disk is replicated, so lost power never contradicts a copy.
                if self._replicator:
                    self._replicator.send(writer.signed_head(end))
            self._moved = writer.has_moved()
            self._sync_error = None
            if last:
                self._retry()
                writer.sync_head()
        except OSError as error:
            self._sync_error = error
        self._retry()

    def _retry(self) -> None:
        with self._lock:
            reports = self._flush()
        for kind, message in reports:
            self._report(kind, message)

    def _report_opening(self) -> None:
        if damage := self._writer.found.damage:
            self._report(
                "log_damaged",
                f"The audit log {self.path} is damaged: {damage}. That is now on record, and the log goes "
                f"on. For details run: gradward audit verify {self.path.parent}",
            )
        if not self._writer.lock.locked:
            self._report(
                "log_unlocked",
                f"The file system of {self.path} has no locks, so a second guard would take this log over. "
                "Give each guard its own run_dir, or mount it with flock.",
            )

    def _report_unwritten(self) -> None:
        if lost := len(self._backlog):
            self._report("log_failed", f"The audit log {self.path} was closed with {lost} records unwritten.")

    def _report(self, kind: str, message: str) -> None:
        logger = logging.getLogger("gradward")
        try:
            if self._on_trouble is None:
                logger.warning("gradward: %s", message)
            else:
                self._on_trouble(kind, message)
        except Exception:
            logger.exception("gradward: could not pass this on: %s", message)


def _open_writer(
    path: Path, signer: Signer, attempt: str, writers: list[WriterIdentity], start: Event
) -> LogWriter:
    if not matches(lines.TOKEN, attempt) or not matches(lines.NAME, path.name):
        raise ConfigError(f"Cannot keep an audit log named {path.name!r} for the attempt {attempt!r}.")
    try:
        writer = LogWriter(path, signer, attempt)
        own = {"format": lines.FORMAT, "version": lines.VERSION, "log": path.name, "attempt": attempt}
        own |= {"key": signer.public, "keepers": writers, "found": writer.found.account}
        if after := writer.after:
            own["after"] = after.fields()
        content = lines.content_of(dataclasses.replace(start, kind="start"), own)
        try:
            writer.begin(PendingRecord(-1, time.time(), None, start.step, content))
        except BaseException:
            writer.release()
            raise
    except OSError as error:
        fix = _FIXES.get(error.errno or 0, "Give a run_dir that this process can write")
        raise ConfigError(f"Cannot write the audit log {path}: {error.strerror}. {fix}.") from None
    return writer
