"""Answers the workers of a masked job, which takes no row from one whose card it has not checked."""

from collections.abc import Callable
from typing import Any

from gradward._base.errors import RefusedError
from gradward._server.masking.dealer import LEAST_SIZE, MOST_SIZE
from gradward._server.masking.ledger import Conflict
from gradward._server.protocol import wire
from gradward._server.protocol.desk import Answer, Desk, Exchange
from gradward._server.protocol.gate import Gate, Peer
from gradward._server.protocol.masked.cards import Card, CardReader
from gradward._server.protocol.masked.coordinator import GroupCoordinator
from gradward._server.protocol.masked.masker import WITHHELD
from gradward._server.protocol.wire import Head, malformed


class GroupDesk(Desk):
    _job: GroupCoordinator

    def __init__(self, coordinator: GroupCoordinator, gate: Gate, reader: Callable[[], CardReader]) -> None:
        """`reader` is made for each card, since the roots can change as the job runs."""
        super().__init__(coordinator, gate)
        self._reader = reader
        self._shown: dict[str, bytes] = {}  # The certificate in each name's card.

    def answer(self, peer: Peer, head: Head) -> Answer | Exchange:
        if head.need("op", str) != "card":
            return super().answer(peer, head)
        job, own = self._job, peer.identity
        self._gate.need_session(peer)
        if head.need("run", str) != job.run:
            raise RefusedError(job.run, "card")
        # Its mates check it too. But if they had to refuse it, they would be the ones to miss the step.
        card = Card.read(head.need("card", dict))
        if card.certificate != own.der:  # First, since a made-up chain can be slow to check.
            raise RefusedError(job.run, "card")
        self._reader().verify(card, own.name, job.run)
        self._shown[own.name] = own.der
        job.take_card(own.name, card)
        return Answer(wire.encode())

    def _vet(self, peer: Peer, head: Head) -> None:
        super()._vet(peer, Head(wire.encode(**{k: v for k, v in head.fields.items() if k != "sent_to"})))
        _conflict(peer.identity.name, head)
        if head.get("withheld", str) not in (None, *WITHHELD):
            raise malformed("withheld gives no known reason")
        # The gate checks the certificate of each call. Another could expire unseen, and spoil its group.
        name, der = peer.identity.name, peer.identity.der
        if self._shown.get(name) != der or self._job.cards[name].digest != head.get("card", str):
            raise RefusedError(self._job.run, "card")

    def _take(self, exchange: Exchange, head: Head) -> None:
        if (reason := head.get("withheld", str)) is None:
            super()._take(exchange, head)
        else:
            name = exchange.peer.identity.name
            self._job.withhold(name, reason, _conflict(name, head))
            exchange.outcome = "withheld"

    def _extras(self, name: str) -> dict[str, Any]:
        return {"masking": self._job.masking(name)}


def _conflict(name: str, head: Head) -> Conflict | None:
    if (fields := head.get("sent_to", dict)) is None:
        return None
    group, same_model = fields.get("group"), fields.get("same_model")
    if not isinstance(group, list) or set(map(type, group)) != {str} or type(same_model) is not bool:
        raise malformed("sent_to has a group of names, and same_model")
    if name not in group or not LEAST_SIZE <= len(set(group)) < 2 * MOST_SIZE:
        raise malformed("sent_to is no group of this worker's")
    return Conflict(tuple(sorted(set(group))), same_model)
