import base64
import json
import re
import sys
import tomllib
from pathlib import Path

import pytest

from gradward import _cli
from gradward._server.attestation.policy import Policy
from tests.server.attestation.confidential import hardware
from tests.server.attestation.confidential.makers import AMD, NVIDIA, SGX, TDX, Holder, flip, p384, saved
from tests.server.attestation.tpms import PEM

CHIP = AMD.machine()
REPORT, LINE = CHIP.report(), "report --kind sev-snp --trust vcek chain"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(status, line, **files):
        for name, content in ({"report": REPORT, "vcek": CHIP.der, "chain": AMD.trust()[0]} | files).items():
            Path(name).write_bytes(content)
        with pytest.raises(SystemExit, match=f"^{status}$"):
            _cli.main(["attest", "inspect", *line.split()])
        return capsys.readouterr()[status == 2]

    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.parametrize(
    ("maker", "options"),
    [(AMD, {}), (TDX, {}), (SGX, {"level": 4})],
    ids=["sev-snp", "tdx", "sgx"],
)
def test_what_it_prints_is_a_policy_that_admits_that_machine(run, maker, options, tmp_path, monkeypatch):
    hardware.simulate(monkeypatch, tmp_path / "devices")
    machine, gpus = maker.machine(**options), [NVIDIA.machine()] * (maker is not SGX)
    evidence = machine.report() + (machine.table() if maker is AMD else b"")
    files = " ".join(path.name for path in saved(tmp_path, *maker.trust()))
    text = run(0, f"report --kind {maker.kind} --trust {files}", report=evidence)
    for gpu in gpus:
        text += run(0, "report --kind nvidia --trust gpu", report=gpu.report(), gpu=gpu.chain)
    policy = Policy.from_table(
        tomllib.loads(text.replace('# machines."worker-1"', "machines.ann"))["attestation"], tmp_path
    )
    attested = hardware.attest(policy, machine, gpus)
    assert (attested.measurement, len(attested.gpus)) == (maker.measurement, len(gpus))
    assert not {"firmware", "kernel", "gpu-firmware"} & {*attested.unchecked}


def test_it_does_not_print_a_policy_that_accepts_outdated_firmware(run):
    files = dict(zip(("vcek", "chain"), SGX.trust(), strict=True), report=SGX.machine(level=3).report())
    text = run(0, LINE.replace("sev-snp", "sgx"), **files)
    assert '# tcb_status = ["OutOfDate"]' in text
    assert "tcb_status" not in tomllib.loads(text)["attestation"]


@pytest.mark.parametrize(
    "line",
    [
        "report --kind SEV_SNP --trust vcek --trust chain --at 2030-01-01",
        "--trust=chain vcek --kind=sev-snp report --at 2030-01-01T12:00+02:00",
        "--at 2030-01-01t12:00:00z --kind sev-snp --trust vcek chain report",
    ],
)
def test_trust_takes_several_files_wherever_it_stands(run, line):
    found = json.loads(run(0, f"{line} --json"))
    assert (found["genuine"], found["debug"], found["measurement"]) == (True, False, AMD.measurement)


def test_files_are_read_as_people_save_them(run):
    hexadecimal = REPORT.hex()
    for report in (
        f"0x{hexadecimal}\n".encode(),
        f"{REPORT.hex(' ').upper()}\r\n".encode("utf-16"),
        base64.encodebytes(REPORT),
        REPORT.ljust(4000, b"\0"),
    ):
        assert hexadecimal[0x120:0x180] in run(0, LINE, report=report)
    pem = b"-----BEGIN CERTIFICATE-----\n%b\n-----END CERTIFICATE-----" % base64.b64encode(CHIP.der)
    for chain in (
        b"\xef\xbb\xbf# Caf\xe9\r\n" + (AMD.root.pem + AMD.signer.pem).replace(b"\n", b"  \r\n") + pem,
        (pem + AMD.trust()[0]).decode().encode("utf-16"),
        AMD.root.der + CHIP.der + AMD.signer.der + b"\n",
    ):
        assert "Not checked: revocation" in run(0, "report --kind sev-snp --trust chain", chain=chain)
    assert "revocation" not in run(
        0, LINE, chain=AMD.root.crl(form=PEM) + AMD.trust()[0], vcek=base64.b64encode(CHIP.der)
    )


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"report": flip(REPORT, 0x90)}, "bad-signature"),
        ({"report": b""}, "malformed.*0 bytes"),
        ({"report": REPORT.hex()[:-1].encode()}, "malformed.*not whole hexadecimal"),
        ({"report": REPORT + b"junk"}, "malformed.*what follows"),
        ({"report": bytes(2 << 20)}, "malformed.*over 32 KiB"),
        ({"vcek": b"<html>429 Too Many Requests</html>"}, "bad-collateral.*vcek holds no certificate"),
        ({"chain": AMD.trust()[0][:-99]}, "bad-collateral.*chain is damaged or cut short"),
        ({"chain": Holder("\x1b[2J\n[x]", p384()).pem}, r"untrusted-root.*\\x1b\[2J\\n\[x\]"),
    ],
)
def test_what_is_not_genuine_exits_with_1_and_gets_no_policy(run, files, said):
    assert re.match(rf"Not genuine \({said}", run(1, LINE, **files))
    found = json.loads(run(1, f"{LINE} --json", **files))
    assert (found["genuine"], found["policy"], found["unchecked"]) == (False, None, None)


def test_a_date_decides_validity_and_wrong_usage_exits_with_2(run, monkeypatch):
    assert "(expired)" in run(1, f"{LINE} --at 2019-12-31")
    assert "year first" in run(2, f"{LINE} --at 01/02/2030")
    assert "Did you mean 'sev-snp'" in run(2, LINE.replace("sev-snp", "snp"))
    monkeypatch.setitem(sys.modules, "dcap_qvl", None)
    assert "gradward[intel]" in run(2, LINE.replace("sev-snp", "tdx"))
