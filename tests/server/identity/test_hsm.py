import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pkcs11
import pytest

from gradward import ConfigError, _cli
from gradward._server.identity.authority import Authority
from gradward._server.identity.hsm import Token
from gradward._server.identity.trust import Trust
from tests.server.identity.parts import RSA, Foreign, answer, reason
from tests.tools import need

MODULE, PIN = "/usr/lib/softhsm/libsofthsm2.so", "pin-73914"


def softhsm(*arguments):
    subprocess.run(["softhsm2-util", *map(str, arguments)], capture_output=True, check=True, timeout=60)


@pytest.fixture(scope="module", autouse=True)
def held(tmp_path_factory):
    """A token of this file's own, into which an existing CA's key has been put."""
    need("softhsm")
    folder = tmp_path_factory.mktemp("hsm")
    (folder / "tokens").mkdir()
    (folder / "softhsm2.conf").write_text(f"directories.tokendir = {folder}/tokens\nlog.level = ERROR\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SOFTHSM2_CONF", str(folder / "softhsm2.conf"))
        patch.setenv("GRADWARD_HSM_PIN", PIN)
        softhsm("--init-token", "--free", "--label", "vault", "--pin", PIN, "--so-pin", "officer")
        theirs = Foreign(folder / "theirs", RSA)
        softhsm("--import", theirs.key, "--token", "vault", "--label", "theirs", "--id", "01", "--pin", PIN)
        yield theirs
        pkcs11.unload(MODULE)


@pytest.mark.parametrize("existing", [False, True])
def test_a_cas_whole_life_with_the_key_in_the_token(held, tmp_path, capsys, existing):
    more = ["--hsm-key", "theirs", "--certificate", str(held.certificate)] * existing
    for created in (True, False):
        with pytest.raises(SystemExit, match=r"^0$"):
            _cli.main(
                [
                    "ca",
                    "init",
                    f"--ca={tmp_path}/ca",
                    f"--hsm-module={MODULE}",
                    "--hsm-token=vault",
                    "--json",
                    *more,
                ]
            )
        assert {"hsm": True, "created": created}.items() <= json.loads(capsys.readouterr().out).items()
    authority = Authority.open(tmp_path / "ca")
    server, worker = (authority.issue(role, role, tmp_path / role) for role in ("server", "worker"))
    with ThreadPoolExecutor(2) as pool:
        chains = list(pool.map(authority.renew, [worker.chain_pem] * 2))
    trust = Trust(authority.ca_pem, authority.crl_path)
    assert answer(server, worker.renewed(chains[0]), trust) == "worker"
    authority.revoke("worker")
    assert reason(trust.check, chains[1]) == "revoked"
    stored = b"".join(path.read_bytes() for path in authority.folder.rglob("*") if path.is_file())
    assert b"PRIVATE" not in stored
    assert PIN.encode() not in stored


def test_the_key_cannot_be_taken_out_or_overwritten(tmp_path):
    Authority.init(tmp_path / "ca", hsm=(token := Token(MODULE, "vault", "kept")))
    with pkcs11.lib(MODULE).get_token(token_label="vault").open(user_pin=PIN) as session:
        key = session.get_key(pkcs11.ObjectClass.PRIVATE_KEY, label="kept")
        assert key[pkcs11.Attribute.NEVER_EXTRACTABLE]
        with pytest.raises(pkcs11.AttributeSensitive):
            key[pkcs11.Attribute.VALUE]
    with pytest.raises(ConfigError, match="never overwritten"):
        Authority.init(tmp_path / "second", hsm=token)


def test_the_pin_may_be_in_a_file_and_a_wrong_one_is_tried_once(tmp_path, monkeypatch):
    authority = Authority.init(tmp_path / "ca", hsm=Token(MODULE, "vault", "pins"))
    worker = authority.issue("w", "worker", tmp_path / "w")
    monkeypatch.delenv("GRADWARD_HSM_PIN")
    assert len(Authority.open(authority.folder).list()) == 1
    with pytest.raises(ConfigError, match=r"PIN is needed.*GRADWARD_HSM_PIN_FILE"):
        authority.renew(worker.chain_pem)
    monkeypatch.setenv("GRADWARD_HSM_PIN_FILE", str(file := tmp_path / "pin"))
    file.write_text("wrong-pin\n")
    with monkeypatch.context() as patch:
        for _ in range(2):
            with pytest.raises(ConfigError, match="refuses the PIN"):
                authority.renew(worker.chain_pem)
            patch.setattr(pkcs11, "lib", None)
    file.write_bytes(b"p\xe4sswort")
    with pytest.raises(ConfigError, match="is not UTF-8"):
        Authority.open(authority.folder).check()
    file.write_text(f"{PIN}\r\n", "utf-16")
    assert worker.renewed(authority.renew(worker.chain_pem)) != worker


def test_what_is_missing_is_named(held, authority, tmp_path, monkeypatch):
    for token, said in (
        (Token(MODULE, "valut"), "no token 'valut'.*'vault'"),
        (Token(MODULE, "vault", "absent"), "'absent' in the token 'vault' is not there"),
        (Token(str(tmp_path / "absent.so"), "vault"), "Cannot load the PKCS#11 library"),
    ):
        with pytest.raises(ConfigError, match=said):
            Authority.init(tmp_path / "new", hsm=token, certificate=held.certificate)
    with pytest.raises(ConfigError, match="another CA than the one asked for"):
        Authority.init(authority.folder, hsm=Token(MODULE, "vault"))
    monkeypatch.setitem(sys.modules, "pkcs11", None)
    with pytest.raises(ConfigError, match=r"pip install 'gradward\[hsm\]'"):
        Authority.init(tmp_path / "new", hsm=Token(MODULE, "vault"))
