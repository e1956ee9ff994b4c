"""One Flower round: which nodes are asked, which replies count, and the one reply made from them."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict

from gradward._base.errors import QuorumError
from gradward._base.events import Event
from gradward._base.text import plural, printable
from gradward._core import Rule, Settings
from gradward._server.flower.arrays import Layout, MalformedError, Values, median_buffers
from gradward._server.flower.guard import RoundGuard
from gradward._server.flower.metrics import median_metrics, relative_counts, training_loss
from gradward._server.protocol.job_spec import tolerance_and_quorum
from gradward._server.protocol.rate_limits import RateLimitedLogger


def node_of(instruction: Message) -> str:
    """As text, since many readers of JSON round a number of 64 bits."""
    return str(instruction.metadata.dst_node_id)


def least_sample(rule: Rule, quorum: int | None) -> int:
    """The smallest sample on which `rule` can run."""
    return max(3, rule.needs(rule.f or 0), 2 * (rule.f or 0) + 1, quorum or 0)


@dataclass
class RoundRequest:
    """One round's messages to the sampled nodes, against which the replies are matched."""

    title: str
    log: RateLimitedLogger
    messages: list[Message] = field(default_factory=list)
    barred: set[str] = field(default_factory=set)  # Sampled, but named, and so not asked.

    def ask(
        self, messages: Sequence[Message], named: Iterable[str], rule: Rule, quorum: int | None, f: int
    ) -> None:
        """A verdict may be wrong, so named nodes are left out only as far as the rest are a quorum."""
        sample, spare = set(map(node_of, messages)), 0
        if len(sample) >= least_sample(rule, quorum):
            least = max(tolerance_and_quorum(rule, len(sample), quorum)[1], 2 * f + 1, 3)
            spare = max(len(sample) - least, 0)
        self.barred = set([node for node in named if node in sample][:spare])
        self.messages = [message for message in messages if node_of(message) not in self.barred]

    @property
    def sampled(self) -> int:
        return len({*map(node_of, self.messages), *self.barred})

    def answers(self, replies: Iterable[Message]) -> dict[str, RecordDict]:
        """Each node's first reply, in the order of the messages, which no node can choose."""
        # The grid has written each message's id into it. A reply must have both ids right.
        asked = {(node_of(each), each.metadata.message_id) for each in self.messages}
        nodes = {message_id: node for node, message_id in asked if message_id}
        found: dict[str, RecordDict] = {}
        strays = 0
        for reply in replies:
            node, message_id = str(reply.metadata.src_node_id), reply.metadata.reply_to_message_id
            known = (node, message_id) in asked or (node, "") in asked
            if reply.has_error() and (known or message_id in nodes):  # The SuperLink answers for the lost.
                self.drop(nodes.get(message_id, node), f"it is an error, {str(reply.error.reason)[:200]!r}")
            elif known and node not in found and reply.has_content():
                found[node] = reply.content
            else:
                strays += 1
        if strays:
            self.log(
                "bad_reply",
                f"{self.title}: ignored {plural(strays, 'message')} that repeated a reply, or did not "
                "answer what the sender was asked.",
            )
        return {node: found[node] for node in map(node_of, self.messages) if node in found}

    def drop(self, node: str, reason: str) -> None:
        self.log(
            "bad_reply", f"{self.title}: the reply of node {node} is unusable: {printable(reason)}.", node
        )

    def shortage(self, rule: Rule, quorum: int | None, usable: int, faulty: int = 0) -> str | None:
        """Why `usable` replies are too few, if they are. Each faulty one stands for one of the f."""
        if self.sampled < (least := least_sample(rule, quorum)):
            return (
                f"the strategy sampled {plural(self.sampled, 'node')}, and it takes {least}. Raise its "
                "min_train_nodes and min_evaluate_nodes."
            )
        f, quorum = tolerance_and_quorum(rule, self.sampled, quorum)
        needed = max(quorum - min(faulty, f), rule.needs(0))
        if usable >= needed:
            return None
        return (
            f"{usable} of the {self.sampled} sampled nodes sent a usable reply, and {needed} must. "
            f"{len(self.barred)} are named and were not asked, and {faulty} sent arrays that are "
            "malformed or not finite. Repair or add nodes, or raise the timeout."
        )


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
        guard.membership.emit(
            Event("no_quorum", step, f"{self.request.title} {fate}: {why}", data={"round": self.number})
        )


def _only_arrays(content: RecordDict) -> ArrayRecord:
    if len(records := content.array_records) != 1:
        raise MalformedError(f"it has {len(records)} ArrayRecords, not one")
    return next(iter(records.values()))
