"""How a server attested each worker, and why it refused any."""

from collections import Counter
from typing import Any, NamedTuple

from gradward._base.events import Worker
from gradward._base.text import plural
from gradward._evidence.report.history import History
from gradward._evidence.report.segments import Attestation
from gradward._evidence.report.values import MOST_WORKERS, fit_names, label


class WorkerAttestation(NamedTuple):
    """A worker's latest attestation that passed, and the reason of its latest refusal, with their steps."""

    worker: Worker
    passed: Attestation | None = None
    step: int | None = None
    refused: str | None = None
    refused_step: int | None = None

    def document(self) -> dict[str, Any]:
        passed = self.passed._asdict() if self.passed else dict.fromkeys(Attestation._fields)
        rest = {"step": self.step, "refused": self.refused, "refused_step": self.refused_step}
        return {"worker": self.worker, **passed, **rest}


def attestations(history: History) -> list[WorkerAttestation]:
    """A server's workers keep their names, so all attempts count."""
    found: dict[Worker, WorkerAttestation] = {}
    for _, entry in history.entries("attested", "attestation_failed"):
        for worker in entry.workers[:1] if entry.agreed else ():
            before = found.get(worker, WorkerAttestation(worker))
            if entry.attestation:
                found[worker] = before._replace(passed=entry.attestation, step=entry.step)
            else:
                found[worker] = before._replace(refused=entry.error, refused_step=entry.step)
    return list(found.values())[:MOST_WORKERS]


def describe_attestations(workers: list[WorkerAttestation]) -> str:
    passed = [each.passed for each in workers if each.passed]
    methods = Counter(each.method + " with GPUs" * bool(each.gpus) for each in passed)
    sentences = {
        "Passed": [f"{plural(count, 'worker')} ({method})" for method, count in methods.items()],
        "Not checked": [check for each in passed for check in each.unchecked],
        "Refused": [f"{label(each.worker)} ({each.refused})" for each in workers if each.refused is not None],
    }
    return " ".join(f"{what}: {fit_names(items, 220)}." for what, items in sentences.items() if items)
