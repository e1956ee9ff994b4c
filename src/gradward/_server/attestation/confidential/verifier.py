"""The server's side of attestation by a confidential VM or an enclave, and by its GPUs."""

import hmac
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

from gradward._base.errors import RefusedError
from gradward._base.text import plural
from gradward._server.attestation.certificates import LARGEST_CERTIFICATE, MOST_CERTIFICATES
from gradward._server.attestation.confidential import intel, nvidia, sev_snp
from gradward._server.attestation.confidential.binding import MOST_AUTHORITIES, MOST_GPUS, Binding
from gradward._server.attestation.confidential.claims import LARGEST_EVIDENCE, Claims
from gradward._server.attestation.confidential.encodings import carried_certificates
from gradward._server.attestation.confidential.rules import Rules
from gradward._server.attestation.confidential.trust_files import TrustFiles
from gradward._server.attestation.measurement import PARTS, AllowList
from gradward._server.attestation.messages import (
    DIGEST,
    SEV_SNP,
    TDX,
    Attested,
    Challenge,
    Message,
    another_workers,
    check_machine,
    checked_message,
    digest_field,
    hex_field,
    holder_of,
    list_field,
    malformed,
    message_of,
)

_GpuEvidence = tuple[bytes, list[bytes]]  # A report, and its chain.


@dataclass(frozen=True)
class GpuVerifier:
    """Checks that a worker has at least `count` different GPUs, and that the rules allow each that it has."""

    trust: TrustFiles
    rules: Rules
    count: int

    def verify(self, gpus: list[_GpuEvidence], nonce: bytes, now: datetime) -> tuple[list[Claims], list[str]]:
        """Their claims, and the checks that could not be made."""
        found, unchecked = [], []
        for index, (report, chain) in enumerate(gpus):
            try:
                claims = nvidia.verify(report, self.trust.collateral, now, carried_certificates(chain))
                if not hmac.compare_digest(claims.report_data, nonce):
                    raise _replayed()
                unchecked += [f"gpu-{each}" for each in self.rules.check(claims)]
            except RefusedError as error:
                raise RefusedError(f"GPU {index}: {error}", f"gpu-{error.reason}") from None
            found.append(claims)
        if (different := len({each.machine for each in found})) < max(self.count, len(found)):
            raise RefusedError(
                f"The worker gave {plural(len(found), 'report')} from {plural(different, 'GPU')}, and "
                f"attestation.gpu.count is {self.count}. Give its VM that many, and send each report once.",
                "gpu-missing",
            )
        return found, list(dict.fromkeys(unchecked))


@dataclass(frozen=True)
class ConfidentialVerifier:
    """Checks that a worker's evidence is genuine, answers the challenge and is within the policy."""

    kind: str
    trust: TrustFiles
    rules: Rules
    machines: Mapping[str, frozenset[str]] | None
    allowed: AllowList | None
    gpu: GpuVerifier | None

    def challenge(
        self, name: str, certificate: bytes, offer: object, now: datetime | None = None
    ) -> Challenge:
        checked_message(offer, self.kind)
        nonce = secrets.token_bytes(DIGEST)
        message = message_of(self.kind, nonce=nonce, gpus=bool(self.gpu), measure=bool(self.allowed))
        return Challenge(message, name, nonce, holder_of(certificate))

    def verify(
        self, challenge: Challenge, certificate: bytes, evidence: object, now: datetime | None = None
    ) -> Attested:
        fields, now = checked_message(evidence, self.kind), now or datetime.now(UTC)
        report, authorities, gpus = _parts(fields)
        if self.kind == SEV_SNP:
            claims = sev_snp.verify(report, self.trust.collateral, now)
        else:
            claims = intel.verify(self.kind, report, self.trust.collateral, now)
        binding = Binding(challenge.nonce, challenge.holder, challenge.channel.token)
        if holder_of(certificate) != challenge.holder or not claims.report_data.startswith(binding.worker):
            raise another_workers()
        if not hmac.compare_digest(claims.report_data, binding.report_data(fields)):
            raise _replayed()
        if not authorities <= challenge.channel.authorities:
            raise RefusedError(
                "The worker trusts a CA that the server does not, so whoever has that CA's key could stand "
                "between the two. Leave only the job's CA in the worker's ca.pem, and start it again.",
                "foreign-ca",
            )
        unchecked = self.rules.check(claims)
        check_machine(self.machines, challenge.name, claims.machine)
        if self.allowed:
            self.allowed.check(fields, self.kind)
        of_gpus, of_theirs = self.gpu.verify(gpus, binding.gpu_nonce, now) if self.gpu else ([], [])
        return Attested(
            self.kind,
            claims.measurement,
            claims.machine,
            hardware=True,
            firmware=claims.describe_firmware(),
            gpus=tuple(each.measurement for each in of_gpus),
            unchecked=(*unchecked, *of_theirs),
        )

    def refresh(self) -> str:
        """Reread the trust files that have changed. Returns what the operator must see to, if anything."""
        files = [self.trust, self.gpu.trust] if self.gpu else [self.trust]
        return " ".join(filter(None, [each.refresh(datetime.now(UTC)) for each in files]))

    def gaps(self) -> list[str]:
        amd = self.kind == SEV_SNP
        gaps = {
            "What a worker loads after its launch, such as data, unless its measured code checks it.": True,
            "A worker's kernel: attestation.registers does not pin both rtmr1 and rtmr2.": (
                self.kind == TDX and not self.rules.pins_kernel
            ),
            "Old firmware on a worker: attestation.min_tcb is not set.": amd and not self.rules.has_floor,
            "A CA that AMD has revoked: attestation.trust has no revocation list.": (
                amd and not self.trust.collateral.lists
            ),
            "A worker's GPUs: they are not attested.": self.gpu is None,
            "A single GPU that NVIDIA has revoked, which only its online service knows.": self.gpu
            is not None,
        }
        return [gap for gap, is_open in gaps.items() if is_open]


def _parts(fields: Message) -> tuple[bytes, set[str], list[_GpuEvidence]]:
    """Checks the type and size of every field that the report data covers."""
    report = hex_field(fields.get("report"), "report", LARGEST_EVIDENCE)
    listed = list_field(fields.get("authorities"), "authorities", MOST_AUTHORITIES)
    for part in PARTS:
        if fields.get(part) is not None:
            digest_field(fields[part], part)
    gpus = []
    for gpu in list_field(fields.get("gpus"), "gpus", MOST_GPUS):
        if not isinstance(gpu, dict) or gpu.keys() != {"report", "chain"}:
            raise malformed("a GPU's evidence is not a report and a chain")
        chain = list_field(gpu["chain"], "a GPU's chain", MOST_CERTIFICATES)
        chain = [hex_field(each, "a certificate", LARGEST_CERTIFICATE) for each in chain]
        gpus.append((hex_field(gpu["report"], "a GPU's report", nvidia.LARGEST_REPORT), chain))
    return report, {digest_field(each, "an authority").hex() for each in listed}, gpus


def _replayed() -> RefusedError:
    return RefusedError(
        "The report was made for an earlier challenge or another session, or for other evidence than came "
        "with it. Examine that worker.",
        "replayed",
    )
