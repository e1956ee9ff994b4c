"""Remote attestation: a worker measures its code and machine, and the server checks that against a policy."""

from gradward._server.attestation.measurement import Measurement, measure
from gradward._server.attestation.messages import Attested, Attester, Challenge, Verifier
from gradward._server.attestation.policy import Policy, attester_for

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
