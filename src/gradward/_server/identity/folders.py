"""Credentials folders as the CA sees them: often without their key, and perhaps someone else's."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from cryptography import x509

from gradward._base.errors import ConfigError
from gradward._base.text import printable
from gradward._server.identity import issuer, keys, profile, revocations, storage
from gradward._server.identity.credentials import CERTIFICATE, CRL, KEY, ROOTS, find
from gradward._server.identity.encoding import as_pem, certificates, comparable
from gradward._server.identity.identity import Identity, key_id
from gradward._server.identity.ledger import Entry


def check_destination(out: Path, for_key: str) -> None:
    """Refuse a folder in which a certificate for that key would take the place of something else."""
    if os.path.lexists(out / issuer.SETTINGS):
        raise ConfigError(f"{printable(out)} is a CA's own folder. Choose another for credentials.")
    if os.path.lexists(out) and not os.path.isdir(out):
        raise ConfigError(f"{printable(out)} is not a folder. Credentials are several files: give a folder.")
    if file := find(out, KEY):
        held = key_id(keys.load(file).public_key())
    elif file := find(out, CERTIFICATE):
        held = Identity.of(_chain(file)).key_id
    if file and held != for_key:
        raise ConfigError(f"{printable(file)} is another holder's, and is kept. Choose another folder.")


def write(out: Path, chain_pem: bytes, root: x509.Certificate, crl: bytes) -> None:
    """Under the names that the folder already uses. Other roots that it trusts stay."""
    roots_file = find(out, ROOTS)
    roots = certificates(storage.read(roots_file), roots_file) if roots_file else []
    files = {} if root in roots else {roots_file.name if roots_file else ROOTS[0]: as_pem([*roots, root])}
    if not os.path.islink(out / CRL):  # A link to the CA's own list stays current by itself.
        files[CRL] = crl + _lists_of_others(out / CRL, crl, roots)
    chain_file = find(out, CERTIFICATE)
    storage.replace(out, files | {chain_file.name if chain_file else CERTIFICATE[0]: chain_pem})


def locate(which: str, entries_of: Callable[[str], Sequence[Entry]]) -> tuple[bytes, Path | None]:
    """The certificate that a folder, a file or a name stands for, and the folder that it is in use in."""
    path = Path(which)
    if file := path if os.path.isfile(path) else find(path, CERTIFICATE):
        return _chain(file), file.parent if file.name in CERTIFICATE else None
    if not profile.is_name(which):
        raise ConfigError(
            f"There is no certificate at {printable(which)}. Give a credentials folder, a certificate's "
            "file, or a name from `gradward ca list`."
        )
    entries = entries_of(which)
    live = [each for each in entries if not each.revoked]
    if len(live) > 1:
        raise ConfigError(
            f"{which} has {len(live)} keys. Give the folder or the cert.pem of the one to renew, or retire "
            "the others with `gradward ca revoke NAME --serial HEX`."
        )
    return (live or entries)[-1].certificate, None


def _chain(file: Path) -> bytes:
    return as_pem(certificates(storage.read(file), file))


def _lists_of_others(file: Path, ours: bytes, roots: Sequence[x509.Certificate]) -> bytes:
    """Where a folder trusts several CAs, their revocations are not ours to drop."""
    if not roots or not file.exists():
        return b""
    try:
        lists, known = revocations.read(file, roots, ())
    except ConfigError:
        return b""
    own = comparable(x509.load_pem_x509_crl(ours).issuer)
    kept = b"".join(each.pem for each in lists if each.issuer != own)
    return kept and kept + as_pem(each for each in known if each not in roots)
