"""Rate limits on how much work, and how much of the log, one peer can cause."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace

from gradward._base.events import Event

Clock = Callable[[], float]
_MOST_KEYS = 8192


@dataclass
class _Bucket:
    """One key's tokens as of `time`, and its refusals since it last got one."""

    tokens: float
    time: float
    refused: int = 0


class RateLimiter:
    """A token bucket for each key. The keys that were used longest ago are forgotten."""

    def __init__(self, burst: float, each_second: float, clock: Clock) -> None:
        self._burst, self._rate, self._clock = burst, each_second, clock
        self._buckets: OrderedDict[object, _Bucket] = OrderedDict()

    def spend(self, key: object) -> int | None:
        """Take a token. None if there is none, and otherwise the number of refusals since the last one."""
        now = self._clock()
        bucket = self._buckets.setdefault(key, _Bucket(self._burst, now))
        self._buckets.move_to_end(key)
        if len(self._buckets) > _MOST_KEYS:
            self._buckets.popitem(last=False)
        bucket.tokens, bucket.time = min(bucket.tokens + (now - bucket.time) * self._rate, self._burst), now
        if bucket.tokens < 1:
            bucket.refused += 1
            return None
        refused, bucket.tokens, bucket.refused = bucket.refused, bucket.tokens - 1, 0
        return refused

    def refund(self, key: object, tokens: float) -> None:
        if key in self._buckets:
            self._buckets[key].tokens += tokens  # `spend` caps it.


class RateLimitedLogger:
    """Logs events that peers cause. For one kind and one peer: five at once, and then one a minute."""

    def __init__(self, tell: Callable[[Event], None], step: Callable[[], int], clock: Clock) -> None:
        self._tell, self._step, self._limiter = tell, step, RateLimiter(5, 1 / 60, clock)
        self._by_address = RateLimiter(100, 1, clock)

    def always(self, kind: str, message: str, *workers: str, **data: object) -> None:
        """Log without a limit."""
        self._tell(Event(kind, self._step(), message, workers, data))

    def __call__(self, kind: str, message: str, *workers: str, **data: object) -> None:
        event = Event(kind, self._step(), message, workers, data)
        skipped = self._limiter.spend((kind, workers, data.get("reason"), data.get("source")))
        # Addresses, unlike certificates, cost nothing, so all of them together have a limit too.
        if skipped is None or ("source" in data and self._by_address.spend(kind) is None):
            return
        if skipped:
            more = f"{message} It also happened {skipped:,} times unrecorded."
            event = replace(event, message=more, data=data | {"unrecorded": skipped})
        self._tell(event)
