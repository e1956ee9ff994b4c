"""Hosts and URLs as files spell them. Nothing is looked up."""

import ipaddress
import re

from gradward._deploy.posture.findings import Place, Severity
from gradward._deploy.posture.survey import UNKNOWN, Survey, quoted

_URL = re.compile(r"(?:([a-z0-9+]{1,20})://)?(?:[^/?#]*@)?(\[[^\]]*\]|[^/:?#]*)([^?#]*)", re.IGNORECASE)
_DATA = re.compile(
    r"\.(tar|t?gz|bz2|xz|zst|zip|[ct]sv|jsonl?|parquet|arrow|h(df)?5|np[yz]|pkl|pth?|ckpt|bin|safetensors)$"
)


def _parts(address: str) -> tuple[str, str, str]:
    found = _URL.match(address.strip())
    scheme, host, rest = found.groups("") if found else ("", "", "")
    return scheme.lower(), host.lower(), rest


def host_of(address: str) -> str:
    return address if address in ("::", "::1") else _parts(address)[1].strip("[]")


def shown(address: str) -> str:
    """Without the password and the query, which may be secrets."""
    scheme, host, rest = _parts(address)
    return quoted(f"{scheme}://{host}{rest}" if scheme else host + rest) or quoted(address)


def is_local(address: str) -> bool:
    host = host_of(address)
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def is_wildcard(address: str) -> bool:
    return host_of(address) in ("0.0.0.0", "::")


def is_remote(address: str) -> bool:
    """Whether it is known to name a host as other machines would."""
    host = host_of(address)
    return bool(host) and UNKNOWN not in host and not is_local(address) and not is_wildcard(address)


def is_plain(url: str) -> bool:
    scheme, host, _ = _parts(url)
    plain = scheme.rpartition("+")[2] in ("http", "ftp", "git")
    metadata = host.startswith(
        ("169.254.", "metadata.google.internal")
    )  # Answered by the machine's own host.
    return plain and bool(host) and not (is_local(url) or is_wildcard(url) or metadata)


def is_plain_data(url: str) -> bool:
    """Whether it names a data set or weights, and so is there to be fetched."""
    return is_plain(url) and bool(_DATA.search(_parts(url)[2]))


def check_download(survey: Survey, url: str, place: Place, hashed: bool = False) -> None:
    if not is_plain(url):
        return
    severity: Severity = "medium" if host_of(url).strip(UNKNOWN) and not hashed else "low"
    harm = "can read it, and only its checksum stops a change" if hashed else "can replace it"
    survey.add("plain-http", severity, place, f"{shown(url)} is not encrypted: anyone on the way {harm}.")
