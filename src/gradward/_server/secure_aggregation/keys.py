"""The keys behind pairwise masks, which cancel in a group's sum.

Two members agree on a secret by X25519. HKDF-SHA-256 turns it, with all that the step depends on, into an
AES-256 key that is used once. One member adds that key's CTR stream to its words, and the other subtracts it.
"""

import contextlib
import functools
import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Any, Self

import numpy as np
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ec, padding
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key

from gradward._base.errors import RefusedError
from gradward._server.identity.certificates import MALFORMED, build_chain, parse_certificates
from gradward._server.identity.credentials import Credentials
from gradward._server.identity.identity import Identity, allows_role
from gradward._server.identity.keys import check_key_type
from gradward._server.protocol.wire import malformed
from gradward._server.secure_aggregation.fixed_point import BLOCK, WORD, Words

_DOMAIN = b"gradward mask 1\n"
_AES_BLOCK = 16
_LONGEST = 12_000  # As JSON. All keys of the largest group then fit in one message.


class MaskKey:
    """A worker's X25519 key, which lives in memory only. Never mask two gradients under one context."""

    def __init__(self, private: X25519PrivateKey | None = None) -> None:
        self._private = private or X25519PrivateKey.generate()
        self.public = self._private.public_key().public_bytes_raw()

    def agree(self, public: bytes) -> bytes:
        """Raises ValueError if that is no key, or one that would make the secret known to all."""
        return self._private.exchange(X25519PublicKey.from_public_bytes(public))

    def mask(self, words: Words, name: str, group: Mapping[str, bytes], context: object) -> None:
        """In place. `group` has every member's public key. Masks cancel only where all have one `context`."""
        members = sorted((member, public.hex()) for member, public in group.items())
        streams = []
        for other in group.keys() - {name}:
            facts = json.dumps([context, members, sorted((name, other))], separators=(",", ":")).encode()
            info = _DOMAIN + hashlib.sha256(facts).digest()
            key = HKDF(SHA256(), 32, None, info).derive(self.agree(group[other]))
            stream = Cipher(algorithms.AES(key), modes.CTR(bytes(_AES_BLOCK))).encryptor()
            streams.append((stream, np.add if name < other else np.subtract))
        size = min(BLOCK, len(words)) * WORD.itemsize
        zeros, room = memoryview(bytes(size)), bytearray(size + _AES_BLOCK)
        noise = np.frombuffer(room, WORD)
        for start in range(0, len(words), BLOCK):
            block = words[start : start + BLOCK]
            for stream, combine in streams:
                stream.update_into(zeros[: block.nbytes], room)
                combine(block, noise[: len(block)], out=block)


@dataclass(frozen=True)
class SignedKey:
    """A worker's public key for masks, signed under its certificate so that the server cannot swap it."""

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
            raise malformed("a signed key has a chain, a key and a signature, all as text")
        if len(json.dumps(fields)) > _LONGEST:
            raise malformed(
                f"a signed key has at most {_LONGEST:,} characters, with its chain of certificates"
            )
        return cls(**fields)

    @property
    def certificate(self) -> bytes | None:
        """The first of the chain as DER, unchecked."""
        with contextlib.suppress(*MALFORMED):
            return parse_certificates(self.chain.encode(), "The signed key")[0].public_bytes(Encoding.DER)
        return None

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(asdict(self)).encode()).hexdigest()


class KeyVerifier:
    """Verifies signed keys against the CA. `check` refuses a certificate that has expired or was revoked."""

    def __init__(self, ca_pem: bytes, check: Callable[[bytes], object]) -> None:
        self._roots, self._check = parse_certificates(ca_pem, "ca.pem"), check
        self._trial = MaskKey()

    def verify(self, signed_key: SignedKey, name: str, run: str) -> tuple[Identity, bytes]:
        """The holder and its key for masks. Raises `RefusedError` unless `name` signed that for this run."""
        with contextlib.suppress(InvalidSignature, *MALFORMED):
            chain, key, now = signed_key.chain.encode(), bytes.fromhex(signed_key.key), datetime.now(UTC)
            leaf, *others = parse_certificates(chain, "The signed key")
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
            public: Any = check_key_type(leaf.public_key(), "The signed key")
            public.verify(bytes.fromhex(signed_key.signature), _claim(run, name, key), *_scheme(public))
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
