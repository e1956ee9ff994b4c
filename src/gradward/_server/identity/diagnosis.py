"""Explains a failed TLS handshake by repeating it with the standard library, since gRPC gives no cause."""

import contextlib
import secrets
import socket
import ssl
import tempfile
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from gradward._base.errors import ConfigError, RefusedError
from gradward._base.text import printable
from gradward._server.identity.certificates import parse_certificates
from gradward._server.identity.credentials import Credentials
from gradward._server.identity.identity import allows_role, format_utc, hosts_of
from gradward._server.identity.keys import key_pem

# OpenSSL's X509_V_ERR_ codes.
_NOT_YET_VALID, _EXPIRED, _WRONG_PURPOSE = 9, 10, 26
_UNKNOWN_CA, _WRONG_HOST = (2, 7, 18, 19, 20, 21), (62, 64)
# How HTTP/2 opens: the preface, and a frame of no settings. A server that accepts us answers with its own.
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_NOT_TLS = ("WRONG_VERSION_NUMBER", "UNKNOWN_PROTOCOL", "RECORD_LAYER_FAILURE", "PACKET_LENGTH_TOO_LONG")
# gRPC hangs up on a client without saying why, and so does a server that is stopping. That one does not
# go on completing handshakes.
_HANG_UPS, _PAUSE = 3, 0.05


@dataclass(frozen=True)
class _Target:
    """The server to diagnose, and the deadline for doing so."""

    host: str
    port: int
    name: str
    deadline: float

    def __str__(self) -> str:
        return printable(f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}")

    def connect(self, context: ssl.SSLContext) -> ssl.SSLSocket:
        with socket.create_connection((self.host, self.port), self.left()) as plain:
            plain.settimeout(self.left())
            return context.wrap_socket(plain, server_hostname=self.name)

    def left(self) -> float:
        return max(self.deadline - time.monotonic(), 0.001)


def diagnose(
    host: str, port: int, credentials: Credentials, *, server_name: str | None = None, timeout: float = 5
) -> RefusedError | None:
    """What stands between these credentials and that server. None if nothing does, or nobody answers.

    Reasons on the server's side: "wrong_host", "server_expired", "server_not_yet_valid", "server_unknown_ca",
    "not_a_server", "server_bad_certificate", "not_tls". On ours: "expired", "not_yet_valid", "not_a_client",
    "unknown_ca".
    """
    host = host.removeprefix("[").removesuffix("]")
    target = _Target(host, port, server_name or host, time.monotonic() + timeout)
    try:
        context = _context(credentials)
        for _ in range(_HANG_UPS):
            if not _is_rejected(target, context):
                return None
            time.sleep(_PAUSE)
    except ssl.SSLCertVerificationError as error:
        return _server_problem(error, target, credentials)
    except ssl.SSLError as error:
        if error.reason not in _NOT_TLS:
            return None
        return RefusedError(
            f"What listens at {target} does not speak TLS, so it is not a gradward server. Check the port.",
            "not_tls",
        )
    except (OSError, ValueError, OverflowError):  # The last two for a host or port that cannot be one.
        return None
    return _client_problem(target, credentials)


def verified_chain(host: str, port: int, credentials: Credentials, timeout: float) -> list[x509.Certificate]:
    """The server's certificate and those above it, or `OSError`. Its name is left for gRPC to check."""
    target, context = _Target(host, port, host, time.monotonic() + timeout), _context(credentials)
    context.check_hostname = False
    with target.connect(context) as connection:
        chain = connection._sslobj.get_verified_chain()  # type: ignore[attr-defined]  # Public from 3.13.  # noqa: SLF001
    return parse_certificates("".join(each.public_bytes() for each in chain).encode(), target)


def _context(credentials: Credentials) -> ssl.SSLContext:
    # Without VERIFY_X509_STRICT, as in gRPC. It would blame what `openssl req -x509` makes, which works.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # As in gRPC, ca.pem may hold an intermediate.
    context.load_verify_locations(cadata=credentials.ca_pem.decode())
    # `ssl` reads keys only from files, and the folder may have moved on. The copy is encrypted.
    passphrase = secrets.token_hex(32).encode()
    key = load_pem_private_key(credentials.key_pem, None, unsafe_skip_rsa_key_validation=True)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "own.pem")
        file.write_bytes(key_pem(key, passphrase) + credentials.chain_pem)
        context.load_cert_chain(file, password=passphrase)
    return context


