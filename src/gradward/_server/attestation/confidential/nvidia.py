"""Verifies an NVIDIA GPU's attestation report: an SPDM 1.1 request for measurements, and its signed answer.

The layout is that of DMTF's DSP0274. The fields of the opaque data are NVIDIA's.
"""

import hashlib
import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from gradward._base.errors import RefusedError
from gradward._server.attestation.certificates import Certificate
from gradward._server.attestation.confidential.chains import Chain, has_signed, verified_chain
from gradward._server.attestation.confidential.claims import Claims, bad_signature, missing, unreadable
from gradward._server.attestation.confidential.collateral import Collateral
from gradward._server.attestation.confidential.roots import NVIDIA, NVIDIA_RIMS

LARGEST_REPORT = 8192
# The request's code and nonce, then the answer's code, its number of blocks and their length.
_HEAD = struct.Struct("<xB2x32sxxB2xB3s")
_GET_MEASUREMENTS, _MEASUREMENTS = 0xE0, 0x60
_NONCE, _SIGNATURE = 32, 96
_BLOCK, _FIELD = struct.Struct("<BxH"), struct.Struct("<HH")  # An index or a type, and a length.
_VALUE = 3  # A block's value follows its own type and length.
_DRIVER, _VBIOS, _DECODER, _FIRMWARE_ID, _PCIE_STATUS, _MODE = 3, 6, 11, 20, 21, 36
_DISABLED, _DECODER_MEASUREMENT, _PROTECTED_PCIE = b"\x55", 35, 2
_DICE = ("2.23.133.5.4.1", "2.23.133.5.4.1.1")


@dataclass(frozen=True)
class _Report:
    """The parts of a report."""

    signed: bytes
    signature: bytes
    nonce: bytes
    record: bytes
    measurements: dict[int, bytes]  # Counted from 0, as in a RIM.
    fields: dict[int, bytes]

    @classmethod
    def read(cls, data: bytes) -> "_Report":
        if len(data) < _HEAD.size:
            raise _unreadable("it is cut short")
        asked, nonce, answered, count, length = _HEAD.unpack_from(data)
        if (asked, answered) != (_GET_MEASUREMENTS, _MEASUREMENTS):
            raise _unreadable("it does not begin with an SPDM request for measurements and its answer")
        record = data[_HEAD.size : _HEAD.size + int.from_bytes(length, "little")]
        opaque = _HEAD.size + len(record) + _NONCE + 2
        end = opaque + int.from_bytes(data[opaque - 2 : opaque], "little")
        if len(data) < end + _SIGNATURE or any(data[end + _SIGNATURE :]):
            raise _unreadable("its length is not the one that it states")
        measurements = {index - 1: block[_VALUE:] for index, block in _items(_BLOCK, record)}
        if not 0 < count == len(measurements):
            raise _unreadable("it does not have the number of measurements that it states")
        fields = dict(_items(_FIELD, data[opaque:end]))
        return cls(data[:end], data[end : end + _SIGNATURE], nonce, record, measurements, fields)

    def claims(self) -> Claims:
        versions = {}
        if driver := re.fullmatch(rb"(\d{1,6}(?:\.\d{1,6}){0,4})\0*", self.fields.get(_DRIVER, b"")):
            versions["driver"] = driver[1].decode()
        if len(vbios := self.fields.get(_VBIOS, b"")) == 8:
            versions["vbios"] = (vbios[3::-1] + vbios[4:5]).hex(".")
        mode = int.from_bytes(self.fields.get(_MODE, b""), "little")  # Older drivers give only the status.
        shared = mode == _PROTECTED_PCIE or self.fields.get(_PCIE_STATUS, _DISABLED) != _DISABLED
        unsafe = (
            "It is in protected PCIe mode, where its NVLink traffic is not encrypted." if shared else None
        )
        return Claims(
            hashlib.sha384(self.record).hexdigest(), None, self.nonce, firmware=versions, unsafe=unsafe
        )


