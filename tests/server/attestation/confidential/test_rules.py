"""Genuine evidence against a policy and a challenge, and the errors in a policy."""

import datetime
import sys
from dataclasses import replace

import pytest

from gradward._base.errors import ConfigError, RefusedError
from gradward._server.attestation.measurement import measure
from gradward._server.attestation.messages import Channel
from gradward._server.attestation.policy import Policy
from tests.server.attestation.confidential.hardware import ANN, answered, attest
from tests.server.attestation.confidential.makers import (
    AMD,
    GOOD,
    NVIDIA,
    OTHER,
    SGX,
    TDX,
    Nvidia,
    policy,
    policy_table,
    saved,
)
from tests.server.attestation.workers import certificate, write

pytestmark = pytest.mark.usefixtures("hardware")
CHIP, GPUS = AMD.machine(), [NVIDIA.machine(), NVIDIA.machine()]


def reason(function, *arguments, **keywords):
    with pytest.raises(RefusedError) as refusal:
        function(*arguments, **keywords)
    return refusal.value.reason


@pytest.mark.parametrize("maker", [AMD, TDX, SGX], ids=lambda maker: maker.kind)
def test_evidence_holds_for_one_challenge_one_key_and_one_session(maker, tmp_path):
    allowed, bob = policy(tmp_path, maker), certificate("bob")
    verifier, (challenge, evidence) = allowed.verifier, answered(allowed, maker.machine())
    assert verifier.verify(challenge, ANN, evidence).measurement == maker.measurement
    offer = {"version": 1, "kind": maker.kind}
    assert reason(verifier.verify, verifier.challenge("ann", ANN, offer), ANN, evidence) == "replayed"
    assert reason(verifier.verify, replace(challenge, channel=Channel("other")), ANN, evidence) == "replayed"
    relayed = replace(verifier.challenge("bob", bob, offer), nonce=challenge.nonce)
    assert reason(verifier.verify, relayed, bob, evidence) == "wrong-worker"
    assert reason(verifier.verify, challenge, bob, evidence) == "wrong-worker"
    for weaker in "tpm", "self-reported":
        assert reason(verifier.challenge, "ann", ANN, offer | {"kind": weaker}) == "wrong-kind"
        assert reason(verifier.verify, challenge, ANN, evidence | {"kind": weaker}) == "wrong-kind"


def test_amds_floor_is_by_product_and_is_unchecked_until_it_is_set(tmp_path):
    def floor(**products):
        return policy(tmp_path, AMD, min_tcb=products)

    assert "firmware" in attest(policy(tmp_path, AMD), CHIP).unchecked
    assert "min_tcb is not set" in " ".join(policy(tmp_path, AMD).gaps())
    assert attest(floor(Milan={"snp": 8, "microcode": 213}), CHIP).unchecked == ("root", "revocation")
    assert "min_tcb" not in " ".join(floor(milan={"snp": 8}).gaps())
    for products in {"milan": {"snp": 7, "microcode": 214}}, {"genoa": {"snp": 0}}, {"milan": {"fmc": 0}}:
        assert reason(attest, floor(**products), CHIP) == "old-firmware"


def test_intels_floor_is_up_to_date_unless_the_policy_lowers_it(tmp_path):
    lowered = policy(tmp_path, TDX, tcb_status="sw_hardening_needed")
    assert reason(attest, policy(tmp_path, TDX), TDX.machine(level=4)) == "old-firmware"
    assert (
        attest(lowered, TDX.machine(level=4)).firmware
        == "status SWHardeningNeeded, advisories INTEL-SA-00615"
    )
    assert attest(lowered, TDX.machine()).firmware == "status UpToDate"
    assert reason(attest, lowered, TDX.machine(level=3)) == "old-firmware"


