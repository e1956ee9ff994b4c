"""Parses network addresses: `host:port` as users write it, and a peer's as gRPC gives it."""

import contextlib
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from gradward._base.errors import ConfigError
from gradward._evidence import is_host

DEFAULT_PORT = 7420


class Address(NamedTuple):
    """A host and a port."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(text: object, what: str) -> Address:
    """`what` names the setting, for the error."""
    if isinstance(text, str) and not (text := text.strip()).isdigit() and "@" not in text:
        if is_host(text):
            return Address(text, DEFAULT_PORT)
        with contextlib.suppress(ValueError):
            if (parts := urlsplit(f"//{text}")).netloc == text and is_host(parts.hostname):
                return Address(parts.hostname or "", DEFAULT_PORT if parts.port is None else parts.port)
    raise ConfigError(
        f"{what} must be a host and a port, such as 'trainer.example.org:{DEFAULT_PORT}', "
        f"'0.0.0.0:{DEFAULT_PORT}' or '[::1]:{DEFAULT_PORT}', not {text!r}."
    )


def peer_address(text: str) -> str:
    """From gRPC's `ipv4:10.0.0.2:5000`."""
    return unquote(text).removeprefix("ipv4:").removeprefix("ipv6:")
