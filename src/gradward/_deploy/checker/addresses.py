"""Classifies the hosts and URLs that files name, without resolving or contacting any."""

import ipaddress
import re

from gradward._deploy.checker.context import UNKNOWN, CheckContext, shortened
from gradward._deploy.checker.findings import Location, Severity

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


def redacted(address: str) -> str:
    """The address for a message: without its password and query, which may be secrets."""
    scheme, host, rest = _parts(address)
    return shortened(f"{scheme}://{host}{rest}" if scheme else host + rest) or shortened(address)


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


def is_unencrypted(url: str) -> bool:
    scheme, host, _ = _parts(url)
    plain = scheme.rpartition("+")[2] in ("http", "ftp", "git")
    # A cloud's metadata service is answered by the machine's own host, so its traffic crosses no network.
    metadata = host.startswith(("169.254.", "metadata.google.internal"))
    return plain and bool(host) and not (is_local(url) or is_wildcard(url) or metadata)


def is_unencrypted_data(url: str) -> bool:
    """Whether it is an unencrypted URL of a data set or of weights."""
    return is_unencrypted(url) and bool(_DATA.search(_parts(url)[2]))


def check_download(context: CheckContext, url: str, location: Location, hashed: bool = False) -> None:
    """Report `url` if it is unencrypted. `hashed` says that the download is compared with a checksum."""
    if not is_unencrypted(url):
        return
    severity: Severity = "medium" if host_of(url).strip(UNKNOWN) and not hashed else "low"
    harm = "can read it, and only its checksum stops a change" if hashed else "can replace it"
    context.add(
        "plain-http", severity, location, f"{redacted(url)} is not encrypted: anyone on the way {harm}."
    )
