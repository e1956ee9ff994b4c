"""Copies signed heads to a second folder in the background, and wakes background threads safely."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable
from pathlib import Path

from gradward._base.files import NO_FOLLOW, sync_file
from gradward._evidence.audit import files

_RETRY = 5.0


class Wakeup:
    """Wakes a waiting thread, and is safe to call from a finalizer or a signal handler.

    Those may interrupt a thread that is itself notifying or waiting. `threading.Event` would deadlock there,
    on a lock that the interrupted call holds.
    """

    def __init__(self) -> None:
        self._signals = queue.SimpleQueue[None]()

    def notify(self) -> None:
        if self._signals.empty():
            self._signals.put(None)

    def wait(self, seconds: float | None) -> None:
        """Until it is notified, or has been since the last wait."""
        with contextlib.suppress(queue.Empty):
            self._signals.get(timeout=seconds)


class HeadReplicator:
    """Appends a log's signed heads to a file in another folder.

    It has a thread of its own, which a dead mount may block for ever. Only the latest head waits, since it
    covers all that the earlier ones did.
    """

    def __init__(self, folder: Path, log: str, warn: Callable[[str, str], None]) -> None:
        self._path, self._warn = folder / f"{files.head_name(log)}s", warn
        self._latest = self._delivered = b""
        self._wake = Wakeup()
        self._closing = self._failing = False
        self._thread = threading.Thread(target=self._run, name="gradward-heads", daemon=True)
        self._thread.start()

    def send(self, head: bytes) -> None:
        self._latest = head
        self._wake.notify()

    def finish(self) -> None:
        self._closing = True
        self._wake.notify()

    def wait(self, seconds: float) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join(max(seconds, 0))
            if self._thread.is_alive():
                self._fail("No answer in time")

    def _run(self) -> None:
        while True:
            self._wake.wait(_RETRY if self._failing else None)
            last, head = self._closing, self._latest
            if head != self._delivered:
                try:
                    self._deliver(head)
                    self._delivered, self._failing = head, False
                except OSError as error:
                    self._fail(error.strerror or str(error))
            if last:
                return

    def _deliver(self, head: bytes) -> None:
        # Opened each time, so that a mount that comes back is used again.
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with open(
            self._path, "ab", opener=lambda name, flags: os.open(name, flags | NO_FOLLOW, 0o666)
        ) as file:
            # Heads are all of one size. Any other length was left by a write that broke off.
            begun = os.fstat(file.fileno()).st_size % len(head)
            file.write((b"\n".rjust(len(head) - begun) if begun else b"") + head)
            file.flush()
            sync_file(file.fileno())

    def _fail(self, cause: str) -> None:
        if not self._failing:
            self._failing = True
            self._warn(
                "heads_failed",
                f"Cannot copy the audit log's head to {self._path}: {cause}. The log itself is not affected. "
                "Make heads_dir a folder that this host can write.",
            )
