"""Which SEV-SNP reports are genuine."""

import hashlib

import pytest

from tests.server.attestation.confidential.makers import AMD, GOOD, PAST, Amd, Holder, flip, p384

TURIN, CHIP = Amd("Turin"), AMD.machine()
LEVELS = {"bootloader": 3, "tee": 1, "snp": 8, "microcode": 213}


@pytest.mark.parametrize("version", [2, 3, 5])
@pytest.mark.parametrize("options", [{}, {"vlek": True, "masked": True}, {"masked": True}], ids=str)
@pytest.mark.parametrize("maker", [AMD, TURIN], ids=["milan", "turin"])
def test_each_generation_version_and_kind_of_key_is_read(inspect, maker, options, version):
    machine = maker.machine(version=version, **options)
    found = inspect("sev-snp", machine.report(b"\x07" * 64), CHIP.der, machine.der, *maker.trust())
    assert (found["genuine"], found["debug"], found["measurement"]) == (True, False, GOOD.hex())
    assert found["firmware"] == {"product": maker.product.lower(), **LEVELS} | (
        {"fmc": 2} if machine.turin else {}
    )
    assert (found["report_data"], found["registers"]) == ("07" * 64, {"host_data": "33" * 32})
    assert found["machine"] == (
        None if options else hashlib.sha256(machine.chip.ljust(64, b"\0")).hexdigest()
    )


def test_the_host_may_supply_the_chain_but_never_the_root(inspect):
    evidence = CHIP.report() + CHIP.table()
    assert inspect("sev-snp", evidence, AMD.root.der)["root"] == "ARK-Milan"
    for trust in TURIN.trust()[0], AMD.signer.pem, Holder("ARK-Milan", p384()).pem:
        assert inspect("sev-snp", evidence, trust)["reason"] == "untrusted-root"


def test_revocation_is_reported_as_checked_only_with_the_roots_current_list(inspect):
    def found(*lists):
        return inspect("sev-snp", CHIP.report(), CHIP.der, *AMD.trust(), *lists)

    assert found()["unchecked"] == found(TURIN.root.crl())["unchecked"] == ["root", "revocation", "firmware"]
    assert found(AMD.root.crl(end=PAST), AMD.root.crl())["unchecked"] == ["root", "firmware"]
    assert found(AMD.root.crl(AMD.signer))["reason"] == "revoked"
    assert found(AMD.root.crl(end=PAST))["reason"] == "stale-collateral"
    assert found(flip(AMD.root.crl(), -9))["reason"] == "bad-collateral"


def test_a_key_proves_only_its_own_chip_and_level_of_firmware(inspect):
    def found(**options):
        machine = AMD.machine(**options)
        return inspect("sev-snp", machine.report(), machine.der, *AMD.trust())

    assert found(snp=5, changes={0x180: CHIP.tcb(8)})["reason"] == "wrong-tcb"
    assert found(changes={0x1A0: CHIP.chip})["reason"] == "missing-collateral"
    assert found(vlek=True, changes={0x48: b"\0"})["reason"] == "missing-collateral"
    assert found(changes={0x48: b"\x1c"})["reason"] == "bad-signature"
    assert found(changes={0x1F0: CHIP.tcb(6)})["firmware"]["snp"] == 6
    assert found(end=PAST)["reason"] == "expired"


def test_a_certificate_that_is_no_cas_cannot_extend_the_chain(inspect):
    forger = Amd.__new__(Amd)
    forger.product, forger.root = "Milan", AMD.root
    forger.signer = Holder("SEV-Milan", TURIN.signer.key, AMD.root, ca=False)
    machine = forger.machine()
    assert inspect("sev-snp", machine.report() + machine.table(), *AMD.trust())["reason"] == "untrusted-root"


@pytest.mark.parametrize(("bit", "debug", "reason"), [(19, True, "debug-guest"), (18, False, "unsafe-guest")])
def test_an_open_guest_is_genuine_but_gets_no_policy(inspect, bit, debug, reason):
    machine = AMD.machine(policy=0x30000 | 1 << bit)
    found = inspect("sev-snp", machine.report(), machine.der, *AMD.trust())
    assert (found["genuine"], found["debug"], found["reason"], found["policy"]) == (True, debug, reason, None)


def test_a_vlek_proves_no_machine(inspect):
    """It is shared by a provider's machines, so whoever extracts it from one could name any other."""
    machine = AMD.machine(vlek=True, changes={0x1A0: CHIP.chip})
    found = inspect("sev-snp", machine.report(), machine.der, *AMD.trust())
    assert (found["genuine"], found["machine"]) == (True, None)


@pytest.mark.parametrize("key", [b"\0", b"\x04"], ids=["vcek", "vlek"])
def test_an_ordinary_certificate_under_another_ca_in_the_bundle_signs_no_report(inspect, key):
    company = Holder("Company CA", p384())
    holder, machine = Holder("worker-1", p384(), company, ca=False), AMD.machine(changes={0x48: key})
    machine.key, machine.der = holder.key, holder.der
    found = inspect("sev-snp", machine.report() + machine.table(), AMD.trust()[0] + company.pem)
    assert (found["genuine"], found["reason"]) == (False, "missing-collateral")
