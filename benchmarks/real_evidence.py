"""Checks the attestation verifiers against evidence that others took from real hardware.

    python benchmarks/real_evidence.py FOLDER...

The files are not part of gradward. Get any of these, and name the folders that hold them, at any depth:

    https://github.com/virtee/sev                        tests/certs_data
    https://github.com/Phala-Network/dcap-qvl            sample
    https://github.com/google/go-sev-guest               verify/testdata
    https://github.com/confidential-containers/trustee   deps/verifier
    https://github.com/NVIDIA/attestation-sdk            nv-attestation-sdk-cpp/unit-tests/testdata
    pip download --no-deps nv-local-gpu-verifier, and unzip it

Each sample must get its known verdict and measurement. A genuine one must then be refused under another
root, at a date before its certificates, and with one bit flipped in each byte that is signed. Exits with 1 if
not, or if there is no sample. Needs the extras `intel` and `nvidia`.
"""

import argparse
import hashlib
import sys
import tempfile
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from gradward._server import inspect_evidence
from gradward._server.attestation.confidential.collateral import Collateral
from gradward._server.attestation.confidential.encodings import as_binary

LONG_AGO = datetime(2015, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class Sample:
    kind: str
    files: str  # The evidence, then its trust files, which are looked for beside it first.
    date: str
    signed: int  # How many of its first bytes are signed, or are the signature.
    measurement: str  # How it begins.
    reason: str | None = None
    genuine: bool = True
    sha256: str = ""  # How the digest of the evidence begins, where several sources use its name.


MILAN, TDX = "report_milan.hex vcek_milan.der", "tdx_quote tdx_quote_collateral.json"
TURIN = "report_milan.hex vcek_turin.der cert_chain_turin"
DEBUG = "attestation.bin vcek.testcer milan.testcer"
VLEK = "test-vlek-report.bin test-vlek.der milan_ask_ark_asvk.pem"
OUTDATED = "tdx_quote_outdated tdx_quote_outdated_collateral.json"
HOPPER = "hopperAttestationReport.txt hopperCertChain.txt"
BLACKWELL = "blackwellAttestationReport.txt blackwellCertChain.txt"
RIM = "1010_0200_882_96005E0001_PROD.swidtag verifier_RIM_root.pem"
SAMPLES = (
    Sample("sev-snp", f"{MILAN} cert_chain_milan", "2026-01-01", 1184, "7a1e5c26"),
    Sample("sev-snp", f"{MILAN} cert_chain_turin", "2026-01-01", 0, "7a1e5c26", "untrusted-root", False),
    Sample("sev-snp", TURIN, "2026-01-01", 0, "7a1e5c26", "missing-collateral", False),
    Sample("sev-snp", DEBUG, "2026-01-01", 1184, "b07af962", "debug-guest"),
    Sample("sev-snp", VLEK, "2025-07-01", 1184, "8922ebbd"),
    Sample("sgx", "sgx_quote sgx_quote_collateral.json", "2025-07-01", 432, "33d8736d"),
    Sample("tdx", TDX, "2025-07-01", 632, "91eb2b44"),
    Sample("tdx", TDX, "2025-08-01", 0, "91eb2b44", "stale-collateral", False),
    Sample("tdx", OUTDATED, "2026-03-01", 0, "273828c4", "old-firmware", False),
    Sample("nvidia", HOPPER, "2026-01-01", 4117, "4e18bc36", sha256="c438e7e7"),
    Sample("nvidia", f"{HOPPER} {RIM}", "2024-06-01", 0, "1a3e4b78", sha256="30cddcd0"),
    Sample("nvidia", BLACKWELL, "2026-01-01", 4121, "c0cd725d"),
)


def another_root() -> bytes:
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=Another root")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, LONG_AGO, LONG_AGO.replace(year=2099))
    builder = builder.add_extension(x509.BasicConstraints(True, None), critical=True)
    return builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.DER)


def located(sample: Sample, folders: list[Path]) -> list[Path]:
    def named(name: str) -> list[Path]:
        return [path for folder in folders for path in sorted(folder.rglob(name))]

    name, *others = sample.files.split()
    for evidence in named(name):
        trust = [sorted(named(each), key=lambda path: path.parent != evidence.parent) for each in others]
        if all(trust) and hashlib.sha256(as_binary(evidence.read_bytes())).hexdigest().startswith(
            sample.sha256
        ):
            return [evidence, *(each[0] for each in trust)]
    return []


def faults(sample: Sample, evidence: Path, trust: list[Path], scratch: Path) -> list[str]:
    date = datetime.fromisoformat(sample.date).replace(tzinfo=UTC)
    found = inspect_evidence(evidence, sample.kind, trust, date).document()
    if (found["genuine"], found["reason"]) != (sample.genuine, sample.reason):
        return [f"genuine is {found['genuine']}: {found['message']}"]
    wrong = ["the measurement differs"] * (not found["measurement"].startswith(sample.measurement))
    if not sample.genuine:
        return wrong
    wrong += ["its root is unknown"] * ("root" in found["unchecked"])
    wrong += ["it passes in 2015"] * inspect_evidence(evidence, sample.kind, trust, LONG_AGO).genuine
    given = Collateral.read(trust)
    scratch.write_bytes(another_root() + b"".join(c.der for c in given.certificates if c.issuer != c.subject))
    others = [scratch, *(path for path in trust if path.suffix == ".json")]
    if inspect_evidence(evidence, sample.kind, others, date).document()["reason"] != "untrusted-root":
        wrong.append("it is not refused under another root")
    data = as_binary(evidence.read_bytes())
    for at in range(sample.signed):
        scratch.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        if inspect_evidence(scratch, sample.kind, trust, date).genuine:
            wrong.append(f"it passes with byte {at} changed")
    return wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", metavar="FOLDER", type=Path, nargs="+")
    folders, results = parser.parse_args().folders, []
    for sample in SAMPLES:
        if not (files := located(sample, folders)):
            print(f"absent  {sample.files}")
            continue
        with tempfile.TemporaryDirectory() as scratch:
            wrong = faults(sample, files[0], files[1:], Path(scratch, "file"))
        verdict = ", ".join(filter(None, ["genuine" * sample.genuine, sample.reason]))
        said = "; ".join(wrong[:5]) or verdict + f"; {sample.signed:,} flipped bits refused" * bool(
            sample.signed
        )
        print(f"{'FAILED' if wrong else 'ok':6}  {sample.files} at {sample.date}: {said}", flush=True)
        results.append(not wrong)
    if rims := sorted(path for folder in folders for path in folder.rglob("*.swidtag")):
        print(f"ok      {len(Collateral.read(rims).manifests)} RIMs are signed by the certificates in them")
    print(f"{sum(results)} of {len(results)} passed, and {len(SAMPLES) - len(results)} are absent.")
    return int(not (results and all(results)))


if __name__ == "__main__":
    sys.exit(main())
