"""A certificate authority in a folder, which a running server and the operator's commands can share."""

import builtins
import contextlib
import os
from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography.hazmat.primitives.serialization import Encoding

from gradward._base.errors import ConfigError, RefusedError, unknown
from gradward._base.text import printable
from gradward._server.identity import credentials, issuer, profile, storage
from gradward._server.identity.certificates import as_pem, issued_by, parse_certificates, read_certificates
from gradward._server.identity.credentials import Credentials
from gradward._server.identity.enrollment import check_destination, key_of_request, write_credentials
from gradward._server.identity.hsm import Token
from gradward._server.identity.identity import Identity, format_utc, key_id
from gradward._server.identity.keys import PublicKey, check_key_type, generate_key, key_pem
from gradward._server.identity.ledger import RECENT, IssuedKey, Ledger
from gradward._server.identity.profile import DEFAULT_LIFETIME, CertificateTerms
from gradward._server.identity.revocations import (
    LARGEST_CRL,
    first_serial,
    origin_serial,
    read_revocations,
    renewal_serial,
)

Folder = str | os.PathLike[str]


class Authority:
    """A certificate authority (CA): issues, renews and revokes. `created` is false if it existed before."""

    def __init__(self, signer: issuer.Issuer, *, created: bool = False) -> None:
        self.issuer, self.created = signer, created
        self.folder, self.ca_pem = signer.folder, signer.ca_pem
        self.crl_path = signer.folder / issuer.CRL
        self._ledger = Ledger(signer.folder / issuer.LEDGER)

    @classmethod
    def init(
        cls,
        folder: Folder,
        *,
        certificate: Path | None = None,
        key: Path | None = None,
        hsm: Token | None = None,
        now: datetime | None = None,
    ) -> "Authority":
        """Make a CA, or take over the one whose `certificate` is given. One that is there is kept."""
        folder, now = storage.absolute(folder), now or datetime.now(UTC)
        if (key and hsm) or (key and not certificate) or (certificate and not (key or hsm)):
            raise ConfigError("An existing CA needs its certificate, and its key in either a file or an HSM.")
        storage.write_files(folder, {})
        with storage.locked(folder):
            if created := not os.path.lexists(folder / issuer.SETTINGS):
                issuer.create(folder, certificate, key, hsm, now)
            authority = cls(issuer.load(folder), created=created)
            given = read_certificates(certificate) if certificate else None
            if (hsm and hsm != authority.issuer.token) or (
                given and authority.issuer.certificate not in given
            ):
                raise ConfigError(
                    f"{printable(folder)} holds another CA than the one asked for, and that one is kept. "
                    "Choose another folder."
                )
            authority._publish_crl(now)
        return authority

    @classmethod
    def open(cls, folder: Folder) -> "Authority":
        return cls(issuer.load(storage.absolute(folder)))

    def check(self) -> None:
        """Raise ConfigError now if renewing would fail because the key or write permission is missing.

        It also rebuilds a revocation list that was deleted, or replaced by an older one.
        """
        with storage.locked(self.folder):
            _ = self.issuer.key
            self._publish_crl(datetime.now(UTC))

    def issue(
        self,
        name: str,
        role: str,
        out: Folder,
        *,
        hosts: Iterable[str] = (),
        lifetime: timedelta = DEFAULT_LIFETIME,
        now: datetime | None = None,
    ) -> Credentials:
        """Write a whole credentials folder, with a new key."""
        terms = CertificateTerms.checked(name, role, hosts, lifetime)
        out, key = storage.absolute(out), generate_key()
        if taken := credentials.find(out, credentials.KEY):
            raise storage.key_exists(taken)
        check_destination(out, key_id(key.public_key()))
        with storage.new_key(out / credentials.KEY[0], key_pem(key)):
            self.deliver(self._issue_first(terms, key.public_key(), now or datetime.now(UTC)), out)
        return Credentials.load(out)

    def sign(
        self,
        request: bytes,
        name: str,
        role: str,
        *,
        hosts: Iterable[str] = (),
        lifetime: timedelta = DEFAULT_LIFETIME,
        now: datetime | None = None,
    ) -> bytes:
        """A chain for the key in a signing request. All else in the request is ignored."""
        terms, public = CertificateTerms.checked(name, role, hosts, lifetime), key_of_request(request)
        return self._issue_first(terms, public, now or datetime.now(UTC), seen_before=True)

    def renew(
        self, certificate_pem: bytes, *, lifetime: timedelta | None = None, now: datetime | None = None
    ) -> bytes:
        """A new chain on the same terms, even after expiry. RefusedError: "revoked" or "not_ours"."""
        old, now = Identity.of(certificate_pem), now or datetime.now(UTC)
        leaf = parse_certificates(old.der, old.name)[0]
        with storage.locked(self.folder):
            ours = old.role and profile.is_name(old.name) and issued_by(leaf, self.issuer.certificate)
            entries = self._ledger.of(old.name) if ours else []
            entry = next((each for each in entries if each.origin == origin_serial(old.serial)), None)
            if entry is None or old.role is None:
                raise RefusedError(
                    f"The CA in {printable(self.folder)} has no record of this certificate of {old.name}. "
                    "Renew it with the CA that issued it.",
                    "not_ours",
                )
            if entry.revoked:
                raise RefusedError(
                    f"The certificate of {old.name} was revoked at {format_utc(entry.revoked)}, and cannot "
                    "be renewed. Ask the operator for new credentials, with a new key.",
                    "revoked",
                )
            lifetime = profile.checked_lifetime(entry.lifetime if lifetime is None else lifetime)
            terms = CertificateTerms(old.name, old.role, old.hosts, lifetime)
            serial = renewal_serial(entry.origin)
            pem = self._certify(terms, check_key_type(leaf.public_key(), old.name), serial, now)
            new = IssuedKey(pem, lifetime, (*entry.recent, serial)[-RECENT:], entry.renewals + 1)
            self._ledger.store(old.name, [new if each is entry else each for each in entries])
        return pem + self.issuer.intermediates_pem

    def revoke(
        self, name: str, *, serial: int | None = None, now: datetime | None = None
    ) -> builtins.list[IssuedKey]:
        """Revoke all certificates of a name, or only those for the same key as `serial`. Returns them."""
        now = (now or datetime.now(UTC)).replace(microsecond=0)
        with storage.locked(self.folder):
            entries = self.list(name)
            chosen = [each for each in entries if serial is None or each.origin == origin_serial(serial)]
            if not chosen:
                raise ConfigError(f"{name} has no certificate {serial:x}. See `gradward ca list`.")
            _ = self.issuer.key  # A wrong PIN must not leave a revocation recorded and not published.
            key_ids = {each.identity.key_id for each in chosen}
            entries = [
                replace(each, revoked=each.revoked or now) if each.identity.key_id in key_ids else each
                for each in entries
            ]
            self._ledger.store(name, entries)
            self._publish_crl(now)
        return [each for each in entries if each.identity.key_id in key_ids]

    def list(self, name: str | None = None) -> builtins.list[IssuedKey]:
        """An entry for each key, by name and then oldest first."""
        if name is None:
            return [*self._ledger]
        entries = self._ledger.of(name) if profile.is_name(name) else []
        if not entries or entries[0].identity.name != name:
            if names := {each.identity.name for each in self._ledger}:
                raise unknown("name", name, names)
            raise ConfigError("This CA has issued nothing yet. Start with `gradward ca issue`.")
        return entries

    def deliver(self, chain_pem: bytes, out: Path) -> None:
        """Write the certificate, the root and the revocation list into the credentials folder `out`."""
        if not self.crl_path.exists():
            with storage.locked(self.folder):
                self._publish_crl(datetime.now(UTC))
        crl = storage.read(self.crl_path, limit=LARGEST_CRL)
        write_credentials(out, chain_pem, self.issuer.chain[-1], crl)

    def _issue_first(
        self, terms: CertificateTerms, public: PublicKey, now: datetime, *, seen_before: bool = False
    ) -> bytes:
        with storage.locked(self.folder):
            entries = self._ledger.of(terms.name)
            _check_conflicts(terms, key_id(public), self._ledger if seen_before else entries)
            serial = first_serial()
            pem = self._certify(terms, public, serial, now)
            self._ledger.store(terms.name, [*entries, IssuedKey(pem, terms.lifetime, (serial,))])
        return pem + self.issuer.intermediates_pem

    def _certify(self, terms: CertificateTerms, public: PublicKey, serial: int, now: datetime) -> bytes:
        return as_pem(
            [profile.leaf_certificate(terms, public, serial, self.issuer.certificate, self.issuer.key, now)]
        )

    def _publish_crl(self, now: datetime) -> None:
        """Bring the list in line with the ledger. Nothing is ever taken off it."""
        revoked = {
            serial: each.revoked
            for each in self._ledger
            if each.revoked
            for serial in (each.origin, *each.recent)
        }
        # By the clock too, so that numbers go on rising after the file was lost or an old one restored.
        number = int(now.timestamp() * 1000)
        with contextlib.suppress(ConfigError):
            last = read_revocations(self.crl_path, self.issuer.chain[:1], ())[0][0]
            if last.serials >= revoked.keys():
                return
            number = max(number, last.number + 1)
            revoked = dict.fromkeys(last.serials, last.made) | revoked
        crl = profile.revocation_list(revoked, number, self.issuer.certificate, self.issuer.key, now)
        storage.write_files(
            self.folder, {issuer.CRL: crl.public_bytes(Encoding.PEM) + self.issuer.intermediates_pem}
        )


def _check_conflicts(terms: CertificateTerms, key: str, entries: Iterable[IssuedKey]) -> None:
    """Refuse a name that already has another role, and a key that is revoked or has another name."""
    for entry in entries:
        held = entry.identity
        if held.key_id == key and (entry.revoked or held.name != terms.name):
            raise ConfigError(
                f"That key {'was revoked for' if entry.revoked else 'already belongs to'} {held.name}. "
                "Make a new one with `gradward ca request`."
            )
        if held.name != terms.name and held.name.lower() == terms.name.lower():
            raise ConfigError(f"{terms.name} differs from {held.name} only in case. Choose another name.")
        if held.name == terms.name and held.role != terms.role and not entry.revoked:
            raise ConfigError(
                f"{held.name} has the role {held.role}. Choose another name, or revoke that one first."
            )
