"""Verifies an AMD SEV-SNP attestation report.

The layout is that of AMD's SEV-SNP firmware ABI (56860), the certificates' that of its VCEK specification
(57230), and the table of certificates that may follow a report is that of the GHCB specification (56421).
"""

import hashlib
import re
import struct
from dataclasses import replace
from datetime import datetime

from gradward._base.errors import RefusedError
from gradward._server.attestation.certificates import Certificate
from gradward._server.attestation.confidential.chains import has_signed, verified_chain
from gradward._server.attestation.confidential.claims import Claims, bad_signature, missing, unreadable
from gradward._server.attestation.confidential.collateral import Collateral
from gradward._server.attestation.confidential.encodings import carried_certificates
from gradward._server.attestation.confidential.roots import AMD

REGISTERS = {"host_data": 32}
_SIZE, _VERSIONS = 0x4A0, range(2, 64)  # Each version has only given meaning to reserved bytes.
_SIGNED, _R, _S, _PADDING = slice(0x2A0), slice(0x2A0, 0x2E8), slice(0x2E8, 0x330), slice(0x330, _SIZE)
_REPORT_DATA, _MEASUREMENT, _HOST_DATA = slice(0x50, 0x90), slice(0x90, 0xC0), slice(0xC0, 0xE0)
_REPORTED_TCB, _CHIP_ID, _LAUNCH_TCB, _FAMILY = 0x180, slice(0x1A0, 0x1E0), 0x1F0, 0x188
_HEAD = struct.Struct("<I4xQ32xII16xI")  # Version, policy, VMPL, signature algorithm, key information.
_MIGRATION, _DEBUG = 1 << 18, 1 << 19
_ECDSA_P384, _VCEK, _VLEK, _ZEN_5 = 1, 0, 1, 0x1A
_ENTRY, _MOST_ENTRIES = struct.Struct("<16sII"), 16

_AMD = "1.3.6.1.4.1.3704.1"
_PRODUCT, _HARDWARE_ID, _PROVIDER = f"{_AMD}.2", f"{_AMD}.4", f"{_AMD}.5"
# Each part of the firmware: its level's extension in a certificate, and its byte in a report's TCB version.
LEVELS = {
    "fmc": f"{_AMD}.3.9",
    "bootloader": f"{_AMD}.3.1",
    "tee": f"{_AMD}.3.2",
    "snp": f"{_AMD}.3.3",
    "microcode": f"{_AMD}.3.8",
}
_BEFORE_TURIN = {"bootloader": 0, "tee": 1, "snp": 6, "microcode": 7}
_SINCE_TURIN = {"fmc": 0, "bootloader": 1, "tee": 2, "snp": 3, "microcode": 7}


def read(evidence: bytes) -> Claims:
    """What the report says, unverified."""
    if len(evidence) < _SIZE:
        raise _unreadable(f"it has {len(evidence):,} bytes, and a report {_SIZE:,}")
    version, policy, vmpl, _, _ = _HEAD.unpack_from(evidence)
    if version not in _VERSIONS:
        raise _unreadable(f"its version would be {version}")
    chip, migrates = evidence[_CHIP_ID], policy & _MIGRATION
    return Claims(
        measurement=evidence[_MEASUREMENT].hex(),
        debug=bool(policy & _DEBUG),
        report_data=evidence[_REPORT_DATA],
        registers={"host_data": evidence[_HOST_DATA].hex()},
        machine=hashlib.sha256(chip).hexdigest() if any(chip) else None,
        vmpl=vmpl,
        unsafe="Its policy allows a migration agent, which can export its memory." if migrates else None,
    )


def verify(evidence: bytes, collateral: Collateral, now: datetime) -> Claims:
    """`evidence` is a report, and after it the host's table of certificates if there is one."""
    claims, report = read(evidence), evidence[:_SIZE]
    carried = carried_certificates(_table_entries(evidence[_SIZE:]))
    signers = _signers(report, [*collateral.certificates, *carried])
    chain = verified_chain(AMD, signers, carried, collateral, now)
    # A level counts only if AMD certified it, and if the guest did not start under an older one.
    levels = _certified_levels(chain.leaf)
    launched = _levels(report, _LAUNCH_TCB, chain.leaf)
    firmware = {part: min(level, launched[part]) for part, level in levels.items()}
    return replace(
        claims,
        firmware={"product": _product(chain.leaf), **firmware},
        machine=claims.machine if _HARDWARE_ID in chain.leaf.extensions else None,  # A VLEK is no one chip's.
        root=chain.root,
        # AMD revokes its CAs. A chip's key is superseded by the next firmware level's.
        unchecked=(*chain.unchecked(listed_from=1), "firmware"),
    )


