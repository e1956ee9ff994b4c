"""Checks a peer's certificate for expiry and revocation, on the server and on the client.

The check runs on every request, because TLS looks at a certificate once and a connection can outlive it.
"""

import logging
import os
import threading
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509

from gradward._base.errors import ConfigError, RefusedError
from gradward._base.text import printable
from gradward._server.identity import storage
from gradward._server.identity.certificates import as_pem, comparable_name, parse_certificates
from gradward._server.identity.credentials import CRL, Credentials
from gradward._server.identity.diagnosis import verified_chain
from gradward._server.identity.identity import Identity, format_utc
from gradward._server.identity.revocations import RevocationList, origin_serial, read_revocations

_LOG = logging.getLogger("gradward")


class Trust:
    """Checks the dates and the revocation of certificates whose chain TLS has verified. Thread-safe.

    `intermediates` is PEM in which to look for the signer of a list, such as the server's own chain.
    """

    def __init__(
        self, ca_pem: bytes, crl: Path | None, intermediates: bytes = b"", *, may_be_stale: bool = False
    ) -> None:
        self._roots = parse_certificates(ca_pem, "ca.pem")
        self._known = parse_certificates(intermediates, "cert.pem") if intermediates else []
        self._path = None if crl is None else os.path.abspath(crl)
        self._lock = threading.Lock()
        self._lists: dict[str, RevocationList] = {}
        self._revoked_cas: frozenset[str] = frozenset()
        self._load_error: str | None = None
        self._uncovered: Identity | None = None
        self._seen: storage.Stamp = None
        self._checked_at = datetime.now(UTC)
        if self._path is not None:
            self._seen = storage.stamp(self._path)
            self._load_lists(Path(self._path))
            if not may_be_stale and (stale := self._stale(self._checked_at)):
                raise ConfigError(stale)

    @property
    def trouble(self) -> str | None:
        """Why new revocations may be going unseen, or None."""
        self._reload_if_changed()
        fault = self._load_error or self._stale(max(self._checked_at, datetime.now(UTC)))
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
        self._reload_if_changed()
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
        self._reload_if_changed()
        return any(each.serials for each in self._lists.values())

    def revokes(self, chain: Sequence[x509.Certificate]) -> bool:
        """Whether a certificate, or any of those above it, is revoked."""
        self._reload_if_changed()
        lists = [self._lists.get(comparable_name(each.issuer)) for each in chain]
        return self._revoked(Identity.of(as_pem(chain[:1]))) or any(
            listed and each.serial_number in listed.serials for each, listed in zip(chain, lists, strict=True)
        )

    def _revoked(self, identity: Identity) -> bool:
        if identity.issuer in self._revoked_cas:
            return True
        listed = self._lists.get(identity.issuer)
        if listed is None:
            self._uncovered = identity
            return False
        return identity.serial in listed.serials or (
            identity.role is not None and origin_serial(identity.serial) in listed.serials
        )

    def _reload_if_changed(self) -> None:
        if self._path is None or storage.stamp(self._path) == self._seen:
            return
        with self._lock:
            stamp = storage.stamp(self._path)
            if stamp == self._seen:
                return
            try:
                self._load_lists(Path(self._path))
                self._load_error = None
            except ConfigError as error:
                self._load_error = str(error)
                # Running out of descriptors, say, passes without the file changing.
                if isinstance(error, storage.UnreadableError) and stamp is not None:
                    return
            self._seen = stamp  # Last, so that no other thread goes ahead on the old list.

    def _load_lists(self, path: Path) -> None:
        found, self._known = read_revocations(path, self._roots, self._known)
        lists = dict(self._lists)
        for new in found:
            if new.issuer not in lists or not new.older_than(lists[new.issuer]):
                lists[new.issuer] = new
        revoked_cas: set[str] = set()
        for _ in self._known:  # Once for each level that there can be.
            revoked_cas |= {
                comparable_name(ca.subject)
                for ca in self._known
                if (above := comparable_name(ca.issuer)) in revoked_cas
                or (above in lists and ca.serial_number in lists[above].serials)
            }
            if not revoked_cas:
                break
        self._lists, self._revoked_cas = lists, frozenset(revoked_cas)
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
                    f"{format_utc(each.stale_after)}. Get a new one from the CA."
                )
        return None


class ServerCheck:
    """Checks a server's certificate against the revocation list in the client's own credentials folder.

    gRPC neither reads such a list nor shows the certificate that it was given. So once the list revokes
    anything, the certificate is fetched in a handshake of the standard library's and checked, and gRPC is
    told to trust that one alone. Trusting the CA again would let a thief relay the check to the real server.

    A list that cannot be read is an error at the start. Later the last good one stays in force.
    """

    def __init__(self, host: str, port: int, credentials: Credentials) -> None:
        self._host, self._port = host, port
        self._trust: Trust | None = None
        self._trust_roots, self._last_warning = b"", ""
        self._chain: list[x509.Certificate] = []
        self._refetch = False
        self._load(credentials)

    def roots(self, credentials: Credentials, timeout: float) -> bytes:
        """What TLS is to trust for the next call. Raises `RefusedError`, or `OSError` if nobody answers."""
        trust = self._current(credentials)
        if trust is None or not trust.revokes_any:
            return credentials.ca_pem
        expired = any(each.not_valid_after_utc <= datetime.now(UTC) for each in self._chain)
        if self._refetch or expired or not self._chain or trust.revokes(self._chain):
            self._chain = verified_chain(self._host, self._port, credentials, timeout)
            self._refetch = False
        if trust.revokes(self._chain):
            raise RefusedError(
                f"The certificate of the server at {printable(self._host)} (serial "
                f"{self._chain[0].serial_number:x}), or its CA's, has been revoked in "
                f"{printable(credentials.folder / CRL)}, so nothing is sent to it. If that server is yours, "
                "give it new credentials from `gradward ca issue NAME --role server`.",
                "server_revoked",
            )
        return as_pem(self._chain[:1])

    def invalidate(self) -> None:
        """Fetch the certificate again before the next call: one has failed, perhaps after a renewal."""
        self._refetch = True

    def _current(self, credentials: Credentials) -> Trust | None:
        try:
            self._load(credentials)
            trouble = self._trust.trouble if self._trust else None
        except ConfigError as error:
            trouble = str(error)
        if trouble and trouble != self._last_warning:
            _LOG.warning("gradward: %s", trouble)
        self._last_warning = trouble or ""
        return self._trust

    def _load(self, credentials: Credentials) -> None:
        if credentials.ca_pem != self._trust_roots:
            self._chain = []
        if (self._trust is None or credentials.ca_pem != self._trust_roots) and credentials.crl_path:
            # A client's copy may well be out of date, and what it lists is revoked all the same.
            self._trust = Trust(
                credentials.ca_pem, credentials.crl_path, credentials.chain_pem, may_be_stale=True
            )
        self._trust_roots = credentials.ca_pem
