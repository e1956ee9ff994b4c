"""A worker's key for masks, signed with its certificate's key, so that the server cannot swap it."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Any, Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ec, padding
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key

from gradward._base.errors import RefusedError
from gradward._server.identity import Credentials, Identity
from gradward._server.identity.certificates import MALFORMED, build_chain, parse_certificates
from gradward._server.identity.identity import allows_role
from gradward._server.identity.keys import check_key_type
from gradward._server.masking.masks import MaskKey
from gradward._server.protocol.wire import malformed

_LONGEST = 12_000  # As JSON. All cards of the largest group then fit in one message.


@dataclass(frozen=True)
class Card:
    chain: str
    key: str
    signature: str

    @classmethod
    def sign(cls, credentials: Credentials, run: str, key: bytes) -> Self:
        signer: Any = load_pem_private_key(credentials.key_pem, None, unsafe_skip_rsa_key_validation=True)
        signature = signer.sign(_claim(run, credentials.identity.name, key), *_scheme(signer.public_key()))
        return cls(credentials.chain_pem.decode(), key.hex(), signature.hex())

    @classmethod
    def read(cls, fields: object) -> Self:
        names = cls.__dataclass_fields__.keys()
        if not isinstance(fields, dict) or fields.keys() != names or set(map(type, fields.values())) != {str}:
            raise malformed("a card has a chain, a key and a signature, all as text")
        if len(json.dumps(fields)) > _LONGEST:
            raise malformed(f"a card has at most {_LONGEST:,} characters, with its chain of certificates")
        return cls(**fields)

    @property
    def certificate(self) -> bytes | None:
        """The first of the chain as DER, unchecked."""
        with contextlib.suppress(*MALFORMED):
            return parse_certificates(self.chain.encode(), "The card")[0].public_bytes(Encoding.DER)
        return None

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(asdict(self)).encode()).hexdigest()


class CardReader:
    """`check` refuses a certificate that has expired or was revoked."""

    def __init__(self, ca_pem: bytes, check: Callable[[bytes], object]) -> None:
        self._roots, self._check = parse_certificates(ca_pem, "ca.pem"), check
        self._trial = MaskKey()

    def verify(self, card: Card, name: str, run: str) -> tuple[Identity, bytes]:
        """The holder and its key for masks. Raises `RefusedError` unless `name` signed that for this run."""
        with contextlib.suppress(InvalidSignature, *MALFORMED):
            chain, key, now = card.chain.encode(), bytes.fromhex(card.key), datetime.now(UTC)
            leaf, *others = parse_certificates(chain, "The card")
            der = leaf.public_bytes(Encoding.DER)  # Identities are cached, and the text around it can vary.
            identity, path = Identity.of(der), build_chain(leaf, others, self._roots)
            if not path or not all(
                ca.not_valid_before_utc <= now < ca.not_valid_after_utc for ca in path[1:]
            ):
                raise _bad(name, "has a certificate that is not from a valid CA in ca.pem")
            if (
                identity.name != name
                or identity.role not in ("worker", None)
                or not allows_role(leaf, "worker")
            ):
                raise _bad(name, "has a certificate that is not that worker's")
            self._check(der)
            public: Any = check_key_type(leaf.public_key(), "The card")
            public.verify(bytes.fromhex(card.signature), _claim(run, name, key), *_scheme(public))
            self._trial.agree(key)
            return identity, key
        raise _bad(name, "cannot be used, or was not signed by that worker for this run")


def _claim(run: str, name: str, key: bytes) -> bytes:
    return b"gradward mask key 1\n" + json.dumps([run, name, key.hex()], separators=(",", ":")).encode()


def _scheme(public: object) -> tuple[Any, ...]:
    if isinstance(public, ec.EllipticCurvePublicKey):
        return (ec.ECDSA(SHA256()),)
    return padding.PSS(padding.MGF1(SHA256()), padding.PSS.DIGEST_LENGTH), SHA256()


def _bad(name: str, fault: str) -> RefusedError:
    return RefusedError(f"The masking key of {name[:64]!a} {fault}.", "bad_card")
