"""Verifies an Intel TDX or SGX quote with dcap-qvl, from the collateral that fits it."""

import hashlib
import json
import re
from dataclasses import replace
from datetime import datetime
from typing import Any

from gradward._base.errors import ConfigError, RefusedError
from gradward._base.text import printable
from gradward._server.attestation.certificates import Certificate, common_name
from gradward._server.attestation.confidential.chains import Chain, has_signed, stale, verified_chain
from gradward._server.attestation.confidential.claims import Claims, bad_signature, missing, unreadable
from gradward._server.attestation.confidential.collateral import Collateral, IntelDocument
from gradward._server.attestation.confidential.encodings import as_pem, carried_certificates
from gradward._server.attestation.confidential.roots import INTEL, maker_of
from gradward._server.attestation.messages import SGX, TDX

# A trust domain's further measurements, and dcap-qvl's names for them.
_REGISTERS = {f"rtmr{index}": f"rt_mr{index}" for index in range(4)} | {
    "mrconfigid": "mr_config_id",
    "mrowner": "mr_owner",
    "mrownerconfig": "mr_owner_config",
}
REGISTERS = dict.fromkeys(_REGISTERS, 48)
UP_TO_DATE = "UpToDate"
STATUSES = (
    UP_TO_DATE,
    "SWHardeningNeeded",
    "ConfigurationNeeded",
    "ConfigurationAndSWHardeningNeeded",
    "TDRelaunchAdvised",
    "TDRelaunchAdvisedConfigurationNeeded",
    "OutOfDate",
    "OutOfDateConfigurationNeeded",
)
_QUOTING_ENCLAVE = {TDX: "TD_QE", SGX: "QE"}
_TD_DEBUG, _ENCLAVE_DEBUG = 1, 2

# dcap-qvl tells its failures apart only by their text. Each of them refuses the worker, whichever it is.
# It looks at the guest's attributes last, so these failures leave a quote genuine.
_ATTRIBUTES = re.compile(
    r"(Debug mode|TD profiling|TD migration|SERVTD_EXT) is enabled|SEPT_VE_DISABLE is not enabled"
    r"|Reserved bits in TD attributes are set|Invalid MR service TD"
)
_OLD_FIRMWARE = re.compile(r"No matching TCB level|is below minimum|status is invalid|No TDX module identity")
_BAD_COLLATERAL = re.compile(r"TCB ?Info|tcb_info|QE ?Identity|qe_identity|CRL", re.IGNORECASE)


def library() -> Any:
    try:
        import dcap_qvl
    except ImportError:
        raise ConfigError("TDX and SGX quotes need an extra: pip install 'gradward[intel]'") from None
    return dcap_qvl


def read(kind: str, evidence: bytes) -> Claims:
    """What the quote says, unverified."""
    report = _parsed(kind, evidence).report
    if kind == SGX:
        return Claims(
            report.mr_enclave.hex(), bool(report.attributes[0] & _ENCLAVE_DEBUG), report.report_data
        )
    registers = {ours: getattr(report, theirs).hex() for ours, theirs in _REGISTERS.items()}
    return Claims(
        report.mr_td.hex(), bool(report.td_attributes[0] & _TD_DEBUG), report.report_data, registers
    )


def verify(kind: str, evidence: bytes, collateral: Collateral, now: datetime) -> Claims:
    """A quote whose platform is older than every level in Intel's collateral, or revoked, is refused."""
    claims = read(kind, evidence)
    if own := _parsed(kind, evidence).cert_chain_pem_bytes():
        return _verified(kind, evidence, claims, own, collateral, now)
    refusal = missing("the platform's PCK certificate, which this quote does not carry")
    for pck_chain in collateral.pck_chains:
        try:
            return _verified(kind, evidence, claims, pck_chain, collateral, now)
        except RefusedError as error:
            refusal = error
    raise refusal


def _parsed(kind: str, evidence: bytes) -> Any:
    qvl = library()
    try:
        quote = qvl.parse_quote(evidence)
    except ValueError:
        raise unreadable(f"a {kind} quote", "it is cut short, or of an unknown version") from None
    if (found := TDX if hasattr(quote.report, "mr_td") else SGX) != kind:
        raise RefusedError(
            f"The evidence is a quote of kind {found}, not {kind}. Change the kind.", "wrong-kind"
        )
    return quote


