"""Which TDX and SGX quotes are genuine, and the forms of Intel's collateral."""

import json
from urllib.parse import quote

import pytest

from gradward._server.attestation.certificates import Certificate
from gradward._server.attestation.confidential.encodings import as_pem
from tests.server.attestation.confidential.makers import PAST, SGX, TDX, Intel, flip, raw_signature
from tests.server.attestation.tpms import PEM

both = pytest.mark.parametrize("maker", [TDX, SGX], ids=["tdx", "sgx"])


@pytest.mark.parametrize(("maker", "version"), [(TDX, 4), (TDX, 5), (SGX, 3)])
def test_each_version_is_read_with_the_collateral_that_fits_it(inspect, maker, version):
    others = maker.collateral(end=PAST), maker.collateral(fmspc="112233440000")
    found = inspect(maker.kind, maker.machine(version=version).report(b"\x07" * 64), *others, *maker.trust())
    assert (found["genuine"], found["debug"], found["measurement"]) == (True, False, maker.measurement)
    assert (found["report_data"], found["firmware"]) == ("07" * 64, {"status": "UpToDate", "advisories": []})
    assert found["registers"].get("rtmr1") == ("44" * 48 if maker is TDX else None)
    assert found["unchecked"] == ["root", *["kernel"] * (maker is TDX)]


@both
def test_a_debug_guest_is_genuine_only_if_every_signature_holds(inspect, maker):
    machine = maker.machine(debug=True)
    found = inspect(maker.kind, evidence := machine.report(), *maker.trust())
    assert (found["genuine"], found["debug"], found["reason"]) == (True, True, "debug-guest")
    assert "firmware" in found["unchecked"]
    for at in 300, *range(len(machine.signed()) + 9, evidence.index(b"-----BEGIN") - 9, 60):
        assert not inspect(maker.kind, flip(evidence, at), *maker.trust())["genuine"]


@pytest.mark.parametrize("attributes", [0, 1 << 28 | 1 << 29, 1 << 28 | 1 << 4, 1 << 28 | 1 << 40])
def test_a_trust_domain_with_unsafe_attributes_gets_no_policy(inspect, attributes):
    found = inspect("tdx", TDX.machine(attributes=attributes).report(), *TDX.trust())
    assert (found["genuine"], found["reason"], found["policy"]) == (True, "unsafe-guest", None)


@both
def test_each_fault_has_its_reason(inspect, maker):
    machine, root = maker.machine(), maker.root.pem

    def reason(*trust, evidence=None, kind=maker.kind):
        found = inspect(kind, evidence or machine.report(), *trust)
        assert not found["genuine"]
        return found["reason"]

    raised = json.loads(maker.collateral())["tcb_info"].replace("OutOfDate", "UpToDate")
    assert reason(maker.collateral(machine.pck), root) == "revoked"
    assert reason(*maker.trust(), maker.root.crl(maker.signer)) == "revoked"
    assert reason(maker.collateral(end=PAST), root) == "stale-collateral"
    assert reason(maker.collateral(fmspc="112233440000"), root) == "missing-collateral"
    assert reason(root) == "missing-collateral"
    assert reason(maker.collateral(changes={"tcb_info": raised}), root) == "bad-collateral"
    unlinked = {"tcb_info_issuer_chain": (maker.signer.pem + maker.platforms.pem).decode()}
    assert reason(maker.collateral(changes=unlinked), root) == "bad-collateral"
    assert reason(maker.collateral(), Intel(maker.kind).root.pem) == "untrusted-root"
    assert reason(*maker.trust(), kind="sgx" if maker is TDX else "tdx") == "wrong-kind"
    assert reason(*maker.trust(), evidence=flip(machine.report(), 200)) == "bad-signature"
    for level in 2, 1:
        assert reason(*maker.trust(), evidence=maker.machine(level=level).report()) == "old-firmware"


def test_collateral_alone_is_enough_only_under_intels_own_root(inspect, publish):
    evidence = TDX.machine().report()
    assert inspect("tdx", evidence, TDX.collateral())["reason"] == "untrusted-root"
    publish(TDX.root, "Intel")
    assert inspect("tdx", evidence, TDX.collateral())["unchecked"] == ["kernel"]
    assert inspect("tdx", evidence, TDX.collateral(), SGX.root.pem)["reason"] == "untrusted-root"


def test_collateral_may_be_in_the_pieces_that_intels_service_gives(inspect):
    evidence, (info, identity) = SGX.machine().report(), SGX.documents()
    pieces = [
        f'{{"tcbInfo":{info[0]},"signature":"{info[1]}"}}'.encode(),
        json.dumps({"enclaveIdentity": json.loads(identity[0]), "signature": identity[1]}, indent=2).encode(
            "utf-16"
        ),
        f"HTTP/1.1 200 OK\r\nTCB-Info-Issuer-Chain: {quote(SGX.signer.pem + SGX.root.pem)}\r\n".encode(),
        SGX.platforms.crl(form=PEM),
        SGX.root.crl().hex().encode(),
    ]
    assert inspect("sgx", evidence, *pieces)["genuine"]
    for at in range(len(pieces)):
        assert not inspect("sgx", evidence, *pieces[:at], *pieces[at + 1 :])["genuine"]


def test_a_quote_without_its_certificate_takes_the_one_in_the_collateral(inspect):
    machine, other = SGX.machine(carries=False), SGX.machine()
    own, others = (
        SGX.collateral(changes={"pck_certificate_chain": each.chain.decode()}) for each in (machine, other)
    )
    assert inspect("sgx", machine.report(), *SGX.trust())["reason"] == "missing-collateral"
    assert inspect("sgx", machine.report(), others, SGX.root.pem)["reason"] == "bad-signature"
    assert inspect("sgx", machine.report(), others, own, SGX.root.pem)["genuine"]
    assert inspect("sgx", other.report(), own, SGX.root.pem)["genuine"]


@both
@pytest.mark.parametrize("key", ["tcb_info", "qe_identity"])
def test_a_platforms_key_cannot_sign_collateral(inspect, maker, key):
    """Whoever broke one outdated machine, and runs the cache, could otherwise rate it up to date."""
    broken = maker.machine(level=3)
    text = json.loads(maker.collateral())[key].replace("OutOfDate", "UpToDate")
    forged = {key: text, f"{key}_signature": raw_signature(broken.pck.key, text.encode(), 32).hex()}
    collateral = maker.collateral(changes=forged | {f"{key}_issuer_chain": broken.chain.decode()})
    assert inspect(maker.kind, broken.report(), collateral, maker.root.pem)["reason"] == "bad-collateral"


def test_a_damaged_copy_of_the_root_in_the_collateral_is_noticed(inspect):
    misnamed = Certificate.read(TDX.root.der.replace(b"Test", b"Best", 1))
    for root in as_pem([misnamed]), TDX.root.pem.decode().replace("BEGIN", "BAGIN"):
        collateral = TDX.collateral(changes={"tcb_info_issuer_chain": TDX.signer.pem.decode() + root})
        assert inspect("tdx", TDX.machine().report(), collateral, TDX.root.pem)["reason"] == "bad-collateral"
