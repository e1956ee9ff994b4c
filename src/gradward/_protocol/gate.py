"""Decides, on every request, whether its sender may be here."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gradward._attestation import Attested, Challenge, Policy
from gradward._errors import RefusedError
from gradward._identity import Identity
from gradward._protocol.limits import Clock, Crier
from gradward._protocol.members import Members
from gradward._protocol.terms import Terms

_CHALLENGE_SECONDS = 600  # A real chip is slow, and several workers may queue for it.


@dataclass(frozen=True)
class Peer:
    """The other end of a connection, whose certificate TLS has verified."""

    certificate: bytes
    address: str

    @property
    def identity(self) -> Identity:
        return Identity.of(self.certificate)


def busy() -> RefusedError:
    return RefusedError("The server is busy. Try again shortly.", "busy")


@contextlib.contextmanager
def _attesting() -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        raise RefusedError(str(error), f"attestation:{error.reason}") from None


class Gate:
    """`check` refuses a certificate that has expired or was revoked. `bar` says why a name is barred."""

    def __init__(
        self,
        terms: Terms,
        members: Members,
        check: Callable[[bytes], object],
        bar: Callable[[str], str | None],
        policy: Policy | None,
        cry: Crier,
        clock: Clock,
    ) -> None:
        self._terms, self._members, self._check, self._bar = terms, members, check, bar
        self.policy, self._cry, self._clock = policy, cry, clock
        self.operators: set[str] = set()  # Those seen so far.
        self._challenges: dict[str, tuple[Challenge, float]] = {}
        # For a name, the key that attested, what it showed, and until when that holds.
        self._attested: dict[str, tuple[str, Attested, float]] = {}

    def is_decoy(self, name: str) -> bool:
        return name in self._terms.decoys or name in self._members.decoys

    def role(self, peer: Peer) -> str:
        """`worker` or `operator`. Anyone else is refused."""
        terms, identity = self._terms, peer.identity
        name = identity.name
        if self.is_decoy(name):
            self._cry(
                "honeypot",
                f"The decoy credentials {name!r} were used from {peer.address}. Someone has read them where "
                "they were planted: treat that place as broken into.",
                name,
                address=peer.address,
                serial=f"{identity.serial:x}",
            )
            raise busy()  # What a real worker may hear too.
        self._check(peer.certificate)
        if identity.role == "operator" or (identity.role is None and name in terms.operators):
            self.operators.add(name)
            return "operator"
        known = name in terms.listed or name in self._members.admitted
        if identity.role == "server" or not (known or (identity.role == "worker" and not terms.listed)):
            raise RefusedError(
                f"{name!r} is not a worker of this job. List it under workers in job.toml, or run "
                "`gradward admin admit`.",
                "not_listed",
            )
        if (why := self._bar(name)) is not None:
            raise RefusedError(
                f"Worker {name!r} is barred from this job: {why} An operator can run `gradward admin "
                "pardon`.",
                "barred",
            )
        return "worker"

    def attestation(self, name: str) -> Attested | None:
        _, attested, until = self._attested.get(name, ("", None, 0.0))
        return attested if self._clock() < until else None

    def need_attestation(self, identity: Identity) -> None:
        if self.policy is None:
            return
        if self.attestation(identity.name) is None or self._attested[identity.name][0] != identity.key_id:
            raise RefusedError(self.policy.kind, "attest")

    def challenge(self, identity: Identity, offer: Mapping[str, Any]) -> Mapping[str, Any]:
        verifier = self._policy().verifier
        with _attesting():
            challenge = verifier.challenge(identity.name, identity.der, offer)
        self._challenges[identity.name] = challenge, self._clock() + _CHALLENGE_SECONDS
        return challenge.message

    def verify(self, identity: Identity, evidence: Mapping[str, Any]) -> None:
        policy, name = self._policy(), identity.name
        challenge, until = self._challenges.pop(name, (None, 0.0))
        if challenge is None or self._clock() > until:
            raise RefusedError(policy.kind, "attest")
        before = self._attested.pop(name, (None, None))[1]
        with _attesting():
            attested = policy.verifier.verify(challenge, identity.der, evidence)
        self._attested[name] = identity.key_id, attested, self._clock() + policy.every
        if attested != before:
            proof = "attested by its TPM" if attested.hardware else "self-reported, which proves nothing"
            self._cry(
                "attested",
                f"The code of worker {name!r} is as the policy wants: {proof}.",
                name,
                method=attested.kind,
                measurement=str(attested.measurement),
                machine=attested.machine,
            )

    def _policy(self) -> Policy:
        if self.policy is None:
            raise RefusedError("This job asks for no attestation.", "no_policy")
        return self.policy
