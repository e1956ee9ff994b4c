"""The client's end of a mutual-TLS connection to the server. It does not import torch."""

import contextlib
import hmac
import os
import secrets
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import grpc

from gradward._base.errors import ConfigError, RefusedError
from gradward._base.text import printable
from gradward._server.attestation.messages import Channel
from gradward._server.identity.credentials import Credentials, key_ids
from gradward._server.identity.diagnosis import diagnose
from gradward._server.identity.trust import ServerCheck
from gradward._server.protocol import wire
from gradward._server.protocol.addresses import parse_address
from gradward._server.protocol.wire import Header

_OPTIONS = {
    "grpc.max_receive_message_length": wire.CHUNK,
    "grpc.enable_http_proxy": 0,
    "grpc.enable_retries": 0,  # They would buffer the gradient.
    "grpc.use_local_subchannel_pool": 1,
    "grpc.client_idle_timeout_ms": 20_000,  # Before the server hangs up, which gRPC would log each time.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 2000,
    # These end a call on a link that has gone dead without a word.
    "grpc.keepalive_time_ms": 15_000,
    "grpc.keepalive_timeout_ms": 30_000,
    "grpc.http2.ping_timeout_ms": 30_000,
    "grpc.http2.max_pings_without_data": 0,
}
_HANDSHAKE_SECONDS = 20.0


class LinkError(Exception):
    """The call did not get through, and a later one may."""


class Client:
    """Makes calls to the server, for a worker or an operator, with credentials that may be renewed."""

    def __init__(self, address: object, credentials: object, role: str) -> None:
        if not isinstance(credentials, str | os.PathLike):
            raise ConfigError(
                f"credentials is the folder that `gradward ca issue` made, not {credentials!r}."
            )
        self.address = parse_address(address, "The server's address")
        self.credentials = Credentials.load(credentials)
        if (theirs := self.credentials.identity.role) not in (role, None):
            raise ConfigError(
                f"{printable(self.credentials.folder)} has the role {theirs}, and this needs {role}. Make "
                f"credentials with `gradward ca issue NAME --role {role}`."
            )
        self._server = ServerCheck(*self.address, self.credentials)
        self._secret, self._bound = secrets.token_bytes(32), False
        self._authorities = key_ids(self.credentials.ca_pem)  # All that this process has ever trusted.
        self._channel: Any = None
        self._roots = b""  # What the channel trusts.

    def use(self, credentials: Credentials) -> None:
        """An open connection would go on under the old certificate."""
        if credentials is not self.credentials:
            self.credentials = credentials
            self._authorities |= key_ids(credentials.ca_pem)
            self.close()

    def bound_session(self) -> Channel:
        """The session, whose token from now on changes whenever another CA comes to be trusted.

        The owner of a confidential worker may write its credentials folder. With a CA of their own there
        they could pose as the server and learn the token, so the token that they learn must be of no use.
        """
        self._bound = True
        return Channel(self._token(), self._authorities)

    def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.close()

    @contextlib.contextmanager
    def call(
        self, timeout: float, body: Iterable[bytes] = (), **fields: object
    ) -> Iterator[tuple[Header, Iterator[bytes]]]:
        """The answer's header and chunks. Raises `RefusedError` or `LinkError`, also while they are read."""
        self.use(self.credentials.refreshed())
        self.credentials.check()
        faults: list[Exception] = []

        def frames() -> Iterator[bytes]:
            try:
                yield from chain([wire.encode(**fields)], body)
            except Exception as fault:  # gRPC would swallow it, and blame the network.
                faults.append(fault)

        answer = self._method(timeout)(frames(), timeout=timeout, metadata=((wire.SESSION, self._token()),))
        try:
            if (first := next(answer, None)) is None:
                raise LinkError("the server gave no answer")
            yield Header(first, wire.CHUNK), answer  # It may hold a whole group's certificates.
        except grpc.RpcError as error:
            if faults:
                raise faults[0] from None
            if error.code() == grpc.StatusCode.PERMISSION_DENIED:
                raise wire.read_refusal(error.details() or "") from None
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                raise ConfigError(f"{self.address} is not a gradward server. Check the port.") from None
            self._server.invalidate()
            raise LinkError(printable(error.details() or error.code().name.lower())[:300]) from None
        finally:
            answer.cancel()

    def ask(self, timeout: float, **fields: object) -> tuple[Header, bytes]:
        with self.call(timeout, (), **fields) as (header, body):
            return header, b"".join(body)

    def tls_fault(self) -> RefusedError | None:
        """Why the handshake fails, if it does. gRPC does not say."""
        return diagnose(*self.address, self.credentials)

    def _token(self) -> str:
        trusted = " ".join(sorted(self._authorities)) if self._bound else ""
        return hmac.digest(self._secret, trusted.encode(), "sha256").hex()

    def _method(self, timeout: float) -> Any:
        own = self.credentials
        try:
            roots = self._server.roots(own, min(timeout, _HANDSHAKE_SECONDS))
        except OSError as error:
            raise LinkError(printable(error.strerror or error)[:300]) from None
        if self._channel is None or roots != self._roots:
            self.close()
            self._roots, tls = roots, grpc.ssl_channel_credentials(roots, own.key_pem, own.chain_pem)
            self._channel = grpc.secure_channel(f"dns:///{self.address}", tls, list(_OPTIONS.items()))
        return self._channel.stream_stream(wire.METHOD)
