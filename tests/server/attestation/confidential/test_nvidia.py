"""Which GPU reports are genuine, and what NVIDIA's RIMs add."""

import base64
import json

from tests.server.attestation.confidential.makers import NVIDIA, OTHER, PAST, Holder, Nvidia, p384

GPU = NVIDIA.machine()
DRIVER, VBIOS = NVIDIA.rim("550.90.07", range(21, 40)), NVIDIA.rim("96.00.9F.00.01", range(12))


def changed(at):
    return (*Nvidia.VALUES[:at], OTHER, *Nvidia.VALUES[at + 1 :])


def test_a_report_is_genuine_and_what_is_unknown_is_said(inspect):
    found = inspect("nvidia", GPU.report(b"\x07" * 32), GPU.chain)
    assert (found["genuine"], found["debug"], found["measurement"]) == (True, None, NVIDIA.measurement)
    assert (found["firmware"], found["report_data"]) == (
        {"driver": "550.90.07", "vbios": "96.00.9f.00.01"},
        "07" * 32,
    )
    assert found["unchecked"] == ["root", "revocation", "device-revocation", "firmware", "debug"]
    listed = inspect("nvidia", GPU.report(), GPU.chain, NVIDIA.root.crl(), NVIDIA.model.crl())
    assert listed["unchecked"] == ["root", "device-revocation", "firmware", "debug"]


def test_each_fault_has_its_reason(inspect):
    def reason(*trust, gpu=GPU):
        return inspect("nvidia", gpu.report(), *trust)["reason"]

    rootless, lying, shared = (
        GPU.chain.removesuffix(NVIDIA.root.pem),
        *(NVIDIA.machine(fields=each) for each in ({20: OTHER}, {36: b"\x02\0\0\0"})),
    )
    assert reason(rootless, NVIDIA.rim_root.pem) == "untrusted-root"
    assert reason(NVIDIA.root.pem) == "missing-collateral"
    assert reason(lying.chain) == reason(lying.chain, gpu=lying) == "bad-signature"
    assert reason(GPU.chain, NVIDIA.model.crl(NVIDIA.factory)) == "revoked"
    assert reason(shared.chain, gpu=shared) == "unsafe-guest"


def test_debugging_is_off_only_if_both_rims_match(inspect):
    def found(*rims, **options):
        gpu = NVIDIA.machine(**options)
        document = inspect("nvidia", gpu.report(), gpu.chain, NVIDIA.root.pem, *rims)
        return document["debug"], document["reason"]

    root, served = NVIDIA.rim_root.pem, json.dumps({"rim": base64.b64encode(VBIOS).decode()}).encode()
    assert found(root, DRIVER, served) == found(root, DRIVER, VBIOS, values=changed(15)) == (False, None)
    assert found(root, DRIVER) == found(root, DRIVER, VBIOS, driver="570.1") == (None, None)
    assert found(root, DRIVER, VBIOS, values=changed(35)) == (None, "unsafe-guest")
    assert found(root, DRIVER, VBIOS, values=changed(35), fields={11: b"\x55"}) == (False, None)
    assert found(DRIVER, VBIOS) == (None, "untrusted-root")
    assert found(root, DRIVER.replace(b"ee", b"ef", 1), VBIOS) == (None, "bad-collateral")


def test_the_json_of_nvidias_tools_brings_the_chain_but_no_root(inspect):
    entry = {
        "evidence": base64.b64encode(GPU.report()).decode(),
        "certificate": base64.b64encode(GPU.chain).decode(),
    }
    for form in entry, [entry], {"evidences": [entry]}:
        assert inspect("nvidia", json.dumps(form).encode(), NVIDIA.root.der)["genuine"]
    assert inspect("nvidia", json.dumps(entry).encode(), NVIDIA.rim_root.der)["reason"] == "untrusted-root"
    assert "2 entries" in inspect("nvidia", json.dumps([entry] * 2).encode(), NVIDIA.root.der)["message"]
    assert "keys evidence and" in inspect("nvidia", b"[]", NVIDIA.root.der)["message"]


def test_protected_pcie_is_seen_under_a_driver_that_has_no_feature_flag(inspect):
    for status, reason in (b"\xaa", "unsafe-guest"), (b"\x55", None):
        gpu = NVIDIA.machine(fields={21: status})
        assert inspect("nvidia", gpu.report(), gpu.chain)["reason"] == reason


def test_an_ordinary_certificate_under_another_ca_in_the_bundle_is_no_gpus(inspect):
    company, gpu = Holder("Company CA", p384()), NVIDIA.machine()
    gpu.leaf = Holder("worker-1", p384(), company, ca=False)
    assert not inspect("nvidia", gpu.report(), gpu.leaf.pem, NVIDIA.root.pem + company.pem)["genuine"]


def test_a_gpus_chain_brings_no_root_of_its_own_beside_the_one_that_was_named(inspect, publish):
    forged = Nvidia().machine()
    for trust in (forged.chain, NVIDIA.root.pem), (NVIDIA.root.der, forged.chain):
        assert inspect("nvidia", forged.report(), *trust)["reason"] == "untrusted-root"
    publish(NVIDIA.root, "NVIDIA")
    assert inspect("nvidia", GPU.report(), GPU.chain, NVIDIA.rim_root.pem)["genuine"]


def test_a_makers_root_vouches_only_for_what_it_is_for(inspect, publish):
    def reason(*rims):
        return inspect("nvidia", GPU.report(), GPU.chain, NVIDIA.root.pem, NVIDIA.rim_root.pem, *rims)[
            "reason"
        ]

    publish(NVIDIA.rim_root, "NVIDIA")
    assert (reason(), reason(DRIVER)) == (None, "untrusted-root")
    publish(NVIDIA.root, "AMD")
    assert reason() == "untrusted-root"


def test_what_was_not_checked_of_a_rims_chain_is_said(inspect, publish):
    def unchecked(*more):
        trust = GPU.chain, NVIDIA.root.crl(), NVIDIA.model.crl(), NVIDIA.rim_root.pem, DRIVER, VBIOS
        return inspect("nvidia", GPU.report(), *trust, *more)["unchecked"]

    publish(NVIDIA.root, "NVIDIA")
    assert unchecked() == ["root", "revocation", "device-revocation", "firmware"]
    publish(NVIDIA.rim_root, "NVIDIA's RIMs")
    assert unchecked(NVIDIA.rim_root.crl()) == ["device-revocation", "firmware"]


def test_an_expired_rim_does_not_hide_the_one_that_replaced_it(inspect):
    trust = (
        GPU.chain,
        NVIDIA.root.pem,
        NVIDIA.rim_root.pem,
        NVIDIA.rim("550.90.07", range(21, 40), PAST),
        VBIOS,
    )
    assert inspect("nvidia", GPU.report(), *trust)["reason"] == "expired"
    assert inspect("nvidia", GPU.report(), *trust, DRIVER)["debug"] is False