def _unreadable(why: str) -> RefusedError:
    return unreadable("an SEV-SNP report", why)


def _table_entries(table: bytes) -> list[bytes]:
    entries: list[bytes] = []
    for at in range(0, _MOST_ENTRIES * _ENTRY.size, _ENTRY.size):
        if not any(entry := table[at : at + _ENTRY.size]):
            return entries
        _, start, size = _ENTRY.unpack(entry.ljust(_ENTRY.size, b"\xff"))
        if start + size > len(table):
            break
        entries.append(table[start : start + size])
    raise _unreadable(f"what follows its {_SIZE:,} bytes is not a table of certificates")


def _signers(report: bytes, certificates: list[Certificate]) -> list[Certificate]:
    """The certificates of the key that signed, which must be for this chip and this level of firmware."""
    *_, algorithm, key_information = _HEAD.unpack_from(report)
    key, chip = key_information >> 2 & 7, report[_CHIP_ID]
    if algorithm != _ECDSA_P384 or key not in (_VCEK, _VLEK) or any(report[_PADDING]):
        raise bad_signature("the report has no ECDSA P-384 signature by a VCEK or a VLEK")
    leaves = [each for each in dict.fromkeys(certificates) if each.depth is None and _fits(each, key, chip)]
    if not leaves:
        which = f"VCEK of the chip {chip.hex()[:16]}..." if key == _VCEK else "cloud provider's VLEK"
        raise missing(f"the certificate that signed the report, the {which}, and the host did not supply it")
    # Or firmware with a known flaw could use its own key to claim a later level.
    same = [
        each
        for each in leaves
        if _certified_levels(each).items() <= _levels(report, _REPORTED_TCB, each).items()
    ]
    if not same:
        claimed = ", ".join(
            f"{part} {level}" for part, level in _levels(report, _REPORTED_TCB, leaves[0]).items()
        )
        raise RefusedError(
            f"The report claims the firmware levels {claimed}, and its chip's certificate is for others. "
            "After a firmware update, get the new certificate from AMD. Otherwise the report is false.",
            "wrong-tcb",
        )
    r, s = (int.from_bytes(report[part], "little") for part in (_R, _S))
    if not (signers := [each for each in same if has_signed(each, "secp384r1", report[_SIGNED], r, s)]):
        raise bad_signature(f"the report's signature is not by the {'VCEK' if key == _VCEK else 'VLEK'}")
    return signers


def _fits(certificate: Certificate, key: int, chip: bytes) -> bool:
    """Whether it is a VLEK, or this chip's VCEK. No other certificate will do, whichever CA issued it."""
    extensions = certificate.extensions
    if not _certified_levels(certificate).keys() >= _BEFORE_TURIN.keys():
        return False
    if key == _VLEK:
        return _PROVIDER in extensions
    if (identifier := extensions.get(_HARDWARE_ID)) is None:
        return False
    if not any(chip):  # A host can mask the chip's identifier.
        return True
    # It has 64 bytes, or 8 since Turin. AMD's specification has an ASN.1 header before it, and AMD's CA none.
    bare = identifier[2:] if len(identifier) in (10, 66) else identifier
    return bare.ljust(len(chip), b"\0") == chip


def _levels(report: bytes, at: int, certificate: Certificate) -> dict[str, int]:
    since_turin = LEVELS["fmc"] in certificate.extensions or report[_FAMILY] >= _ZEN_5
    return {
        part: report[at + byte] for part, byte in (_SINCE_TURIN if since_turin else _BEFORE_TURIN).items()
    }


def _certified_levels(certificate: Certificate) -> dict[str, int]:
    """Each is a short ASN.1 integer."""
    values = certificate.extensions
    return {part: int.from_bytes(values[name][2:]) for part, name in LEVELS.items() if name in values}


def _product(certificate: Certificate) -> str:
    """The generation without its stepping: "milan" for "Milan-B0"."""
    found = re.match(rb"[A-Za-z0-9]{1,20}", certificate.extensions.get(_PRODUCT, b"")[2:])
    return found[0].decode().lower() if found else "unknown"
