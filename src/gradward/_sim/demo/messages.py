"""How the workers and the launcher tell the command what is happening: lines of JSON in one file.

A file, unlike a pipe, never blocks its writers, and outlives one that is killed.
"""

import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

Message = dict[str, Any]
_LEFT_TO_VERDICTS = ("turned_away", "regrouped")


class Messages:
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


class Notes(logging.Handler):
    """Passes on what the guard logs, which would otherwise be lost with the worker's output."""

    def __init__(self, tell: Callable[..., None]) -> None:
        super().__init__(logging.WARNING)
        self._tell = tell

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(getattr(record, "event", None), "kind", None) not in _LEFT_TO_VERDICTS:
            self._tell("note", text=record.getMessage().removeprefix("gradward: "))
