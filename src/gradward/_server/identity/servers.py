"""Whether a server's certificate has been revoked, by the list in the client's own credentials folder.

gRPC neither reads such a list nor shows the certificate that it was given. So once the list revokes anything,
the certificate is fetched in a handshake of the standard library's and checked, and gRPC is told to trust
that one alone. Trusting the CA again would let a thief pass the check on to the real server.
"""

import logging
from datetime import UTC, datetime

from cryptography import x509

from gradward._base.errors import ConfigError, RefusedError
from gradward._base.text import printable
from gradward._server.identity.credentials import CRL, Credentials
from gradward._server.identity.diagnosis import verified_chain
from gradward._server.identity.encoding import as_pem
from gradward._server.identity.trust import Trust

_LOG = logging.getLogger("gradward")


class ServerCheck:
    """A list that cannot be read is an error at the start. Later the last good one stays in force."""

    def __init__(self, host: str, port: int, credentials: Credentials) -> None:
        self._host, self._port = host, port
        self._trust: Trust | None = None
        self._trust_roots, self._said = b"", ""
        self._chain: list[x509.Certificate] = []
        self._doubted = False
        self._load(credentials)

    def roots(self, credentials: Credentials, timeout: float) -> bytes:
        """What TLS is to trust for the next call. Raises `RefusedError`, or `OSError` if nobody answers."""
        trust = self._current(credentials)
        if trust is None or not trust.revokes_any:
            return credentials.ca_pem
        expired = any(each.not_valid_after_utc <= datetime.now(UTC) for each in self._chain)
        if self._doubted or expired or not self._chain or trust.revokes(self._chain):
            self._chain = verified_chain(self._host, self._port, credentials, timeout)
            self._doubted = False
        if trust.revokes(self._chain):
            raise RefusedError(
                f"The certificate of the server at {printable(self._host)} (serial "
                f"{self._chain[0].serial_number:x}), or its CA's, has been revoked in "
                f"{printable(credentials.folder / CRL)}, so nothing is sent to it. If that server is yours, "
                "give it new credentials from `gradward ca issue NAME --role server`.",
                "server_revoked",
            )
        return as_pem(self._chain[:1])

    def doubt(self) -> None:
        """A call has failed, perhaps because the server has renewed its certificate."""
        self._doubted = True

    def _current(self, credentials: Credentials) -> Trust | None:
        try:
            self._load(credentials)
            trouble = self._trust.trouble if self._trust else None
        except ConfigError as error:
            trouble = str(error)
        if trouble and trouble != self._said:
            _LOG.warning("gradward: %s", trouble)
        self._said = trouble or ""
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
