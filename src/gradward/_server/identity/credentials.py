"""Loads, refreshes and renews a credentials folder: a key, its certificate and the roots to trust."""

import os
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes

from gradward._base.errors import ConfigError, GradwardError, RefusedError
from gradward._base.files import write_atomically
from gradward._base.text import printable
from gradward._server.identity import storage
from gradward._server.identity.certificates import (
    MALFORMED,
    as_pem,
    build_chain,
    parse_certificates,
    read_certificates,
)
from gradward._server.identity.identity import Identity, key_id
from gradward._server.identity.keys import Key, key_pem, load_key

# Our name for each file, then that of Kubernetes and cert-manager.
KEY, CERTIFICATE, ROOTS = ("key.pem", "tls.key"), ("cert.pem", "tls.crt"), ("ca.pem", "ca.crt")
CRL = "crl.pem"
_ISSUE = "`gradward ca issue NAME --role ROLE --out FOLDER`"


@dataclass(frozen=True)
class Credentials:
    """The key, certificate chain and roots of one side of a TLS connection.

    The PEM is rewritten in the plain form that gRPC reads.
    """

    folder: Path
    key_pem: bytes = field(repr=False)
    chain_pem: bytes = field(repr=False)
    ca_pem: bytes = field(repr=False)
    identity: Identity
    # The files as last looked at: a memo, so that files which were turned down are not parsed at each call.
    _seen: list[storage.Stamp] = field(default_factory=list, repr=False, compare=False)
    _unsaved: bool = field(default=False, repr=False, compare=False)

    @staticmethod
    def load(folder: str | os.PathLike[str]) -> "Credentials":
        folder = storage.absolute(folder)
        seen = _stamps(folder)  # Before reading, so that a change meanwhile is noticed later.
        key_file, chain_file, roots_file = _files(folder)
        key = load_key(key_file)
        given = read_certificates(chain_file)
        own = [each for each in given if _holds(each, key)]
        if not own:
            raise ConfigError(
                f"{printable(key_file)} is not the key of {printable(chain_file)}. Copy both from the same "
                f"credentials, or make new ones with {_ISSUE}."
            )
        chain = as_pem([own[0], *(each for each in given if each not in own)])
        try:
            identity = Identity.of(chain)
        except RefusedError as error:
            raise ConfigError(f"{printable(chain_file)}: {error}") from None
        roots = as_pem(read_certificates(roots_file))
        return Credentials(folder, key_pem(key), chain, roots, identity, seen)

    @property
    def crl_path(self) -> Path | None:
        """The folder's revocation list, if it has one."""
        return self.folder / CRL if os.path.lexists(self.folder / CRL) else None

    def check(self, now: datetime | None = None) -> None:
        """Raise RefusedError, "expired" or "not_yet_valid", if the other side would refuse the dates."""
        try:
            self.identity.check_dates(now)
        except RefusedError as error:
            raise RefusedError(f"{printable(self.folder)}: {error}", error.reason) from None

    def due(self, now: datetime | None = None) -> bool:
        """Whether two thirds of the certificate's life are over."""
        start, end = self.identity.not_before, self.identity.not_after
        return (now or datetime.now(UTC)) >= start + (end - start) * 2 / 3

    def refreshed(self) -> "Credentials":
        """Itself, or what the folder now holds if that is new, whole and in date."""
        stamps = _stamps(self.folder)
        if stamps == self._seen:
            return self
        try:
            new = Credentials.load(self.folder)
            older = new.key_pem == self.key_pem and new.identity.not_before <= self.identity.not_before
            if self._unsaved and older and new.identity.not_after <= self.identity.not_after:
                new = replace(new, chain_pem=self.chain_pem, identity=self.identity, _unsaved=True)
            if datetime.now(UTC) < new.identity.not_before and new.identity != self.identity:
                return self  # It will become valid, so look again next time.
            # A certificate without its new root or its intermediate is half a set.
            if new != self and (new.chains_to_root() or not self.chains_to_root()):
                if new.identity != self.identity:
                    new.check()
                return new
        except storage.UnreadableError:
            return self  # That can pass without the files changing.
        except GradwardError:
            pass
        self._seen[:] = stamps
        return self

    def renewed(self, chain_pem: bytes) -> "Credentials":
        """With a new certificate for the same holder, which is stored if the folder can be written.

        Raises RefusedError ("bad_renewal") for any other certificate, and then changes nothing.
        """
        try:
            identity = Identity.of(chain_pem)
        except RefusedError as error:
            raise self._bad_renewal(f"is not usable ({error})") from None
        for part, word in (("key_id", "key"), ("name", "name"), ("role", "role")):
            if getattr(identity, part) != getattr(self.identity, part):
                raise self._bad_renewal(f"has another {word}")
        chain = as_pem(parse_certificates(chain_pem, "The renewal"))
        new = replace(self, chain_pem=chain, identity=identity, _seen=list(self._seen), _unsaved=True)
        if not new.chains_to_root():
            raise self._bad_renewal(f"is not from a CA in {ROOTS[0]}")
        try:
            # If someone has put in another key meanwhile, this certificate would break their set.
            key_file, chain_file, _ = _files(self.folder)
            if key_id(load_key(key_file).public_key()) != identity.key_id:
                return new
            write_atomically(chain_file, chain)
        except (OSError, ConfigError):
            return new
        return replace(new, _unsaved=False)

    def chains_to_root(self) -> bool:
        leaf, *others = parse_certificates(self.chain_pem, self.folder)
        return build_chain(leaf, others, parse_certificates(self.ca_pem, self.folder)) is not None

    def _bad_renewal(self, fault: str) -> RefusedError:
        return RefusedError(
            f"The renewed certificate for {self.identity.name} {fault}, so the old one is kept. Renew with "
            "the CA that issued it.",
            "bad_renewal",
        )


