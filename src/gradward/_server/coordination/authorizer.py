"""Authorizes each request by its certificate, the job's members and the attestation policy."""

import contextlib
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gradward._base.errors import RefusedError
from gradward._server.attestation.messages import Attested, Challenge, Channel
from gradward._server.attestation.policy import Policy
from gradward._server.coordination.job import Job
from gradward._server.identity.identity import Identity
from gradward._server.protocol.rate_limits import Clock

_CHALLENGE_SECONDS = 600  # A real chip is slow, and several workers may queue for it.
TAKEOVER_SECONDS = 20.0  # The least silence after which another process may take over a name.
_MOST_EACH = 8  # For one name: so many sessions that hold it or once did, and as many others.


@dataclass(frozen=True)
class Peer:
    """The other end of a connection, whose certificate TLS has verified."""

    certificate: bytes
    address: str
    session: str = field(default="", repr=False)  # The secret token of the process that calls.

    @property
    def identity(self) -> Identity:
        return Identity.of(self.certificate)


def busy() -> RefusedError:
    return RefusedError("The server is busy. Try again shortly.", "busy")


def _second_process(name: str) -> RefusedError:
    return RefusedError(
        f"Another process has attested as {name!r}, and is still at work. Give each worker a certificate of "
        "its own, or end that process first.",
        "shared_certificate",
    )


@contextlib.contextmanager
def _attesting() -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        raise RefusedError(str(error), f"attestation:{error.reason}") from None


@dataclass(eq=False)
class AttestedSession:
    """One process's attestation, and when it was last heard."""

    address: str = ""
    order: int = 0  # When it joined. Until then, when it last called.
    joined: bool = False
    refused: bool = False
    heard: float = -math.inf
    longest_silence: float = 0.0
    challenge: Challenge | None = None
    challenge_until: float = -math.inf
    key_id: str = ""
    attested: Attested | None = None
    attested_until: float = -math.inf

    @property
    def holds_name(self) -> bool:
        return self.joined and not self.refused


class AttestedSessions:
    """The attested processes under each worker's name, of which one at a time may take part.

    Each process makes up a secret token and sends it with every call. Evidence holds for that session only,
    so a worker's key alone inherits no attestation. A newcomer may be a restart or a thief, and only the
    first process can tell which, by calling again. So the newcomer waits, and is refused if it does.
    `deadline` is the longest that a step waits for a worker.
    """

    def __init__(self, clock: Clock, deadline: float) -> None:
        self._clock, self._deadline, self._order = clock, deadline, itertools.count(1)
        self._sessions: dict[str, dict[bytes, AttestedSession]] = {}

    def find(self, name: str, token: str) -> AttestedSession | None:
        return self._sessions.get(name, {}).get(_digest(token))

    def open(self, name: str, token: str, address: str) -> AttestedSession:
        """The caller's session, which is made at its first call."""
        sessions = self._sessions.setdefault(name, {})
        session = sessions.setdefault(_digest(token), AttestedSession())
        session.address = address
        if not session.joined:
            session.order = next(self._order)
        # Counted apart, so that a flood of newcomers cannot push out the process that holds the name.
        alike = [key for key, each in sessions.items() if each.holds_name == session.holds_name]
        if len(alike) > _MOST_EACH:
            others = (key for key in alike if sessions[key] is not session)
            del sessions[min(others, key=lambda key: sessions[key].order)]
        return session

    def end(self, name: str, token: str) -> AttestedSession | None:
        return self._sessions.get(name, {}).pop(_digest(token), None)

    def holder(self, name: str) -> AttestedSession | None:
        """Of those that have joined, the one that was heard last."""
        holders = (each for each in self._sessions.get(name, {}).values() if each.holds_name)
        return max(holders, key=lambda each: each.heard, default=None)

    def wait_left(self, name: str, session: AttestedSession) -> float:
        """Seconds until the session may join. A holder with slow steps may be silent for longer."""
        if session.joined or (holder := self.holder(name)) is None:
            return 0
        patience = max(TAKEOVER_SECONDS, min(2 * holder.longest_silence, self._deadline))
        return max(holder.heard + patience - self._clock(), 0)

    def hear(self, session: AttestedSession) -> None:
        now = self._clock()
        if session.joined:
            session.longest_silence = max(session.longest_silence, now - session.heard)
        session.heard = now

    def join(self, name: str, session: AttestedSession) -> list[AttestedSession]:
        """The session is at work. Returns those that have come since it joined, which are now refused."""
        self.hear(session)
        session.joined = True
        later = [each for each in self._sessions[name].values() if each.order > session.order]
        newly = [each for each in later if not each.refused]
        for each in newly:
            each.refused = True
        return newly


