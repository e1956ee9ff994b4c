"""Checks the attestation verifiers against evidence that others took from real hardware.

    python benchmarks/real_evidence.py FOLDER...

The files are not part of gradward. Get any of these, and name the folders that hold them, at any depth:

    https://github.com/virtee/sev                tests/certs_data
    https://github.com/Phala-Network/dcap-qvl    sample
    https://github.com/google/go-sev-guest       verify/testdata
    pip download --no-deps nv-local-gpu-verifier, and unzip it

Each sample must get its known verdict and measurement. A genuine one must then be refused under another
root, at a date before its certificates, and with one bit flipped in each byte that is signed. Exits with 1 if
not, or if there is no sample. Needs the extras `intel` and `nvidia`.
"""

import argparse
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
    files: str  # The evidence, then the trust files beside it.
    date: str
    signed: int  # How many of its first bytes are signed, or are the signature.
    measurement: str  # How it begins.
    reason: str | None = None
    genuine: bool = True


SAMPLES = (
    Sample("sev-snp", "report_milan.hex vcek_milan.der cert_chain_milan", "2026-01-01", 1184, "7a1e5c266c01"),
    Sample(
        "sev-snp",
        "report_milan.hex vcek_milan.der cert_chain_turin",
        "2026-01-01",
        0,
        "7a1e5c266c01",
        "untrusted-root",
        False,
    ),
    Sample(
        "sev-snp",
        "report_milan.hex vcek_turin.der cert_chain_turin",
        "2026-01-01",
        0,
        "7a1e5c266c01",
        "missing-collateral",
        False,
    ),
    Sample(
        "sev-snp",
        "attestation.bin vcek.testcer milan.testcer",
        "2026-01-01",
        1184,
        "b07af9620f3b",
        "debug-guest",
    ),
    Sample("sgx", "sgx_quote sgx_quote_collateral.json", "2025-07-01", 432, "33d8736db756"),
    Sample("tdx", "tdx_quote tdx_quote_collateral.json", "2025-07-01", 632, "91eb2b44d141"),
    Sample(
        "tdx",
        "tdx_quote tdx_quote_collateral.json",
        "2025-08-01",
        0,
        "91eb2b44d141",
        "stale-collateral",
        False,
    ),
    Sample(
        "tdx",
        "tdx_quote_outdated tdx_quote_outdated_collateral.json",
        "2026-03-01",
        0,
        "273828c46252",
        "old-firmware",
        False,
    ),
    Sample("nvidia", "hopperAttestationReport.txt hopperCertChain.txt", "2026-01-01", 4117, "4e18bc36ebbe"),
)


def another_root() -> bytes:
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=Another root")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, LONG_AGO, LONG_AGO.replace(year=2099))
    builder = builder.add_extension(x509.BasicConstraints(True, None), critical=True)
    return builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.DER)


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
        name, *beside = sample.files.split()
        places = (path for folder in folders for path in sorted(folder.rglob(name)))
        if not (evidence := next((p for p in places if all(p.with_name(n).is_file() for n in beside)), None)):
            print(f"absent  {sample.files}")
            continue
        with tempfile.TemporaryDirectory() as scratch:
            wrong = faults(
                sample, evidence, [evidence.with_name(each) for each in beside], Path(scratch, "file")
            )
        verdict = ", ".join(filter(None, ["genuine" * sample.genuine, sample.reason]))
        said = "; ".join(wrong[:5]) or verdict + f"; {sample.signed:,} flipped bits refused" * sample.genuine
        print(f"{'FAILED' if wrong else 'ok':6}  {sample.files} at {sample.date}: {said}", flush=True)
        results.append(not wrong)
    if rims := sorted(path for folder in folders for path in folder.rglob("*.swidtag")):
        print(f"ok      {len(Collateral.read(rims).manifests)} RIMs are signed by the certificates in them")
    print(f"{sum(results)} of {len(results)} passed, and {len(SAMPLES) - len(results)} are absent.")
    return int(not (results and all(results)))


if __name__ == "__main__":
    sys.exit(main())