def key_ids(pem: bytes) -> frozenset[str]:
    """The keys of the certificates in `pem`. One whose key cannot be read is known by its own digest."""
    found = set()
    for certificate in parse_certificates(pem, "The credentials"):
        try:
            found.add(key_id(certificate.public_key()))
        except MALFORMED:
            found.add(certificate.fingerprint(hashes.SHA256()).hex())
    return frozenset(found)


def find(folder: Path, names: tuple[str, str]) -> Path | None:
    return next((folder / name for name in names if os.path.lexists(folder / name)), None)


def _files(folder: Path) -> list[Path]:
    where = printable(folder)
    if not os.path.isdir(folder):
        raise ConfigError(f"There is no credentials folder {where}. Make one with {_ISSUE}.")
    if not os.access(folder, os.X_OK):
        raise ConfigError(f"Cannot look into {where}. Give the folder to the user who runs this.")
    found = {names: find(folder, names) for names in (KEY, CERTIFICATE, ROOTS)}
    if missing := [f"{ours} (or {theirs})" for (ours, theirs), file in found.items() if file is None]:
        if (folder / "ca.json").exists():
            fix = f"It is the CA's own folder. Make credentials with {_ISSUE}."
        elif found[KEY] and (folder / "request.pem").exists():
            fix = "Have request.pem signed with `gradward ca sign`, and copy here the files that it writes."
        else:
            fix = f"Copy the whole folder that {_ISSUE} writes."
        raise ConfigError(f"The credentials folder {where} has no {' and no '.join(missing)}. {fix}")
    return [file for file in found.values() if file]


def _stamps(folder: Path) -> list[storage.Stamp]:
    return [
        storage.stamp(f"{folder}/{ours}") or storage.stamp(f"{folder}/{theirs}")
        for ours, theirs in (KEY, CERTIFICATE, ROOTS)
    ]


def _holds(certificate: x509.Certificate, key: Key) -> bool:
    try:
        return key_id(certificate.public_key()) == key_id(key.public_key())
    except MALFORMED:
        return False
