"""The certificates of TPM makers.

`cryptography` refuses to load some real ones, such as Nuvoton's, whose names are out of DER's order. So the
few fields that matter are read here, and it checks the signatures over the bytes as they came.
"""

import base64
import hashlib
import re
from dataclasses import dataclass
from datetime import UTC, datetime

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa

from gradward._base.files import decoded
from gradward._server.attestation.tpm import der

_oid = bytes.fromhex
_RSA_KEYS = (_oid("2a864886f70d010101"), _oid("2a864886f70d010107"))  # The second is RSAES-OAEP.
_HASHES = (hashes.SHA256(), hashes.SHA384(), hashes.SHA512())
_WITH_RSA = {_oid(f"2a864886f70d0101{11 + at:02x}"): each for at, each in enumerate(_HASHES)}
_WITH_ECDSA = {_oid(f"2a8648ce3d0403{2 + at:02x}"): each for at, each in enumerate(_HASHES)}
_KEY_USAGE, _OTHER_NAMES, _CONSTRAINTS, _PURPOSES = map(_oid, ("551d0f", "551d11", "551d13", "551d25"))
_EK_PURPOSE, _TPM_MAKER = _oid("06056781050801"), _oid("06056781050201")  # 2.23.133.8.1 and 2.23.133.2.1
_ENCIPHERS, _SIGNS_CERTIFICATES = 0x20, 0x04
_VERSION, _EXTENSIONS = 0xA0, 0xA3
_UNLIMITED = 99
_PEM = re.compile(rb"-----BEGIN CERTIFICATE-----([^-]*)-----END CERTIFICATE-----")

Name = tuple[tuple[bytes, bytes], ...]


@dataclass(frozen=True)
class Certificate:
    signed: bytes
    algorithm: bytes
    signature: bytes
    issuer: Name
    subject: Name
    start: datetime
    end: datetime
    key: bytes
    depth: int | None  # How many authorities may follow it. None if it is not an authority.
    endorses: bool  # Whether it says that its key is a TPM's endorsement key.

    @classmethod
    def read(cls, data: bytes) -> "Certificate":
        """Raises `ValueError`. Whatever follows the certificate is ignored."""
        signed, _, signature = der.first(data).parts()
        fields = [each for each in signed.parts() if each.tag != _VERSION]
        _, algorithm, issuer, validity, subject, key, *rest = fields
        start, end = map(_time, validity.parts())
        extensions = _extensions(rest)
        usage = (
            int.from_bytes(der.first(extensions[_KEY_USAGE]).content[1:2])
            if _KEY_USAGE in extensions
            else 0xFF
        )
        depth = _depth(extensions.get(_CONSTRAINTS))
        of_a_tpm = _EK_PURPOSE in extensions.get(_PURPOSES, b"") or (
            _PURPOSES not in extensions and _TPM_MAKER in extensions.get(_OTHER_NAMES, b"")
        )
        return cls(
            signed=signed.whole,
            algorithm=der.first(algorithm.content).content,
            signature=signature.content[1:],
            issuer=_name(issuer),
            subject=_name(subject),
            start=start,
            end=end,
            key=_key(key),
            depth=depth if usage & _SIGNS_CERTIFICATES else None,
            endorses=of_a_tpm and depth is None and bool(usage & _ENCIPHERS),
        )

    def public_key(self) -> object:
        """None if it cannot be read."""
        try:
            return serialization.load_der_public_key(self.key)
        except (ValueError, UnsupportedAlgorithm):
            return None

    def issued(self, other: "Certificate") -> bool:
        key = self.public_key() if other.issuer == self.subject else None
        try:
            if isinstance(key, rsa.RSAPublicKey) and other.algorithm in _WITH_RSA:
                key.verify(other.signature, other.signed, padding.PKCS1v15(), _WITH_RSA[other.algorithm])
            elif isinstance(key, ec.EllipticCurvePublicKey) and other.algorithm in _WITH_ECDSA:
                key.verify(other.signature, other.signed, ec.ECDSA(_WITH_ECDSA[other.algorithm]))
            else:
                return False
        except (InvalidSignature, ValueError):
            return False
        return True


def certificates_of(file: bytes) -> list[Certificate]:
    """Those in a PEM or DER file. Raises `ValueError`."""
    blocks = der.certificates_in(file) or [
        base64.b64decode(each) for each in _PEM.findall(decoded(file, "replace").encode())
    ]
    return [Certificate.read(each) for each in blocks]


def fingerprint(key: rsa.RSAPublicKey) -> str:
    """What names a machine: the SHA-256 of its endorsement key, as a SubjectPublicKeyInfo."""
    spelt = key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(spelt).hexdigest()


def words_of(name: Name) -> str:
    return ", ".join(value.decode(errors="replace") for _, value in name)[:200]


def _name(name: der.Element) -> Name:
    """Sorted, since a maker's certificates may give one name in different orders."""
    pairs = (attribute.parts() for group in name.parts() for attribute in group.parts())
    return tuple(sorted((kind.content, value.content) for kind, value in pairs))


def _time(time: der.Element) -> datetime:
    text = time.content.decode("ascii")
    if time.tag == der.UTC_TIME:
        text = ("19" if text >= "50" else "20") + text
    return datetime.strptime(text, "%Y%m%d%H%M%SZ").replace(tzinfo=UTC)


def _key(key: der.Element) -> bytes:
    algorithm, bits = key.parts()
    return bits.content[1:] if der.first(algorithm.content).content in _RSA_KEYS else key.whole


def _extensions(fields: list[der.Element]) -> dict[bytes, bytes]:
    lists = (der.first(field.content) for field in fields if field.tag == _EXTENSIONS)
    extensions = (extension.parts() for each in lists for extension in each.parts())
    return {kind.content: value.content for kind, *_, value in extensions}


def _depth(constraints: bytes | None) -> int | None:
    fields = {each.tag: each.content for each in der.first(constraints).parts()} if constraints else {}
    if not any(fields.get(der.BOOLEAN, b"")):
        return None
    return int.from_bytes(fields[der.INTEGER]) if der.INTEGER in fields else _UNLIMITED
