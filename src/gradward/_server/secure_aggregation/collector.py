"""The steps of a masked job. A group that lacks a member is dropped whole, and no mask is ever revealed.

Workers mask for one group at each model. So groups change only after an update, and a step that has lost its
quorum to a dropout makes a cautious one, as a *short step*.
"""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch

from gradward._base.errors import QuorumError
from gradward._base.text import listed, plural
from gradward._core.aggregation.rule import Rule
from gradward._server.coordination.coordinator import ClosedStep, Coordinator
from gradward._server.coordination.inbox import Inbox
from gradward._server.coordination.members import Members
from gradward._server.masking.dealer import Group, Groups
from gradward._server.protocol.job_spec import JobSpec
from gradward._server.protocol.limits import Clock
from gradward._server.protocol.masked.guard import COMPARABLE, GroupGuard, Sums
from gradward._server.protocol.masked.parts import changed, least_ranges, sizes_of
from gradward._server.secure_aggregation.dropouts import Commitments, RetryBackoff, ShortSteps
from gradward._server.secure_aggregation.fixed_point import TRAILER, WORD, decode
from gradward._server.secure_aggregation.keys import SignedKey
from gradward._server.secure_aggregation.ledger import FILE, Conflict
from gradward._server.secure_aggregation.masker import WITHHELD
from gradward._server.training.learner import Learner

_PATIENCE = 4  # Deadlines for which a late worker keeps its group, since each regrouping leaks.
_SOON = 1e-3


@dataclass(frozen=True)
class _Grouping:
    """What the workers of one step are told. It never changes within that step."""

    groups: dict[int, Group]  # By their place in the deal.
    cards: dict[str, SignedKey]
    exponents: list[int]


