import errno
import os
import random
import shutil

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from gradward import ConfigError
from gradward._base.errors import RefusedError
from gradward._server.identity import credentials
from gradward._server.identity.authority import Authority
from gradward._server.identity.credentials import Credentials
from gradward._server.identity.enrollment import make_request
from gradward._server.identity.identity import Identity
from gradward._server.identity.keys import generate_key, key_pem
from tests.server.identity.parts import days, reason

FILES = ("key.pem", "cert.pem", "ca.pem")
SAVED = {
    "windows": lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(),
    "powershell": lambda text: text.encode("utf-16"),
    "indented": lambda text: "".join(f"    {line} \n\n" for line in text.splitlines()).encode(),
    "one line": lambda text: text.replace("\n", " ").encode(),
    "with notes": lambda text: f"Bag Attributes\n  friendlyName: café\n{text}# end".encode("latin-1"),
}


@pytest.mark.parametrize("way", SAVED)
def test_files_are_read_however_they_were_saved(worker, way):
    for name in FILES:
        (worker.folder / name).write_bytes(SAVED[way]((worker.folder / name).read_text()))
    assert Credentials.load(worker.folder) == worker


def test_der_and_a_chain_in_the_wrong_order_are_read(worker):
    (worker.folder / "cert.pem").write_bytes(worker.identity.der)
    assert Credentials.load(worker.folder) == worker
    (worker.folder / "cert.pem").write_bytes(worker.ca_pem + worker.key_pem + worker.chain_pem)
    assert Credentials.load(worker.folder).chain_pem == worker.chain_pem + worker.ca_pem


def test_a_kubernetes_secret_is_followed_as_it_rotates(authority, worker, tmp_path):
    second, mount = authority.issue("w1", "worker", tmp_path / "second"), tmp_path / "mount"
    mount.mkdir()
    (mount / "..data").symlink_to(worker.folder)
    for theirs, ours in zip(("tls.key", "tls.crt", "ca.crt"), FILES, strict=True):
        (mount / theirs).symlink_to(f"..data/{ours}")
    loaded = Credentials.load(mount)
    assert (loaded.identity, loaded.crl_path) == (worker.identity, None)
    (mount / "..new").symlink_to(second.folder)
    (mount / "..new").replace(mount / "..data")
    assert loaded.refreshed().key_pem == second.key_pem


@pytest.mark.parametrize("name", FILES)
def test_a_missing_or_bad_file_is_named(worker, name):
    file = worker.folder / name
    whole = file.read_bytes()
    for data in (b"", b"hello", whole[:100], whole + whole[:100], whole[:40] + whole[44:], b"\n" * 2**21):
        file.write_bytes(data)
        with pytest.raises(ConfigError, match=f"{name} (holds no|is over the limit)"):
            Credentials.load(worker.folder)
    file.unlink()
    with pytest.raises(ConfigError, match=f"has no {name}.*gradward ca issue"):
        Credentials.load(worker.folder)
    os.mkfifo(file)
    with pytest.raises(ConfigError, match="not a regular file"):
        Credentials.load(worker.folder)


def test_the_wrong_folder_gets_its_own_fix(authority, tmp_path):
    make_request(tmp_path / "asked")
    for folder, fix in (("none", "no credentials folder"), ("ca", "CA's own folder"), ("asked", "ca sign")):
        with pytest.raises(ConfigError, match=fix):
            Credentials.load(tmp_path / folder)


def test_keys_that_cannot_work_are_refused_with_the_cause(worker):
    own = serialization.load_pem_private_key(worker.key_pem, None)
    old_style = (serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL)
    for pem, cause in (
        (key_pem(generate_key()), "is not the key of"),
        (key_pem(own, b"secret"), "is encrypted"),
        (own.private_bytes(*old_style, serialization.BestAvailableEncryption(b"secret")), "is encrypted"),
        (key_pem(ed25519.Ed25519PrivateKey.generate()), "Ed25519.*Use P-256"),
        (key_pem(ec.generate_private_key(ec.SECP521R1())), "secp521r1"),
        (key_pem(rsa.generate_private_key(65537, 1024)), "RSA of 1024 bits"),
    ):
        (worker.folder / "key.pem").write_bytes(pem)
        with pytest.raises(ConfigError, match=cause):
            Credentials.load(worker.folder)


def test_each_date_has_its_own_message_and_fix(worker):
    with pytest.raises(RefusedError, match=r"w1 expired at .*`gradward ca renew w1`"):
        worker.check(days(8))
    with pytest.raises(RefusedError, match=r"w1 is not valid until .*clocks"):
        worker.check(days(-1))


