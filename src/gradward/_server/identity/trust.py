"""The check on every request. TLS looks at a certificate once, and a connection can outlive it."""

import os
import threading
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509

from gradward._base.errors import ConfigError, RefusedError
from gradward._base.text import printable
from gradward._server.identity import revocations, serials, storage
from gradward._server.identity.encoding import as_pem, certificates, comparable
from gradward._server.identity.identity import Identity, shown
from gradward._server.identity.revocations import Revocations


class Trust:
    """Dates and revocation, for certificates whose chain TLS has verified. Threads may share one.

    `intermediates` is PEM in which to look for the signer of a list, such as the server's own chain.
    """

    def __init__(
        self, ca_pem: bytes, crl: Path | None, intermediates: bytes = b"", *, may_be_stale: bool = False
    ) -> None:
        self._roots = certificates(ca_pem, "ca.pem")
        self._known = certificates(intermediates, "cert.pem") if intermediates else []
        self._path = None if crl is None else os.path.abspath(crl)
        self._lock = threading.Lock()
        self._lists: dict[str, Revocations] = {}
        self._fallen: frozenset[str] = frozenset()
        self._fault: str | None = None
        self._uncovered: Identity | None = None
        self._seen: storage.Stamp = None
        self._checked_at = datetime.now(UTC)
        if self._path is not None:
            self._seen = storage.stamp(self._path)
            self._take(Path(self._path))
            if not may_be_stale and (stale := self._stale(self._checked_at)):
                raise ConfigError(stale)

    @property
    def trouble(self) -> str | None:
        """Why new revocations may be going unseen, or None."""
        self._look()
        fault = self._fault or self._stale(max(self._checked_at, datetime.now(UTC)))
        if fault:
            return f"{fault} Until then the last good list stays in force."
        if self._path and (other := self._uncovered) and other.issuer not in self._lists:
            return (
                f"{printable(self._path)} has no list from the CA that issued the certificate of "
                f"{other.name}, so its revocation would go unseen. Append that CA's list, in PEM."
            )
        return None

    def check(self, certificate_pem: bytes, now: datetime | None = None) -> Identity:
        """The holder, or RefusedError: "revoked", "expired", "not_yet_valid" or "bad_certificate"."""
        identity = Identity.of(certificate_pem)
        self._checked_at = now = now or datetime.now(UTC)
        self._look()
        # Before the dates, since renewing, which is the fix for those, would be refused.
        if self._revoked(identity):
            raise RefusedError(
                f"The certificate of {identity.name} (serial {identity.serial:x}) has been revoked. Ask the "
                "operator for new credentials, with a new key.",
                "revoked",
            )
        identity.check_dates(now)
        return identity

    @property
    def revokes_any(self) -> bool:
        self._look()
        return any(each.serials for each in self._lists.values())

    def revokes(self, chain: Sequence[x509.Certificate]) -> bool:
        """Whether a certificate, or any of those above it, is revoked."""
        self._look()
        lists = [self._lists.get(comparable(each.issuer)) for each in chain]
        return self._revoked(Identity.of(as_pem(chain[:1]))) or any(
            listed and each.serial_number in listed.serials for each, listed in zip(chain, lists, strict=True)
        )

    def _revoked(self, identity: Identity) -> bool:
        if identity.issuer in self._fallen:
            return True
        listed = self._lists.get(identity.issuer)
        if listed is None:
            self._uncovered = identity
            return False
        return identity.serial in listed.serials or (
            identity.role is not None and serials.origin(identity.serial) in listed.serials
        )

    def _look(self) -> None:
        if self._path is None or storage.stamp(self._path) == self._seen:
            return
        with self._lock:
            stamp = storage.stamp(self._path)
            if stamp == self._seen:
                return
            try:
                self._take(Path(self._path))
                self._fault = None
            except ConfigError as error:
                self._fault = str(error)
                # Running out of descriptors, say, passes without the file changing.
                if isinstance(error, storage.UnreadableError) and stamp is not None:
                    return
            self._seen = stamp  # Last, so that no other thread goes ahead on the old list.

    def _take(self, path: Path) -> None:
        found, self._known = revocations.read(path, self._roots, self._known)
        lists = dict(self._lists)
        for new in found:
            if new.issuer not in lists or not new.older_than(lists[new.issuer]):
                lists[new.issuer] = new
        fallen: set[str] = set()
        for _ in self._known:  # Once for each level that there can be.
            fallen |= {
                comparable(ca.subject)
                for ca in self._known
                if (above := comparable(ca.issuer)) in fallen
                or (above in lists and ca.serial_number in lists[above].serials)
            }
            if not fallen:
                break
        self._lists, self._fallen = lists, frozenset(fallen)
        if any(each not in found for each in lists.values()):
            raise ConfigError(
                f"{printable(path)} is older than the revocation list already in force, or lacks one CA's. "
                "Copy the CA's current list again."
            )

    def _stale(self, now: datetime) -> str | None:
        for each in self._lists.values():
            if each.stale_after and now > each.stale_after:
                return (
                    f"The revocation list in {printable(self._path)} was due to be replaced at "
                    f"{shown(each.stale_after)}. Get a new one from the CA."
                )
        return None