def _is_rejected(target: _Target, context: ssl.SSLContext) -> bool:
    """In TLS 1.3 a client's handshake ends before the server has looked at its certificate."""
    with target.connect(context) as connection:
        try:
            connection.settimeout(target.left())
            connection.sendall(_HTTP2_PREFACE)
            return not connection.recv(1)
        except (ssl.SSLError, ConnectionError):
            return True


def _client_problem(target: _Target, credentials: Credentials) -> RefusedError:
    try:
        credentials.check()
    except RefusedError as error:
        return error
    own = parse_certificates(credentials.chain_pem, credentials.folder)[0]
    folder = printable(credentials.folder)
    if not allows_role(own, "worker"):
        return RefusedError(
            f"The certificate in {folder} is a server's, and cannot act as a client's. Use credentials "
            "issued with `--role worker`, or `--role operator` for `gradward admin`.",
            "not_a_client",
        )
    return RefusedError(
        f"The server at {target} does not accept the certificate in {folder}, most likely because it does "
        f"not trust its CA, {printable(own.issuer.rfc4514_string())}. Get credentials from the server's CA, "
        "or add this CA to the server's ca.pem. If it is there, compare the two machines' clocks.",
        "unknown_ca",
    )


def _server_problem(error: ssl.SSLCertVerificationError, target: _Target, own: Credentials) -> RefusedError:
    code, theirs, now = error.verify_code, _presented(target), datetime.now(UTC)
    subject = f"The certificate of the server at {target}"
    if code in _UNKNOWN_CA:
        issuer = f" ({printable(theirs.issuer.rfc4514_string())[:200]})" if theirs else ""
        return RefusedError(
            f"{subject} is from another CA{issuer} than those trusted in {printable(own.folder)}. Check the "
            "address. If it is right, use credentials from that server's CA, and see that the server's "
            "cert.pem includes any intermediates.",
            "server_unknown_ca",
        )
    if code == _WRONG_PURPOSE or (theirs and not allows_role(theirs, "server")):
        return RefusedError(
            f"{subject} is not a server's: a worker's or an operator's cannot act as one. If that server is "
            "yours, give it credentials issued with `--role server`.",
            "not_a_server",
        )
    if code in _WRONG_HOST:
        hosts = printable(", ".join(hosts_of(theirs)))[:400] if theirs else ""
        return RefusedError(
            f"{subject} is for {hosts or 'another host'}, not for {printable(target.name)}. Connect by a "
            f"name that it has, or issue the server a certificate with `--host {printable(target.name)}`.",
            "wrong_host",
        )
    if code == _EXPIRED:
        when = ", or its CA's, expired"
        if theirs and theirs.not_valid_after_utc <= now:
            when = f" expired at {format_utc(theirs.not_valid_after_utc)}"
        return RefusedError(
            f"{subject}{when}; it is now {format_utc(now)}. Renew it with `gradward ca renew`.",
            "server_expired",
        )
    if code == _NOT_YET_VALID:
        when = ", or its CA's, is not valid yet"
        if theirs and theirs.not_valid_before_utc > now:
            when = f" is not valid until {format_utc(theirs.not_valid_before_utc)}"
        return RefusedError(
            f"{subject}{when}; it is now {format_utc(now)}. Set this machine's clock right (with NTP), or "
            "wait.",
            "server_not_yet_valid",
        )
    return RefusedError(
        f"{subject} fails verification: {error.verify_message}. Issue the server a new one.",
        "server_bad_certificate",
    )


def _presented(target: _Target) -> x509.Certificate | None:
    """The server's certificate, unverified and only to quote from. Nothing of ours is sent."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    with contextlib.suppress(OSError, ConfigError), target.connect(context) as connection:
        return parse_certificates(connection.getpeercert(binary_form=True) or b"", target)[0]
    return None