def _verified(
    kind: str, evidence: bytes, claims: Claims, pck_chain: bytes, collateral: Collateral, now: datetime
) -> Claims:
    qvl, carried = library(), carried_certificates([pck_chain])
    if not 0 < len(carried) == pck_chain.count(b"-----END"):
        raise unreadable(f"a {kind} quote", "its PCK certificates cannot be read")
    if not collateral.roots:
        intels = [each for each in (*collateral.certificates, *carried) if maker_of(each) == INTEL]
        collateral = replace(collateral, roots=intels[:1])
    chain = verified_chain(INTEL, carried[:1], carried, collateral, now)
    if not all(each.well_formed and any(ca.issued(each) for ca in chain.certificates) for each in carried):
        raise bad_signature("a certificate in the quote is not from its platform's chain")
    try:
        platform = qvl.parse_pck_extension_from_pem(as_pem([chain.leaf]).encode())
    except ValueError:
        raise unreadable(f"a {kind} quote", "its certificate is not a platform's") from None
    chosen = _chosen(kind, platform.fmspc.hex(), chain, collateral, now)
    unchecked = chain.unchecked(listed_from=0)
    claims = replace(claims, machine=hashlib.sha256(platform.ppid).hexdigest(), root=chain.root)
    try:
        result = qvl.verify_with_root_ca(evidence, chosen, chain.certificates[-1].der, int(now.timestamp()))
    except ValueError as error:
        said = str(error).removeprefix("Verification failed: ").partition("Stack backtrace")[0].strip()
        if not _ATTRIBUTES.fullmatch(said):
            raise _refusal(printable(" ".join(said.split()))[:300].rstrip(".")) from None
        return replace(
            claims, unsafe=None if claims.debug else f"{said}.", unchecked=(*unchecked, "firmware")
        )
    firmware = {"status": result.status, "advisories": list(result.advisory_ids)}
    return replace(claims, firmware=firmware, unchecked=(*unchecked, *["kernel"] * (kind == TDX)))


def _chosen(kind: str, fmspc: str, chain: Chain, collateral: Collateral, now: datetime) -> Any:
    """The collateral for this platform, in dcap-qvl's form."""
    fields = {"pck_crl_issuer_chain": as_pem(chain.certificates[1:])}
    fields["pck_certificate_chain"] = as_pem(chain.certificates)
    for key, name, what in (
        ("tcb_info", f"{kind} {fmspc}".upper(), f"Intel's {kind} TCB info for the FMSPC {fmspc}"),
        ("qe_identity", _QUOTING_ENCLAVE[kind], f"Intel's identity of the {kind} quoting enclave"),
    ):
        document = _current(name, what, collateral, now)
        fields[key], fields[f"{key}_signature"] = document.text, document.signature.hex()
        signers = verified_chain(INTEL, _signers(document, what, chain, collateral), (), collateral, now)
        fields[f"{key}_issuer_chain"] = as_pem(signers.certificates)
    for key, at in ("pck_crl", 0), ("root_ca_crl", len(chain.lists) - 1):
        if (found := chain.lists[at]) is None:
            raise missing(f"the revocation list of '{common_name(chain.certificates[at].issuer)}'")
        fields[key] = found.der.hex()
    return library().QuoteCollateralV3.from_json(json.dumps(fields))


def _current(name: str, what: str, collateral: Collateral, now: datetime) -> IntelDocument:
    if not (found := [each for each in collateral.documents if each.name == name]):
        raise missing(what)
    best = max(found, key=lambda each: (each.start <= now <= each.end, each.start))
    if not best.start <= now <= best.end:
        raise stale(what, best.start, best.end, now)
    return best


def _signers(document: IntelDocument, what: str, chain: Chain, collateral: Collateral) -> list[Certificate]:
    """Only the root issues signing certificates. dcap-qvl would also take a signature by a platform's key."""
    text, root = document.text.encode(), chain.certificates[-1]
    r, s = (int.from_bytes(half) for half in (document.signature[:32], document.signature[32:]))
    issued = filter(root.issued, dict.fromkeys(collateral.certificates))
    if not (signers := [each for each in issued if has_signed(each, "secp256r1", text, r, s)]):
        raise RefusedError(
            f"{what} is signed by no TCB signing certificate in the trust files. Get it again, with its "
            "issuer chain.",
            "bad-collateral",
        )
    return signers


def _refusal(said: str) -> RefusedError:
    if _OLD_FIRMWARE.search(said):
        return RefusedError(
            f"The platform's firmware is revoked, or at no level that Intel's collateral lists ({said}). "
            "Update the machine's BIOS and microcode, or the collateral.",
            "old-firmware",
        )
    if _BAD_COLLATERAL.search(said):
        return RefusedError(f"Intel's collateral does not verify ({said}). Get it again.", "bad-collateral")
    return bad_signature(said)