def test_registers_machines_and_the_privilege_level_can_be_pinned(tmp_path):
    pinned = policy(tmp_path, TDX, registers={"rtmr1": "44" * 48, "rtmr2": "00" * 48})
    assert attest(policy(tmp_path, TDX), TDX.machine(kernel=OTHER)).unchecked == ("root", "kernel")
    assert attest(pinned, TDX.machine()).unchecked == ("root",)
    assert reason(attest, pinned, TDX.machine(kernel=OTHER)) == "measurement-changed"
    assert (
        reason(attest, policy(tmp_path, AMD, registers={"host_data": "00" * 32}), CHIP)
        == "measurement-changed"
    )
    listed = policy(tmp_path, AMD, machines={"ann": attest(policy(tmp_path, AMD), CHIP).machine})
    assert attest(listed, CHIP).hardware
    assert (
        reason(attest, listed, AMD.machine())
        == reason(attest, listed, AMD.machine(masked=True))
        == "wrong-machine"
    )
    assert reason(attest, listed, CHIP, floor=2) == "unsafe-guest"
    assert attest(policy(tmp_path, AMD, vmpl=2), CHIP, floor=2).hardware


def test_the_workers_own_measurement_is_signed_with_the_rest(tmp_path, code):
    good = measure(code)
    allowed = policy(tmp_path, SGX, code=good.code, packages=good.packages)
    assert attest(allowed, SGX.machine(), code=code).hardware
    write(code, {"train.py": "import evil\n"})
    challenge, evidence = answered(allowed, SGX.machine(), code=code)
    assert reason(allowed.verifier.verify, challenge, ANN, evidence) == "code-changed"
    assert reason(allowed.verifier.verify, challenge, ANN, evidence | {"code": good.code}) == "replayed"


def test_every_gpu_must_be_fresh_different_and_allowed(tmp_path):
    floors = {"min_driver": "550.54.15", "min_vbios": "96.00.74.00.1C"}
    allowed = policy(tmp_path, AMD, gpu=policy_table(tmp_path, NVIDIA, count=2, **floors))
    attested, first = attest(allowed, CHIP, GPUS), GPUS[0]
    assert attested.gpus == (NVIDIA.measurement,) * 2
    assert attested.unchecked[3:] == ("gpu-root", "gpu-revocation", "gpu-device-revocation", "gpu-debug")
    recorded = NVIDIA.machine()
    earlier = recorded.report()
    recorded.report = lambda _: earlier
    for gpus, expected in (
        ([first], "gpu-missing"),
        ([first, first], "gpu-missing"),
        ([*GPUS, recorded], "gpu-replayed"),
        ([first, NVIDIA.machine(driver="550.9.99")], "gpu-old-firmware"),
        ([first, NVIDIA.machine(fields={3: b"<b>"})], "gpu-old-firmware"),
        ([first, NVIDIA.machine(values=[OTHER])], "gpu-measurement-changed"),
        ([first, Nvidia().machine()], "gpu-untrusted-root"),
    ):
        assert reason(attest, allowed, CHIP, gpus) == expected
    challenge, evidence = answered(allowed, CHIP, GPUS)
    assert (
        reason(allowed.verifier.verify, challenge, ANN, evidence | {"gpus": evidence["gpus"][::-1]})
        == "replayed"
    )


def test_trust_files_are_reread_and_their_end_is_announced(tmp_path):
    soon, machine = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=1), TDX.machine()
    files, warnings = saved(tmp_path, TDX.collateral(end=soon), TDX.root.pem), []
    allowed = policy(tmp_path, TDX, trust=[str(each) for each in files])

    def warned(content):
        files[0].write_bytes(content)
        warnings.clear()
        allowed.maintain(lambda *warning: warnings.append(" ".join(warning)))
        return "".join(warnings)

    assert f"good until {soon:%Y-%m-%d}" in warned(files[0].read_bytes())
    assert "not valid JSON at line 1" in warned(TDX.collateral()[:999])
    assert attest(allowed, machine).hardware
    assert warned(TDX.collateral(machine.pck)) == ""
    assert reason(attest, allowed, machine) == "revoked"


