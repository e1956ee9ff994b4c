"""Collects the steps of a masked job. A group that lacks a member is dropped, and no mask is revealed.

Workers mask for one group at each model. So groups change only after an update, and a step that has lost its
quorum to a dropout makes a cautious one, as a *short step*.
"""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch

from gradward._base.errors import QuorumError
from gradward._base.text import listed, plural
from gradward._server.coordination.coordinator import ClosedStep, Collector, Wait
from gradward._server.coordination.inbox import Inbox
from gradward._server.coordination.job import Job
from gradward._server.protocol.job_spec import COMPARABLE_GROUPS
from gradward._server.protocol.schema import ModelSchema
from gradward._server.secure_aggregation.dropouts import Commitments, RetryBackoff, ShortSteps
from gradward._server.secure_aggregation.fixed_point import (
    TRAILER,
    WORD,
    changed_buffers,
    decode,
    least_ranges,
    sizes_of,
)
from gradward._server.secure_aggregation.grouping import Group, Groups
from gradward._server.secure_aggregation.guard import GroupGuard, GroupMeans
from gradward._server.secure_aggregation.keys import SignedKey
from gradward._server.secure_aggregation.ledger import FILE, Conflict
from gradward._server.secure_aggregation.masker import WITHHELD

_PATIENCE = 4  # Deadlines for which a late worker keeps its group, since each regrouping leaks.
_SOON = 1e-3


@dataclass(frozen=True)
class _Grouping:
    """What the workers of one step are told. It never changes within that step."""

    groups: dict[int, Group]  # By their index in the guard's grouping.
    keys: dict[str, SignedKey]
    exponents: list[int]


def masked_inbox(schema: ModelSchema, planned: int) -> Inbox:
    return Inbox(torch.float32, sum(sizes_of(schema)) + TRAILER, 0, planned)


