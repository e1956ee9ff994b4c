"""The exchange that every kind of attestation follows: offer, challenge, evidence.

A peer may send anything, so each field of a message is checked for its type and size before it is used.
"""

import hmac
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm

from gradward._base.errors import RefusedError
from gradward._base.text import plural, printable
from gradward._server.identity.identity import key_id

TPM = "tpm"
SELF_REPORTED = "self-reported"
SEV_SNP, TDX, SGX = CONFIDENTIAL = "sev-snp", "tdx", "sgx"
KINDS = (TPM, SELF_REPORTED, *CONFIDENTIAL)
NVIDIA = "nvidia"  # Only beside a processor's evidence, so it is no kind of policy.

Message = dict[str, Any]
VERSION = 1
DIGEST = 32
_HEX = re.compile(r"(?:[0-9a-f]{2})*")


@dataclass(frozen=True)
class Channel:
    """A worker's session: its secret token, and the digests of the keys of the CAs that one side trusts."""

    token: str = field(default="", repr=False)
    authorities: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Challenge:
    """The server's state for one attestation, good for one answer. Only `message` may leave the server."""

    message: Message
    name: str
    nonce: bytes = field(repr=False)
    holder: bytes = field(repr=False)  # The digest of the public key in the worker's certificate.
    private: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    channel: Channel = Channel()  # As the server sees it.


@dataclass(frozen=True)
class Attested:
    """Evidence that passed. `hardware` is whether a chip signed it.

    `measurement` is the launch measurement of a confidential VM or an enclave, and otherwise `CODE:PACKAGES`.
    `gpus` has the measurement of each GPU, and `unchecked` names the checks that could not be made.
    """

    kind: str
    measurement: str
    machine: str | None
    hardware: bool
    firmware: str | None = None
    gpus: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()

    def __str__(self) -> str:
        if not self.hardware:
            return "self-reported, which proves nothing"
        if self.kind == TPM:
            return "attested by its TPM"
        gpus = f", with {plural(len(self.gpus), 'GPU')}" * bool(self.gpus)
        unchecked = f". Not checked: {', '.join(self.unchecked)}" * bool(self.unchecked)
        return f"attested by {self.kind} ({self.firmware}){gpus}{unchecked}"


def message_of(kind: str, **fields: object) -> Message:
    return {"version": VERSION, "kind": kind} | {
        key: value.hex() if isinstance(value, bytes) else value for key, value in fields.items()
    }


def malformed(what: str) -> RefusedError:
    return RefusedError(
        f"The attestation is malformed: {what}. Use the same release of gradward on both sides.", "malformed"
    )


def checked_message(message: object, kind: str) -> Message:
    """`message`, once it is known to be of this version and kind."""
    if not isinstance(message, dict):
        raise malformed("the message is not a table")
    version, theirs = message.get("version"), message.get("kind")
    if type(version) is not int or version != VERSION:
        raise malformed(f"its version is not {VERSION}")
    if theirs != kind:
        given = f"{theirs} attestation" if theirs in KINDS else "an unknown kind"
        raise RefusedError(
            f"This job needs {kind} attestation, and was sent {given}. One never stands in for another: "
            "attest the worker that way, or change attestation.kind.",
            "wrong-kind",
        )
    return message


def hex_field(value: object, what: str, most: int) -> bytes:
    if not isinstance(value, str) or len(value) > 2 * most or not _HEX.fullmatch(value):
        raise malformed(f"{what} is not up to {most:,} bytes in hexadecimal")
    return bytes.fromhex(value)


def digest_field(value: object, what: str) -> bytes:
    found = hex_field(value, what, DIGEST)
    if len(found) != DIGEST:
        raise malformed(f"{what} is not {DIGEST} bytes long")
    return found


def list_field(value: object, what: str, most: int) -> list[Any]:
    if not isinstance(value, list) or len(value) > most:
        raise malformed(f"{what} is not a list of up to {most}")
    return value


def holder_of(certificate: bytes) -> bytes:
    """The digest of the certificate's public key, which a renewal leaves as it is."""
    try:
        key = x509.load_der_x509_certificate(certificate).public_key()
    except (ValueError, TypeError, UnsupportedAlgorithm, x509.InvalidVersion):
        raise malformed("the worker's certificate cannot be read") from None
    return bytes.fromhex(key_id(key))


def check_machine(machines: Mapping[str, frozenset[str]] | None, name: str, machine: str | None) -> None:
    """`machines` is the policy's table, if it has one."""
    if machines is None or machine in machines.get(name, ()):
        return
    if machine is None:
        why = (
            "a machine whose host hides the chip's identifier, or signs with a VLEK. Have the host show it "
            "and use the VCEK, or remove that table."
        )
    else:
        why = f"the machine {machine}. If it belongs there, add that value under its name."
    raise RefusedError(f"attestation.machines does not allow {printable(name)} on {why}", "wrong-machine")


def another_workers() -> RefusedError:
    return RefusedError(
        "The evidence was made for another certificate's key. Each worker must attest for itself.",
        "wrong-worker",
    )


def check_answers_challenge(challenge: Challenge, certificate: bytes, evidence: Message) -> None:
    """Refuse evidence that says it was made for another certificate or another challenge."""
    if not digest_field(evidence.get("holder"), "holder") == holder_of(certificate) == challenge.holder:
        raise another_workers()
    if not hmac.compare_digest(digest_field(evidence.get("nonce"), "nonce"), challenge.nonce):
        raise RefusedError(
            "The evidence answers an earlier challenge, or another worker's. Attest again.", "replayed"
        )
