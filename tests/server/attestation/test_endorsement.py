"""Chains of EK certificates, as makers write them and as they must not be."""

import datetime

import pytest
from asn1crypto import core, parser
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from gradward._base.errors import RefusedError
from gradward._server.attestation.certificates import Certificate
from gradward._server.attestation.tpm.endorsement import endorsed_key
from tests.server.attestation.tpms import DER, EK_PURPOSE, START, TPM_NAME, Maker

RSA = rsa.generate_private_key(65537, 2048)
EK, ROOT = RSA.public_key(), Maker()
NOW, PAST = START + datetime.timedelta(days=2), START + datetime.timedelta(days=1)


def check(leaf, *issuers, roots=(ROOT,)):
    chain = [leaf, *(each.certificate.public_bytes(DER) for each in issuers)]
    return endorsed_key(chain, [Certificate.read(each.certificate.public_bytes(DER)) for each in roots], NOW)


def parts(element):
    """The elements inside a DER sequence or set, as they are encoded."""
    found, rest = [], parser.parse(element)[4]
    while rest:
        found.append(rest[: parser.peek(rest)])
        rest = rest[len(found[-1]) :]
    return found


def rewritten(certificate, maker, old, new):
    """With bytes replaced and signed again, for forms that `cryptography` will not write."""
    signed, algorithm, _ = parts(certificate)
    assert old in signed
    body = signed.replace(old, new)
    signature = b"\0" + maker.key.sign(body, ec.ECDSA(hashes.SHA256()))
    body += algorithm + bytes([0x03, len(signature)]) + signature  # A bit string.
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
    one, two = parts(*parts(maker.name.public_bytes()))
    unsorted = rewritten(maker.endorse(EK), maker, one + two, two + one)
    plain, oaep = bytes.fromhex("2a864886f70d010101"), bytes.fromhex("2a864886f70d010107")
    assert check(unsorted, roots=[maker]) == EK
    assert check(rewritten(ROOT.endorse(EK), ROOT, plain, oaep)) == EK
    assert check(ROOT.endorse(EK) + b"\xff" * 99) == EK
    assert check(ROOT.endorse(EK, [TPM_NAME])) == EK


def test_a_name_of_an_unusual_string_type_is_accepted():
    email = x509.NameAttribute(x509.NameOID.EMAIL_ADDRESS, "tpm@example.org")
    maker = Maker(x509.Name([email]))
    usual, odd = core.IA5String(email.value).dump(), core.TeletexString(email.value).dump()
    assert check(rewritten(maker.endorse(EK), maker, usual, odd), roots=[maker]) == EK


def test_a_changed_byte_never_gets_past_the_check_or_raises_another_error():
    leaf = ROOT.endorse(EK)
    for at in range(len(parts(leaf)[0]) + 4):
        with pytest.raises(RefusedError):
            check(leaf[:at] + bytes([leaf[at] ^ 0x21]) + leaf[at + 1 :])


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
