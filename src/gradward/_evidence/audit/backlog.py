"""Records on their way to the file. They wait here only while it cannot be written."""

import time
from collections import deque
from typing import NamedTuple

from gradward._base.events import Event, severity
from gradward._evidence.audit import lines

LIMIT = 16 * 2**20
_OVERHEAD = 200  # Of an entry in memory, beside its content.


class PendingRecord(NamedTuple):
    """A record that waits to be written. `shared` is its number among those that every writer logs."""

    order: int
    time: float
    shared: int | None
    step: int
    content: bytes

    @property
    def kind(self) -> str:
        return lines.kind_of(self.content)


class _Loss(NamedTuple):
    """How many records of which steps were dropped from the backlog."""

    records: int
    steps: int
    shared: int
    first_step: int
    last_step: int


class Backlog:
    """A bounded queue of the records that have not been written yet.

    First in, first out. Past the limit the oldest steps are dropped, then routine records, and warnings last.
    """

    def __init__(self) -> None:
        self._tiers: tuple[deque[PendingRecord], ...] = (deque(), deque(), deque())
        self._size = self._added = self._shared = 0
        self._ended = False
        self._loss: _Loss | None = None
        self._gap: PendingRecord | None = None

    def __len__(self) -> int:
        """How many records are not in the file: waiting or lost."""
        return sum(map(len, self._tiers)) + (self._loss.records if self._loss else 0)

    def add(self, event: Event, content: bytes, shared: bool) -> None:
        if self._ended:
            return
        kind = event.kind
        self._ended = kind == "end"
        tier = self._tiers[0 if kind == "step" else 1 if severity(kind) == "info" and kind != "end" else 2]
        entry = PendingRecord(self._added, time.time(), self._shared if shared else None, event.step, content)
        # No call parts the counting from the adding, so Ctrl-C cannot leave a number unused.
        self._added += 1
        self._shared += 1 if shared else 0
        tier.append(entry)
        self._size += len(content) + _OVERHEAD
        while self._size > LIMIT and any(self._tiers):
            self._drop()

    def first(self) -> PendingRecord | None:
        """What to write next. A gap is declared before any record that follows it."""
        if self._loss:
            self._gap = self._gap or _gap_record(self._loss)
            return self._gap
        steps, routine, warnings = self._tiers
        if routine or warnings:
            return min(tier[0] for tier in self._tiers if tier)
        return steps[0] if steps else None

    def remove(self, entry: PendingRecord) -> None:
        if entry is self._gap:
            self._loss = self._gap = None
        for tier in self._tiers:
            if tier and tier[0] is entry:
                self._size -= len(tier.popleft().content) + _OVERHEAD
                return

    def _drop(self) -> None:
        tier = next(tier for tier in self._tiers if tier)
        entry = tier.popleft()
        self._size -= len(entry.content) + _OVERHEAD
        old = self._loss or _Loss(0, 0, 0, entry.step, entry.step)
        self._gap = None
        self._loss = _Loss(
            old.records + 1,
            old.steps + (tier is self._tiers[0]),
            old.shared + (entry.shared is not None),
            min(old.first_step, entry.step),
            max(old.last_step, entry.step),
        )


def _gap_record(loss: _Loss) -> PendingRecord:
    message = (
        f"{loss.records} records of steps {loss.first_step} to {loss.last_step} were lost while the log "
        f"could not be written. {loss.records - loss.steps} of them were not step records."
    )
    content = lines.content_of(Event("gap", loss.first_step, message, data=loss._asdict()))
    return PendingRecord(-1, time.time(), None, loss.first_step, content)
