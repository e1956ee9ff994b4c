"""How a step's gradients are collected and aggregated: the interface, and the way without masks."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import torch

from gradward._base.text import plural
from gradward._server.coordination.inbox import Upload
from gradward._server.coordination.job import Job


@dataclass(frozen=True)
class ClosedStep:
    """The complete uploads of a step, and the job's members at the moment that it closed."""

    uploads: Mapping[str, Upload]
    joined: tuple[str, ...]
    evicted: frozenset[str]


class Wait(NamedTuple):
    """How long the open step stays open, and whether it has missed its quorum."""

    seconds: float | None  # 0 closes it now. None is not before some worker acts.
    lacks_quorum: bool = False

    @classmethod
    def for_quorum(cls, seconds: float) -> Self:
        return cls(seconds) if seconds > 0 else cls(None, True)


class Collector(Protocol):
    """Decides whose gradients a step waits for, and turns them into one update."""

    diverged: bool = True  # Whether a step without an update is the model's fault, and not some worker's.

    def received(self) -> int:
        """The gradients, or the complete groups, that count toward the quorum."""

    def expects(self, name: str) -> bool:
        """Whether a gradient from that worker can count in this step."""

    def may_fetch(self, name: str, since: int) -> bool:
        """Whether a call that began in step `since` gets the model now."""

    def wait(self, left: float) -> Wait:
        """`left` is the seconds until the open step's deadline."""

    def shortage(self) -> str:
        """Why the step has no quorum, and the fix."""

    def aggregate(self, step: ClosedStep) -> tuple[torch.Tensor, torch.Tensor]:
        """The update, and the rows of buffers to combine. Raises `QuorumError` if there is no update."""

    def is_ready(self) -> bool:
        """Whether the open step can hand out the model."""
        return True

    def status(self) -> dict[str, Any]:
        return {}

    def on_call(self, name: str) -> None:
        """An admitted worker has called."""
        return

    def on_close(self) -> None:
        """The step is about to close."""
        return

    def on_computed(self) -> None:
        """The step has been computed. This runs on the thread that did it."""
        return

    def on_open(self) -> None:
        """The next step has opened."""
        return


class PlainCollector(Collector):
    """Collects one unmasked gradient from each worker."""

    def __init__(self, job: Job) -> None:
        self._job = job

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
            reference=reference_gradient(job, job.inbox.rows, slots.values()),
            weights=job.spec.weights,
        ) as (engine, pending):
            if engine.screen(pending) and learner.auditor:
                engine.apply_proofs(pending, learner.auditor.audit(engine, pending.measured))
        update = engine.decide(pending).vector()
        # Named workers still count in the median, or a wrong verdict could leave the honest in a minority.
        excluded = job.membership.proven if job.enforces else ()
        return update, job.inbox.buffers[[at for name, at in sorted(slots.items()) if name not in excluded]]

    def on_call(self, name: str) -> None:
        job = self._job
        if not job.closing and (job.starting or len(job.attendance.awaited) < job.quorum):
            job.attendance.awaited.add(name)


def reference_gradient(job: Job, rows: torch.Tensor, slots: Iterable[int]) -> torch.Tensor | None:
    """The gradient on the server's trusted data, if the rule needs it."""
    if not job.rule.needs_reference:
        return None
    reference = job.learner.reference()
    if job.spec.local_steps == 1 or not (length := float(reference.norm(dtype=torch.float64))):
        return reference
    # With local steps the workers send changes of the weights, whose size only they know.
    lengths = [float(rows[slot].norm(dtype=torch.float64)) for slot in slots]
    typical = float(torch.tensor(lengths, dtype=torch.float64).sort().values[(len(lengths) - 1) // 2])
    return (reference * (typical / length)).nan_to_num_(0.0, 0.0, 0.0)
