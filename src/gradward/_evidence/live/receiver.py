"""What an opened listener does, and what it is told."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from gradward._base.events import Event


@dataclass(frozen=True)
class RankInfo:
    """Where in a job this guard sits. For a `Guard`, `worker` is None and all three flags are true."""

    attempt: str
    worker: int | None
    host: str
    first: bool
    writes_log: bool
    first_on_host: bool
    run: str | None


class Post(NamedTuple):
    """An event, when it was sent, and how often the guard had loaded a state, after which steps repeat."""

    event: Event
    time: float
    resumes: int


class DeliveryError(Exception):
    """A failure in words that hold no secret. If it is `passing`, the same post is worth another try."""

    def __init__(self, cause: str, *, passing: bool) -> None:
        super().__init__(cause)
        self.passing = passing


class Receiver:
    """`take`, `flush` and `close` run on the receiver's own thread, and may block or raise. No other may."""

    name: str
    wants_steps = False

    def wants(self, event: Event) -> bool:
        """Asked of every event but `step`."""
        return True

    def take(self, post: Post) -> None:
        raise NotImplementedError

    def flush(self) -> None:
        """Nothing more is waiting."""

    def close(self) -> None:
        """Nothing more will come."""

    def stop(self) -> None:
        """Free at once what the next guard may need, even if the thread hangs."""

    def disown(self) -> None:
        """In a forked child: close the inherited descriptors, without disturbing the parent's use of them."""


class Callback(Receiver):
    def __init__(self, function: Callable[[Event], object]) -> None:
        # Not its repr: that of a partial or a bound method shows arguments, which may be secrets.
        self.name = f"callback {getattr(function, '__qualname__', type(function).__name__)}"
        self._function = function

    def take(self, post: Post) -> None:
        self._function(post.event)