class GroupCoordinator(Coordinator):
    """The quorum and f count groups."""

    guard: GroupGuard

    def __init__(
        self, spec: JobSpec, rule: Rule, learner: Learner, guard: GroupGuard, members: Members, clock: Clock
    ) -> None:
        self._sizes = sizes_of(learner.schema)
        super().__init__(spec, rule, learner, guard, members, clock)
        self.cards: dict[str, SignedKey] = {}
        self._table: _Grouping | None = None
        self._withheld: dict[str, str] = {}
        self._conflicts: dict[str, Conflict] = {}  # What those that withheld a repeat have said of it.
        self._enough = False  # The step that has closed had its quorum.
        self._regroups = False  # Enough workers are left for one, in other groups.
        self._absent: set[str] = set()  # Those seated in the last step whose row did not come.
        self._late: dict[str, float] = {}  # Until when each keeps its group, though it has missed a step.
        self._retries, self._cause = RetryBackoff(spec.deadline, clock), ""  # Why the last step fell short.
        self._diverged = False
        self._model = learner.digest()
        self._commitments, self._short = Commitments(self._model), ShortSteps(spec.f)
        self._resumed = guard.suspicion.groups  # They may have had the model of the checkpoint.

    def take_card(self, name: str, card: SignedKey) -> None:
        """With a new key, as after its restart, a worker cannot cancel the masks of this step's group."""
        if name in self.cards and self.cards[name].key != card.key:
            self._give_up_on(name)
            self._retries.note_restart(name)
        self.cards[name] = card

    def withhold(self, name: str, reason: str, conflict: Conflict | None) -> None:
        if name not in self.inbox.whole:
            self._give_up_on(name)
            self._withheld[name] = reason
            if conflict is not None:
                self._conflicts[name] = conflict
            message = f"Worker {name!r} sent nothing in step {self.step}: {WITHHELD[reason]}."
            self.log("withheld", message, name, reason=reason)

    def masking(self, name: str) -> dict[str, Any]:
        if (table := self._table) is None or name not in table.cards:
            return {}
        group = next(group for group in table.groups.values() if name in group)
        cards = {mate: asdict(table.cards[mate]) for mate in group}
        return {"group": cards, "exponents": table.exponents, "job": self.guard.job}

    def expects(self, name: str) -> bool:
        return name in self.attendance.awaited

    def may_fetch(self, name: str, since: int) -> bool:
        """A worker without a seat follows the model, and its gradients go nowhere."""
        if self.closing or self.finished:
            return not self.closing
        if self._table is None or name in self.inbox.whole:
            return False
        return self.expects(name) or (name not in self._table.cards and since < self.step)

    @property
    def phase(self) -> object:
        return self.lacks_quorum, self._table is None

    def seconds_left(self) -> float | None:
        if self._is_idle() or self._opened is None:
            return None
        left = self._opened + self.spec.deadline - self.clock()
        patience = left + (_PATIENCE - 1) * self.spec.deadline
        if self._table is None:
            if self._starting and left > 0 and len(self._available()) + self._barred < self.spec.planned:
                return left
            if self._seat():
                return self.seconds_left()
            if len(self._available()) < self.least_workers:
                return self._starve(left)
            if self._is_paused:
                self._starve(0)
                return max(self._retries.seconds_left, _SOON)
            return patience if patience > 0 else self._starve(0)
        silent = self.attendance.awaited - self.inbox.whole.keys()
        if self._received >= self.quorum:
            return self._until_closing(left) if silent else 0
        self._quorate = None
        if len(self._available() - silent) < self.least_workers:
            return self._starve(left)
        if not silent or patience > 0:
            return patience if silent else 0
        there = self._available() - silent
        groups = len(self._complete(there)) + len(there - self._table.cards.keys()) // self.spec.group_size
        return 0 if self._can_move(groups) else self._starve(0)

    def close_step(self) -> ClosedStep:
        self._absent = set(self._table.cards if self._table else ()).difference(self.inbox.whole)
        self._enough = self._received >= self.quorum
        refusing = set(self._saying("cards"))  # One bad key may be the cause, and then they will do.
        left = len(self._available() - (self._absent - refusing)) - bool(refusing)
        self._regroups = left >= self.least_workers and len(self._conflicts) <= len(self.inbox.whole)
        self.lacks_quorum &= self._enough
        return super().close_step()

    def compute(self, batch: ClosedStep) -> None:
        super().compute(batch)
        self._model = self.learner.digest()

    def open_step(self) -> None:
        opened = self._opened or 0
        super().open_step()
        if self._table is not None:
            self._look_back(self._table, opened)
        self._commitments.note_model(self._model, self.step)
        self._table, self._withheld, self._conflicts, self.attendance.awaited = None, {}, {}, set()
        if not self.finished:
            self._seat()

    def status(self) -> dict[str, Any]:
        return super().status() | {"groups": tuple(self._table.groups.values()) if self._table else []}

    @property
    def _received(self) -> int:
        return len(self._complete(self.inbox.whole))

    @property
    def _has_diverged(self) -> bool:
        return self._diverged

    @property
    def _is_paused(self) -> bool:
        """For a step that could not be seated in spite of enough workers."""
        return bool(self._cause) and self._retries.refused

    def _suffice(self, names: Collection[str]) -> bool:
        """A verdict may be wrong, so none takes a job below the groups that can outvote a bad one."""
        least = COMPARABLE * self.spec.group_size
        return super()._suffice(names) and (len(names) >= least or self.spec.planned < least)

    def _new_inbox(self) -> Inbox:
        return Inbox(torch.float32, sum(self._sizes) + TRAILER, 0, self.spec.planned)

    def _await(self, name: str) -> None:
        """Only a seat does that."""

    def _available(self) -> set[str]:
        return {name for name in self.attendance.active if name in self.cards and self.bar(name) is None}

    def _give_up_on(self, name: str) -> None:
        if name not in self.inbox.whole:
            self.attendance.awaited.discard(name)
            self.inbox.drop(name)

    def _saying(self, reason: str) -> list[str]:
        return [name for name, given in self._withheld.items() if given == reason]

    def _look_back(self, table: _Grouping, opened: float) -> None:
        seated, commitments, conflicts = table.cards.keys(), self._commitments, self._conflicts
        for group in table.groups.values():
            commitments.bound |= dict.fromkeys(set(group) - self._absent, group)
        commitments.bound |= {name: each.group for name, each in conflicts.items() if each.same_model}
        if 2 * len(conflicts) > len(seated):
            commitments.note_repeats({name: each.group for name, each in conflicts.items()}, self.step)
        self._late = {name: until for name, until in self._late.items() if name not in seated}
        self._late |= dict.fromkeys(seated - self._available(), opened + _PATIENCE * self.spec.deadline)
        self._absent |= seated - self._available()
        if 2 * len(self._absent) < len(seated):  # Otherwise the fault is the job's.
            # If a key was refused, its holder may be at fault. That one is in such a group every time.
            refusing = set(self._saying("cards"))
            mates = (group for group in table.groups.values() if refusing.intersection(group))
            self.guard.dealer.note_dropouts(self._absent.union(*mates), self.step - 1)
        if not self._cause:
            self._retries = RetryBackoff(self.spec.deadline, self.clock)
        elif not self._diverged:
            self._retries.note_failure(frozenset(seated))

    def _seat(self) -> bool:
        available, guard, absent = self._available(), self.guard, self._absent | self._late.keys()
        self._retries.refused = False
        if len(available) < self.least_workers:
            return False
        if (kept := self._committed_groups(available)) is None:
            kept = self._waiting_groups(available)
        elif len(kept) < self.quorum and (not self._can_move(len(kept)) or self._waits_for(available)):
            return False
        if kept is None:
            names = guard.dealer.choose(available, self.step, self.least_workers)
        else:
            names = {name for group in kept for name in group}
        if not self._retries.allows(frozenset(names)):
            return False
        if kept is None:
            kept = guard.seat(names, absent)
        else:
            guard.keep(kept, absent)
        groups = {at: group for at, group in enumerate(guard.suspicion.groups) if group in kept}
        self._table = _Grouping(groups, {name: self.cards[name] for name in names}, guard.ranges.exponents)
        self.attendance.awaited, self._opened, self._resumed = names, self.clock(), ()
        if self.lacks_quorum:
            self.lacks_quorum = False
            self.log("quorum", f"Step {self.step} has enough workers again.")
        return True

    def _committed_groups(self, available: set[str]) -> Groups | None:
        """The groups that workers will still mask for, or None if they may all be dealt anew."""
        commitments = self._commitments
        if self._resumed:
            # If these will not do, the workers say whether they hold to them.
            whole = tuple(group for group in self._resumed if available.issuperset(group))
            return whole if self._can_move(len(whole)) else None
        if commitments.repeating and len(whole := commitments.whole_groups(available, True)) >= self.quorum:
            return whole
        if not commitments.bound:
            return None
        whole, free = commitments.whole_groups(available, False), available - commitments.members(False)
        if len(whole) < self.quorum and len(free) >= self.spec.group_size:
            return whole + self.guard.dealer.deal(free, self.spec.group_size)
        return whole

    def _waiting_groups(self, available: set[str]) -> Groups | None:
        """The rest of the present deal, for as long as a late worker keeps its group."""
        deal, now = self.guard.suspicion.groups, self.clock()
        late = {name for name, until in self._late.items() if now < until and self._may_return(name)}
        names = self.guard.dealer.choose(available | late, self.step, self.least_workers)
        if names <= available or names != {name for group in deal for name in group}:
            return None
        whole = tuple(group for group in deal if available.issuperset(group))
        return whole if len(whole) >= self.quorum else None

    def _waits_for(self, available: set[str]) -> bool:
        """Whether a short step can still be avoided."""
        patient = self.clock() < (self._opened or 0) + _PATIENCE * self.spec.deadline
        return patient and any(map(self._may_return, self._missing(available)))

    def _missing(self, available: set[str]) -> set[str]:
        resumed = {name for group in self._resumed for name in group}
        return (resumed | self._commitments.members(True)) - available

    def _may_return(self, name: str) -> bool:
        return name not in self.members.left and self.bar(name) is None

    def _can_move(self, groups: int) -> bool:
        return groups >= self.quorum or self._short.is_possible(groups)

    def _complete(self, senders: Collection[str]) -> dict[int, Group]:
        groups = self._table.groups if self._table else {}
        return {at: group for at, group in groups.items() if all(name in senders for name in group)}

    def _shortage(self) -> str:
        available, silent = self._available(), self.attendance.awaited - self.inbox.whole.keys()
        if len(available - silent) < self.least_workers:
            return (
                f"No quorum at step {self.step}: it needs {plural(self.quorum, 'complete group')} of "
                f"{self.spec.group_size}, and has {self._received}. Workers that are there: "
                f"{len(available)}. No update is made until the groups are complete. Start or repair "
                "workers, or raise the deadline."
            )
        message = f"No quorum at step {self.step}: no other groups would do."
        missing = listed(list(map(repr, sorted(silent | self._missing(available)))))
        if self._table is None and self._is_paused:
            return (
                f"{message} The last step fell short. {self._cause} The job tries again when a worker joins, "
                f"leaves or is restarted, or in {max(self._retries.seconds_left, 0):.0f} s."
            )
        if missing:
            message += f" These groups lack {missing}: start or repair what is missing."
        return (
            f"{message} Workers mask for only one group at each model. To override that, stop the server and "
            f"all workers, delete {FILE} from each worker's credentials folder, and start them again. The "
            "server can then subtract the sums, and so learn single gradients."
        )

    def _incomplete(self, count: int) -> str:
        words = f"It has {plural(count, 'complete group')} and needs {self.quorum}."
        if absent := sorted(self._absent | self._missing(self._available())):
            words += f" Nothing came from {listed(list(map(repr, absent)))}."
        return words + "".join(
            f" One says that {WITHHELD[why]}." for why in sorted({*self._withheld.values()})
        )

    def _judge(self, batch: ClosedStep) -> tuple[torch.Tensor, torch.Tensor]:
        complete, guard, exponents = self._complete(batch.uploads), self.guard, self.guard.ranges.exponents
        words, width = self.inbox.rows.numpy().view(WORD), sum(self.learner.schema.sizes.values())
        slots = {at: [batch.uploads[name].slot for name in group] for at, group in complete.items()}
        opens = self._enough or self._regroups
        found = {at: decode([words[s] for s in slots[at]], self._sizes, exponents) for at in slots if opens}
        sound = {at: decoded for at, decoded in found.items() if decoded is not None}
        self._diverged = 2 * len(self._saying("not_finite")) > max(self.spec.planned, len(self._available()))
        if not (self._enough and sound):
            means_only = [self.inbox.rows[slots[at][0], :width] for at in sound]
            return self._fall_short(batch, len(complete), means_only, found.keys() - sound.keys())
        self._cause = ""
        if len(sound) < COMPARABLE:
            message = f"Step {self.step} has {plural(len(sound), 'group')}, too few to tell a bad one."
            advice = "An attack could go unseen. Add workers, or set guard.f so that such a step waits."
            self.log("few_groups", f"{message} {advice}", groups=len(sound))
        means, matrix = {at: slots[at][0] for at in sound}, self.inbox.rows[:, :width]
        losses = {at: decoded.loss for at, decoded in sound.items() if decoded.loss is not None}
        reference = self._reference(matrix, means.values()).float() if self._rule.needs_reference else None
        sums = Sums(matrix, means, losses, found.keys() - sound.keys())
        update = guard.judge(batch.seats, sums, self.learner.rate, reference)
        buffers = self.learner.schema.tensors("buffer")
        guard.ranges.follow([decoded.peaks for decoded in sound.values()], least_ranges(buffers))
        self._weigh(batch, sums.garbled)
        self._short.remember(update)
        return update, changed(buffers, self.inbox.rows[list(means.values()), width:-TRAILER])

    def _fall_short(
        self, batch: ClosedStep, complete: int, means: Sequence[torch.Tensor], garbled: Collection[int]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A short step if that lets the job regroup, and otherwise a void one."""
        self._cause = "In no group did the masks cancel." if self._enough else self._incomplete(complete)
        moves = not self._enough and self._regroups and self._short.is_possible(len(means))
        if moves:
            message = f"Step {self.step} makes a cautious update, since no groups can change without one."
            self.log("short_step", f"{message} {self._cause}", groups=len(means), quorum=self.quorum)
        else:
            self.log("void_step", f"Step {self.step} makes no update. {self._cause}")
        self.guard.pass_over(batch.seats, moves)
        self._weigh(batch, garbled)
        if not moves:
            raise QuorumError(f"Step {self.step} and those before it made no update. {self._cause}")
        unchanged = torch.zeros(1, self.inbox.rows.shape[1] - sum(self.learner.schema.sizes.values()))
        buffers = changed(self.learner.schema.tensors("buffer"), unchanged)
        return self._short.update(means), buffers

    def _weigh(self, batch: ClosedStep, garbled: Collection[int]) -> None:
        not_finite = self._saying("not_finite")
        if 2 * len(not_finite) >= len(batch.uploads) + len(self._withheld):  # The late might say so too.
            not_finite = []
        if spoilt := self.guard.weigh(garbled, self._absent | self._late.keys(), not_finite):
            self.log(
                "regrouped",
                f"After step {self.step} all are regrouped once the model has changed, since "
                f"{plural(len(spoilt), 'group')} had a bad sum. Nobody is named for one grouping.",
                groups=spoilt,
            )
