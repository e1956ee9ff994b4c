"""Reads what users write for an address. No message quotes it, since it may hold a secret."""

import ipaddress
import re
from typing import NamedTuple
from urllib.parse import SplitResult, urlsplit

from gradward._base.errors import ConfigError
from gradward._base.text import matches

_LONGEST_URL = 8192
# sockaddr_un holds 104 bytes on macOS and 108 on Linux, the final zero included.
_LONGEST_SOCKET_PATH = 103
_SYSLOG_PORT = 514


class SyslogAddress(NamedTuple):
    """A parsed syslog address. `transport` is "udp", "tcp" or "unix"."""

    transport: str
    where: str  # A host, or the path of a Unix socket.
    port: int


def is_host(host: object) -> bool:
    if not isinstance(host, str) or len(host) > 253:
        return False
    return _ip(host) is not None or matches(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?", host)


def is_loopback(host: str) -> bool:
    return host == "localhost" if (ip := _ip(host)) is None else ip.is_loopback


def split_webhook(url: object) -> SplitResult:
    if (parts := _split(url)) is None or parts.scheme not in ("http", "https"):
        raise ConfigError(
            "A Webhook needs a URL such as 'https://alerts.example.org/hook': http or https, with a host, of "
            f"at most {_LONGEST_URL} characters. Percent-encode spaces and whatever is not ASCII."
        )
    return parts


def split_syslog(address: object) -> SyslogAddress:
    if isinstance(address, str) and address.isprintable():
        path = address.removeprefix("unix://")
        if path.startswith("/") and len(path.encode()) <= _LONGEST_SOCKET_PATH:
            return SyslogAddress("unix", path, 0)
        parts = _split(address if "://" in address else f"udp://{address}")
        if parts and parts.scheme in ("udp", "tcp") and _is_bare(parts):
            return SyslogAddress(parts.scheme, parts.hostname or "", parts.port or _SYSLOG_PORT)
    raise ConfigError(
        "A Syslog needs an address such as 'host:514' (UDP), 'tcp://host:514', '[::1]:514', or the absolute "
        f"path of a Unix socket, of at most {_LONGEST_SOCKET_PATH} bytes. For TLS, use a local relay."
    )


def _is_bare(parts: SplitResult) -> bool:
    # A lone number is a port without its host, which the resolver would take for an IP address.
    rest = parts.path or parts.query or parts.fragment
    return not (rest or "@" in parts.netloc or (parts.hostname or "").isdigit())


def _split(url: object) -> SplitResult | None:
    if not isinstance(url, str) or len(url) > _LONGEST_URL or not re.fullmatch("[!-~]+", url):
        return None
    try:
        parts = urlsplit(url)
        return parts if is_host(parts.hostname) and parts.port != 0 else None
    except ValueError:
        return None


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
