"""Certificates and lists from openssl, and its CAs taken over."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from gradward import ConfigError
from gradward._server.identity.authority import Authority
from gradward._server.identity.credentials import Credentials
from gradward._server.identity.diagnosis import diagnose
from gradward._server.identity.identity import Identity
from gradward._server.identity.keys import key_pem, load_key
from gradward._server.identity.trust import ServerCheck, Trust
from tests.server.identity.parts import (
    EC,
    RSA,
    SERVER,
    Foreign,
    answer,
    calling,
    days,
    openssl,
    reason,
    serving,
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return Foreign(tmp_path_factory.mktemp("foreign") / "root", RSA)


@pytest.fixture(scope="module")
def middle(root):
    return Foreign(root.folder.parent / "middle", above=root)


@pytest.mark.parametrize("kind", [EC, RSA], ids=["ec", "rsa"])
def test_plain_certificates_work_with_no_role(root, middle, tmp_path, kind):
    server = Credentials.load(middle.issue(tmp_path / "s", "/CN=hub", *SERVER))
    worker = Credentials.load(root.issue(tmp_path / "w", "/O=Lab/CN=Site A (GPU 2)", kind=kind))
    assert worker.identity.role is None
    assert answer(server, worker, Trust(server.ca_pem, None)) == "Site A (GPU 2)"
    with serving(server) as port:
        assert diagnose("127.0.0.1", port, worker, timeout=30) is None


@pytest.mark.parametrize(
    ("subject", "extension", "expected"),
    [
        ("/OU=IT/OU=gradward:operator/CN=Users/CN=ann", "extendedKeyUsage=clientAuth", ("ann", "operator")),
        ("/O=Lab", "subjectAltName=IP:127.0.0.1,DNS:a.example,DNS:b.example", ("a.example", None)),
        ("/O=Lab", "subjectAltName=IP:127.0.0.1", "no name"),
        ("/O=Lab", f"subjectAltName=DNS:{'a' * 60}.example", "over 64 characters"),
        ("/CN=a\x1b[2Jb", "", "not printable"),
        ("/OU=gradward:admin/CN=a", "", "must state one role"),
        ("/OU=gradward:worker/OU=gradward:operator/CN=a", "", "must state one role"),
        ("/OU=gradward:server/CN=a", "extendedKeyUsage=clientAuth", "key usage does not allow"),
    ],
)
def test_names_and_roles(middle, tmp_path, subject, extension, expected):
    folder = middle.issue(tmp_path / "w", subject, extension or "keyUsage=digitalSignature")
    if isinstance(expected, tuple):
        who = Identity.of((folder / "cert.pem").read_bytes())
        assert (who.name, who.role) == expected
        return
    with pytest.raises(ConfigError, match=expected) as caught:
        Credentials.load(folder)
    assert str(caught.value).isprintable()


def test_their_lists_are_followed_in_pem_and_der_and_never_backwards(tmp_path):
    own, file = Foreign(tmp_path / "root"), tmp_path / "list.crl"
    worker = Credentials.load(own.issue(tmp_path / "w", "/CN=w"))
    file.write_bytes(unnumbered := own.crl())
    trust, lower = Trust(worker.ca_pem, file), own.crl(number=4)
    assert trust.check(worker.chain_pem).name == "w"
    file.write_bytes(x509.load_pem_x509_crl(own.crl(worker.folder, number=5)).public_bytes(Encoding.DER))
    assert (reason(trust.check, worker.chain_pem), trust.trouble) == ("revoked", None)
    assert reason(trust.check, worker.chain_pem, days(3)) == "revoked"
    assert "was due to be replaced" in trust.trouble
    for old in (lower, unnumbered):
        file.write_bytes(old)
        assert reason(trust.check, worker.chain_pem) == "revoked"
        assert "is older than" in trust.trouble

    past = ("-crl_lastupdate", "20200101000000Z", "-crl_nextupdate", "20200102000000Z")
    for data, said in (
        (own.crl(options=past), "was due to be replaced"),
        (own.crl(number=9, extensions="2.5.29.27=critical,ASN1:INTEGER:5"), "delta"),
    ):
        file.write_bytes(data)
        with pytest.raises(ConfigError, match=said):
            Trust(worker.ca_pem, file)


def test_an_intermediates_list_and_an_intermediate_that_is_revoked(root, tmp_path):
    own, file = Foreign(tmp_path / "middle", above=root), tmp_path / "crl.pem"
    bad, good = (Credentials.load(own.issue(tmp_path / name, f"/CN={name}")) for name in ("bad", "good"))
    file.write_bytes(crl := own.crl(bad.folder, number=1))
    with pytest.raises(ConfigError, match="append the intermediate's certificate"):
        Trust(good.ca_pem, file)
    assert reason(Trust(good.ca_pem, file, good.chain_pem).check, bad.chain_pem) == "revoked"
    file.write_bytes(crl + own.intermediates)
    trust = Trust(good.ca_pem, file)
    assert (reason(trust.check, bad.chain_pem), trust.check(good.chain_pem).name) == ("revoked", "good")
    file.write_bytes(crl + root.crl(own.folder, number=1))
    assert reason(trust.check, good.chain_pem) == "revoked"


def test_a_client_refuses_a_server_whose_intermediate_is_revoked_though_by_an_overdue_list(tmp_path, caplog):
    top = Foreign(tmp_path / "top")
    below = Foreign(tmp_path / "below", above=top)
    server = Credentials.load(below.issue(tmp_path / "s", "/CN=hub", *SERVER))
    worker = Credentials.load(top.issue(tmp_path / "w", "/CN=w"))
    past = ("-crl_lastupdate", "20200101000000Z", "-crl_nextupdate", "20200102000000Z")
    with serving(server) as port:
        check = ServerCheck("127.0.0.1", port, worker)
        assert check.roots(worker, 30) == worker.ca_pem
        (file := worker.folder / "crl.pem").write_bytes(top.crl(top.issue(tmp_path / "x", "/CN=x"), number=1))
        with calling(port, replace(worker, ca_pem=(pinned := check.roots(worker, 30)))) as call:
            assert (call(), Identity.of(pinned)) == ("in", server.identity)
        file.write_bytes(top.crl(below.folder, number=2, options=past))
        for each in check, ServerCheck("127.0.0.1", port, worker):
            assert reason(each.roots, worker, 30) == "server_revoked"
    assert "was due to be replaced" in caplog.text


def test_a_workers_key_cannot_sign_a_list(root, tmp_path):
    pretender = Foreign(tmp_path / "pretender")
    leaf = root.issue(tmp_path / "w", "/CN=w", "basicConstraints=CA:FALSE")
    pretender.key, pretender.certificate = leaf / "key.pem", leaf / "cert.pem"
    (tmp_path / "crl.pem").write_bytes(pretender.crl(number=1) + pretender.certificate.read_bytes())
    with pytest.raises(ConfigError, match="not signed by a trusted CA"):
        Trust(root.certificate.read_bytes(), tmp_path / "crl.pem")


@pytest.mark.parametrize("which", ["root", "middle"])
def test_an_existing_ca_is_taken_over(root, middle, tmp_path, which):
    own, bundle = {"root": root, "middle": middle}[which], tmp_path / "bundle.pem"
    bundle.write_bytes(root.certificate.read_bytes() + own.intermediates)
    authority = Authority.init(tmp_path / "ca", certificate=bundle, key=own.key)
    assert not Authority.init(tmp_path / "ca", certificate=bundle, key=own.key).created
    assert authority.ca_pem == root.certificate.read_bytes()
    server, worker = (authority.issue(role, role, tmp_path / role) for role in ("server", "worker"))
    worker, trust = (
        worker.renewed(authority.renew(worker.chain_pem)),
        Trust(server.ca_pem, authority.crl_path),
    )
    assert answer(server, worker, trust) == "worker"
    authority.revoke("worker")
    assert answer(server, worker, trust) == "revoked"
    theirs = own.issue(tmp_path / "theirs", "/OU=gradward:server/CN=server")
    assert reason(authority.renew, (theirs / "cert.pem").read_bytes()) == "not_ours"


def test_what_cannot_be_taken_over_says_why(root, middle, authority, worker, tmp_path):
    for certificate, key, said in (
        (root.certificate, None, "its key in either"),
        (None, root.key, "needs its certificate"),
        (root.certificate, middle.key, "is not the key of"),
        (middle.certificate, middle.key, "does not lead up to a root"),
        (worker.folder / "cert.pem", worker.folder / "key.pem", "may not sign"),
    ):
        with pytest.raises(ConfigError, match=said):
            Authority.init(tmp_path / "new", certificate=certificate, key=key)
    with pytest.raises(ConfigError, match="expired at"):
        Authority.init(tmp_path / "new", certificate=root.certificate, key=root.key, now=days(99))
    assert Authority.init(tmp_path / "new").created
    with pytest.raises(ConfigError, match="another CA than the one asked for"):
        Authority.init(authority.folder, certificate=root.certificate, key=root.key)


def test_an_encrypted_key_stays_encrypted(root, tmp_path, monkeypatch):
    openssl(
        "pkey", "-in", root.key, "-aes256", "-passout", "pass:open sesame", "-out", key := tmp_path / "key"
    )
    with pytest.raises(ConfigError, match="GRADWARD_CA_PASSPHRASE"):
        Authority.init(tmp_path / "ca", certificate=root.certificate, key=key)
    monkeypatch.setenv("GRADWARD_CA_PASSPHRASE", "open sesame")
    Authority.init(tmp_path / "ca", certificate=root.certificate, key=key)
    assert b"ENCRYPTED" in (tmp_path / "ca/ca-key.pem").read_bytes()
    Authority.open(tmp_path / "ca").issue("w", "worker", tmp_path / "w")
    monkeypatch.setenv("GRADWARD_CA_PASSPHRASE", "wrong")
    authority = Authority.open(tmp_path / "ca")
    for call in (authority.check, lambda: authority.revoke("w")):
        with pytest.raises(ConfigError, match="passphrase does not open"):
            call()
    assert [entry.status() for entry in authority.list()] == ["valid"]


@pytest.fixture
def adopt(root, tmp_path, monkeypatch):
    """Takes over a key that is encrypted under `passphrase`, with `saved` in the passphrase's file."""
    monkeypatch.setenv("GRADWARD_CA_PASSPHRASE_FILE", str(file := tmp_path / "passphrase"))

    def run(passphrase, saved):
        file.write_bytes(saved)
        (key := tmp_path / "key").write_bytes(key_pem(load_key(root.key), passphrase))
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        Authority.init(folder, certificate=root.certificate, key=key)
        Authority.open(folder).check()
        return load_key(folder / "ca-key.pem", passphrase)

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_passphrase_file_is_read_exactly(adopt, encoding, caplog):
    adopt("pässwort ".encode(), "pässwort \r\n".encode(encoding))
    for other in "pösswort ", "pässwort":
        with pytest.raises(ConfigError, match="does not open"):
            adopt("pässwort ".encode(), other.encode(encoding))
    assert not caplog.text


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16-le", "utf-32"])
def test_a_passphrase_file_in_another_encoding_is_an_error_with_two_fixes(adopt, encoding, monkeypatch):
    for text in "pässwort", "pösswort", "password":
        if (saved := text.encode(encoding)) != text.encode():
            with pytest.raises(ConfigError, match=r"PASSPHRASE_FILE, is not UTF-8.*Save it as UTF-8"):
                adopt(text.encode(), saved)
    monkeypatch.delenv("GRADWARD_CA_PASSPHRASE_FILE")
    monkeypatch.setenv("GRADWARD_CA_PASSPHRASE", os.fsdecode(b"p\xe4sswort"))
    adopt(b"p\xe4sswort", b"")


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_a_key_stored_under_a_misread_passphrase_opens_with_a_warning(adopt, encoding, caplog):
    saved = "pässwort\n".encode(encoding)
    adopt(saved.decode("utf-8", "replace").rstrip("\n").encode(), saved)
    assert "Give it a new one" in caplog.text


def test_a_byte_that_is_not_text_is_an_error_in_a_key_and_harmless_beside_it(root, tmp_path):
    pem, file = root.key.read_bytes(), tmp_path / "key"
    file.write_bytes(b"friendlyName: J\xf6rg\n" + pem)
    assert load_key(file).public_key() == load_key(root.key).public_key()
    file.write_bytes(pem[:200] + b"\xf6" + pem[200:])
    with pytest.raises(ConfigError, match="damaged"):
        load_key(file)
