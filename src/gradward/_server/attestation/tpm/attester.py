"""The worker's side of attestation by a TPM."""

import secrets
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from gradward._base.errors import ConfigError
from gradward._server.attestation.measurement import PARTS, Measurer
from gradward._server.attestation.messages import (
    TPM,
    Message,
    checked_message,
    digest_field,
    hex_field,
    holder_of,
    list_field,
    malformed,
    message_of,
)
from gradward._server.attestation.tpm import chip
from gradward._server.attestation.tpm.structures import CODE_PCR, LARGEST, PCRS, Quote, binding, pcr_digest
from gradward._server.attestation.tpm.tools import ToolError, Tools, locked_tools, tcti_of
from gradward._server.identity.identity import key_id

_QUOTE_ATTEMPTS = 12
T = TypeVar("T")


class TpmAttester:
    """Answers a challenge with a quote from this machine's TPM."""

    def __init__(self, measurer: Measurer, tcti: str | None) -> None:
        self._measurer, self._tcti = measurer, tcti_of(tcti)
        self._known: tuple[list[bytes], chip.Keys] | None = None

    def offer(self) -> Message:
        chain, keys = self._known or self._with_tpm(self._identity)
        return message_of(TPM, chain=[each.hex() for each in chain], key=keys.public)

    def answer(self, message: object, certificate: bytes) -> Message:
        fields = checked_message(message, TPM)
        nonce, holder = digest_field(fields.get("nonce"), "nonce"), holder_of(certificate)
        credential, seed = (hex_field(fields.get(key), key, LARGEST) for key in ("credential", "seed"))
        boot = list_field(fields.get("pcrs"), "pcrs", PCRS)
        if not all(type(at) is int and 0 <= at < CODE_PCR for at in boot) or boot != sorted(set(boot)):
            raise malformed(f"pcrs is not a rising list of numbers below {CODE_PCR}")
        claim = self._measurer.claim()
        measured = [digest_field(claim[part], part) for part in PARTS]

        def evidence(tools: Tools) -> Message:
            _, keys = self._identity(tools)
            secret = chip.activate(tools, keys, credential, seed)
            quoted = _checked_quote(tools, keys, measured, boot, binding(nonce, holder))
            return message_of(TPM, nonce=nonce, holder=holder, secret=secret, **quoted, **claim)

        return self._with_tpm(evidence)

    def _identity(self, tools: Tools) -> tuple[list[bytes], chip.Keys]:
        if self._known is None:
            chain, endorsement = chip.read_chain(tools)
            self._known = chain, chip.make_keys(tools, endorsement)
        return self._known

    def _with_tpm(self, work: Callable[[Tools], T]) -> T:
        with locked_tools(self._tcti) as tools:
            try:
                return work(tools)
            except ToolError:  # A reset has voided the contexts, or a killed worker left the slots full.
                self._known = None
                tools.flush("transient-object", "loaded-session", "saved-session")
                return work(tools)


def describe_tpm(tcti: str | None, pcrs: Sequence[int]) -> tuple[str, dict[int, str]]:
    """This machine's fingerprint, and the values of `pcrs`, for a policy."""
    with locked_tools(tcti_of(tcti)) as tools:
        values = [value.hex() for value in chip.read_pcrs(tools, pcrs)]
        return key_id(chip.read_chain(tools)[1]), dict(zip(pcrs, values, strict=True))


def _checked_quote(
    tools: Tools, keys: chip.Keys, measured: list[bytes], boot: list[int], bound: bytes
) -> Message:
    """Workers in separate containers share the PCR but not the lock, so a quote is checked before it goes."""
    for attempt in range(_QUOTE_ATTEMPTS):
        started = time.monotonic()
        values = chip.read_pcrs(tools, boot)
        attest, signature = chip.quote(tools, keys, measured, boot, bound)
        quote = Quote.read(attest)
        if CODE_PCR not in quote.pcrs:
            raise ConfigError("This TPM has no SHA-256 bank of PCRs. Turn it on in the firmware's settings.")
        if quote.digest == pcr_digest(values, *measured):
            return {"quote": attest, "signature": signature, "pcrs": [value.hex() for value in values]}
        # Not from `random`, which the job may have seeded alike in every worker.
        time.sleep(secrets.SystemRandom().uniform(0, min(10, (time.monotonic() - started) * 2**attempt)))
    raise ConfigError(
        f"Another program keeps changing PCR {CODE_PCR}, or a PCR in attestation.pcrs. Stop it; if it is a "
        "worker in another container, let the containers share /tmp."
    )
