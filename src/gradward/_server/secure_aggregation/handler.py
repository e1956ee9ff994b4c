"""The server's handling of the fields and requests that only a masked job has."""

from collections.abc import Callable
from typing import Any

from gradward._base.errors import RefusedError
from gradward._server.coordination.authorizer import Peer
from gradward._server.coordination.job import Job
from gradward._server.protocol.job_spec import LEAST_SIZE, MOST_SIZE
from gradward._server.protocol.wire import Header, malformed
from gradward._server.secure_aggregation.collector import MaskedCollector
from gradward._server.secure_aggregation.keys import KeyVerifier, SignedKey
from gradward._server.secure_aggregation.ledger import Conflict
from gradward._server.secure_aggregation.masker import WITHHELD


class MaskedHandler:
    """Checks the workers' signed keys, and takes a masked gradient only from a worker whose key is current.

    A refusal with the reason `card` asks the worker for its signed key, and names the run to sign it for.
    """

    def __init__(self, job: Job, collector: MaskedCollector, verifier: Callable[[], KeyVerifier]) -> None:
        """`verifier` is called for each key, since the trusted roots can change as the job runs."""
        self._job, self._collector, self._verifier = job, collector, verifier
        self._certificates: dict[str, bytes] = {}  # The one in each worker's signed key.

    def register_key(self, peer: Peer, header: Header) -> None:
        run, own = self._job.run, peer.identity
        if header.need("run", str) != run:
            raise RefusedError(run, "card")
        # The rest of its group check it too. But if they had to refuse it, they would miss the step.
        signed = SignedKey.read(header.need("card", dict))
        if signed.certificate != own.der:  # First, since a made-up chain can be slow to check.
            raise RefusedError(run, "card")
        self._verifier().verify(signed, own.name, run)
        self._certificates[own.name] = own.der
        self._collector.register_key(own.name, signed)

    def validate(self, peer: Peer, header: Header) -> None:
        name, der = peer.identity.name, peer.identity.der
        _conflict(name, header)
        if header.get("withheld", str) not in (None, *WITHHELD):
            raise malformed("withheld gives no known reason")
        # Only the certificate of each call is checked. Another one could expire unseen, and void its group.
        is_same = self._certificates.get(name) == der
        if not is_same or self._collector.signed_keys[name].digest != header.get("card", str):
            raise RefusedError(self._job.run, "card")

    def withhold(self, name: str, header: Header) -> None:
        self._collector.withhold(name, header.need("withheld", str), _conflict(name, header))

    def assignment(self, name: str) -> dict[str, Any]:
        return self._collector.assignment(name)


def _conflict(name: str, header: Header) -> Conflict | None:
    if (fields := header.get("sent_to", dict)) is None:
        return None
    group, same_model = fields.get("group"), fields.get("same_model")
    if not isinstance(group, list) or set(map(type, group)) != {str} or type(same_model) is not bool:
        raise malformed("sent_to has a group of names, and same_model")
    if name not in group or not LEAST_SIZE <= len(set(group)) < 2 * MOST_SIZE:
        raise malformed("sent_to is no group of this worker's")
    return Conflict(tuple(sorted(set(group))), same_model)
