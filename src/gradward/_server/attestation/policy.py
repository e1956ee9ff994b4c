"""The server's attestation policy, from job.toml, and the attester that a worker answers it with."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradward._base.errors import ConfigError, unknown
from gradward._base.text import printable
from gradward._server.attestation.measurement import PARTS, AllowList, Measurer
from gradward._server.attestation.messages import KINDS, SELF_REPORTED, TPM
from gradward._server.attestation.self_reported import SelfReportedAttester, SelfReportedVerifier
from gradward._server.attestation.tpm.attester import TpmAttester
from gradward._server.attestation.tpm.certificates import Certificate, certificates_of
from gradward._server.attestation.tpm.structures import CODE_PCR
from gradward._server.attestation.tpm.verifier import TpmVerifier

_TPM_KEYS = ("roots", "pcrs", "machines")
_KEYS = ("kind", "every", *PARTS, *_TPM_KEYS)
_MEASURE = "`gradward attest measure` on a good worker prints it."
_DEBUG_PCR = 16
_LARGEST_ROOTS = 4 << 20
_YEAR = 365 * 86_400

# The server's side does no I/O, and raises only `RefusedError`, whatever the worker sends.
Verifier = TpmVerifier | SelfReportedVerifier
# On the worker's side, a fault on that machine is a `ConfigError`, and a bad challenge a `RefusedError`.
Attester = TpmAttester | SelfReportedAttester


@dataclass(frozen=True)
class Policy:
    """Which evidence a worker must give before it joins, and again after `every` seconds."""

    kind: str
    every: float
    verifier: Verifier

    @classmethod
    def from_table(cls, table: Mapping[str, Any], base: Path) -> "Policy":
        """Paths in `table` are relative to `base`."""
        for key in _table(table, "attestation"):
            if key not in _KEYS:  # Matched without the prefix, which would make every key look near.
                raise ConfigError(f"attestation.{printable(key)}: {unknown('key', key, _KEYS)}")
        kind, every = _kind(table.get("kind")), _every(table.get("every", 600))
        allowed = AllowList(*(_digests(table.get(part), part) for part in PARTS))
        if kind == TPM:
            roots, pcrs = _roots(table.get("roots"), base), _pcrs(table.get("pcrs", {}))
            return cls(kind, every, TpmVerifier(allowed, roots, pcrs, _machines(table.get("machines"))))
        for key in _TPM_KEYS:
            if key in table:
                raise ConfigError(
                    f'attestation.{key} cannot be checked without a TPM. Set kind = "tpm", or remove it.'
                )
        return cls(kind, every, SelfReportedVerifier(allowed))


def _table(value: object, key: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ConfigError(f"{key} must be a table. Write [{key}] on a line, and its keys below.")
    return value


def _kind(value: object) -> str:
    if value is None:
        raise ConfigError('attestation.kind is missing. Set it to "tpm", or to "self-reported" without one.')
    kind = str(value).strip().lower().replace("_", "-")
    if kind not in KINDS:
        raise ConfigError(f"attestation.kind: {unknown('kind', value, KINDS)}")
    return kind


def _every(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= _YEAR:
        raise ConfigError(
            f"attestation.every is {value!r}. Give seconds, above 0 and up to a year, such as every = 600."
        )
    return float(value)


def _digests(value: object, key: str) -> frozenset[str]:
    """One SHA-256 or a list of them, as gradward, tpm2-tools or openssl print them."""
    if value is None or value == []:
        raise ConfigError(f"attestation.{key} has no value. {_MEASURE}")
    found = set()
    for each in value if isinstance(value, list) else [value]:
        text = each.strip().lower() if isinstance(each, str) else ""
        text = text.removeprefix("sha256:").removeprefix("0x").replace(":", "")
        if not re.fullmatch(r"[0-9a-f]{64}", text):
            raise ConfigError(
                f"attestation.{key} has {each!r}, which is not 64 hexadecimal digits in quotes. {_MEASURE}"
            )
        found.add(text)
    return frozenset(found)


def _roots(value: object, base: Path) -> tuple[Certificate, ...]:
    names = value if isinstance(value, list) else [value]
    if not names or not all(isinstance(name, str) and name for name in names):
        raise ConfigError(
            'attestation.roots must name the TPM makers\' certificates, as in roots = ["makers.pem"].'
        )
    return tuple(root for name in names for root in _root_file(base / os.path.expanduser(str(name))))


def _root_file(path: Path) -> list[Certificate]:
    try:
        if not path.is_file():
            problem = "is not a file"
        elif path.stat().st_size > _LARGEST_ROOTS:
            problem = f"is over {_LARGEST_ROOTS >> 20} MiB"
        elif found := certificates_of(path.read_bytes()):
            return found
        else:
            problem = "holds no certificate"
    except OSError as error:
        problem = f"cannot be read ({error.strerror})"
    except ValueError:
        problem = "holds a damaged certificate"
    raise ConfigError(
        f"attestation.roots: {printable(path)} {problem}. Name a PEM or DER file from the TPM's maker, "
        "relative to job.toml."
    )


def _pcrs(value: object) -> dict[int, frozenset[str]]:
    usable = {str(index): index for index in range(CODE_PCR) if index != _DEBUG_PCR}
    found = {}
    for key, values in _table(value, "attestation.pcrs").items():
        if str(key) not in usable:
            raise ConfigError(
                f"attestation.pcrs.{printable(key)} is not a boot PCR. Use a number from 0 to 22 other than "
                f"16: software can reset 16 and 23.{_misplaced(key)}"
            )
        found[usable[str(key)]] = _digests(values, f"pcrs.{key}")
    return found


def _machines(value: object) -> dict[str, frozenset[str]] | None:
    if value is None:
        return None
    table = _table(value, "attestation.machines")
    if not table:
        raise ConfigError(
            'attestation.machines is empty, so no worker could join. Add NAME = "FINGERPRINT" for each '
            "worker, or remove the table."
        )
    for name, machines in table.items():
        if isinstance(machines, Mapping) or name in _KEYS:
            raise ConfigError(
                f"attestation.machines.{printable(name)} is not a worker's name."
                + (_misplaced(name) or " Put a name that has dots in quotes.")
            )
    return {name: _digests(machines, f"machines.{printable(name)}") for name, machines in table.items()}


def _misplaced(key: str) -> str:
    return f" Move {key} up, to just below [attestation]." if key in _KEYS else ""


def attester_for(kind: str, *, code: Path | None = None, tpm: str | None = None) -> Attester:
    """`code` is the folder or file to measure, and `tpm` a TCTI. Use each attester from one thread."""
    if kind == SELF_REPORTED:
        return SelfReportedAttester(Measurer(code))
    if kind == TPM:
        return TpmAttester(Measurer(code), tpm)
    raise unknown("kind of attestation", kind, KINDS)