class MaskedCollector(Collector):
    """Assigns workers to groups, and collects their masked gradients. The quorum and f count groups."""

    def __init__(self, job: Job, guard: GroupGuard) -> None:
        self._job, self._guard, self._sizes = job, guard, sizes_of(job.learner.schema)
        self.signed_keys: dict[str, SignedKey] = {}
        self._grouping: _Grouping | None = None
        self._withheld: dict[str, str] = {}  # Each with its reason.
        self._conflicts: dict[str, Conflict] = {}  # What those that withheld a repeat have said of it.
        self._late: dict[str, float] = {}  # Until when each keeps its group, though it has missed a step.
        self._backoff = RetryBackoff(job.spec.deadline, job.clock)
        self._model = job.learner.digest()
        self._commitments, self._short = Commitments(self._model), ShortSteps(job.spec.f)
        self._resumed = guard.suspicion.groups  # They may have had the model of the checkpoint.
        # The rest is about the step that closed last.
        self.diverged = self._had_quorum = False
        self._can_regroup = False  # Enough workers are left for a quorum in other groups.
        self._absent: set[str] = set()  # They had a group, and sent nothing.
        self._late_until = 0.0  # Until when those keep their groups.
        self._cause = ""  # Why it fell short, if it did.

    def register_key(self, name: str, signed: SignedKey) -> None:
        """With a new key, as after its restart, a worker cannot cancel the masks of this step's group."""
        if name in self.signed_keys and self.signed_keys[name].key != signed.key:
            self._give_up_on(name)
            self._backoff.note_restart(name)
        self.signed_keys[name] = signed

    def withhold(self, name: str, reason: str, conflict: Conflict | None) -> None:
        """The worker has said that it sends no gradient in this step."""
        job = self._job
        if name not in job.inbox.whole:
            self._give_up_on(name)
            self._withheld[name] = reason
            if conflict is not None:
                self._conflicts[name] = conflict
            message = f"Worker {name!r} sent nothing in step {job.step}: {WITHHELD[reason]}."
            job.log("withheld", message, name, reason=reason)

    def assignment(self, name: str) -> dict[str, Any]:
        """What the worker needs to mask this step's gradient. Empty if it has no group."""
        if (grouping := self._grouping) is None or name not in grouping.keys:
            return {}
        group = next(group for group in grouping.groups.values() if name in group)
        keys = {member: asdict(grouping.keys[member]) for member in group}
        return {"group": keys, "exponents": grouping.exponents, "job": self._guard.job}

    def is_ready(self) -> bool:
        return self._grouping is not None

    def received(self) -> int:
        return len(self._complete(self._job.inbox.whole))

    def expects(self, name: str) -> bool:
        return name in self._job.attendance.awaited

    def may_fetch(self, name: str, since: int) -> bool:
        """A worker without a group follows the model, and its gradients go nowhere."""
        job = self._job
        if job.closing or job.finished:
            return not job.closing
        if self._grouping is None or name in job.inbox.whole:
            return False
        return self.expects(name) or (name not in self._grouping.keys and since < job.step)

    def wait(self, left: float) -> Wait:
        job = self._job
        patience = left + (_PATIENCE - 1) * job.spec.deadline
        if self._grouping is None:
            if left > 0 and job.awaits_first_calls(len(self._available())):
                return Wait(left)
            if self._assign_groups():  # Which starts the step's time anew.
                return Wait(None) if job.is_idle else self.wait(job.spec.deadline)
            if len(self._available()) < job.least_workers:
                return Wait.for_quorum(left)
            if self._is_paused:
                return Wait(max(self._backoff.seconds_left, _SOON), lacks_quorum=True)
            return Wait.for_quorum(patience)
        silent = self._silent()
        if self.received() >= job.quorum:
            return Wait(job.within_grace(left) if silent else 0)
        job.quorum_at = None
        if len(there := self._available() - silent) < job.least_workers:
            return Wait.for_quorum(left)
        if not silent or patience > 0:
            return Wait(patience if silent else 0)
        groups = len(self._complete(there)) + len(there - self._grouping.keys.keys()) // job.spec.group_size
        return Wait(0) if self._can_update(groups) else Wait(None, lacks_quorum=True)

    def shortage(self) -> str:
        job = self._job
        available, silent = self._available(), self._silent()
        if len(available - silent) < job.least_workers:
            return (
                f"No quorum at step {job.step}: it needs {plural(job.quorum, 'complete group')} of "
                f"{job.spec.group_size}, and has {self.received()}. Workers that are there: "
                f"{len(available)}. No update is made until the groups are complete. Start or repair "
                "workers, or raise the deadline."
            )
        message = f"No quorum at step {job.step}: no other groups would do."
        missing = listed(list(map(repr, sorted(silent | self._missing(available)))))
        if self._grouping is None and self._is_paused:
            return (
                f"{message} The last step fell short. {self._cause} The job tries again when a worker joins, "
                f"leaves or is restarted, or in {max(self._backoff.seconds_left, 0):.0f} s."
            )
        if missing:
            message += f" These groups lack {missing}: start or repair what is missing."
        return (
            f"{message} Workers mask for only one group at each model. To override that, stop the server and "
            f"all workers, delete {FILE} from each worker's credentials folder, and start them again. The "
            "server can then subtract the sums, and so learn single gradients."
        )

    def aggregate(self, step: ClosedStep) -> tuple[torch.Tensor, torch.Tensor]:
        job, guard, schema, rows = self._job, self._guard, self._job.learner.schema, self._job.inbox.rows
        complete, exponents = self._complete(step.uploads), guard.ranges.exponents
        words, width = rows.numpy().view(WORD), sum(schema.sizes.values())
        slots = {at: [step.uploads[name].slot for name in group] for at, group in complete.items()}
        unmasks = self._had_quorum or self._can_regroup
        found = {at: decode([words[s] for s in slots[at]], self._sizes, exponents) for at in slots if unmasks}
        sound = {at: decoded for at, decoded in found.items() if decoded is not None}
        means, garbled = {at: slots[at][0] for at in sound}, found.keys() - sound.keys()
        matrix = rows[:, :width]
        self.diverged = 2 * len(self._saying("not_finite")) > max(job.spec.planned, len(self._available()))
        if not (self._had_quorum and sound):
            update = self._fall_short(step, len(complete), [matrix[slot] for slot in means.values()], garbled)
            return update, changed_buffers(schema.tensors("buffer"), torch.zeros(1, rows.shape[1] - width))
        self._cause = ""
        if len(sound) < COMPARABLE_GROUPS:
            message = f"Step {job.step} has {plural(len(sound), 'group')}, too few to tell a bad one."
            advice = "An attack could go unseen. Add workers, or set guard.f so that such a step waits."
            job.log("few_groups", f"{message} {advice}", groups=len(sound))
        losses = {at: decoded.loss for at, decoded in sound.items() if decoded.loss is not None}
        if (reference := job.reference_gradient(matrix, means.values())) is not None:
            reference = reference.float()
        update = guard.aggregate(
            step.joined, GroupMeans(matrix, means, losses, garbled), job.learner.rate, reference
        )
        buffers = schema.tensors("buffer")
        guard.ranges.follow([decoded.peaks for decoded in sound.values()], least_ranges(buffers))
        self._update_evidence(step, garbled)
        self._short.remember(update)
        return update, changed_buffers(buffers, rows[list(means.values()), width:-TRAILER])

    def status(self) -> dict[str, Any]:
        return {"groups": tuple(self._grouping.groups.values()) if self._grouping else []}

    def on_close(self) -> None:
        job = self._job
        self._absent = set(self._grouping.keys if self._grouping else ()).difference(job.inbox.whole)
        self._had_quorum = self.received() >= job.quorum
        refusing = set(self._saying("cards"))  # One bad key may be the cause, and then they will do.
        left = len(self._available() - (self._absent - refusing)) - bool(refusing)
        self._can_regroup = left >= job.least_workers and len(self._conflicts) <= len(job.inbox.whole)
        job.lacks_quorum &= self._had_quorum
        self._late_until = (job.opened_at or 0) + _PATIENCE * job.spec.deadline

    def on_computed(self) -> None:
        self._model = self._job.learner.digest()

    def on_open(self) -> None:
        job = self._job
        if self._grouping is not None:
            self._review(self._grouping)
        self._commitments.note_model(self._model, job.step)
        self._grouping, self._withheld, self._conflicts, job.attendance.awaited = None, {}, {}, set()
        if not job.finished:
            self._assign_groups()

    @property
    def _is_paused(self) -> bool:
        """For a step that has no groups in spite of enough workers."""
        return bool(self._cause) and self._backoff.refused

    def _available(self) -> set[str]:
        return {
            name
            for name in self._job.attendance.active
            if name in self.signed_keys and self._job.bar(name) is None
        }

    def _silent(self) -> set[str]:
        return self._job.attendance.awaited - self._job.inbox.whole.keys()

    def _saying(self, reason: str) -> list[str]:
        return [name for name, given in self._withheld.items() if given == reason]

    def _complete(self, senders: Collection[str]) -> dict[int, Group]:
        groups = self._grouping.groups if self._grouping else {}
        return {at: group for at, group in groups.items() if all(name in senders for name in group)}

    def _give_up_on(self, name: str) -> None:
        job = self._job
        if name not in job.inbox.whole:
            job.attendance.awaited.discard(name)
            job.inbox.drop(name)

    def _review(self, grouping: _Grouping) -> None:
        """Record who is now bound to which group, and who dropped out of the step that has closed."""
        job = self._job
        grouped, commitments, conflicts = grouping.keys.keys(), self._commitments, self._conflicts
        for group in grouping.groups.values():
            commitments.bound |= dict.fromkeys(set(group) - self._absent, group)
        commitments.bound |= {name: each.group for name, each in conflicts.items() if each.same_model}
        if 2 * len(conflicts) > len(grouped):
            commitments.note_repeats({name: each.group for name, each in conflicts.items()}, job.step)
        self._late = {name: until for name, until in self._late.items() if name not in grouped}
        self._late |= dict.fromkeys(grouped - self._available(), self._late_until)
        self._absent |= grouped - self._available()
        if 2 * len(self._absent) < len(grouped):  # Otherwise the fault is the job's.
            # If a key was refused, its holder may be at fault. That one is in such a group every time.
            refusing = set(self._saying("cards"))
            affected = (group for group in grouping.groups.values() if refusing.intersection(group))
            self._guard.assigner.note_dropouts(self._absent.union(*affected), job.step - 1)
        if not self._cause:
            self._backoff = RetryBackoff(job.spec.deadline, job.clock)
        elif not self.diverged:
            self._backoff.note_failure(frozenset(grouped))

    def _assign_groups(self) -> bool:
        """Whether the open step now has its groups."""
        job = self._job
        available, guard, absent = self._available(), self._guard, self._absent | self._late.keys()
        self._backoff.refused = False
        if len(available) < job.least_workers:
            return False
        if (kept := self._committed_groups(available)) is None:
            kept = self._waiting_groups(available)
        elif len(kept) < job.quorum and (not self._can_update(len(kept)) or self._waits_for(available)):
            return False
        if kept is None:
            names = guard.assigner.choose(available, job.step, job.least_workers)
        else:
            names = {name for group in kept for name in group}
        if not self._backoff.allows(frozenset(names)):
            return False
        if kept is None:
            kept = guard.assign(names, absent)
        else:
            guard.keep(kept, absent)
        groups = {at: group for at, group in enumerate(guard.suspicion.groups) if group in kept}
        self._grouping = _Grouping(
            groups, {name: self.signed_keys[name] for name in names}, guard.ranges.exponents
        )
        job.attendance.awaited, job.opened_at, self._resumed = names, job.clock(), ()
        if job.lacks_quorum:
            job.lacks_quorum = False
            job.log("quorum", f"Step {job.step} has enough workers again.")
        return True

    def _committed_groups(self, available: set[str]) -> Groups | None:
        """The groups that workers will still mask for, or None if all may be regrouped."""
        job = self._job
        commitments = self._commitments
        if self._resumed:
            # If these will not do, the workers say whether they hold to them.
            whole = tuple(group for group in self._resumed if available.issuperset(group))
            return whole if self._can_update(len(whole)) else None
        if commitments.repeating and len(whole := commitments.whole_groups(available, True)) >= job.quorum:
            return whole
        if not commitments.bound:
            return None
        whole, free = commitments.whole_groups(available, False), available - commitments.members(False)
        if len(whole) < job.quorum and len(free) >= job.spec.group_size:
            return whole + self._guard.assigner.assign(free, job.spec.group_size)
        return whole

    def _waiting_groups(self, available: set[str]) -> Groups | None:
        """The rest of the present grouping, for as long as a late worker keeps its group."""
        job = self._job
        groups, now = self._guard.suspicion.groups, job.clock()
        late = {name for name, until in self._late.items() if now < until and self._may_return(name)}
        names = self._guard.assigner.choose(available | late, job.step, job.least_workers)
        if names <= available or names != {name for group in groups for name in group}:
            return None
        whole = tuple(group for group in groups if available.issuperset(group))
        return whole if len(whole) >= job.quorum else None

    def _waits_for(self, available: set[str]) -> bool:
        """Whether a short step can still be avoided."""
        job = self._job
        patient = job.clock() < (job.opened_at or 0) + _PATIENCE * job.spec.deadline
        return patient and any(map(self._may_return, self._missing(available)))

    def _missing(self, available: set[str]) -> set[str]:
        resumed = {name for group in self._resumed for name in group}
        return (resumed | self._commitments.members(True)) - available

    def _may_return(self, name: str) -> bool:
        return name not in self._job.members.left and self._job.bar(name) is None

    def _can_update(self, groups: int) -> bool:
        return groups >= self._job.quorum or self._short.is_possible(groups)

    def _why_incomplete(self, count: int) -> str:
        words = f"It has {plural(count, 'complete group')} and needs {self._job.quorum}."
        if absent := sorted(self._absent | self._missing(self._available())):
            words += f" Nothing came from {listed(list(map(repr, absent)))}."
        return words + "".join(
            f" One says that {WITHHELD[why]}." for why in sorted({*self._withheld.values()})
        )

    def _fall_short(
        self, step: ClosedStep, complete: int, means: Sequence[torch.Tensor], garbled: Collection[int]
    ) -> torch.Tensor:
        """The update of a short step, if that lets the job regroup. Otherwise the step is void."""
        job = self._job
        self._cause = (
            "In no group did the masks cancel." if self._had_quorum else self._why_incomplete(complete)
        )
        moves = not self._had_quorum and self._can_regroup and self._short.is_possible(len(means))
        if moves:
            message = f"Step {job.step} makes a cautious update, since no groups can change without one."
            job.log("short_step", f"{message} {self._cause}", groups=len(means), quorum=job.quorum)
        else:
            job.log("void_step", f"Step {job.step} makes no update. {self._cause}")
        self._guard.skip_step(step.joined, moves)
        self._update_evidence(step, garbled)
        if not moves:
            raise QuorumError(f"Step {job.step} and those before it made no update. {self._cause}")
        return self._short.update(means)

    def _update_evidence(self, step: ClosedStep, garbled: Collection[int]) -> None:
        not_finite = self._saying("not_finite")
        if 2 * len(not_finite) >= len(step.uploads) + len(self._withheld):  # The late might say so too.
            not_finite = []
        if bad := self._guard.update_evidence(garbled, self._absent | self._late.keys(), not_finite):
            self._job.log(
                "regrouped",
                f"After step {self._job.step} all are regrouped once the model has changed, since "
                f"{plural(len(bad), 'group')} had a bad sum. Nobody is named for one grouping.",
                groups=bad,
            )
