"""DSSE, the Dead Simple Signing Envelope, version 1.0, with Ed25519."""

import base64
import hashlib
import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from gradward._base.errors import ArtefactError, ConfigError, explaining_os_errors
from gradward._base.signing import Signer, fingerprint, signed_by
from gradward._base.text import printable

PAYLOAD_TYPE = "application/vnd.in-toto+json"
MAX_BYTES = 4 << 30

_MAX_SIGNATURES = 16
# The envelope is parsed before anything vouches for it, and JSON's values take 30 times their size in memory.
_MAX_VALUES = 1000
_START = 64 << 10


class RejectedManifest(ArtefactError):
    """A manifest that cannot be trusted. `status` is "wrong_key", "tampered", "invalid" or "broken_chain"."""

    def __init__(self, message: str, status: str = "invalid") -> None:
        super().__init__(message)
        self.status = status


def preamble(payload_type: str, length: int) -> bytes:
    """What DSSE's pre-authentication encoding puts before the payload."""
    kind = payload_type.encode()
    return b"DSSEv1 %d %b %d " % (len(kind), kind, length)


def seal(payload: bytes, signer: Signer) -> bytes:
    """One line with no line end, so that no transfer in text mode changes its digest."""
    signature = bytes.fromhex(signer.sign(preamble(PAYLOAD_TYPE, len(payload)), payload).decode())
    return b'{"payloadType":"%b","payload":"%b","signatures":[{"keyid":"%b","sig":"%b"}]}' % (
        PAYLOAD_TYPE.encode(),
        base64.b64encode(payload),
        signer.public.encode(),
        base64.b64encode(signature),
    )


def looks_sealed(path: Path) -> bool:
    """Whether the file begins as `seal` writes it."""
    with path.open("rb") as file:
        return PAYLOAD_TYPE.encode() in file.read(100)


def unseal(path: Path, keys: Collection[str] | None) -> tuple[str, str | None, str]:
    """The payload if one of `keys` signed it, that key, and the file's SHA-256.

    With None for `keys`, the payload need only fit the key that the envelope names, and no key is returned.
    """
    try:
        envelope, digest = _read_envelope(path)
        if envelope["payloadType"] != PAYLOAD_TYPE:
            raise ValueError("its payload is no in-toto statement")
        payload = _decode_base64(envelope.pop("payload"))
        signatures = [
            (each.get("keyid") or "", _decode_base64(each["sig"])) for each in envelope["signatures"]
        ]
        if not 0 < len(signatures) <= _MAX_SIGNATURES:
            raise ValueError(f"it has {len(signatures)} signatures")
        in_hex = [(str(hint), signature.hex().encode()) for hint, signature in signatures]
        signer = _find_signer(path, payload, in_hex, keys)
        return payload.decode(), signer, digest
    except (ConfigError, RejectedManifest):
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = str(error) if type(error) is ValueError else "it is not a whole DSSE envelope"
        raise RejectedManifest(
            f"{printable(path)} is damaged, or is no manifest: {printable(cause)}. Get it again from whoever "
            "signed the data."
        ) from None


def _find_signer(
    path: Path, payload: bytes, signatures: list[tuple[str, bytes]], keys: Collection[str] | None
) -> str | None:
    domain = preamble(PAYLOAD_TYPE, len(payload))
    for hint, signature in signatures:
        for key in keys or ():
            if hint in ("", key) and signed_by(key, domain, payload, signature):
                return key
    # Nothing vouches for a key that the envelope names. Where keys were given, it only picks the message.
    for hint, signature in signatures:
        if signed_by(hint, domain, payload, signature):
            if keys is None:
                return None
            raise RejectedManifest(
                f"{printable(path)} was signed by another key: {printable(fingerprint(hint))}, not "
                f"{' or '.join(map(fingerprint, keys))}. Either the wrong public key was given, or somebody "
                "else made this manifest.",
                "wrong_key",
            )
    raise RejectedManifest(
        f"{printable(path)} was tampered with or damaged: its signature does not fit its content. Get it "
        "again from whoever signed the data.",
        "tampered",
    )


def _read_envelope(path: Path) -> tuple[Any, str]:
    if not os.path.isfile(path):  # Opening a pipe would wait for ever.
        raise ConfigError(f"There is no manifest file {printable(path)}. Make one with `gradward data sign`.")
    with explaining_os_errors(f"Cannot read the manifest {printable(path)}"), path.open("rb") as file:
        if (size := os.fstat(file.fileno()).st_size) > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES >> 30} GiB")
        if b'"payload' not in file.read(_START):
            raise ValueError("it is not a DSSE envelope")
        file.seek(0)
        data = file.read(size)
    if data.count(b",") > _MAX_VALUES:
        raise ValueError("its envelope has too many fields")
    digest, text = hashlib.sha256(data).hexdigest(), data.decode("utf-8-sig")
    del data
    return json.loads(text, object_pairs_hook=reject_duplicate_keys), digest


def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` that refuses a repeated key, since parsers disagree on which one counts."""
    if len(found := dict(pairs)) != len(pairs):
        raise ValueError("it has a field twice")
    return found


def _decode_base64(text: str) -> bytes:
    """DSSE allows both alphabets of base64."""
    if "-" in text or "_" in text:
        text = text.replace("-", "+").replace("_", "/")
    return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
