"""Seeded damage to all that is parsed. It is refused, or it changes no claim, and nothing else is raised."""

import json
import random
import time
from functools import partial
from pathlib import Path

import pytest

from gradward._base.errors import RefusedError
from gradward._server.attestation.confidential import intel, nvidia, sev_snp
from gradward._server.attestation.confidential.collateral import Collateral
from gradward._server.attestation.messages import Challenge, Channel
from gradward._server.attestation.policy import Policy
from tests.server.attestation.confidential.makers import AMD, NOW, NVIDIA, SGX, TDX, flip, saved
from tests.server.attestation.test_hostile import ODD

CHIP, GPU, DOMAIN, ENCLAVE = (maker.machine() for maker in (AMD, NVIDIA, TDX, SGX))
# Each kind's verifier, evidence and trust files, and how much of the evidence is signed or a signature.
CASES = {
    "sev-snp": (sev_snp.verify, CHIP.report() + CHIP.table(), [AMD.root.der, AMD.root.crl()], 1184),
    "nvidia": (nvidia.verify, GPU.report(), [GPU.chain], len(GPU.report())),
    "tdx": (partial(intel.verify, "tdx"), DOMAIN.report(), TDX.trust(), len(DOMAIN.signed())),
    "sgx": (partial(intel.verify, "sgx"), ENCLAVE.report(), SGX.trust(), len(ENCLAVE.signed())),
}
GOLDEN = Path(__file__).parents[1] / "golden"


def damaged(data, count):
    chance = random.Random(0)
    for _ in range(count):
        at, size = int(len(data) * chance.random() ** 2), chance.choice([1, 1, 2, 4, 32])
        new = chance.choice([b"", b"\0" * size, b"\xff" * size, b"\x30\x80" * size, chance.randbytes(size)])
        yield data[:at] + new + chance.choice([data[at + size :]] * 3 + [data[at:], b""])


@pytest.mark.parametrize("kind", CASES)
def test_a_flipped_bit_in_signed_data_is_refused(kind, tmp_path):
    verify, evidence, trust, signed = CASES[kind]
    collateral = Collateral.read(saved(tmp_path, *trust))
    assert verify(evidence, collateral, NOW).root
    for at in [*range(64), *range(64, signed, signed // 120), signed - 1]:
        with pytest.raises(RefusedError):
            verify(flip(evidence, at, at % 8), collateral, NOW)


def test_a_flipped_bit_anywhere_in_a_certificate_is_refused(inspect):
    report, chain = CHIP.report(), [CHIP.der, AMD.signer.der, AMD.root.der]
    for index, each in enumerate(chain):
        for at in range(index, len(each), 13):
            files = [*chain[:index], flip(each, at, at % 8), *chain[index + 1 :]]
            assert not inspect("sev-snp", report, *files)["genuine"], (index, at)


@pytest.mark.parametrize("kind", CASES)
def test_damaged_evidence_is_refused_or_claims_the_same(kind, tmp_path):
    verify, evidence, trust, _ = CASES[kind]
    collateral, reasons = Collateral.read(saved(tmp_path, *trust)), set()
    claims = verify(evidence, collateral, NOW)
    for each in damaged(evidence, 250):
        try:
            assert verify(each, collateral, NOW) == claims
        except RefusedError as error:
            reasons.add(error.reason)
    assert {"malformed", "bad-signature"} <= reasons


def test_a_damaged_trust_file_is_a_finding_or_changes_no_claim(inspect):
    rim = NVIDIA.rim("550.90.07", range(21, 40))
    for kind, file, *others in (
        ("sev-snp", AMD.root.crl(), AMD.root.pem),
        ("sev-snp", AMD.root.pem),
        ("tdx", *TDX.trust()),
        ("nvidia", rim, GPU.chain + NVIDIA.rim_root.pem),
    ):
        good = inspect(kind, CASES[kind][1], file, *others)
        found = [inspect(kind, CASES[kind][1], each, *others) for each in damaged(file, 60)]
        assert good["genuine"]
        assert "bad-collateral" in {each["reason"] for each in found}
        assert all(each["firmware"] == good["firmware"] for each in found if each["genuine"])


def test_json_of_any_shape_is_a_finding(inspect):
    fields = json.loads(TDX.collateral())
    for key in fields:
        for value in None, 7, "", [], [[]], [999], {}, "\ud800", '{"id":1}':
            found = inspect("tdx", CASES["tdx"][1], json.dumps(fields | {key: value}).encode(), TDX.root.pem)
            assert found["reason"] == "bad-collateral", (key, value)
    for kind in CASES:
        assert inspect(kind, b"[" * 99_999, b"[" * 99_999)["reason"] == "bad-collateral"
        assert inspect(kind, b"[" * 9_999, AMD.root.der)["reason"] == "malformed"


@pytest.fixture(scope="module")
def recorded():
    record = json.loads((GOLDEN / "confidential-v1.json").read_text())
    verifier, certificate = (
        Policy.from_table(record["policy"], GOLDEN).verifier,
        bytes.fromhex(record["certificate"]),
    )
    assert (
        verifier.challenge("ann", certificate, record["offer"]).message.keys() == record["challenge"].keys()
    )
    channel = Channel(record["token"], frozenset(record["evidence"]["authorities"]))
    nonce, holder = bytes.fromhex(record["challenge"]["nonce"]), bytes.fromhex(record["holder"])
    challenge = Challenge(record["challenge"], "ann", nonce, holder, channel=channel)
    return partial(verifier.verify, challenge, certificate, now=NOW), record["evidence"]


def test_the_recorded_exchange_passes(recorded):
    verify, evidence = recorded
    assert (verify(evidence).measurement, verify(evidence).gpus) == (AMD.measurement, (NVIDIA.measurement,))


def test_odd_or_oversized_fields_are_refused_quickly_and_briefly(recorded):
    verify, evidence = recorded
    (gpu,), report = evidence["gpus"], evidence["report"]
    messages = [
        evidence | {key: value} for key in evidence for value in ODD if (key, value) != ("changed", [])
    ]
    messages += [evidence | {"gpus": [gpu | {key: value}]} for key in gpu for value in ODD]
    table = (b"\x63" * 16 + (400).to_bytes(4, "little") + (30_000).to_bytes(4, "little")) * 15
    crowded = report[:2368] + (table.ljust(400, b"\0") + CHIP.der * 99)[:30_400].hex()
    messages += [evidence | {"report": each} for each in (crowded, report * 9)] + [
        evidence | {"gpus": [gpu] * 9}
    ]
    for message in [*ODD, *messages]:
        started = time.process_time()
        with pytest.raises(RefusedError) as refusal:
            verify(message)
        assert len(str(refusal.value)) < 500
        assert time.process_time() - started < 1
