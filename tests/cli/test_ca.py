import json
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from gradward import ConfigError, _cli
from gradward._base.options import parse_duration, parse_seconds
from gradward._server.identity.authority import Authority
from gradward._server.identity.credentials import Credentials
from gradward._server.identity.profile import DEFAULT_LIFETIME


@pytest.fixture
def ca(tmp_path, monkeypatch, capsys):
    def run(line, code=0):
        with pytest.raises(SystemExit, match=f"^{code}$"):
            _cli.main(["ca", *line.split()])
        out, err = capsys.readouterr()
        assert not (out if code else err)
        return err if code else json.loads(out) if "--json" in line else out

    monkeypatch.chdir(tmp_path)
    assert "Made a CA" in run("init")
    return run


def left(folder):
    return Credentials.load(folder).identity.not_after - datetime.now(UTC)


def test_init_twice_says_that_the_ca_is_kept(ca):
    before = Path("ca/ca.pem").read_bytes()
    assert "It is kept" in ca("init")
    assert ca("init --json")["created"] is False
    assert Path("ca/ca.pem").read_bytes() == before


def test_issue_list_and_revoke(ca):
    assert "nothing yet" in ca("list")
    assert "hub.example, 10.0.0.1" in ca("issue hub --role server --host hub.example --host 10.0.0.1")
    made = ca("issue w1 --role worker --valid 12h --out sites/one --json")
    assert made["serial"] == f"{Credentials.load(made['folder']).identity.serial:x}"
    assert sorted(file.name for file in Path("sites/one").iterdir()) == [
        "ca.pem",
        "cert.pem",
        "crl.pem",
        "key.pem",
    ]
    assert round(left("sites/one") / timedelta(hours=12), 2) == round(left("hub") / DEFAULT_LIFETIME, 2) == 1

    assert "w1 now has 2 keys" in ca("issue w1 --role worker --out spare")
    assert "has 2 keys" in ca("renew w1", 2)
    assert len(ca(f"revoke w1 --serial {made['serial'].upper()} --json")["revoked"]) == 1
    listed = [(each["name"], each["status"]) for each in ca("list --json")["certificates"]]
    assert listed == [("hub", "valid"), ("w1", "revoked"), ("w1", "valid")]
    assert "2 keys" in ca("revoke w1")
    assert ca("list").splitlines()[3].split()[:3] == ["w1", "worker", "revoked"]
    assert "cannot be renewed" in ca("renew w1", 3)
    ca("issue ann --role operator")
    assert Path("ann/crl.pem").read_bytes() == Path("ca/crl.pem").read_bytes()


def test_a_key_that_never_leaves_the_worker(ca):
    asked = ca("request far --json")
    assert "never overwritten" in ca("request far", 2)
    shutil.copy(asked["request"], "sent.pem")
    assert asked["key_id"] in ca("sign sent.pem w1 --role worker --valid 1h --out reply")
    assert not Path("reply/key.pem").exists()
    shutil.copytree("reply", "far", dirs_exist_ok=True)
    held = Credentials.load("far")
    assert (held.identity.name, held.identity.role) == ("w1", "worker")

    for which, out in (("w1", "w1"), ("reply", "reply"), ("reply/cert.pem --out again", "again")):
        serial = ca(f"renew {which} --json")["serial"]
        shutil.copytree(out, "far", dirs_exist_ok=True)
        assert f"{held.refreshed().identity.serial:x}" == serial
        assert left("far") < timedelta(minutes=61)


def test_an_expired_folder_is_renewed_in_place(ca):
    old = Authority.open("ca").issue("w1", "worker", "one", now=datetime.now(UTC) - timedelta(days=30))
    assert "expired" in ca("list")
    ca("renew one --valid 2w")
    assert left("one") > timedelta(days=13)
    assert Credentials.load("one").key_pem == old.key_pem


def test_mistakes_are_explained_and_change_nothing(ca):
    ca("issue w1 --role worker")
    ca("issue w2 --role worker")
    ca("request far")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    for line, said in (
        ("list --ca nowhere", "gradward ca init"),
        ("init --ca w1/key.pem", "Cannot write in"),
        ("init --ca new --hsm-token vault", "Give both"),
        ("issue w3", "--role"),
        ("issue w3 --role admin", "Choose from: operator, server, worker"),
        ("issue w3 --role worker --valid 7", "a number and a unit"),
        ("issue w3 --role worker --valid 999999999y", "3650 days"),
        ("issue w3 --role worker --out w1/ca.pem", "not a folder"),
        ("issue w1 --role worker", "never overwritten"),
        ("sign w1/key.pem w3 --role worker", "not one whole certificate request"),
        ("sign absent.pem w3 --role worker", "No such file"),
        ("sign far w3 --role worker --out w1", "another holder's"),
        ("sign far ../w3 --role worker --out w3", "cannot be a name"),
        ("renew w1 --out w2", "another holder's"),
        ("renew w1 --out ca", "CA's own folder"),
        ("renew sites/w1", "no certificate at"),
        ("revoke w11", "Did you mean 'w1'"),
        ("revoke ../ca", "Unknown name"),
        ("revoke w1 --serial 12", "no certificate 12"),
        ("revoke w1 --serial zz", "hex digits"),
    ):
        assert said in ca(line, 2), line
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before


def test_lengths_of_time():
    for text, hours in (
        ("90m", 1.5),
        ("1.5h", 1.5),
        ("1d12h", 36),
        (" 7 Days ", 168),
        ("2w", 336),
        ("3600s", 1),
        ("1h30m", 1.5),
        ("1h 29min 59s 1000ms", 1.5),
        ("0.5000000000001h", 0.5),
    ):
        assert parse_duration(text) == timedelta(hours=hours)
    for text in ("", "d", "-1d", "1,5h", "6M", "1 month", "1h30", "1e9s", "30"):
        with pytest.raises(ConfigError, match="not a length of time"):
            parse_duration(text)
    for text, seconds in (("500ms", 0.5), (" 30 ", 30), ("0.25", 0.25), ("2 min", 120), ("1h30m", 5400)):
        assert parse_seconds(text, unit_optional=True) == seconds


def test_revoking_a_server_says_who_needs_the_list(ca):
    ca("issue hub --role server --host hub.example")
    assert "into every worker's and operator's folder" in ca("revoke hub")
