"""Inspects saved evidence: whether it is genuine, what it claims, and the policy that admits it."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from gradward._base.errors import RefusedError, explaining_os_errors, unknown
from gradward._base.files import decoded
from gradward._base.text import printable
from gradward._server.attestation.certificates import Certificate
from gradward._server.attestation.confidential import intel, nvidia, sev_snp
from gradward._server.attestation.confidential.claims import LARGEST_EVIDENCE, UNCHECKED, Claims, unreadable
from gradward._server.attestation.confidential.collateral import BadTrustFileError, Collateral
from gradward._server.attestation.confidential.encodings import as_binary, carried_certificates
from gradward._server.attestation.confidential.rules import check_protected
from gradward._server.attestation.messages import CONFIDENTIAL, NVIDIA, SEV_SNP, TDX

_KINDS = (*CONFIDENTIAL, NVIDIA)
_LARGEST_FILE = 1 << 20


@dataclass(frozen=True)
class Inspection:
    """`claims` is None if the evidence cannot be read. `refusal` is why any server would refuse it."""

    kind: str
    trust: Sequence[Path]
    genuine: bool
    claims: Claims | None
    refusal: RefusedError | None

    def document(self) -> dict[str, Any]:
        claims = self.claims
        return {
            "kind": self.kind,
            "genuine": self.genuine,
            "debug": claims and claims.debug,
            "measurement": claims and claims.measurement,
            "reason": self.refusal and self.refusal.reason,
            "message": self.refusal and str(self.refusal),
            "report_data": claims and claims.report_data.hex(),
            "registers": dict(claims.registers) if claims else {},
            "firmware": dict(claims.firmware) if claims else {},
            "machine": claims and claims.machine,
            "root": claims and claims.root,
            "unchecked": list(claims.unchecked) if claims and self.genuine else None,
            "policy": "".join(f"{line}\n" for line in self.policy()) or None,
        }

    def lines(self) -> Iterator[str]:
        """For genuine evidence the findings are comments, so that all of it can go into job.toml."""
        claims = self.claims
        if claims is None or not self.genuine:
            yield f"Not genuine ({self.refusal and self.refusal.reason}). {self.refusal}"
            yield from [f"It claims, unverified, the measurement {claims.measurement}."] if claims else []
            return
        yield f"# Genuine {self.kind} evidence, under the root '{claims.root}'."
        yield f"# Measurement: {claims.measurement}"
        yield f"# Debugging: { {True: 'ON', False: 'off', None: 'unknown'}[claims.debug] }"
        yield f"# Firmware: {claims.describe_firmware()}"
        yield f"# Report data: {claims.report_data.hex()}"
        yield "# Not checked: freshness. Only a server's challenge shows that."
        yield from (f"# Not checked: {each}. {UNCHECKED[each]}" for each in claims.unchecked)
        if self.refusal:
            yield f"# No server admits it ({self.refusal.reason}). {self.refusal}"
        else:
            yield from ("", *self.policy())

    def policy(self) -> Iterator[str]:
        """The lines of job.toml that admit this guest, at this level of firmware or a later one."""
        if (claims := self.claims) is None or self.refusal:
            return
        yield from (
            ["[attestation.gpu]"] if self.kind == NVIDIA else ["[attestation]", f'kind = "{self.kind}"']
        )
        files = json.dumps([path.as_posix() for path in self.trust], ensure_ascii=False)
        yield f"trust = {printable(files)}  # Relative to job.toml."
        yield f'measurement = ["{claims.measurement}"]'
        if self.kind == NVIDIA:
            yield from (f'min_{part} = "{version}"' for part, version in claims.firmware.items())
            return
        yield from _amd_floor(claims) if self.kind == SEV_SNP else _intel_floor(claims)
        if self.kind == TDX:
            yield "# rtmr0 covers the VM's devices, rtmr1 and rtmr2 its kernel. rtmr3 is the guest's own."
        for name, value in claims.registers.items():
            if name.startswith("rtmr") or value.strip("0"):
                yield f'registers.{name} = ["{value}"]'
        if claims.machine:
            yield "# To allow only known machines, list every worker by name."
            yield f'# machines."worker-1" = ["{claims.machine}"]'


def inspect_evidence(path: Path, kind: str, trust: Sequence[Path], now: datetime) -> Inspection:
    """Raises `ConfigError` for an unknown kind, or a missing file or extra. Anything else is a finding."""
    if (kind := kind.strip().lower().replace("_", "-")) not in _KINDS:
        raise unknown("kind", kind, _KINDS)
    with (
        explaining_os_errors(f"Cannot read {printable(path)}", "Name the file with the evidence."),
        path.open("rb") as file,
    ):
        data = file.read(_LARGEST_FILE + 1)
    claims = None
    try:
        collateral = _collateral(trust)
        evidence, carried = _unwrapped(data, kind)
        if kind == SEV_SNP:
            claims = sev_snp.read(evidence)
            claims = sev_snp.verify(evidence, collateral, now)
        elif kind == NVIDIA:
            claims = nvidia.read(evidence)
            claims = nvidia.verify(evidence, collateral, now, carried)
        else:
            claims = intel.read(kind, evidence)
            claims = intel.verify(kind, evidence, collateral, now)
    except RefusedError as error:
        return Inspection(kind, trust, False, claims, error)
    try:
        check_protected(claims)
    except RefusedError as error:
        return Inspection(kind, trust, True, claims, error)
    return Inspection(kind, trust, True, claims, None)


def _collateral(trust: Sequence[Path]) -> Collateral:
    try:
        return Collateral.read(trust)
    except BadTrustFileError as error:
        raise RefusedError(str(error), "bad-collateral") from None


def _unwrapped(data: bytes, kind: str) -> tuple[bytes, list[Certificate]]:
    """The evidence in a file, and any certificates that are saved beside it."""
    carried: list[Certificate] = []
    if len(data) <= _LARGEST_FILE:
        if kind == NVIDIA and decoded(data, "replace").lstrip().startswith(("{", "[")):
            data, chain = _nvidia_json(decoded(data, "replace"))
            carried = carried_certificates([as_binary(chain)])
        data = as_binary(data)
    if len(data) > LARGEST_EVIDENCE:
        raise unreadable(f"of kind {kind}", f"it is over {LARGEST_EVIDENCE >> 10} KiB")
    if data and data.isascii() and b"\0" not in data:  # Every kind has zeros in its header.
        raise unreadable(f"of kind {kind}", "it is text, but not whole hexadecimal or base64")
    return data, carried


def _nvidia_json(text: str) -> tuple[bytes, bytes]:
    """One GPU's report and chain, as NVIDIA's tools save them."""
    with contextlib.suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        found = json.loads(text)
        found = found.get("evidences", [found]) if isinstance(found, dict) else found
        if len(found) > 1:
            raise unreadable("one GPU's", f"the file has {len(found)} entries, so save each by itself")
        return found[0]["evidence"].encode(), found[0]["certificate"].encode()
    raise unreadable("an NVIDIA GPU's report", "as JSON it needs the keys evidence and certificate")


def _amd_floor(claims: Claims) -> Iterator[str]:
    if levels := [f"{part} = {claims.firmware[part]}" for part in sev_snp.LEVELS if part in claims.firmware]:
        yield "# This machine's levels. Raise them to those of AMD's latest security bulletin."
        yield f"min_tcb.{claims.firmware['product']} = {{ {', '.join(levels)} }}"
    if claims.vmpl in (1, 2, 3):
        yield f"vmpl = {claims.vmpl}"


def _intel_floor(claims: Claims) -> Iterator[str]:
    if (status := claims.firmware["status"]) == intel.UP_TO_DATE:
        yield f'tcb_status = ["{status}"]'
    elif status.startswith("OutOfDate"):
        yield "# This machine is refused until its firmware is updated. To accept its known flaws instead:"
        yield f'# tcb_status = ["{status}"]'
    else:
        yield "# This accepts the advisories above. Without it, only UpToDate is accepted."
        yield f'tcb_status = ["{status}"]'
