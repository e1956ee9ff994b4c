"""Reads a list of hosts as people keep them: typed, saved from a spreadsheet, or an MPI host file.

What a word is follows from its form, so the columns may come in any order. Names go into shell commands and
file names, so nothing but a host's name or address gets through.
"""

import ipaddress
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from gradward._base.errors import ConfigError
from gradward._base.files import decoded, read_typed
from gradward._base.text import plural, printable
from gradward._deploy.wireguard.keys import is_key, is_usable_key

MOST_HOSTS = 1000
DEFAULT_PORT = 51820
_LOWEST_PORT = 1024
_FORM = "Write one host a line, as in `gpu-1 192.0.2.1`. Put titles and remarks after a #."
_SEPARATORS = re.compile(r"[\s,;|\"'\u2018\u2019\u201c\u201d]+")
_LABEL = r"[a-z0-9][a-z0-9_-]{0,62}"
_HEADING = re.compile(
    r"((host|node|machine|name|ip(v[46])?|addr(ess)?|endpoint|port|pub(lic)?|key)(e?s)?[_:-]?)+"
)


@dataclass(frozen=True)
class Host:
    """One line of the list: a machine that is to join the tunnel."""

    name: str
    address: str  # Where the others reach it, outside the tunnel.
    port: int
    public_key: str | None  # Given if the private key was made on the host.

    @property
    def endpoint(self) -> str:
        return f"[{self.address}]:{self.port}" if ":" in self.address else f"{self.address}:{self.port}"


def read_hosts(path: Path) -> list[Host]:
    """The hosts in the file's order. A line that is not understood is a `ConfigError` with its number."""
    hosts: dict[int, Host] = {}
    first_line: dict[tuple[str, str], int] = {}
    for number, line in enumerate(_text(path).splitlines(), 1):
        words = [word for word in _SEPARATORS.split(line.partition("#")[0]) if word]
        if not words or (not hosts and all(_HEADING.fullmatch(word.lower()) for word in words)):
            continue
        try:
            host = hosts[number] = _host(words)
            for what, value in ("name", host.name), ("address", host.endpoint), ("key", host.public_key):
                if value and (first := first_line.setdefault((what, value), number)) != number:
                    raise ConfigError(f"line {first} has the {what} {value} too. Each host needs its own.")
            if len(hosts) > MOST_HOSTS:
                raise ConfigError(f"that is over the limit of {MOST_HOSTS:,} hosts.")
        except ConfigError as error:
            raise ConfigError(f"{printable(path)}, line {number}: {error}") from None
    if len(hosts) < 2:
        raise ConfigError(
            f"{printable(path)} has {plural(len(hosts), 'host')}, and a tunnel needs two. {_FORM}"
        )
    bare = [number for number, host in hosts.items() if not _is_qualified(host.address)]
    if bare and any(host.name != _as_name(host.address) for host in hosts.values()):  # A title, most likely.
        raise ConfigError(
            f"{printable(path)}, line {bare[0]}: {hosts[bare[0]].name!r} has no IP address or full DNS name, "
            f"and other lines have. {_FORM}"
        )
    return list(hosts.values())


def _is_name(text: str) -> bool:
    """A name that ends in a number is a mistyped IP address, which a resolver would read in its own way."""
    return len(text) <= 200 and re.fullmatch(rf"({_LABEL}\.)*(?!\d+$){_LABEL}", text) is not None


def _text(path: Path) -> str:
    # Hosts are ASCII, so only a comment can be in another encoding.
    text = decoded(read_typed(path, "a list of hosts"), "replace")
    return re.sub(r"\Asep=.|[\u200b\ufeff\x1a]", "", unicodedata.normalize("NFKC", text))


def _host(words: list[str]) -> Host:
    names, ports, public = [], [], []
    for word in words:
        if is_key(word):
            public.append(word)
        elif re.fullmatch("[A-Za-z0-9+/=]{36,}", word):  # It is not shown, since it may be a private one.
            raise ConfigError("a key has 44 characters, as `wg pubkey` prints it. Copy it again.")
        elif re.fullmatch("[0-9]{1,9}", word):
            ports.append(int(word))
        elif not re.fullmatch(r"(max[_-])?slots=\d+", word):
            name, port = _name_and_port(word)
            names.append(name)
            ports += [] if port is None else [port]
    names = sorted(dict.fromkeys(names), key=lambda name: (_ip(name) is not None, _is_qualified(name)))
    kinds = {(_ip(name) is not None, _is_qualified(name)) for name in names}
    if not names or len(kinds) < len(names) or len(ports) > 1 or len(public) > 1:
        shown = " ".join("KEY" if is_key(word) else word for word in words)
        raise ConfigError(f"{shown[:80]!a} is not one host's name and address. {_FORM}")
    port = ports[0] if ports else DEFAULT_PORT
    if not _LOWEST_PORT <= port < 1 << 16:
        raise ConfigError(
            f"{port} is not a port for WireGuard, from {_LOWEST_PORT} to 65535. If it is a count, or SSH's "
            "port, leave it out."
        )
    if public and not is_usable_key(public[0]):
        raise ConfigError("that key is not a usable one. Give what `wg pubkey` prints on the host.")
    return Host(_as_name(names[0]), names[-1], port, public[0] if public else None)


def _as_name(address: str) -> str:
    return address.replace(":", "-").strip("-")


def _name_and_port(word: str) -> tuple[str, int | None]:
    found = re.fullmatch(r"\[(.*:.*)\](?::([0-9]{1,9}))?", word) or re.fullmatch(
        r"([^:]+):([0-9]{0,9})", word
    )
    name, port = (found[1], found[2]) if found else (word, None)
    name = name.lower().removesuffix(".")
    ip = _ip(name)
    if name == "localhost" or (ip and (ip.is_loopback or ip.is_unspecified or ip.is_multicast)):
        raise ConfigError(f"other hosts cannot reach {name}. Give the host's address on the network.")
    if ip is None and not _is_name(name):
        if re.search(r"[\w-]\[\d", word):
            raise ConfigError(f"{word[:80]!a} is a range. Write it out, as `scontrol show hostnames` does.")
        raise ConfigError(f"{word[:80]!a} is neither a host's name nor an IP address. {_FORM}")
    return str(ip or name), int(port) if port else None


def _is_qualified(name: str) -> bool:
    return "." in name or ":" in name


def _ip(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return None if "%" in text else ipaddress.ip_address(text)  # A zone may hold any character.
    except ValueError:
        return None
