"""The interface of an opened listener, what it is given, and the wording of its failures."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from gradward._base.events import Event
from gradward._base.text import printable


@dataclass(frozen=True)
class RankInfo:
    """Which rank of which job a guard runs on, and so which receivers it opens.

    For a `Guard` outside a job, `worker` is None and all three flags are true.
    """

    attempt: str
    worker: int | None
    host: str
    first: bool
    writes_log: bool
    first_on_host: bool
    run: str | None


class QueuedEvent(NamedTuple):
    """An event, when it was sent, and how often the guard had loaded a state, after which steps repeat."""

    event: Event
    time: float
    resumes: int


class DeliveryError(Exception):
    """A failed delivery, described without secrets. If it is `retryable`, the event is tried again."""

    def __init__(self, cause: str, *, retryable: bool) -> None:
        super().__init__(cause)
        self.retryable = retryable


class Receiver:
    """A destination for events: the opened form of a listener.

    `deliver`, `flush` and `close` run on the receiver's own thread, and may block or raise. No other may.
    """

    name: str
    wants_steps = False

    def wants(self, event: Event) -> bool:
        """Asked of every event but `step`."""
        return True

    def deliver(self, queued: QueuedEvent) -> None:
        raise NotImplementedError

    def flush(self) -> None:
        """Nothing more is waiting."""

    def close(self) -> None:
        """Nothing more will come."""

    def stop(self) -> None:
        """Free at once what the next guard may need, even if the thread hangs."""

    def close_in_child(self) -> None:
        """In a forked child: close the inherited descriptors, without disturbing the parent's use of them."""
        self.close()


class Callback(Receiver):
    """A receiver that calls the user's function with each event."""

    def __init__(self, function: Callable[[Event], object]) -> None:
        # Not its repr: that of a partial or a bound method shows arguments, which may be secrets.
        self.name = f"callback {getattr(function, '__qualname__', type(function).__name__)}"
        self._function = function

    def deliver(self, queued: QueuedEvent) -> None:
        self._function(queued.event)


def clipped(text: str, size: int) -> str:
    """At most `size` bytes of UTF-8, cut between characters."""
    encoded = text.encode()
    return text if len(encoded) <= size else encoded[: size - 3].decode(errors="ignore") + "..."


def cause_of(error: object) -> str:
    """What the system said of a failure. An exception's own text is left out, as it may quote a URL."""
    said = getattr(error, "verify_message", None) or getattr(error, "strerror", None)
    return printable(said or ("timed out" if isinstance(error, TimeoutError) else type(error).__name__))
