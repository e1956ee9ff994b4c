"""Chains of EK certificates, as makers write them and as they must not be."""

import datetime

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from gradward._base.errors import RefusedError
from gradward._server.attestation.tpm import der
from gradward._server.attestation.tpm.certificates import Certificate
from gradward._server.attestation.tpm.endorsement import endorsed_key
from tests.server.attestation.tpms import DER, EK_PURPOSE, START, TPM_NAME, Maker

RSA = rsa.generate_private_key(65537, 2048)
EK, ROOT = RSA.public_key(), Maker()
NOW, PAST = START + datetime.timedelta(days=2), START + datetime.timedelta(days=1)


def check(leaf, *issuers, roots=(ROOT,)):
    chain = [leaf, *(each.certificate.public_bytes(DER) for each in issuers)]
    return endorsed_key(chain, [Certificate.read(each.certificate.public_bytes(DER)) for each in roots], NOW)


def rewritten(certificate, maker, old, new):
    """With bytes replaced and signed again, for forms that `cryptography` will not write."""
    signed, algorithm, _ = der.first(certificate).parts()
    assert old in signed.whole
    body = signed.whole.replace(old, new)
    signature = b"\0" + maker.key.sign(body, ec.ECDSA(hashes.SHA256()))
    body += algorithm.whole + bytes([0x03, len(signature)]) + signature  # A bit string.
    return b"\x30\x82" + len(body).to_bytes(2) + body


def test_issuers_may_come_from_the_tpm_in_any_order_or_from_the_policy():
    upper = Maker("Upper", ROOT, key=RSA)
    lower = Maker("Lower", upper, depth=0)
    assert check(lower.endorse(EK), lower, ROOT, upper) == EK
    assert check(lower.endorse(EK), roots=[Maker(), lower]) == EK


def test_the_quirks_of_real_makers_are_accepted():
    names = [
        x509.NameAttribute(x509.NameOID.COUNTRY_NAME, "TW"),
        x509.NameAttribute(x509.NameOID.COMMON_NAME, "Chips"),
    ]
    maker = Maker(x509.Name([x509.RelativeDistinguishedName(names)]))
    one, two = (each.whole for each in der.first(der.first(maker.name.public_bytes()).content).parts())
    unsorted = rewritten(maker.endorse(EK), maker, one + two, two + one)
    plain, oaep = bytes.fromhex("2a864886f70d010101"), bytes.fromhex("2a864886f70d010107")
    assert check(unsorted, roots=[maker]) == EK
    assert check(rewritten(ROOT.endorse(EK), ROOT, plain, oaep)) == EK
    assert check(ROOT.endorse(EK) + b"\xff" * 99) == EK
    assert check(ROOT.endorse(EK, [TPM_NAME])) == EK


def refusals():
    stranger, leaf, old = Maker(), Maker("Leaf", ROOT, ca=False), Maker("Old", ROOT, end=PAST)
    last = Maker("Last", ROOT, depth=0)
    beyond = Maker("Beyond", last)
    signs = x509.KeyUsage(True, *[False] * 8)
    tls = x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.CLIENT_AUTH])
    yield "not signed by any of attestation.roots.*Test TPM maker", [stranger.endorse(EK), stranger]
    yield "not signed", [leaf.endorse(EK), leaf]
    yield "not signed", [beyond.endorse(EK), beyond, last]
    yield "to 2020-01-02.*not valid on 2020-01-03", [ROOT.endorse(EK, end=PAST)]
    yield "issuers is not valid", [old.endorse(EK), old]
    for extensions in (
        [],
        [TPM_NAME, tls],
        [EK_PURPOSE, signs],
        [EK_PURPOSE, x509.BasicConstraints(True, None)],
    ):
        yield "something other", [ROOT.endorse(EK, extensions)]
    yield "RSA-2048", [ROOT.endorse(stranger.key.public_key())]
    yield "cannot be read", [ROOT.endorse(EK)[:-1]]


@pytest.mark.parametrize(("said", "chain"), list(refusals()))
def test_any_other_chain_is_refused(said, chain):
    with pytest.raises(RefusedError, match=said) as refusal:
        check(*chain)
    assert refusal.value.reason == "untrusted-tpm"