class Authorizer:
    """Decides on every request whether its sender is a worker, an operator, or refused.

    `check` refuses a certificate that has expired or was revoked. `authorities` gives the keys of the CAs.
    """

    def __init__(
        self,
        job: Job,
        check: Callable[[bytes], object],
        policy: Policy | None,
        authorities: Callable[[], frozenset[str]] = frozenset,
    ) -> None:
        self._spec, self._members, self._bar, self._check = job.spec, job.members, job.bar, check
        self.policy, self._log, self._clock, self._authorities = policy, job.log, job.clock, authorities
        self.operators: set[str] = set()  # Those seen so far.
        self._sessions = AttestedSessions(job.clock, job.spec.deadline)

    def is_decoy(self, name: str) -> bool:
        return name in self._spec.decoys or name in self._members.decoys

    def role(self, peer: Peer) -> str:
        """`worker` or `operator`. Anyone else is refused."""
        spec, identity = self._spec, peer.identity
        name = identity.name
        if self.is_decoy(name):
            self._log(
                "honeypot",
                f"The decoy credentials {name!r} were used from {peer.address}. Someone has read them where "
                "they were planted: treat that place as broken into.",
                name,
                address=peer.address,
                serial=f"{identity.serial:x}",
            )
            raise busy()  # What a real worker may hear too.
        self._check(peer.certificate)
        if identity.role == "operator" or (identity.role is None and name in spec.operators):
            self.operators.add(name)
            return "operator"
        known = name in spec.listed or name in self._members.admitted
        if identity.role == "server" or not (known or (identity.role == "worker" and not spec.listed)):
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
        holder = self._sessions.holder(name)
        return holder.attested if holder and self._clock() < holder.attested_until else None

    def holds_name(self, peer: Peer) -> bool:
        """Whether this is the attested process that works under its name. Without a policy, any is."""
        if self.policy is None:
            return True
        session = self._sessions.find(peer.identity.name, peer.session)
        return session is not None and session.holds_name

    def need_session(self, peer: Peer) -> None:
        """Refuse a process that has not attested for itself, or whose name another one is using."""
        if self.policy is None:
            return
        session, identity = self._open(peer), peer.identity
        if self._clock() >= session.attested_until or session.key_id != identity.key_id:
            raise RefusedError(self.policy.kind, "attest")
        if session.refused:
            raise _second_process(identity.name)
        if left := self._sessions.wait_left(identity.name, session):
            raise RefusedError(
                f"Another process has attested as {identity.name!r}. This one takes over if that stays "
                f"silent for another {left:.0f} s.",
                "busy",
            )

    def join(self, peer: Peer) -> None:
        """After `need_session`: the process is at work, so later ones under its name are refused."""
        if self.policy is None:
            return
        name = peer.identity.name
        for other in self._sessions.join(name, self._open(peer)):
            self._log(
                "shared_certificate",
                f"A second process, at {other.address}, used the key of worker {name!r} while the attested "
                "one was at work, and is refused. Give each worker its own certificate. If you did, this one "
                "was stolen: revoke it.",
                name,
                address=other.address,
            )

    def keep_session(self, peer: Peer) -> None:
        """For a call that is under way, whose process may have been refused meanwhile as a duplicate."""
        if (session := self._sessions.find(peer.identity.name, peer.session)) is not None:
            if session.refused:
                raise _second_process(peer.identity.name)
            self._sessions.hear(session)

    def end_session(self, peer: Peer) -> bool:
        """Whether the process held its name. If not, its end must not affect the one that does."""
        held = self.holds_name(peer)
        self._sessions.end(peer.identity.name, peer.session)
        return held

    def challenge(self, peer: Peer, offer: Mapping[str, Any]) -> Mapping[str, Any]:
        verifier, session, identity = self._policy().verifier, self._open(peer), peer.identity
        with _attesting():
            challenge = verifier.challenge(identity.name, identity.der, offer)
        session.challenge = replace(challenge, channel=Channel(peer.session, self._authorities()))
        session.challenge_until = self._clock() + _CHALLENGE_SECONDS
        return challenge.message

    def verify(self, peer: Peer, evidence: Mapping[str, Any]) -> None:
        policy, session, identity = self._policy(), self._open(peer), peer.identity
        name, challenge, before = identity.name, session.challenge, session.attested
        if challenge is None or self._clock() > session.challenge_until:
            raise RefusedError(policy.kind, "attest")
        session.challenge, session.key_id = None, ""
        with _attesting():
            session.attested = attested = policy.verifier.verify(challenge, identity.der, evidence)
        session.key_id, session.attested_until = identity.key_id, self._clock() + policy.every
        if attested != before:
            self._log(
                "attested",
                f"The code of worker {name!r} is as the policy wants: {attested}.",
                name,
                method=attested.kind,
                measurement=str(attested.measurement),
                machine=attested.machine,
                firmware=attested.firmware,
                gpus=list(attested.gpus),
                unchecked=list(attested.unchecked),
            )

    def _open(self, peer: Peer) -> AttestedSession:
        if not peer.session:
            raise RefusedError(
                "This job asks for attestation, and the call belongs to no session, so none could hold for "
                "it. Upgrade gradward on the worker.",
                "version",
            )
        return self._sessions.open(peer.identity.name, peer.session, peer.address)

    def _policy(self) -> Policy:
        if self.policy is None:
            raise RefusedError("This job asks for no attestation.", "no_policy")
        return self.policy


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
