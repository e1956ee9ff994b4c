import os

import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.hazmat.primitives.serialization import (
    BestAvailableEncryption,
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)

from gradward import ConfigError
from gradward._base.signing import Signer, load_public, signed_by

KEY, OTHER_KIND = ed25519.Ed25519PrivateKey.generate(), ec.generate_private_key(ec.SECP256R1())
PUBLIC = KEY.public_key().public_bytes_raw().hex()


def private(key=KEY, form=PrivateFormat.PKCS8, password=None):
    encryption = BestAvailableEncryption(password) if password else NoEncryption()
    return key.private_bytes(Encoding.PEM, form, encryption)


def public(key=KEY):
    return key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def ssh_public():
    return KEY.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH) + b" me@laptop\n"


def load_private(path):
    return Signer.load(path).public


def test_a_signature_holds_for_its_key_domain_and_message_only():
    signer = Signer.fresh()
    good = [signer.public, b"record\n", b"text", signer.sign(b"record\n", b"text")]
    assert signed_by(*good)
    for at, wrong in [(0, PUBLIC), (0, "no"), (1, b"head\n"), (2, b"test"), (3, b"00" * 64), (3, b"\xff")]:
        assert not signed_by(*good[:at], wrong, *good[at + 1 :])


SAVED = {
    "as made": lambda text: text,
    "on Windows": lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"),
    "by PowerShell": lambda text: text.decode().encode("utf-16"),
    "from YAML": lambda text: b"\n  " + text.replace(b"\n", b" \n  "),
    "without a last newline": bytes.strip,
}


@pytest.mark.parametrize("how", SAVED)
def test_pem_and_openssh_keys_load_however_they_were_saved(tmp_path, how):
    for load, text in [
        (load_private, private()),
        (load_private, private(form=PrivateFormat.OpenSSH)),
        (load_public, public()),
        (load_public, ssh_public()),
    ]:
        (tmp_path / "key").write_bytes(SAVED[how](text))
        assert load(tmp_path / "key") == PUBLIC


REFUSED = {
    "public for private": (load_private, public(), "is a public key"),
    "OpenSSH public for private": (load_private, ssh_public(), "is a public key"),
    "private for public": (load_public, private(), "is a private key"),
    "passphrase": (load_private, private(password=b"secret"), "is encrypted"),
    "private ECDSA": (load_private, private(OTHER_KIND), "another algorithm"),
    "public ECDSA": (load_public, public(OTHER_KIND), "another algorithm"),
    "cut short": (load_private, private()[:60], "holds no key"),
    "empty": (load_public, b"", "holds no key"),
    "a byte that is not text": (load_private, private()[:60] + b"\xf6" + private()[60:], "holds no key"),
    "a checkpoint": (load_private, bytes(2**17), "too large"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_will_not_do_is_named_with_the_reason(tmp_path, name):
    load, text, words = REFUSED[name]
    (path := tmp_path / "key").write_bytes(text)
    with pytest.raises(ConfigError, match=words) as error:
        load(path)
    assert str(path) in str(error.value)


@pytest.mark.parametrize(("make", "words"), [(os.mkdir, "Is a directory"), (os.mkfifo, "holds no key")])
def test_a_folder_or_a_pipe_without_a_writer_is_refused_at_once(tmp_path, make, words):
    make(tmp_path / "key")
    with pytest.raises(ConfigError, match=words):
        Signer.load(tmp_path / "key")


def test_a_key_may_come_through_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, private())
    os.close(writer)
    with open(reader, "rb"):
        assert load_private(f"/dev/fd/{reader}") == PUBLIC
