"""The connection to one neighbour. Threads do the waiting, so that training waits only until a deadline.

Each connection is a Gloo group of its own, because a timeout in Gloo closes every connection of its group. A
message is a header of two int64, its kind and the sender's step, and then the weights, if any.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

WIRE_VERSION = 1
_WEIGHTS, _GOODBYE = 1, 2
_HEADER_TAG, _WEIGHTS_TAG, _UNUSED_TAG = range(3)
_FOR_EVER = timedelta(days=3650)  # These waits end when the connection is closed.
_BACKLOG = 2  # A neighbour that waits for us can be one step ahead, and no more.
_CLOSE_SECONDS = 5.0


class Message(NamedTuple):
    """A rank's weights after one of its steps."""

    step: int
    weights: torch.Tensor


class Connection:
    """Sends this rank's weights to one neighbour and receives the neighbour's, in the background."""

    def __init__(self, group: dist.ProcessGroup, width: int, dtype: torch.dtype) -> None:
        self._group, self._peer, self._width, self._dtype = group, 1 - group.rank(), width, dtype
        self._changed = threading.Condition()
        self._inbox: deque[Message] = deque(maxlen=_BACKLOG)
        self._outbox: deque[Message] = deque(maxlen=_BACKLOG)
        self.late = False  # It has missed a deadline, and sent nothing since.
        self.ended = self.broken = False
        self._threads = [
            threading.Thread(target=work, name="gradward-gossip", daemon=True)
            for work in (self._send_loop, self._receive_loop)
        ]
        for thread in self._threads:
            thread.start()

    def send(self, message: Message) -> None:
        with self._changed:
            if not self.ended:
                self._outbox.append(message)
                self._changed.notify_all()

    def receive(self, step: int, until: float) -> Message | None:
        """The next message, if it comes in time. A late neighbour is waited for once, not at every step."""
        with self._changed:
            self._changed.wait_for(lambda: self._inbox or self.ended or self.late, until - time.monotonic())
            self.late = not self._inbox
            if len(self._inbox) > 1 and self._inbox[0].step != step:
                self._inbox.popleft()
            return self._inbox.popleft() if self._inbox else None

    def end(self, broken: bool = False) -> None:
        with self._changed:
            self.broken |= broken and not self.ended
            self.ended = True
            self._changed.notify_all()

    def join(self, until: float) -> None:
        """Wait for the threads. One that wakes inside Gloo as Python shuts down would abort the process."""
        threads = [thread for thread in self._threads if thread is not threading.current_thread()]
        for thread in threads:
            thread.join(max(until - time.monotonic(), 0))
        if any(thread.is_alive() for thread in threads):
            with contextlib.suppress(RuntimeError):  # Gloo hangs up only on a timeout.
                self._group.recv([torch.empty(1)], self._peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
            for thread in threads:
                thread.join(_CLOSE_SECONDS)

    def _send_loop(self) -> None:
        try:
            while (message := self._next()) is not None:
                self._put(torch.tensor([_WEIGHTS, message.step], device="cpu"), _HEADER_TAG)
                self._put(message.weights, _WEIGHTS_TAG)
            self._put(torch.tensor([_GOODBYE, 0], device="cpu"), _HEADER_TAG)
        except RuntimeError:
            self.end(broken=True)

    def _next(self) -> Message | None:
        with self._changed:
            self._changed.wait_for(lambda: self._outbox or self.ended)
            return self._outbox.popleft() if self._outbox else None

    def _receive_loop(self) -> None:
        try:
            while (header := self._get(2, torch.int64, _HEADER_TAG).tolist())[0] == _WEIGHTS:
                message = Message(header[1], self._get(self._width, self._dtype, _WEIGHTS_TAG))
                with self._changed:
                    self._inbox.append(message)
                    self._changed.notify_all()
            self.end(broken=header[0] != _GOODBYE)
        except RuntimeError:
            self.end(broken=True)

    def _put(self, values: torch.Tensor, tag: int) -> None:
        self._group.send([values], self._peer, tag).wait(_FOR_EVER)

    def _get(self, length: int, dtype: torch.dtype, tag: int) -> torch.Tensor:
        values = torch.zeros(length, dtype=dtype, device="cpu")  # A short message leaves the tail as it is.
        self._group.recv([values], self._peer, tag).wait(_FOR_EVER)
        return values


def close_connections(connections: Sequence[Connection]) -> None:
    for connection in connections:
        connection.end()
    until = time.monotonic() + _CLOSE_SECONDS
    for connection in connections:
        connection.join(until)
