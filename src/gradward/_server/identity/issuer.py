"""The part of a CA's folder that never changes: its certificate, its roots, and where its key is."""

import contextlib
import json
import os
from dataclasses import asdict, dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path

from cryptography import x509

from gradward._base.errors import ArtefactError, ConfigError, unknown_version
from gradward._base.text import printable
from gradward._server.identity import hsm, profile, storage
from gradward._server.identity.certificates import (
    as_pem,
    build_chain,
    extension,
    is_ca,
    parse_certificates,
    read_certificates,
)
from gradward._server.identity.hsm import Token
from gradward._server.identity.identity import format_utc, key_id
from gradward._server.identity.keys import Key, generate_key, key_pem, unlock_key

SETTINGS, KEY, LEDGER = "ca.json", "ca-key.pem", "issued"
CHAIN, ROOTS, CRL = "issuer.pem", "ca.pem", "crl.pem"
_FORMAT, _VERSION = "gradward-ca", 1
_RESTORE = "Restore the CA's folder from a backup."


@dataclass(frozen=True)
class Issuer:
    """A CA's signing certificate and key.

    `chain` runs from the certificate that signs up to a root, and includes both.
    """

    folder: Path
    chain: tuple[x509.Certificate, ...]
    token: Token | None

    @property
    def certificate(self) -> x509.Certificate:
        return self.chain[0]

    @cached_property
    def ca_pem(self) -> bytes:
        return as_pem(self.chain[-1:])

    @cached_property
    def intermediates_pem(self) -> bytes:
        return as_pem(self.chain[:-1])

    @cached_property
    def key(self) -> Key:
        """Fetched at first use, so that listing needs no PIN or passphrase."""
        key = hsm.key(self.token) if self.token else unlock_key(self.folder / KEY)[0]
        _check_key_matches(key, self.certificate, self.token or self.folder / KEY)
        return key


def load(folder: Path) -> Issuer:
    file = folder / SETTINGS
    if not os.path.lexists(file):
        raise ConfigError(
            f"There is no CA in {printable(folder)}, or none that you may read. Give the CA's folder, or "
            "make one with `gradward ca init`."
        )
    data = storage.read(file)
    try:
        settings = json.loads(data)
        if settings["format"] != _FORMAT:
            raise ValueError
        version = settings["version"]
        token = Token(**settings["hsm"]) if version == _VERSION and settings["hsm"] is not None else None
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ArtefactError(f"{printable(file)} is damaged. {_RESTORE}") from None
    if version != _VERSION:
        raise unknown_version(printable(file), version, _VERSION)
    if not (folder / LEDGER).is_dir():  # Or the next list would quietly drop every revocation.
        raise ArtefactError(f"{printable(folder / LEDGER)} is missing. {_RESTORE}")
    chain = parse_certificates(storage.read(folder / CHAIN, fix=_RESTORE), folder / CHAIN)
    return Issuer(folder, tuple(chain), token)


def create(
    folder: Path, certificate: Path | None, key_file: Path | None, token: Token | None, now: datetime
) -> None:
    """Write a new CA, or take over an existing one. The settings come last, and mark the folder as whole."""
    for name in (KEY, CHAIN, ROOTS, CRL, LEDGER):
        if os.path.lexists(folder / name):
            raise ConfigError(
                f"{printable(folder)} holds {name} but no {SETTINGS}, so it is not a gradward CA, and "
                "nothing in it is overwritten. Choose another folder."
            )
    passphrase = None
    given = read_certificates(certificate) if certificate else None
    if token:
        key = hsm.key(token) if given else hsm.generate(token)
    elif key_file:
        key, passphrase = unlock_key(key_file)
    else:
        key = generate_key()
    chain = (
        _imported_chain(given, key, certificate, token or key_file, now)
        if given
        else [profile.root_certificate(key, now)]
    )
    settings = {"format": _FORMAT, "version": _VERSION, "hsm": token and asdict(token)}
    files = {
        CHAIN: as_pem(chain),
        ROOTS: as_pem(chain[-1:]),
        SETTINGS: json.dumps(settings, indent=1).encode() + b"\n",
    }
    try:
        with storage.writing(folder):
            (folder / LEDGER).mkdir()
        with contextlib.nullcontext() if token else storage.new_key(folder / KEY, key_pem(key, passphrase)):
            storage.write_files(folder, files)
    except BaseException:
        for name in files:
            (folder / name).unlink(missing_ok=True)
        if (folder / LEDGER).is_dir():
            (folder / LEDGER).rmdir()
        raise


def _imported_chain(
    given: list[x509.Certificate], key: Key, file: Path | None, key_source: object, now: datetime
) -> list[x509.Certificate]:
    own = next((each for each in given if each.public_key() == key.public_key()), given[0])
    _check_key_matches(key, own, key_source)
    name, usage = printable(file), extension(own, x509.KeyUsage)
    if not is_ca(own) or (usage and not (usage.key_cert_sign and usage.crl_sign)):
        raise ConfigError(
            f"{name} may not sign certificates and revocation lists. Give a CA's certificate: one with "
            "basicConstraints CA:TRUE and key usage keyCertSign and cRLSign."
        )
    chain = build_chain(own, given, [each for each in given if each.subject == each.issuer])
    if chain is None:
        raise ConfigError(
            f"{name} does not lead up to a root, which TLS needs. Append to it the certificates above, the "
            "root's among them."
        )
    for each in chain:
        if now >= each.not_valid_after_utc:
            raise ConfigError(
                f"A certificate in {name} expired at {format_utc(each.not_valid_after_utc)}. Give a current "
                "one."
            )
    return chain


def _check_key_matches(key: Key, certificate: x509.Certificate, source: object) -> None:
    if key_id(key.public_key()) != key_id(certificate.public_key()):
        raise ConfigError(
            f"{printable(source)} is not the key of {printable(certificate.subject.rfc4514_string())}. Use "
            "the key that belongs to that certificate."
        )
