"""The events that a guard emits, their severity, and the verdict on a named worker."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Worker = int | str
Severity = Literal["info", "warning", "error"]

_ROUTINE = {"start", "resumed", "step", "metric", "joined", "departed", "checkpoint", "manifest", "end"}
_ROUTINE |= {"attested", "renewed", "quorum", "admitted", "decoy", "privacy", "model", "model_kept"}
_ROUTINE |= {"log_rotated", "continued"}
_ERRORS = {"lie", "lost", "log_failed", "refused", "no_quorum", "honeypot", "checkpoint_failed"}
_ERRORS |= {"replay_failed", "job_failed"}


@dataclass(frozen=True)
class Verdict:
    """Why a worker was named. Steps count from 0.

    `kind` is the sign that weighed most, `reason` says it in a sentence with the numbers, and
    `parameters` are those most affected, the worst first. In a job, `host` and `device` say where it ran.
    """

    worker: Worker
    since: int
    step: int
    kind: str
    reason: str
    parameters: tuple[str, ...]
    host: str | None = None
    device: str | None = None

    def __str__(self) -> str:
        affected = f" Most affected: {', '.join(map(repr, self.parameters))}." if self.parameters else ""
        place = "" if self.host is None else f" Host {self.host!r}, device {self.device!r}."
        return (
            f"Worker {self.worker!r} was named at step {self.step}, suspect since step {self.since}: "
            f"{self.reason}.{affected}{place}"
        )


@dataclass(frozen=True)
class Event:
    """Something that the people running a job should hear of."""

    kind: str
    step: int
    message: str
    workers: tuple[Worker, ...] = ()
    data: Mapping[str, Any] = field(default_factory=dict, hash=False)  # Plain values, by kind.


def severity(kind: str) -> Severity:
    return "info" if kind in _ROUTINE else "error" if kind in _ERRORS else "warning"


def announce(event: Event) -> None:
    """Write the event to the "gradward" logger."""
    level = logging.getLevelNamesMapping()[severity(event.kind).upper()]
    logging.getLogger("gradward").log(level, "gradward: %s", event.message, extra={"event": event})


class OnceLogger:
    """Writes each kind of warning once to the "gradward" logger. It never reaches the audit log."""

    def __init__(self, suffix: str = "") -> None:
        self._suffix, self._said = suffix, set[str]()

    def __call__(self, kind: str, message: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            logging.getLogger("gradward").warning("gradward: %s%s", message, self._suffix)
