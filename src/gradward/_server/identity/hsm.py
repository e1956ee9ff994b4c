"""Signs with a CA's key that stays in a hardware security module (HSM), through PKCS#11."""

import contextlib
import hashlib
import secrets
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.asymmetric.utils import encode_dss_signature
from cryptography.hazmat.primitives.serialization import load_der_public_key

from gradward._base.errors import ConfigError
from gradward._base.text import printable
from gradward._server.identity.keys import Key, PublicKey, check_key_type, read_secret

PIN = "GRADWARD_HSM_PIN"
# A login belongs to the whole process, so one thread's logout would end another's session.
_ONE_SESSION = threading.Lock()
# A token locks itself after a few wrong PINs, and a server that retries renewals would use them all up.
_WRONG_PINS: set[tuple[str, str, bytes]] = set()


@dataclass(frozen=True)
class Token:
    """Names a key in an HSM: the vendor's PKCS#11 library, the token's label and the key's."""

    module: str
    token: str
    key: str = "gradward-ca"

    def __post_init__(self) -> None:
        if not all(isinstance(each, str) and each for each in (self.module, self.token, self.key)):
            raise ConfigError("An HSM is named by its PKCS#11 library and a token's label. Give both.")

    def __str__(self) -> str:
        return f"The key {self.key!r} in the token {self.token!r}"


def generate(token: Token) -> Key:
    """Make a P-256 key that the token will never give out."""
    with _session(token, write=True) as session:
        from pkcs11 import Attribute, KeyType, MechanismFlag
        from pkcs11.util.ec import encode_named_curve_parameters

        if list(session.get_objects({Attribute.LABEL: token.key})):
            raise ConfigError(
                f"{token} exists, and keys are never overwritten. Choose another label with --hsm-key, or "
                "give that key's certificate with --certificate."
            )
        curve = {Attribute.EC_PARAMS: encode_named_curve_parameters("secp256r1")}
        session.create_domain_parameters(KeyType.EC, curve, local=True).generate_keypair(
            store=True,
            label=token.key,
            id=secrets.token_bytes(16),
            capabilities=MechanismFlag.SIGN | MechanismFlag.VERIFY,
            private_template={Attribute.SENSITIVE: True, Attribute.EXTRACTABLE: False},
        )
    return key(token)


def key(token: Token) -> Key:
    """Something that `cryptography`'s builders sign with as they would with a key in memory."""
    with _session(token) as session:
        from pkcs11 import KeyType, ObjectClass
        from pkcs11.util.ec import encode_ec_public_key
        from pkcs11.util.rsa import encode_rsa_public_key

        found = session.get_key(ObjectClass.PUBLIC_KEY, label=token.key)
        encode = {KeyType.EC: encode_ec_public_key, KeyType.RSA: encode_rsa_public_key}.get(found.key_type)
        if encode is None:
            raise ConfigError(f"{token} is neither an ECDSA nor an RSA key. Choose one that is.")
        public = check_key_type(load_der_public_key(encode(found)), token)
    kind = _TokenRsaKey if isinstance(public, rsa.RSAPublicKey) else _TokenEcKey
    return cast(Key, kind(token, public))


@dataclass(frozen=True)
class _TokenKey:
    """A private key inside a token.

    Opens a session for each signature, so that a token which was restarted meanwhile still works.
    """

    token: Token
    public: PublicKey

    def public_key(self) -> PublicKey:
        return self.public

    def _signature(self, data: bytes, mechanism: str) -> bytes:
        with _session(self.token) as session:
            from pkcs11 import Mechanism, ObjectClass

            private = session.get_key(ObjectClass.PRIVATE_KEY, label=self.token.key)
            return bytes(private.sign(data, mechanism=Mechanism[mechanism]))


@ec.EllipticCurvePrivateKey.register
class _TokenEcKey(_TokenKey):
    """A token's ECDSA key, with the `sign` that `cryptography` calls."""

    def sign(self, data: bytes, algorithm: ec.ECDSA) -> bytes:
        # Many tokens offer only raw ECDSA, which takes a digest and gives r and s side by side.
        raw = self._signature(hashlib.sha256(data).digest(), "ECDSA")
        half = len(raw) // 2
        signature = encode_dss_signature(int.from_bytes(raw[:half]), int.from_bytes(raw[half:]))
        with _verifying(self.token):
            cast(ec.EllipticCurvePublicKey, self.public).verify(signature, data, algorithm)
        return signature


@rsa.RSAPrivateKey.register
class _TokenRsaKey(_TokenKey):
    """A token's RSA key, with the `sign` that `cryptography` calls."""

    def sign(self, data: bytes, padding: Any, algorithm: Any) -> bytes:
        signature = self._signature(data, "SHA256_RSA_PKCS")
        with _verifying(self.token):
            cast(rsa.RSAPublicKey, self.public).verify(signature, data, padding, algorithm)
        return signature


@contextlib.contextmanager
def _verifying(token: Token) -> Iterator[None]:
    try:
        yield
    except InvalidSignature:
        raise ConfigError(f"{token} no longer signs for the CA's certificate. Restore the token.") from None


@contextlib.contextmanager
def _session(token: Token, *, write: bool = False) -> Iterator[Any]:
    try:
        import pkcs11
    except ImportError:
        raise ConfigError("A key in an HSM needs an extra: pip install 'gradward[hsm]'") from None
    try:
        pin, label = read_secret(PIN, "The token's PIN").decode(), repr(token.token)
    except UnicodeDecodeError:
        raise ConfigError(f"{PIN} is not UTF-8, as PKCS#11 needs a PIN to be. Set it in UTF-8.") from None
    attempt = (token.module, token.token, hashlib.sha256(pin.encode()).digest())
    wrong_pin = ConfigError(f"The token {label} refuses the PIN. Put the right one in {PIN} or {PIN}_FILE.")
    with _ONE_SESSION:
        if attempt in _WRONG_PINS:
            raise wrong_pin
        try:
            library = pkcs11.lib(token.module)
        except (RuntimeError, OSError) as error:
            raise ConfigError(
                f"Cannot load the PKCS#11 library {printable(token.module)}: {_describe(error)}. Give the "
                "path of your HSM's library, and check the HSM's own configuration."
            ) from None
        try:
            with library.get_token(token_label=token.token).open(user_pin=pin, rw=write) as session:
                yield session
        except (pkcs11.PinIncorrect, pkcs11.PinInvalid, pkcs11.PinLenRange):
            _WRONG_PINS.add(attempt)
            raise wrong_pin from None
        except pkcs11.NoSuchToken:
            present = ", ".join(repr(each.label) for each in library.get_tokens() if each.label) or "none"
            raise ConfigError(f"There is no token {label}. Use one of those present: {present}.") from None
        except pkcs11.NoSuchKey:
            raise ConfigError(
                f"{token} is not there. Both its private and its public half must have that label."
            ) from None
        except pkcs11.PKCS11Error as error:
            raise ConfigError(
                f"The token {label} failed: {_describe(error)}. Check it with its tools."
            ) from None


def _describe(error: Exception) -> str:
    return printable(str(error) or type(error).__name__)
