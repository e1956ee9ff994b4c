"""The server's side of mutual TLS: its own certificate, revocations and renewals."""

import threading
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import grpc

from gradward._base.errors import ConfigError, GradwardError, RefusedError
from gradward._server.identity.authority import Authority
from gradward._server.identity.certificates import parse_certificates
from gradward._server.identity.credentials import Credentials, key_ids
from gradward._server.identity.identity import Identity
from gradward._server.identity.trust import Trust
from gradward._server.job_file import TlsTable

_EARLIEST_RENEWAL = 0.5  # Of a certificate's life. Workers ask at two thirds.


class ServerTls:
    """The server's credentials and revocation list, and its CA if it renews certificates."""

    def __init__(self, tls: TlsTable) -> None:
        self._authority = None if tls.authority is None else Authority.open(tls.authority)
        own = self._own = self._offered = Credentials.load(tls.credentials)
        if own.identity.role not in ("server", None):
            raise ConfigError(
                f"tls.credentials are those of a {own.identity.role}. Make the server's with "
                "`gradward ca issue NAME --role server --host HOST`."
            )
        self._renewals: dict[str, tuple[int, bytes]] = {}
        self._lock = threading.Lock()
        self._authorities: frozenset[str] = frozenset()
        try:
            if self._authority is not None:
                self._authority.check()
                self._renew_own()
            self._own.check()
        except RefusedError as error:
            raise ConfigError(str(error)) from None
        self.crl = tls.crl or (self._authority.crl_path if self._authority else own.crl_path)
        self.trust = Trust(own.ca_pem, self.crl, own.chain_pem)

    @property
    def roots(self) -> bytes:
        return self._own.ca_pem

    @property
    def renews(self) -> bool:
        return self._authority is not None

    def authorities(self) -> frozenset[str]:
        """The keys that a worker may trust: those in the server's own files, now or earlier in this run."""
        self._authorities |= key_ids(self._own.ca_pem + self._own.chain_pem)
        return self._authorities

    def grpc_credentials(self) -> Any:
        def changed() -> Any:
            own, before, self._offered = self._own, self._offered, self._own
            return None if own is before else _configuration(own)

        return grpc.dynamic_ssl_server_credentials(
            _configuration(self._own), changed, require_client_authentication=True
        )

    def maintain(self, warn: Callable[[str, str], None]) -> None:
        """Reload or renew the server's own certificate, and `warn` of what is due. Call it every so often."""
        self._own = self._own.refreshed()
        try:
            self._renew_own()
            fix = "Renew it with `gradward ca renew`, or set tls.authority."
        except GradwardError as error:
            fix = f"It could not be renewed: {error}"
        if self.trust.revokes(parse_certificates(self._own.chain_pem, self._own.folder)):
            warn(
                "certificate_due",
                "The server's own certificate has been revoked, so workers that have the list refuse it. "
                "Give it new credentials from `gradward ca issue NAME --role server`.",
            )
        elif self._own.due():
            end = self._own.identity.not_after
            warn("certificate_due", f"The server's certificate ends at {end:%Y-%m-%d %H:%M} UTC. {fix}")
        if trouble := self.trust.trouble:
            warn("revocations_stale", trouble)

    def renew(self, identity: Identity, certificate: bytes) -> tuple[bytes, bool]:
        """A worker's next chain, and whether it is new. Asking twice, or early, makes the CA do nothing."""
        if self._authority is None:
            raise RefusedError(
                "The server cannot renew certificates: tls.authority is not set.", "no_authority"
            )
        life = identity.not_after - identity.not_before
        if datetime.now(UTC) < identity.not_before + life * _EARLIEST_RENEWAL:
            raise RefusedError("By the server's clock it is too early to renew.", "too_early")
        with self._lock:
            serial, chain = self._renewals.get(identity.name, (None, b""))
            if serial == identity.serial:
                return chain, False
            try:
                chain = self._authority.renew(certificate)
            except GradwardError as error:
                raise RefusedError(f"The certificate could not be renewed: {error}", "not_renewed") from None
            self._renewals[identity.name] = identity.serial, chain
        return chain, True

    def _renew_own(self) -> None:
        if self._authority is not None and self._own.due():
            with self._lock:
                self._own = self._own.renewed(self._authority.renew(self._own.chain_pem))


def _configuration(own: Credentials) -> Any:
    return grpc.ssl_server_certificate_configuration([(own.key_pem, own.chain_pem)], own.ca_pem)
