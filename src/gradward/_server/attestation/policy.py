"""The server's attestation policy, from job.toml, and the attester that a worker answers it with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradward._base.errors import ConfigError, unknown
from gradward._base.text import printable
from gradward._server.attestation.certificates import Certificate, certificates_of
from gradward._server.attestation.confidential.attester import ConfidentialAttester
from gradward._server.attestation.confidential.table import KEYS, read_verifier
from gradward._server.attestation.confidential.verifier import ConfidentialVerifier
from gradward._server.attestation.measurement import PARTS, Measurer
from gradward._server.attestation.messages import (
    CONFIDENTIAL,
    KINDS,
    NVIDIA,
    SELF_REPORTED,
    SEV_SNP,
    TDX,
    TPM,
    Channel,
)
from gradward._server.attestation.self_reported import SelfReportedAttester, SelfReportedVerifier
from gradward._server.attestation.tpm.attester import TpmAttester
from gradward._server.attestation.tpm.structures import CODE_PCR
from gradward._server.attestation.tpm.verifier import TpmVerifier
from gradward._server.attestation.values import (
    MEASURE,
    allow_list,
    as_table,
    digests,
    machines,
    misplaced,
    only_keys,
    paths,
)

_COMMON_KEYS = ("kind", "every", *PARTS)
_OWN_KEYS: dict[str, tuple[str, ...]] = {SELF_REPORTED: (), TPM: ("roots", "pcrs", "machines"), **KEYS}
_KEYS = {kind: (*_COMMON_KEYS, *own) for kind, own in _OWN_KEYS.items()}
_DEBUG_PCR = 16
_LARGEST_ROOTS = 4 << 20
_YEAR = 365 * 86_400

# The server's side does no I/O, and raises only `RefusedError`, whatever the worker sends.
Verifier = TpmVerifier | SelfReportedVerifier | ConfidentialVerifier
# On the worker's side, a fault on that machine is a `ConfigError`, and a bad challenge a `RefusedError`.
Attester = TpmAttester | SelfReportedAttester | ConfidentialAttester


@dataclass(frozen=True)
class Policy:
    """Which evidence a worker must give before it joins, and again after `every` seconds."""

    kind: str
    every: float
    verifier: Verifier

    @classmethod
    def from_table(cls, table: Mapping[str, Any], base: Path) -> "Policy":
        """Paths in `table` are relative to `base`."""
        only_keys(table, "attestation", {key for keys in _KEYS.values() for key in keys})
        kind, every = _kind(table.get("kind")), _every(table.get("every", 600))
        _refuse_keys_of_other_kinds(table, kind)
        if kind in CONFIDENTIAL:
            return cls(kind, every, read_verifier(kind, table, base))
        allowed = allow_list(table)
        if kind == TPM:
            roots, pcrs = _roots(table.get("roots"), base), _pcrs(table.get("pcrs", {}))
            listed = machines(table.get("machines"), _KEYS[TPM])
            return cls(kind, every, TpmVerifier(allowed, roots, pcrs, listed))
        return cls(kind, every, SelfReportedVerifier(allowed))

    def gaps(self) -> list[str]:
        """What the policy leaves open, for the guard's summary."""
        if isinstance(self.verifier, ConfidentialVerifier):
            return self.verifier.gaps()
        return [] if self.kind == TPM else ["What code a worker runs: its measurement is self-reported."]

    def maintain(self, warn: Callable[[str, str], None]) -> None:
        """Reread trust files that have changed, and `warn` of what is due. Call it every so often."""
        if isinstance(self.verifier, ConfidentialVerifier) and (trouble := self.verifier.refresh()):
            warn("collateral_due", trouble)


def _refuse_keys_of_other_kinds(table: Mapping[str, Any], kind: str) -> None:
    for key in (key for key in table if key not in _KEYS[kind]):
        if kind == SELF_REPORTED and key in _KEYS[TPM]:
            raise ConfigError(
                f'attestation.{key} cannot be checked without a TPM. Set kind = "tpm", or remove it.'
            )
        owners = " or ".join(other for other, keys in _KEYS.items() if key in keys)
        raise ConfigError(
            f"attestation.{key} is for kind {owners}, so it would not be checked. Change kind, or remove it. "
            f"Kind {kind} takes: {', '.join(_KEYS[kind])}."
        )


def _kind(value: object) -> str:
    if value is None:
        raise ConfigError(f"attestation.kind is missing. Set it to one of: {', '.join(KINDS)}.")
    kind = str(value).strip().lower().replace("_", "-")
    if kind == NVIDIA:
        raise ConfigError(
            f'attestation.kind: a GPU is attested only beside its VM. Set kind to "{SEV_SNP}" or "{TDX}", '
            "and add a table [attestation.gpu]."
        )
    if kind not in KINDS:
        raise ConfigError(f"attestation.kind: {unknown('kind', value, KINDS)}")
    return kind


def _every(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= _YEAR:
        raise ConfigError(
            f"attestation.every is {value!r}. Give seconds, above 0 and up to a year, such as every = 600."
        )
    return float(value)


def _roots(value: object, base: Path) -> tuple[Certificate, ...]:
    files = paths(value, "roots", base, 'the TPM makers\' certificates, as in roots = ["makers.pem"]')
    return tuple(root for path in files for root in _root_file(path))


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
    for key, values in as_table(value, "attestation.pcrs").items():
        if str(key) not in usable:
            raise ConfigError(
                f"attestation.pcrs.{printable(key)} is not a boot PCR. Use a number from 0 to 22 other than "
                f"16: software can reset 16 and 23.{misplaced(key, _KEYS[TPM])}"
            )
        found[usable[str(key)]] = digests(values, f"pcrs.{key}", MEASURE)
    return found


def attester_for(
    kind: str, *, code: Path | None = None, tpm: str | None = None, channel: Callable[[], Channel] = Channel
) -> Attester:
    """`code` is the folder or file to measure, `tpm` a TCTI, and `channel` gives the worker's session.

    Use each attester from one thread.
    """
    if kind == SELF_REPORTED:
        return SelfReportedAttester(Measurer(code))
    if kind == TPM:
        return TpmAttester(Measurer(code), tpm)
    if kind in CONFIDENTIAL:
        return ConfidentialAttester(kind, code, channel)
    raise unknown("kind of attestation", kind, KINDS)
