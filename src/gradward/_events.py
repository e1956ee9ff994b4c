"""What a guard has to say."""

import logging
from dataclasses import dataclass

Worker = int | str


@dataclass(frozen=True)
class Verdict:
    """Why a worker was named. Steps count from 0.

    `kind` is the sign that weighed most, `reason` says it in a sentence with the numbers, and
    `parameters` are those most affected, the worst first.
    """

    worker: Worker
    since: int
    step: int
    kind: str
    reason: str
    parameters: tuple[str, ...]

    def __str__(self) -> str:
        affected = f" Most affected: {', '.join(map(repr, self.parameters))}." if self.parameters else ""
        return (
            f"Worker {self.worker!r} was named at step {self.step}, suspect since step {self.since}: "
            f"{self.reason}.{affected}"
        )


@dataclass(frozen=True)
class Event:
    """Something that the people running a job should hear of."""

    kind: str
    step: int
    message: str
    workers: tuple[Worker, ...] = ()


def announce(event: Event) -> None:
    logging.getLogger("gradward").warning("gradward: %s", event.message, extra={"event": event})