def read(evidence: bytes) -> Claims:
    """What the report says, unverified. Its measurement is the SHA-384 of all its measurement blocks."""
    return _Report.read(evidence).claims()


def verify(
    evidence: bytes, collateral: Collateral, now: datetime, carried: Sequence[Certificate] = ()
) -> Claims:
    """`carried` is the chain that the GPU gave. Without it, the trust files must hold that chain."""
    report = _Report.read(evidence)
    signers = _signers(report, carried or collateral.certificates)
    chain = verified_chain(NVIDIA, signers, carried, collateral, now)
    if not any(report.fields.get(_FIRMWARE_ID, b"") in each for each in _certified_firmware(chain.leaf)):
        raise bad_signature("the report names other firmware than the GPU's certificate does")
    claims = report.claims()
    rims = {part: _rims(report, version, collateral, now) for part, version in claims.firmware.items()}
    if wrong := [part for part, matching in rims.items() if matching == []]:
        unsafe = (
            f"Its measurements are not those in the RIM for {wrong[0]} {claims.firmware[wrong[0]]}. Check "
            "that this is NVIDIA's latest RIM for that board."
        )
        claims = replace(claims, unsafe=unsafe)
    matched = [matching[0] for matching in rims.values() if matching]
    released = len(matched) == 2  # The driver's and the VBIOS's: NVIDIA's own test that debugging is off.
    unchecked = [*chain.unchecked(listed_from=2), *(name for rim in matched for name in rim.unchecked(0))]
    unchecked += (
        ["device-revocation"] * (not any(chain.lists[1:2])) + ["firmware"] + ["debug"] * (not released)
    )
    return replace(
        claims,
        debug=False if released else None,
        machine=hashlib.sha256(chain.leaf.key).hexdigest(),
        root=chain.root,
        unchecked=tuple(dict.fromkeys(unchecked)),
    )


def _unreadable(why: str) -> RefusedError:
    return unreadable("an NVIDIA GPU's report", why)


def _items(header: struct.Struct, data: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(data):
        key, size = header.unpack(data[at : at + header.size].ljust(header.size, b"\0"))
        at += header.size + size
        if at > len(data):
            raise _unreadable("a field runs past its end")
        yield key, data[at - size : at]


def _certified_firmware(certificate: Certificate) -> list[bytes]:
    """The extensions that hold the digest of a GPU's firmware. A certificate without one is not a GPU's."""
    return [certificate.extensions[name] for name in _DICE if name in certificate.extensions]


def _signers(report: _Report, certificates: Sequence[Certificate]) -> list[Certificate]:
    if not (leaves := [each for each in certificates if each.depth is None and _certified_firmware(each)]):
        raise missing("the GPU's own certificate chain, which NVML gives with the report")
    r, s = (int.from_bytes(half) for half in (report.signature[:48], report.signature[48:]))
    if not (signers := [each for each in leaves if has_signed(each, "secp384r1", report.signed, r, s)]):
        raise bad_signature("the report's signature is not by the GPU's certificate")
    return signers


def _rims(report: _Report, version: str, collateral: Collateral, now: datetime) -> list[Chain] | None:
    """The chains of the RIMs for this version that the measurements match. None if it has no RIM at all."""
    manifests = [each for each in collateral.manifests if each.version == version]
    skipped = _DECODER_MEASUREMENT if report.fields.get(_DECODER) == _DISABLED else None
    chains, refusals = [], []
    for manifest in manifests:  # Several boards may share a version, and one RIM may replace another.
        try:
            chain = verified_chain(
                NVIDIA_RIMS, manifest.certificates[:1], manifest.certificates, collateral, now
            )
        except RefusedError as error:
            refusals.append(RefusedError(f"The RIM for {version} does not verify. {error}", error.reason))
            continue
        if all(
            report.measurements.get(at) in values for at, values in manifest.values.items() if at != skipped
        ):
            chains.append(chain)
    if refusals and not chains:
        raise refusals[0]
    return chains if manifests else None
