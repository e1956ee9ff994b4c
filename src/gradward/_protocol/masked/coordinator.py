"""The steps of a masked job. A group that lacks a member is dropped whole, and no mask is ever revealed."""

from collections.abc import Collection, Hashable
from dataclasses import asdict, dataclass
from typing import Any

import torch

from gradward._aggregation.aggregate import listed
from gradward._aggregation.rule import Rule
from gradward._errors import QuorumError
from gradward._masking.dealer import Groups
from gradward._masking.fixed_point import TRAILER, WORD, decode
from gradward._protocol.coordinator import Batch, Coordinator
from gradward._protocol.inbox import Inbox
from gradward._protocol.learner import Learner
from gradward._protocol.limits import Clock
from gradward._protocol.masked import parts
from gradward._protocol.masked.cards import Card
from gradward._protocol.masked.guard import GroupGuard, Sums
from gradward._protocol.masked.masker import WITHHELD
from gradward._protocol.masked.retries import Retries
from gradward._protocol.members import Members
from gradward._protocol.terms import Terms
from gradward._text import plural

_MOST_DOUBLINGS = 3  # Of the deadline.
_LONGEST_STAY = 256
_SOON = 1e-3
_ANY_DEAL = "any new deal"


@dataclass(frozen=True)
class _Table:
    """What the workers of one step are told. It never changes within that step."""

    groups: Groups
    cards: dict[str, Card]
    exponents: list[int]
    seating: Hashable  # What has been tried, if the step is void.


