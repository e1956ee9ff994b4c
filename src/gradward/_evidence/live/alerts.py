"""Which rank sends which alert, and how a receiver can tell that two are copies."""

import hashlib
import json
from collections.abc import Sequence
from datetime import UTC, datetime

from gradward._base.events import Event, Worker, severity
from gradward._evidence.live.receiver import Post, RankInfo, Receiver

_BOUNDS = {"start", "end"}
# Only a rank with a log can have these, so there are few to send them.
_OF_A_LOG = {"log_failed", "log_recovered"}
_OF_ONE_RANK = {*_OF_A_LOG, "receiver_failed"}
# Every rank that is left sees these, and the keepers may be the ones that are gone.
_OF_THE_MISSING = {"late", "lost"}
_WITNESSES = 3


class AlertSender(Receiver):
    def __init__(self, name: str, place: RankInfo) -> None:
        self.name, self._place = name, place
        self._workers: Sequence[Worker] = ()

    def wants(self, event: Event) -> bool:
        if event.kind == "start":
            self._workers = event.data.get("workers") or ()
        if severity(event.kind) == "info" and event.kind not in _BOUNDS:
            return False
        if self._place.writes_log or event.kind in _OF_A_LOG:
            return True
        return event.kind in _OF_THE_MISSING and self._place.worker in _witnesses(
            self._workers, event.workers
        )


def _witnesses(workers: Sequence[Worker], missing: Sequence[Worker]) -> list[Worker]:
    """A few of the ranks that are left: far apart, and between the keepers, who sit at the thirds."""
    gone = set(missing)
    left = [worker for worker in workers if worker not in gone]
    if len(left) <= _WITNESSES:
        return left
    return [left[(4 * i + 1) * len(left) // (4 * _WITNESSES)] for i in range(_WITNESSES)]


def alert_id(post: Post, place: RankInfo) -> str:
    """A digest of the parts that all senders agree on."""
    event = post.event
    parts: list[object] = [place.attempt, event.kind]
    if event.kind not in _BOUNDS:
        parts += [post.resumes, event.step, event.workers]
    if event.kind not in _BOUNDS | _OF_THE_MISSING:  # Those each rank words for itself.
        parts.append(event.message)
    if event.kind in _OF_ONE_RANK:
        parts.append(place.worker)
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


def timestamp(post: Post) -> str:
    return datetime.fromtimestamp(post.time, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
