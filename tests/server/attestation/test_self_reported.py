import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from gradward._base.errors import ConfigError, RefusedError
from gradward._server.attestation.measurement import measure
from gradward._server.attestation.messages import Attested
from gradward._server.attestation.policy import attester_for
from tests.server.attestation.workers import attest, certificate, install, policy_for, use_packages, write

ANN, BOB = certificate("ann"), certificate("bob")


def test_it_passes_and_says_that_no_hardware_stands_behind_it(code):
    found = measure(code)
    attested = attest(policy_for(code), attester_for("self-reported", code=code), ANN)
    assert attested == Attested("self-reported", f"{found.code}:{found.packages}", None, hardware=False)


def test_a_change_in_mid_run_is_refused_by_part_and_name(code, tmp_path, monkeypatch):
    site = use_packages(monkeypatch, tmp_path / "site")
    policy, attester = policy_for(code), attester_for("self-reported", code=code)
    attest(policy, attester, ANN)
    install(site, "extra", "1", {})
    with pytest.raises(RefusedError, match=r"self-reported.* attestation\.packages.*ran: extra\.") as refusal:
        attest(policy, attester, ANN)
    assert refusal.value.reason == "packages-changed"
    assert "attestation.code" not in str(refusal.value)
    write(code, {"\x1b[2J.py": ""})
    with pytest.raises(RefusedError, match=rf"{measure(code).code}.*ran: \\x1b\[2J\.py, extra") as refusal:
        attest(policy, attester, ANN)
    assert refusal.value.reason == "code-changed"


def test_evidence_is_for_one_challenge_and_one_key_but_outlives_a_renewal(code):
    verifier, attester = policy_for(code).verifier, attester_for("self-reported", code=code)
    key = ec.generate_private_key(ec.SECP256R1())
    old, renewed = certificate("ann", key), certificate("ann", key)
    first, second = (verifier.challenge("ann", old, attester.offer()) for _ in range(2))
    evidence = attester.answer(first.message, old)
    assert verifier.verify(first, renewed, evidence).kind == "self-reported"
    with pytest.raises(RefusedError, match="earlier challenge"):
        verifier.verify(second, old, evidence)
    with pytest.raises(RefusedError, match="another certificate"):
        verifier.verify(first, BOB, attester.answer(first.message, BOB))


def test_a_kind_from_a_later_release_is_an_error(code):
    with pytest.raises(ConfigError, match="Unknown kind of attestation 'cca'"):
        attester_for("cca", code=code)