class GroupCoordinator(Coordinator):
    """The quorum and f count groups."""

    guard: GroupGuard

    def __init__(
        self, terms: Terms, rule: Rule, learner: Learner, guard: GroupGuard, members: Members, clock: Clock
    ) -> None:
        self._sizes = parts.sizes_of(learner.blueprint)
        super().__init__(terms, rule, learner, guard, members, clock)
        self.cards: dict[str, Card] = {}
        self._table: _Table | None = None
        self._withheld: dict[str, str] = {}
        self._enough = False  # The step that has closed had its quorum.
        self._absent: set[str] = set()  # Those seated in the last step whose row did not come.
        self._retries, self._cause = Retries(terms.deadline, clock), ""  # Why the last step was void.
        self._diverged = False
        self._repeating = False  # Most workers have the very gradient that they have sent in another group.
        self._stay, self._stay_until = 1, 0  # In steps, with the groups that were brought back for that.

    def take_card(self, name: str, card: Card) -> None:
        """With a new key, as after its restart, a worker cannot cancel the masks of this step's group."""
        if name in self.cards and self.cards[name].key != card.key:
            self._give_up_on(name)
            self._retries.note_restart(name)
        self.cards[name] = card

    def withhold(self, name: str, reason: str) -> None:
        if name not in self.inbox.whole:
            self._give_up_on(name)
            self._withheld[name] = reason
            message = f"Worker {name!r} sent nothing in step {self.step}: {WITHHELD[reason]}."
            self.cry("withheld", message, name, reason=reason)

    def masking(self, name: str) -> dict[str, Any]:
        if (table := self._table) is None or name not in table.cards:
            return {}
        group = next(group for group in table.groups if name in group)
        return {"group": {mate: asdict(table.cards[mate]) for mate in group}, "exponents": table.exponents}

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
        return self.starved, self._table is None

    def seconds_left(self) -> float | None:
        if self._is_idle() or self._opened is None:
            return None
        left = self._opened + self.terms.deadline - self.clock()
        if self._table is None:
            if self._starting and left > 0 and len(self._available()) + self._barred < self.terms.planned:
                return left
            if self._seat():
                return self.terms.deadline
            if not self._paused:
                return self._starve(left)
            self._starve(0)
            return max(self._retries.seconds_left, _SOON)
        silent = self.attendance.awaited - self.inbox.whole.keys()
        if self._received >= self.quorum:
            return self._until_closing(left) if silent else 0
        self._quorate = None
        if len(self._available() - silent) < self.least_workers:
            return self._starve(left)
        # Other groups would do. In case it is the deadline that is too short, each void step doubles it.
        more = self.terms.deadline * (2 ** min(self._void_steps, _MOST_DOUBLINGS) - 1)
        return max(left + more, 0) if silent else 0

    def close_step(self) -> Batch:
        self._absent = set(self._table.cards if self._table else ()).difference(self.inbox.whole)
        if (count := self._received) < self.quorum:
            self.starved = False
        elif count < 3 <= self.terms.planned // self.terms.group_size:
            message = f"Step {self.step} has {plural(count, 'group')}, too few to outvote a bad one."
            self.cry("few_groups", f"{message} Add workers, or set guard.f so that such a step waits.")
        self._enough = count >= self.quorum
        return super().close_step()

    def open_step(self) -> None:
        super().open_step()
        if self._table is not None:
            self._look_back(self._table)
        self._table, self._withheld, self.attendance.awaited = None, {}, set()
        if not self.finished:
            self._seat()

    def status(self) -> dict[str, Any]:
        return super().status() | {"groups": self._table.groups if self._table else []}

    @property
    def _received(self) -> int:
        return len(self._complete(self.inbox.whole))

    @property
    def _has_diverged(self) -> bool:
        return self._diverged

    @property
    def _paused(self) -> bool:
        """For a step that could not be seated: whether that was in spite of enough workers."""
        return self._table is None and self._void_steps > 0 and len(self._available()) >= self.least_workers

    def _new_inbox(self) -> Inbox:
        return Inbox(torch.float32, sum(self._sizes) + TRAILER, 0, self.terms.planned)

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

    def _look_back(self, table: _Table) -> None:
        guard, seated = self.guard, table.cards.keys()
        self._absent |= seated - self._available()
        if 2 * len(self._absent) < len(seated):  # Otherwise the fault is the job's.
            # If a key was refused, its holder may be at fault. That one is in such a group every time.
            refusing = set(self._saying("cards"))
            mates = (group for group in table.groups if refusing.intersection(group))
            guard.dealer.note_dropouts(self._absent.union(*mates), self.step - 1)
        if not self._void_steps:
            self._retries = Retries(self.terms.deadline, self.clock)
            self._repeating &= self.step < self._stay_until
        elif 2 * len(self._saying("repeat")) > len(seated):
            guard.earlier = [groups for groups in guard.earlier if not {*table.groups} <= {*groups}]
            # After a restart the gradients repeat for as long as the steps do, so each stay is longer.
            self._repeating, self._stay_until = True, self.step + self._stay
            self._stay = min(2 * self._stay, _LONGEST_STAY)
            self._retries.note_failure(_ANY_DEAL, for_good=True)
        elif not self._diverged:
            self._retries.note_failure(table.seating)

    def _earlier_groups(self, available: set[str]) -> Groups:
        """Workers send a gradient again to the group that has had it, since that shows nothing new."""
        for groups in self.guard.earlier if self._repeating else ():
            whole = tuple(group for group in groups if available.issuperset(group))
            if len(whole) >= self.quorum and self._retries.allows(whole):
                return whole
        return ()

    def _seat(self) -> bool:
        available, guard = self._available(), self.guard
        if len(available) < self.least_workers:
            return False
        seating: Hashable
        if groups := self._earlier_groups(available):
            seating = guard.bring_back(groups, self._absent)
        else:
            names = guard.dealer.choose(available, self.step, self.least_workers)
            if not self._retries.allows(seating := _ANY_DEAL if self._repeating else frozenset(names)):
                return False
            old_model = self._void_steps or (self._starting and guard.earlier)
            groups = guard.seat(names, self._absent, not old_model)
        cards = {name: self.cards[name] for group in groups for name in group}
        self._table = _Table(groups, cards, guard.ranges.exponents, seating)
        self.attendance.awaited, self._opened = set(cards), self.clock()
        if self.starved:
            self.starved = False
            self.cry("quorum", f"Step {self.step} has enough workers again.")
        return True

    def _complete(self, senders: Collection[str]) -> dict[int, tuple[str, ...]]:
        groups = self._table.groups if self._table else ()
        return {at: group for at, group in enumerate(groups) if all(name in senders for name in group)}

    def _shortage(self) -> str:
        if self._paused:
            return (
                f"No quorum at step {self.step}: the last step was void, and no other groups would do. "
                f"{self._cause}{self._way_out()} The job tries again when a worker joins, leaves or is "
                f"restarted, or in {max(self._retries.seconds_left, 0):.0f} s."
            )
        return (
            f"No quorum at step {self.step}: it needs {plural(self.quorum, 'complete group')} of "
            f"{self.terms.group_size}, and has {self._received}. Workers that are there: "
            f"{len(self._available())}. No update is made until the groups are complete. Start or repair "
            "workers, or raise the deadline."
        )

    def _way_out(self) -> str:
        if not self._repeating:
            return ""
        names = {name for groups in self.guard.earlier[:1] for group in groups for name in group}
        missing = [repr(name) for name in sorted(names - self._available())]
        return (
            f" The earlier groups lack {listed(missing)}." if missing else ""
        ) + " Draw a new batch for each step, or stop all workers and start them again, and accept that leak."

    def _incomplete(self, count: int) -> str:
        words = f"It has {plural(count, 'complete group')} and needs {self.quorum}."
        words += f" Nothing came from {listed([repr(name) for name in sorted(self._absent)])}."
        return words + "".join(
            f" One says that {WITHHELD[why]}." for why in sorted({*self._withheld.values()})
        )

    def _judge(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        complete, guard, exponents = self._complete(batch.uploads), self.guard, self.guard.ranges.exponents
        words, width = self.inbox.rows.numpy().view(WORD), sum(self.learner.blueprint.sizes.values())
        slots = {at: [batch.uploads[name].slot for name in group] for at, group in complete.items()}
        found = {
            at: decode([words[s] for s in slots[at]], self._sizes, exponents) for at in slots if self._enough
        }
        sound = {at: decoded for at, decoded in found.items() if decoded is not None}
        self._diverged = 2 * len(self._saying("not_finite")) > max(self.terms.planned, len(self._available()))
        if not sound:
            self._cause = "In no group did the masks cancel." if found else self._incomplete(len(complete))
            self.cry("void_step", f"Step {self.step} makes no update. {self._cause}")
            guard.pass_over(batch.seats)
            self._weigh(batch, found.keys())
            raise QuorumError(f"Step {self.step} and those before it made no update. {self._cause}")
        means, matrix = {at: slots[at][0] for at in sound}, self.inbox.rows[:, :width]
        losses = {at: decoded.loss for at, decoded in sound.items() if decoded.loss is not None}
        reference = self._reference(matrix, means.values()).float() if self._rule.needs_reference else None
        sums = Sums(matrix, means, losses, found.keys() - sound.keys())
        update = guard.judge(batch.seats, sums, self.learner.rate, reference)
        buffers = self.learner.blueprint.tensors("buffer")
        guard.ranges.follow([decoded.peaks for decoded in sound.values()], parts.least_ranges(buffers))
        self._weigh(batch, sums.garbled)
        return update, parts.changed(buffers, self.inbox.rows[list(means.values()), width:-TRAILER])

    def _weigh(self, batch: Batch, garbled: Collection[int]) -> None:
        not_finite = self._saying("not_finite")
        if 2 * len(not_finite) >= len(batch.uploads) + len(self._withheld):  # The late might say so too.
            not_finite = []
        if spoilt := self.guard.weigh(garbled, self._absent, not_finite):
            self.cry(
                "regrouped",
                f"After step {self.step} all are regrouped, since {plural(len(spoilt), 'group')} had a bad "
                "sum. Nobody is named for one grouping.",
                groups=spoilt,
            )
