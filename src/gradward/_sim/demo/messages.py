"""How the command and the demo's processes stay in touch.

The processes report to the command through lines of JSON in one file. A file, unlike a pipe, never blocks
its writers, and outlives one that is killed. They learn of the command's end through their standard input.
"""

import json
import logging
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

Message = dict[str, Any]
_LEFT_TO_VERDICTS = ("turned_away", "regrouped")


class MessageFile:
    """The message file in a run's private folder. Any process may send; one receives."""

    def __init__(self, scratch: Path) -> None:
        self._path = scratch / "messages.jsonl"
        self._read = 0

    def send(self, kind: str, **fields: object) -> None:
        line = json.dumps({"kind": kind, **fields}) + "\n"
        file = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(file, line.encode())  # one appending write, so that senders cannot interleave
        finally:
            os.close(file)

    def receive(self) -> list[Message]:
        """The whole lines that have arrived since the last call."""
        try:
            with self._path.open("rb") as file:
                file.seek(self._read)
                data = file.read()
        except FileNotFoundError:
            return []
        whole = data[: data.rfind(b"\n") + 1]
        self._read += len(whole)
        return [json.loads(line) for line in whole.splitlines()]


class LogForwarder(logging.Handler):
    """Sends the guard's warnings to the command, since a worker's own output is not shown."""

    def __init__(self, send: Callable[..., None]) -> None:
        super().__init__(logging.WARNING)
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        event = getattr(record, "event", None)
        if (kind := getattr(event, "kind", None)) not in _LEFT_TO_VERDICTS:
            about = event.workers[0] if event and kind in ("outlier", "left_out", "not_finite") else None
            self._send("note", text=record.getMessage().removeprefix("gradward: "), about=about)


def on_command_exit(action: Callable[[], object]) -> threading.Thread:
    """Run `action` on a thread of its own once the command has ended, or has closed our standard input.

    That input is a pipe that only the command holds open, and never writes to. The kernel closes it however
    the command ends, so no signal has to be caught or passed on.
    """

    def watch() -> None:
        try:
            os.read(0, 1)
        finally:
            action()

    thread = threading.Thread(target=watch, name="gradward-exit-watcher", daemon=True)
    thread.start()
    return thread
