"""Decides which rank sends which alert, and gives each an id that marks copies."""

import hashlib
import json
from collections.abc import Sequence
from datetime import UTC, datetime

from gradward._base.events import Event, Worker, severity
from gradward._evidence.live.receiver import QueuedEvent, RankInfo, Receiver

_START_AND_END = {"start", "end"}
# Only a rank with a log can have these, so there are few to send them.
_LOG_KINDS = {"log_failed", "log_recovered"}
_ONE_RANK_KINDS = {*_LOG_KINDS, "receiver_failed"}
# Every rank that is left sees these, and the log writers may be the ones that are gone.
_MISSING_RANK_KINDS = {"late", "lost"}
_REPORTERS = 3


class AlertSender(Receiver):
    """A receiver of alerts, which picks the events that this rank should send so that few ranks send each."""

    def __init__(self, name: str, rank_info: RankInfo) -> None:
        self.name, self._rank_info = name, rank_info
        self._workers: Sequence[Worker] = ()

    def wants(self, event: Event) -> bool:
        if event.kind == "start":
            self._workers = event.data.get("workers") or ()
        if severity(event.kind) == "info" and event.kind not in _START_AND_END:
            return False
        if self._rank_info.writes_log or event.kind in _LOG_KINDS:
            return True
        return event.kind in _MISSING_RANK_KINDS and self._rank_info.worker in _reporters(
            self._workers, event.workers
        )


def _reporters(workers: Sequence[Worker], missing: Sequence[Worker]) -> list[Worker]:
    """A few of the ranks that are left: far apart, and between the log writers at the thirds."""
    gone = set(missing)
    left = [worker for worker in workers if worker not in gone]
    if len(left) <= _REPORTERS:
        return left
    return [left[(4 * i + 1) * len(left) // (4 * _REPORTERS)] for i in range(_REPORTERS)]


def alert_id(queued: QueuedEvent, rank_info: RankInfo) -> str:
    """A digest of the parts that all senders agree on."""
    event = queued.event
    parts: list[object] = [rank_info.attempt, event.kind]
    if event.kind not in _START_AND_END:
        parts += [queued.resumes, event.step, event.workers]
    if event.kind not in _START_AND_END | _MISSING_RANK_KINDS:  # Those each rank words for itself.
        parts.append(event.message)
    if event.kind in _ONE_RANK_KINDS:
        parts.append(rank_info.worker)
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


def timestamp(queued: QueuedEvent) -> str:
    return datetime.fromtimestamp(queued.time, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
