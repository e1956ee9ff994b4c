"""The guard and the collector of a job without masks. `secure_aggregation` has their counterparts."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from gradward._base.text import plural
from gradward._core import Engine, Outputs, Settings, Summary, adam_moments, first_columns
from gradward._server.coordination.coordinator import ClosedStep, Collector, Wait
from gradward._server.coordination.job import Job
from gradward._server.local_steps import LocalSteps
from gradward._server.membership import Membership
from gradward._server.training.learner import Learner


class PlainGuard:
    """The guard of a job without masks. It adds the results of any replay audits to the summary."""

    def __init__(self, settings: Settings, learner: Learner, outputs: Outputs, gaps: list[str]) -> None:
        self.membership = Membership(Engine(settings, learner.schema.sizes), outputs, "server", gaps)
        self.membership.guard.monitor.close_with(self)
        self._auditor = learner.auditor

    def summary(self) -> Summary:
        summary = self.membership.summary()
        return self._auditor.with_results(summary) if self._auditor else summary

    def pardon(self, worker: str) -> None:
        self.membership.pardon(worker)

    def state_dict(self, checkpoint: Path | None = None) -> dict[str, Any]:
        return self.membership.state_dict(checkpoint)

    def resume(self, saved: Mapping[str, Any] | None, verdicts: Iterable[Mapping[str, Any]]) -> None:
        self.membership.resume(saved, verdicts)

    def close(self) -> None:
        self.membership.guard.end(self.summary())


class PlainCollector(Collector):
    """Collects one unmasked gradient from each worker."""

    def __init__(self, job: Job) -> None:
        self._job, self._local_steps = job, LocalSteps(job.log, curved=job.spec.local_steps > 1)

    def received(self) -> int:
        return len(self._job.inbox.whole)

    def expects(self, name: str) -> bool:
        return True

    def may_fetch(self, name: str, since: int) -> bool:
        """A worker that comes in the middle of a step would be late again, so it starts with the next one."""
        job = self._job
        if job.closing or name in job.inbox.whole:
            return False
        return job.finished or since < job.step or name in job.attendance.awaited or job.lacks_quorum

    def wait(self, left: float) -> Wait:
        job, awaited = self._job, self._job.attendance.awaited
        if self.received() < job.quorum:
            job.quorum_at = None
            return Wait.for_quorum(left)
        until_closing = job.within_grace(left)
        if job.awaits_first_calls(len(awaited)):
            return Wait(max(left, 0))
        return Wait(0 if awaited <= job.inbox.whole.keys() else until_closing)

    def shortage(self) -> str:
        job = self._job
        return (
            f"No quorum at step {job.step}: {plural(len(job.inbox.whole), 'gradient')} came within "
            f"{job.spec.deadline:g} s, and {job.quorum} are needed. No update is made until they are "
            "there. Start or repair workers, or raise the deadline."
        )

    def aggregate(self, step: ClosedStep) -> tuple[torch.Tensor, torch.Tensor]:
        job, learner = self._job, self._job.learner
        slots = {name: upload.slot for name, upload in step.uploads.items()}
        with job.membership.stepping(
            step.joined,
            job.inbox.rows,
            slots,
            retired=step.evicted,
            losses={name: upload.loss for name, upload in step.uploads.items() if upload.loss is not None},
            rate=learner.rate,
            reference=job.reference_gradient(job.inbox.rows, slots.values()),
            weights=job.spec.weights,
            moments=list(adam_moments([learner.optimizer], first_columns(learner.schema.tensors("trained")))),
        ) as (engine, pending):
            if engine.screen(pending) and learner.auditor:
                engine.apply_proofs(pending, learner.auditor.audit(engine, pending.measured))
            self._local_steps.allow_for(engine, pending, {})
        update = engine.decide(pending).vector()
        # Named workers still count in the median, or a wrong verdict could leave the honest in a minority.
        excluded = job.membership.proven if job.enforces else ()
        return update, job.inbox.buffers[[at for name, at in sorted(slots.items()) if name not in excluded]]

    def on_call(self, name: str) -> None:
        job = self._job
        if not job.closing and (job.starting or len(job.attendance.awaited) < job.quorum):
            job.attendance.awaited.add(name)
