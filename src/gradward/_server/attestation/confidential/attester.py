"""The worker's side of attestation by a confidential VM or an enclave, and by its GPUs."""

from collections.abc import Callable
from pathlib import Path

from gradward._server.attestation.confidential.binding import Binding
from gradward._server.attestation.confidential.devices import gpu_evidence, processor_evidence
from gradward._server.attestation.measurement import Measurer
from gradward._server.attestation.messages import (
    Channel,
    Message,
    checked_message,
    digest_field,
    holder_of,
    message_of,
)


class ConfidentialAttester:
    """Answers a challenge with a report from this machine's processor, of the one kind that was asked for."""

    def __init__(self, kind: str, code: Path | None, channel: Callable[[], Channel]) -> None:
        self._kind, self._code, self._channel = kind, code, channel
        self._measurer: Measurer | None = None

    def offer(self) -> Message:
        self._channel()  # The first call changes the session's token, so it must come before the challenge.
        return message_of(self._kind)

    def answer(self, message: object, certificate: bytes) -> Message:
        fields, channel = checked_message(message, self._kind), self._channel()
        binding = Binding(digest_field(fields.get("nonce"), "nonce"), holder_of(certificate), channel.token)
        gpus = gpu_evidence(binding.gpu_nonce) if fields.get("gpus") else []
        evidence = message_of(
            self._kind,
            authorities=sorted(channel.authorities),
            gpus=[
                {"report": report.hex(), "chain": [each.hex() for each in chain]} for report, chain in gpus
            ],
        )
        if fields.get("measure"):
            self._measurer = self._measurer or Measurer(self._code)
            evidence |= self._measurer.claim()
        return evidence | {"report": processor_evidence(self._kind, binding.report_data(evidence)).hex()}
