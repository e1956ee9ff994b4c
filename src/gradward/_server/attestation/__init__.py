"""What a worker runs, and on which machine: measured by the worker, and judged by the server's policy."""

from gradward._server.attestation.attesters import attester_for
from gradward._server.attestation.interface import Attested, Attester, Challenge, Verifier
from gradward._server.attestation.measurement import Measurement, measure
from gradward._server.attestation.policy import Policy

__all__ = [
    "Attested",
    "Attester",
    "Challenge",
    "Measurement",
    "Policy",
    "Verifier",
    "attester_for",
    "measure",
]
