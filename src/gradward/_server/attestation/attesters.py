"""The attester for the kind that a server asks for."""

from pathlib import Path

from gradward._base.errors import unknown
from gradward._server.attestation.interface import KINDS, SELF_REPORTED, TPM, Attester
from gradward._server.attestation.measurement import Measurer
from gradward._server.attestation.self_reported import SelfReportedAttester
from gradward._server.attestation.tpm.attester import TpmAttester


def attester_for(kind: str, *, code: Path | None = None, tpm: str | None = None) -> Attester:
    """`code` is the folder or file to measure, and `tpm` a TCTI. Use each attester from one thread."""
    if kind == SELF_REPORTED:
        return SelfReportedAttester(Measurer(code))
    if kind == TPM:
        return TpmAttester(Measurer(code), tpm)
    raise unknown("kind of attestation", kind, KINDS)
