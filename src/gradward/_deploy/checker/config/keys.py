"""Checks key files: private keys that other users can read, and certificates that expire."""

import os
import re
import stat
from datetime import datetime, timedelta

from cryptography import x509

from gradward._base.errors import ConfigError
from gradward._deploy.checker.context import CheckContext, shortened
from gradward._deploy.checker.findings import Location, Severity
from gradward._deploy.checker.sources import HAS_MODES, NO_MODES, SourceFile, UnreadableError, read
from gradward._server import ROLE_PREFIX, format_utc, parse_certificates

_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----|^PrivateKey *= *[A-Za-z0-9+/]{43}=", re.MULTILINE)
_BARE_KEY = re.compile(rb"[A-Za-z0-9+/]{43}=\s*|\x30(\x81.|\x82..|.)\x02\x01[\x00\x01].{30,}", re.DOTALL)
_LONGEST_CHAIN = 20  # A longer file is a bundle of public roots, of which some are always near expiry.
_START = 1 << 20
_DUE, _SOON, _SOON_IF_RENEWED = timedelta(days=30), timedelta(days=14), timedelta(days=3)


def check_key_file(context: CheckContext, source: SourceFile, now: datetime) -> bool:
    """Check a file's keys and certificates, and return whether it holds any."""
    data, suffix = read(source.path, _START, whole=False), source.path.suffix.lower()
    plain = data.replace(b"\0", b"")  # UTF-16 puts a zero byte beside each letter.
    key = _KEY.search(plain) or (_BARE_KEY.fullmatch(data) if suffix in (".key", ".der") else None)
    if key:
        _check_mode(context, source, _location_at(source, plain, key.start()), b"ENCRYPTED" in plain)
    marked = [found.start() for found in re.finditer(b"-----BEGIN CERTIFICATE-----", plain)]
    if len(marked) > _LONGEST_CHAIN:
        context.skip(source.name, "it is a bundle of many CAs")
    elif marked or (suffix in (".crt", ".cer", ".der") and not key):
        try:
            chain = parse_certificates(data, source.name)
        except ConfigError:
            raise UnreadableError("it holds no certificate, or a damaged one") from None
        for certificate, start in zip(chain, [*marked, *[0] * len(chain)], strict=False):
            _check_dates(context, _location_at(source, plain, start), certificate, now)
        return True
    return bool(key)


def _location_at(source: SourceFile, data: bytes, offset: int) -> Location:
    return Location(source.name, data.count(b"\n", 0, offset) + 1)


def _check_mode(context: CheckContext, source: SourceFile, location: Location, encrypted: bool) -> None:
    if not HAS_MODES:
        context.skip(f"The permissions of {source.name}", NO_MODES)
        return
    mode = stat.S_IMODE(os.stat(source.path).st_mode)
    severity: Severity
    if mode & (stat.S_IROTH | stat.S_IWOTH):
        severity, who = "high", "every user"
    elif mode & (stat.S_IRGRP | stat.S_IWGRP):
        # Kubernetes mounts secrets with mode 440, for the pod's own group.
        severity, who = "low" if mode == 0o440 else "medium", "its group"
    else:
        return
    message = f"This {'encrypted ' * encrypted}private key has mode {mode:o}, which opens it to {who}."
    fix = "Run `chmod 600` on it. If others may have read it, replace it."
    context.add("key-permissions", "low" if encrypted else severity, location, message, fix)


def _check_dates(
    context: CheckContext, location: Location, certificate: x509.Certificate, now: datetime
) -> None:
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    subject, left = certificate.subject.rfc4514_string(), end - now
    name = f"The certificate of {shortened(subject)}"
    # The server renews gradward's own once they are due, so a short remaining life is normal.
    renewed = f"OU={ROLE_PREFIX}" in subject
    if left <= timedelta():
        context.add("certificate-expiry", "high", location, f"{name} expired at {format_utc(end)}.")
    elif start > now:
        message = f"{name} is not valid before {format_utc(start)}."
        context.add("certificate-expiry", "medium", location, message, "Check the clocks.")
    elif left < min(_DUE, (end - start) / 3) or (left < _SOON and not renewed):
        context.add("certificate-expiry", "medium", location, f"{name} expires at {format_utc(end)}.")
    elif left < _SOON_IF_RENEWED:
        context.add(
            "certificate-expiry",
            "low",
            location,
            f"{name} expires at {format_utc(end)}, unless it is renewed.",
        )