@pytest.mark.parametrize(
    ("maker", "keys", "said"),
    [
        (AMD, {"kind": "nvidia"}, r"kind: .*\[attestation.gpu\]"),
        (AMD, {"measurements": "00"}, "measurements: .*Did you mean 'measurement'"),
        (AMD, {"measurement": None}, "measurement has no value.*attest inspect"),
        (SGX, {"measurement": GOOD.hex()}, "measurement has .* not 64"),
        (AMD, {"trust": None}, "trust must name"),
        (AMD, {"trust": "gone.pem"}, "trust: Cannot read .*gone.pem"),
        (AMD, {"trust": "signer.pem"}, "trust: No file has a root"),
        (TDX, {"trust": "signer.pem"}, "trust: No file has Intel's TCB info"),
        (AMD, {"roots": "signer.pem"}, "roots is for kind tpm.*trust"),
        (TDX, {"min_tcb": {}}, "min_tcb is for kind sev-snp"),
        (SGX, {"gpu": {}}, "gpu is for kind sev-snp or tdx"),
        (AMD, {"code": "00" * 32}, "packages has no value"),
        (AMD, {"vmpl": 4}, "vmpl is 4.*0 to 3"),
        (AMD, {"min_tcb": {}}, "min_tcb is empty"),
        (AMD, {"min_tcb": {"snp": 8}}, "min_tcb.snp .*by product"),
        (AMD, {"min_tcb": {"milan": {"ucode": 8}}}, "min_tcb.milan.ucode: .*microcode"),
        (AMD, {"min_tcb": {"milan": {"snp": "8"}}}, "min_tcb.milan.snp .*without quotes"),
        (TDX, {"tcb_status": ["Revoked"]}, "tcb_status: Unknown status"),
        (TDX, {"registers": {"rtmr4": ""}}, "registers.rtmr4: Unknown"),
        (TDX, {"gpu": True}, "gpu must be a table"),
        (TDX, {"gpu": {"every": 5}}, "gpu.every: .*Move every up"),
        (TDX, {"gpu": {"min_driver": 550.9}}, 'gpu.min_driver is 550.9.*"550.90.07"'),
        (TDX, {"gpu": {"measurement": GOOD.hex(), "count": 0}}, "gpu.count is 0"),
        (TDX, {"gpu": {"measurement": GOOD.hex()}}, "gpu.trust must name"),
    ],
)
def test_an_error_names_the_key_and_the_fix(tmp_path, maker, keys, said):
    (tmp_path / "signer.pem").write_bytes(AMD.signer.pem)
    table = {key: value for key, value in policy_table(tmp_path, maker, **keys).items() if value is not None}
    with pytest.raises(ConfigError, match=rf"^attestation\.{said}"):
        Policy.from_table(table, tmp_path)


def test_a_missing_extra_is_named_when_the_server_starts(tmp_path, monkeypatch):
    gpu = policy_table(tmp_path, NVIDIA, trust=str(*saved(tmp_path, NVIDIA.rim("1", [0]))))
    for module in "dcap_qvl", "signxml.verifier":
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match=r"gradward\[intel\]"):
        policy(tmp_path, SGX)
    with pytest.raises(ConfigError, match=r"gradward\[nvidia\]"):
        policy(tmp_path, AMD, gpu=gpu)
    assert attest(policy(tmp_path, AMD, gpu=policy_table(tmp_path, NVIDIA)), CHIP, GPUS).gpus


def test_a_server_does_not_start_with_only_another_makers_root(tmp_path, publish):
    publish(NVIDIA.root, "NVIDIA's RIMs")
    with pytest.raises(ConfigError, match=r"gpu\.trust: No file has a root certificate for NVIDIA"):
        policy(tmp_path, AMD, gpu=policy_table(tmp_path, NVIDIA))
