"""Serves the requests of `gradward admin`."""

from dataclasses import asdict
from typing import Any

from gradward._base.errors import RefusedError, unknown
from gradward._base.text import printable
from gradward._server.coordination.authorizer import Authorizer
from gradward._server.coordination.coordinator import Coordinator
from gradward._server.identity.identity import LONGEST_NAME
from gradward._server.protocol.wire import Header

COMMANDS = ("evict", "pardon", "admit", "decoy")


class AdminHandler:
    """Reports a job's status, and evicts, pardons or admits workers for an operator."""

    def __init__(self, coordinator: Coordinator, authorizer: Authorizer) -> None:
        self._coordinator, self._job, self._authorizer = coordinator, coordinator.job, authorizer

    def status(self) -> dict[str, Any]:
        job, members = self._job, self._job.members
        names = dict.fromkeys([*members.joined, *sorted(members.admitted), *members.evicted])
        return self._coordinator.status() | {
            "workers": [self._worker(name) for name in names],
            "decoys": sorted(job.spec.decoys | members.decoys),
            "summary": job.guard.summary(),
            "validation_loss": job.learner.loss,
        }

    def execute(self, operator: str, header: Header) -> str:
        """Between steps only. Returns what was done, in words."""
        job, members = self._job, self._job.members
        op, name = header.need("op", str), header.need("name", str)
        if not name or len(name) > LONGEST_NAME or not name.isprintable():
            raise RefusedError(f"A name has 1 to {LONGEST_NAME} printable characters.", "usage")
        if op == "evict":
            self._need_known(name)
            members.evicted[name] = reason = printable(header.get("reason", str) or "no reason given")[:200]
            kind, done = "evicted", f"Worker {name!r} was evicted by {operator!r}: {reason}."
        elif op == "pardon":
            self._pardon(name)
            kind, done = "admitted", f"Worker {name!r} was let back in by {operator!r}."
        elif op == "admit":
            if job.spec.weights or self._authorizer.is_decoy(name):
                why = "This job has weights: add the name and its weight to job.toml, and restart the server."
                raise RefusedError(
                    f"{name!r} is a decoy." if self._authorizer.is_decoy(name) else why, "usage"
                )
            members.admitted.add(name)
            kind, done = "admitted", f"Worker {name!r} was admitted by {operator!r}."
        else:
            self._need_unused(name, operator)
            members.decoys.add(name)
            kind, done = "decoy", f"{name!r} was made a decoy by {operator!r}."
        if job.bar(name) is not None:
            job.dismiss(name)
            if (others := len(job.attendance.active)) < (needed := job.least_workers):
                done += f" A step needs {needed} workers and {others} are active, so the job waits for more."
        job.log.always(kind, done, name, operator=operator)
        return done

    def _pardon(self, name: str) -> None:
        job = self._job
        if name not in {*job.named, *job.members.evicted, *job.members.decoys}:
            barred = ", ".join(map(repr, {**job.named, **job.members.evicted})) or "nobody"
            raise RefusedError(f"{name!r} is neither named nor evicted. Barred now: {barred}.", "usage")
        job.members.evicted.pop(name, None)
        job.members.decoys.discard(name)
        if name in job.named:
            job.guard.pardon(name)
            job.note_verdicts()

    def _need_known(self, name: str) -> None:
        """Otherwise a typing error would leave the real worker in the job."""
        job = self._job
        if name not in (known := {*job.members.joined, *job.members.admitted}):
            advice = "To bar a name that has never joined, revoke its certificate."
            raise RefusedError(f"{unknown('worker', name, known)} {advice}", "usage")

    def _need_unused(self, name: str, operator: str) -> None:
        job = self._job
        if name in {operator, *job.members.joined, *job.spec.operators, *self._authorizer.operators}:
            raise RefusedError(f"{name!r} is in real use. A decoy needs a name of its own.", "usage")

    def _worker(self, name: str) -> dict[str, Any]:
        job, attested = self._job, self._authorizer.attestation(name)
        verdict = job.membership.named.get(name)
        state = "active" if name in job.attendance.active else "away"
        return {
            "name": name,
            "state": "evicted" if name in job.members.evicted else "named" if verdict else state,
            "barred": job.bar(name) is not None,
            "last_step": job.attendance.last_step.get(name),
            "weight": job.spec.weights.get(name, 1.0),
            "attestation": attested and asdict(attested),
            "reason": job.members.evicted.get(name) or (verdict and str(verdict)),
        }
