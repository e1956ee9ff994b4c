"""Finds out who is at fault, once a collective has failed.

To be missing from the roll proves little: a healthy rank may be busy, or wait for another healthy rank.
So a rank is named only if its connection has closed as well, or the group's timeout has passed.
"""

import contextlib
import time

from gradward._distributed.liveness.heartbeats import Cause, Finding, HeartbeatStore, Mark, Signatures, within
from gradward._distributed.liveness.links import Links

# In seconds: for the ranks of one host to die together, and for a rank whose collective has failed to sign.
_STRAGGLE, _SIGNING = 0.5, 3.0
_POLL = 0.2


class FailureDetector:
    """`grace` is how long a busy rank is waited for."""

    def __init__(self, roll: HeartbeatStore, links: Links, rank: int, n: int, grace: float) -> None:
        self._roll, self._links, self._rank, self._n, self._grace = roll, links, rank, n, grace
        self._began = time.monotonic()

    def hold(self, mark: Mark, away: float) -> Finding | None:
        """`away` is for how long this rank was busy before it failed. None: there is no store to ask."""
        try:
            self._roll.sign(mark)
            finding = self._find()
        except (RuntimeError, TimeoutError) as error:
            return self._without_store(isinstance(error, TimeoutError), away)
        finally:
            self._hang_up()
        if self._rank == self._roll.keeper:
            self._keep_store_open(finding)
        return finding

    def _find(self) -> Finding:
        roll, closed = self._roll, self._closed()
        if not closed & roll.read().failed:  # Among the first to notice. Hanging up ends what it can learn.
            time.sleep(_STRAGGLE)
            closed = self._closed()
        self._hang_up()
        while True:
            signatures, waited = roll.read(), time.monotonic() - self._began
            dead = closed - signatures.failed
            everyone = len(signatures.failed) == self._n
            if everyone or waited > (_SIGNING if dead else self._grace) or roll.is_settled():
                return roll.settle(*_conclude(signatures, dead))
            time.sleep(_POLL)

    def _without_store(self, silent: bool, away: float) -> Finding | None:
        keeper = self._roll.keeper
        if keeper is None or keeper == self._rank:
            return None
        if silent:
            return Finding("hangs", (keeper,))
        # A healthy keeper leaves too, once it has waited out the grace.
        if away > 0.75 * self._grace:
            return None
        time.sleep(_STRAGGLE)
        return Finding("died", (keeper,)) if not self._links.can_probe or keeper in self._closed() else None

    def _keep_store_open(self, finding: Finding) -> None:
        """The store ends with its keeper, and the others would take that for the cause."""
        deadline = max(self._began + self._grace, time.monotonic() + _SIGNING)
        with contextlib.suppress(RuntimeError, TimeoutError):
            while time.monotonic() < deadline and self._roll.told() < self._n - len(finding.named):
                time.sleep(_POLL)

    def _closed(self) -> set[int]:
        try:
            return within(_SIGNING, self._links.closed)
        except TimeoutError:  # Gloo can be set to connect on first use, which waits for the peer.
            return set()

    def _hang_up(self) -> None:
        with contextlib.suppress(TimeoutError):
            within(_SIGNING, self._links.hang_up)


def _conclude(signatures: Signatures, dead: set[int]) -> tuple[Cause, set[int]]:
    if dead:
        return "died", dead
    if not signatures.missing:
        return "alive", set()
    return "hangs" if signatures.expired else "unsure", signatures.missing