def test_refreshed_waits_for_a_whole_set(worker, tmp_path):
    new = Authority.init(tmp_path / "new-ca").issue("w1", "worker", tmp_path / "new")
    (worker.folder / "ca.pem").write_bytes(worker.ca_pem)
    assert worker.refreshed() is worker
    for name in FILES:
        data = (new.folder / name).read_bytes()
        (worker.folder / name).unlink()
        assert worker.refreshed() is worker
        (worker.folder / name).write_bytes(data[:120])
        assert worker.refreshed() is worker
        (worker.folder / name).write_bytes(data)
        assert (worker.refreshed() is worker) == (name != FILES[-1])
    assert worker.refreshed().identity == new.identity
    shutil.rmtree(worker.folder)
    assert worker.refreshed() is worker


@pytest.mark.parametrize("offset", [-30, 30])
def test_refreshed_takes_no_certificate_that_is_out_of_date(authority, worker, offset):
    (worker.folder / "cert.pem").write_bytes(authority.renew(worker.chain_pem, now=days(offset)))
    assert worker.refreshed() is worker


def test_files_that_have_not_changed_are_not_read_again(worker, monkeypatch):
    (worker.folder / "cert.pem").write_text("half")
    worker.refreshed()
    monkeypatch.setattr(Credentials, "load", None)
    assert worker.refreshed() is worker


def test_a_renewal_is_stored(authority, worker):
    new = worker.renewed(authority.renew(worker.chain_pem))
    assert new.identity.serial != worker.identity.serial
    assert Credentials.load(worker.folder) == new
    assert new.refreshed() is new


def test_a_renewal_for_anything_else_changes_nothing(authority, worker, tmp_path):
    make_request(own := tmp_path / "own")
    request = (own / "request.pem").read_bytes()
    authority.deliver(authority.sign(request, "w2", "worker"), own)
    held, others = Credentials.load(own), [Authority.init(tmp_path / name) for name in "abc"]
    for chain, fault in (
        (b"junk", "is not usable"),
        (worker.chain_pem, "another key"),
        (others[0].sign(request, "w3", "worker"), "another name"),
        (others[1].sign(request, "w2", "operator"), "another role"),
        (others[2].sign(request, "w2", "worker") + others[2].ca_pem, "not from a CA in ca.pem"),
    ):
        with pytest.raises(RefusedError, match=fault):
            held.renewed(chain)
    assert Credentials.load(own) == held


def test_a_renewal_does_not_break_a_set_that_was_replaced_meanwhile(authority, worker, tmp_path):
    second = authority.issue("w1", "worker", tmp_path / "second")
    shutil.copytree(second.folder, worker.folder, dirs_exist_ok=True)
    assert worker.renewed(authority.renew(worker.chain_pem)).refreshed().identity == second.identity


def test_in_a_read_only_folder_a_renewal_lives_in_memory(authority, tmp_path, monkeypatch):
    def refuse(*_):  # Root, which CI runs as, ignores permissions.
        raise OSError(errno.EROFS, "Read-only file system")

    old = authority.issue("w", "worker", tmp_path / "w", now=days(-5))
    monkeypatch.setattr(credentials, "write_atomically", refuse)
    new = old.renewed(authority.renew(old.chain_pem, now=days(-1)))
    assert Credentials.load(old.folder) == old != new
    assert new.refreshed() is new

    roots = old.ca_pem + Authority.init(tmp_path / "next").ca_pem
    (old.folder / "ca.pem").write_bytes(roots)
    both = new.refreshed()
    assert (both.identity, both.ca_pem) == (new.identity, roots)
    (old.folder / "cert.pem").write_bytes(newest := authority.renew(old.chain_pem))
    assert both.refreshed().chain_pem == newest


@pytest.mark.filterwarnings("ignore")  # `cryptography` warns of some of the damage.
def test_damaged_certificates_are_read_or_refused(server):
    generator, outcomes = random.Random(0), set()
    for _ in range(600):
        data = bytearray(server.identity.der)
        data[generator.randrange(len(data))] = generator.choice([0, 2, 3, 12, 19, 30, 48, 128, 255])
        try:
            outcomes.add(Identity.of(bytes(data)).name.isprintable())
        except RefusedError as error:
            outcomes.add(error.reason)
    assert outcomes == {True, "bad_certificate"}
    assert reason(Identity.of, server.chain_pem + b" " * 2**20) == "bad_certificate"
