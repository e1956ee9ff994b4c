"""Which process has attested under each name. A worker's key alone must not inherit another's attestation.

Each process makes up a secret token and sends it with every call. Evidence holds for that session only, and
a name has one session at a time. A newcomer may be a restart or a thief, and only the first process can tell
which, by calling again. So the newcomer waits, and is refused if it does.
"""

import hashlib
import itertools
import math
from dataclasses import dataclass

from gradward._server.attestation import Attested, Challenge
from gradward._server.protocol.rate_limits import Clock

TAKEOVER_SECONDS = 20.0  # The least silence after which another process may take over a name.
_MOST_EACH = 8  # For one name: so many sessions that hold it or once did, and as many others.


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
    """The sessions under each worker's name, of which one at a time may take part.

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


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
