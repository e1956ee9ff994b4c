"""Answers the workers of a masked job, which takes no row from one whose card it has not checked."""

from collections.abc import Callable
from typing import Any

from gradward._base.errors import RefusedError
from gradward._server.coordination.authorizer import Authorizer, Peer
from gradward._server.coordination.worker_handler import Exchange, Response, WorkerHandler
from gradward._server.masking.dealer import LEAST_SIZE, MOST_SIZE
from gradward._server.protocol import wire
from gradward._server.protocol.wire import Header, malformed
from gradward._server.secure_aggregation.collector import GroupCoordinator
from gradward._server.secure_aggregation.keys import KeyVerifier, SignedKey
from gradward._server.secure_aggregation.ledger import Conflict
from gradward._server.secure_aggregation.masker import WITHHELD


class MaskedHandler(WorkerHandler):
    _job: GroupCoordinator

    def __init__(
        self, coordinator: GroupCoordinator, authorizer: Authorizer, reader: Callable[[], KeyVerifier]
    ) -> None:
        """`reader` is made for each card, since the roots can change as the job runs."""
        super().__init__(coordinator, authorizer)
        self._reader = reader
        self._shown: dict[str, bytes] = {}  # The certificate in each name's card.

    def answer(self, peer: Peer, header: Header) -> Response | Exchange:
        if header.need("op", str) != "card":
            return super().answer(peer, header)
        job, own = self._job, peer.identity
        self._authorizer.need_session(peer)
        if header.need("run", str) != job.run:
            raise RefusedError(job.run, "card")
        # Its mates check it too. But if they had to refuse it, they would be the ones to miss the step.
        card = SignedKey.read(header.need("card", dict))
        if card.certificate != own.der:  # First, since a made-up chain can be slow to check.
            raise RefusedError(job.run, "card")
        self._reader().verify(card, own.name, job.run)
        self._shown[own.name] = own.der
        job.take_card(own.name, card)
        return Response(wire.encode())

    def _validate(self, peer: Peer, header: Header) -> None:
        super()._validate(
            peer, Header(wire.encode(**{k: v for k, v in header.fields.items() if k != "sent_to"}))
        )
        _conflict(peer.identity.name, header)
        if header.get("withheld", str) not in (None, *WITHHELD):
            raise malformed("withheld gives no known reason")
        # The gate checks the certificate of each call. Another could expire unseen, and spoil its group.
        name, der = peer.identity.name, peer.identity.der
        if self._shown.get(name) != der or self._job.cards[name].digest != header.get("card", str):
            raise RefusedError(self._job.run, "card")

    def _take(self, exchange: Exchange, header: Header) -> None:
        if (reason := header.get("withheld", str)) is None:
            super()._take(exchange, header)
        else:
            name = exchange.peer.identity.name
            self._job.withhold(name, reason, _conflict(name, header))
            exchange.outcome = "withheld"

    def _extras(self, name: str) -> dict[str, Any]:
        return {"masking": self._job.masking(name)}


def _conflict(name: str, header: Header) -> Conflict | None:
    if (fields := header.get("sent_to", dict)) is None:
        return None
    group, same_model = fields.get("group"), fields.get("same_model")
    if not isinstance(group, list) or set(map(type, group)) != {str} or type(same_model) is not bool:
        raise malformed("sent_to has a group of names, and same_model")
    if name not in group or not LEAST_SIZE <= len(set(group)) < 2 * MOST_SIZE:
        raise malformed("sent_to is no group of this worker's")
    return Conflict(tuple(sorted(set(group))), same_model)
