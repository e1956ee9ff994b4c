"""The verdicts on workers, and the events that announce them."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from gradward._base.events import Event, Verdict, Worker, announce
from gradward._base.text import listed
from gradward._core.arrays import Flags, Floats, Indices
from gradward._core.guard.notices import AFTER_A_PARDON, NOTICES

NOT_FINITE, OVERFLOW = "not_finite", "overflow"
_ODD, _ORDINARY = 8, 2  # Times the typical size.


class Placement(NamedTuple):
    """Where a rank runs. It outlives a restart, which may number the ranks anew."""

    host: str
    device: str
    slot: int  # Counts the ranks that share the host and the device.


class Parts(NamedTuple):
    """For workers that span several ranks, each with tensors of its own."""

    of_tensors: Indices  # Which of a worker's ranks computes each tensor's gradient.
    ranks: Indices  # A row for each worker.
    placements: tuple[Placement, ...]  # By rank.

    def alone_with(self, position: int, sizes: Floats) -> int | None:
        """The rank that has all tensors of odd `sizes`, if most of its others are ordinary.

        A fault that another rank has passed on would reach most of them.
        """
        if len(parts := np.unique(self.of_tensors[sizes > _ODD])) != 1:
            return None
        confined = np.nanmedian(sizes[self.of_tensors == parts[0]]) < _ORDINARY
        return int(self.ranks[position, parts[0]]) if confined else None


def verdict_fields(verdict: Verdict) -> dict[str, Any]:
    return {**asdict(verdict), "parameters": list(verdict.parameters)}


def can_be_proof(verdict: Verdict) -> bool:
    """Healthy workers send values that are not finite too. Stored states may still list those as proof."""
    return verdict.kind not in (NOT_FINITE, OVERFLOW)


@dataclass
class Roster:
    """Keeps the verdicts on a guard's workers, and emits its events. Workers are given by position."""

    workers: tuple[Worker, ...]
    placements: tuple[Placement, ...] | None = None
    verdicts: dict[int, Verdict] = field(default_factory=dict)  # By position.
    proven: set[int] = field(default_factory=set)  # Those of them against whom there is proof.
    # Placements that were named in an earlier run and are not in this one, each with whether that was proof.
    # A named worker's further verdicts wait here too, since another mesh may part its ranks again.
    named_elsewhere: dict[Placement, tuple[Verdict, bool]] = field(default_factory=dict)
    emitted_once: set[str] = field(default_factory=set)  # The kinds that are not to be emitted again.
    events: list[Event] = field(default_factory=list)  # Since the last step was handed back.
    # What replays have shown of a worker's gradient in the step under way. A verdict on it says so too.
    remarks: dict[int, str] = field(default_factory=dict)
    listener: Callable[[Event], None] | None = None
    parts: Parts | None = None

    def flags(self, positions: Iterable[int]) -> Flags:
        flags = np.zeros(len(self.workers), dtype=bool)
        if chosen := list(positions):
            flags[chosen] = True
        return flags

    def names(self, positions: Iterable[int]) -> tuple[Worker, ...]:
        return tuple(self.workers[position] for position in positions)

    def format_names(self, positions: Iterable[int]) -> str:
        """The workers' names, for a message."""
        return listed([repr(name) for name in self.names(positions)])

    def heir(self, seat: Placement, verdict: Verdict) -> int | None:
        """Who now has the hardware that a saved verdict is against, if its worker was placed at `seat`.

        On another mesh, only a verdict that singles out a rank finds one.
        """
        workers = {place: position for position, place in enumerate(self.placements or ())}
        if self.parts:
            workers |= {self.parts.placements[rank]: at for (at, _), rank in np.ndenumerate(self.parts.ranks)}
        if seat in workers or (verdict.host, verdict.device) == seat[:2]:
            return workers.get(seat)
        found = {at for place, at in workers.items() if place[:2] == (verdict.host, verdict.device)}
        return found.pop() if len(found) == 1 else None

    def name(self, position: int, verdict: Verdict, consequence: str, sizes: Floats | None = None) -> None:
        """`sizes` are those of its tensors over the typical, if they are the evidence."""
        if position in self.remarks:
            verdict = replace(verdict, reason=f"{verdict.reason}. In this step, {self.remarks[position]}")
        place = self.placements and self.placements[position]
        if self.parts and sizes is not None and (rank := self.parts.alone_with(position, sizes)) is not None:
            place = self.parts.placements[rank]
            verdict = replace(verdict, reason=f"only rank {rank} of it shows the fault: {verdict.reason}")
        if place:
            verdict = replace(verdict, host=place.host, device=place.device)
        self.verdicts[position] = verdict
        self.emit("named", verdict.step, f"{verdict} {consequence}", [position], verdict_fields(verdict))

    def emit(
        self,
        kind: str,
        step: int,
        message: str,
        positions: Iterable[int] = (),
        data: dict[str, Any] | None = None,
    ) -> None:
        event = Event(kind, step, message, self.names(positions), data or {})
        self.events.append(event)
        if self.listener is not None:
            self.listener(event)
        announce(event)

    def pardon(self, position: int, step: int) -> None:
        del self.verdicts[position]
        self.proven.discard(position)
        for seat, (verdict, _) in list(self.named_elsewhere.items()):
            if self.heir(seat, verdict) == position:
                del self.named_elsewhere[seat]
        self.emitted_once -= AFTER_A_PARDON
        self.emit("pardoned", step, f"Worker {self.format_names([position])} is pardoned.", [position])

    def emit_once(self, kind: str, step: int, positions: Collection[int] = (), **details: object) -> None:
        """Emit the event of that kind in `NOTICES`, unless that has been done."""
        if kind not in self.emitted_once:
            self.emitted_once.add(kind)
            facts = {"step": step, "n": len(self.workers), "who": self.format_names(positions)}
            message = NOTICES[kind].format_map(facts | details)
            self.emit(kind, step, message, positions)

    def take_events(self) -> tuple[Event, ...]:
        events, self.events = tuple(self.events), []
        return events
