"""One round of training: from the nodes' replies to the one reply that the user's strategy sees."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict

from gradward._base.errors import QuorumError
from gradward._base.events import Event
from gradward._core.guard.settings import Settings
from gradward._server.flower.arrays import Layout, MalformedError, Values, median_buffers
from gradward._server.flower.guard import RoundGuard
from gradward._server.flower.metrics import median_metrics, relative_counts, training_loss
from gradward._server.flower.request import RoundRequest


@dataclass(frozen=True)
class Aggregate:
    """The one reply that stands for a round, and the median buffers in it."""

    content: RecordDict
    buffers: Values


@dataclass(frozen=True)
class TrainingRound:
    """A round that has been sent out, and the global model that it started from."""

    number: int
    request: RoundRequest
    layout: Layout
    model: Values
    settings: Settings
    quorum: int | None

    def aggregate(self, guard: RoundGuard, replies: Iterable[Message], count_key: str) -> Aggregate | None:
        """Aggregate the replies. None if the round is skipped, or if the guard only watches."""
        answers, step, watching = (
            self.request.answers(replies),
            guard.membership.steps,
            self.settings.action == "watch",
        )
        rows, slots, buffers = self.layout.blank_rows(len(answers) + 1), {}, {}
        for slot, (node, content) in enumerate(answers.items(), 1):
            try:
                buffers[node] = self.layout.read(_only_arrays(content), self.model, rows[slot])
                slots[node] = slot
            except MalformedError as error:
                self.request.drop(node, str(error))
        sound = [node for node, slot in slots.items() if np.isfinite(rows[slot]).all()]
        if why := self.request.shortage(
            self.settings.rule, self.quorum, len(sound), len(answers) - len(sound)
        ):
            guard.membership.skip_step()  # So that steps go on matching rounds.
            self._skip(guard, step, why)
            return None
        shards = relative_counts({node: answers[node] for node in sound}, count_key)
        losses = {node: loss for node in sound if (loss := training_loss(answers[node])) is not None}
        try:
            update = guard.aggregate(rows, slots, self.request.barred, losses, shards)
        except QuorumError as error:
            self._skip(guard, step, str(error))
            return None
        if watching:
            return None
        # Named nodes that were asked have a vote, or wrong verdicts could leave the honest in a minority.
        contents, middle = [answers[node] for node in sound], median_buffers([buffers[n] for n in sound])
        name = statistics.mode(next(iter(content.array_records)) for content in contents)
        content = RecordDict({**median_metrics(contents, count_key)})
        content[name] = self.layout.record(self.layout.moved(self.model, update) | middle)
        return Aggregate(content, middle)

    def _skip(self, guard: RoundGuard, step: int, why: str) -> None:
        fate = "was not judged" if self.settings.action == "watch" else "was skipped, and the model stays"
        guard.membership.tell(
            Event("no_quorum", step, f"{self.request.title} {fate}: {why}", data={"round": self.number})
        )


def _only_arrays(content: RecordDict) -> ArrayRecord:
    if len(records := content.array_records) != 1:
        raise MalformedError(f"it has {len(records)} ArrayRecords, not one")
    return next(iter(records.values()))
