"""`gradward wireguard`: the list of hosts, and what becomes of keys and addresses when it changes."""

import base64
import errno
import json
import os
import re
import shutil
import stat
import subprocess
from functools import partial
from pathlib import Path

import pytest

from gradward import _cli
from gradward._base.errors import ConfigError
from gradward._deploy import read_hosts
from gradward._deploy.wireguard import mesh
from tests.tools import need

GOLDEN = Path(__file__).with_name("golden")
TWO = "alder 192.0.2.1\nbirch [2001:db8::2]:40000\n"
THREE = "alder 192.0.2.1\nbirch 192.0.2.2\ncedar 192.0.2.3\n"
PUBLIC = base64.b64encode(bytes(range(32))).decode()


@pytest.fixture
def run(tmp_path, capsys):
    def run(text, *options, code=0):
        (tmp_path / "hosts").write_text(text)
        with pytest.raises(SystemExit, match=f"^{code}$"):
            _cli.main(["wireguard", str(tmp_path / "hosts"), "--out", str(tmp_path / "out"), *options])
        said = capsys.readouterr()
        return said.err if code else json.loads(said.out) if "--json" in options else said.out

    return run


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def identities(result):
    return {host["name"]: (host["address"], host["public_key"]) for host in result["hosts"]}


def test_each_key_is_in_two_private_files_and_is_what_wg_makes_of_it(run, out):
    need("wg")
    said, result = run(THREE), run(THREE, "--json")
    for name, (_, public) in identities(result).items():
        file = out / name / "gradward.key"
        private = file, file.with_suffix(".conf"), file.parent, out
        assert [stat.S_IMODE(each.stat().st_mode) for each in private] == [0o600, 0o600, 0o700, 0o700]
        secret = file.read_text()
        assert (
            subprocess.check_output(["wg", "pubkey"], input=secret, text=True, timeout=60).strip() == public
        )
        assert ("".join(contents(out).values()) + said + str(result)).count(secret.strip()) == 2
        assert f"\nPrivateKey = {secret}" in file.with_suffix(".conf").read_text()


def test_git_leaves_a_new_folder_out(run, out, tmp_path):
    need("git")
    run(THREE)
    git = partial(subprocess.check_output, cwd=tmp_path, env={"PATH": os.environ["PATH"]}, timeout=60)
    git(["git", "init", "--quiet"])
    assert git(["git", "status", "--porcelain"]) == b"?? hosts\n"


def test_an_edited_file_is_copied_before_it_is_replaced(run, out):
    run(THREE)
    conf = out / "birch/gradward.conf"
    conf.write_text(conf.read_text().replace("ListenPort", "MTU = 1280\nListenPort"))
    copy = out / "_replaced-birch-1/gradward.conf"
    assert f"Its copy is {copy}" in run(THREE.replace("cedar", "elm"))
    assert ("MTU = 1280" in copy.read_text(), "PrivateKey" in copy.read_text()) == (True, False)
    assert run(THREE, "--json")["copies"] == []
    assert list(out.glob("_replaced*/*")) == [copy]


def test_adding_removing_and_reordering_keep_the_others(run, out):
    first, key = identities(run(THREE, "--json")), (out / "alder/gradward.key").read_text()
    result = run("elm 192.0.2.4\ncedar 192.0.2.3\nbirch 192.0.2.99\n", "--json")
    now = identities(result)
    assert (now["birch"], now["cedar"]) == (first["birch"], first["cedar"])
    assert [host["new_key"] for host in result["hosts"]] == [True, False, False]
    assert result["retired"] == [{"name": "alder", "public_key": first["alder"][1]}]
    assert first["alder"][1] not in (out / "birch/gradward.conf").read_text()
    assert f"PET_MASTER_ADDR={now['elm'][0]}\n" in (out / "birch/gradward.env").read_text()

    assert f"wg set gradward peer {now['elm'][1]} remove" in run(THREE)
    assert (
        (out / "alder/gradward.key").read_text() != key == (out / "_retired-alder-1/gradward.key").read_text()
    )


def test_keys_may_be_deleted_here_once_they_are_on_their_hosts(run, out):
    first = run(THREE, "--json")
    for key in list(out.glob("*/gradward.key")):
        key.unlink()
    assert identities(run(THREE, "--json")) == identities(first)
    assert not list(out.glob("*/gradward.key"))
    assert "PrivateKey" not in "".join(text for name, text in contents(out).items() if name[-3:] != ".sh")


def test_a_hosts_own_key_takes_the_place_of_the_one_made_here(run, out):
    address, old = identities(run(THREE, "--json"))["cedar"]
    result = run(f"{THREE.strip()} {PUBLIC}", "--json")
    assert identities(result)["cedar"] == (address, PUBLIC)
    assert result["retired"] == [{"name": "cedar", "public_key": old}]
    assert not (out / "cedar/gradward.key").exists()
    assert identities(run(THREE, "--json"))["cedar"] == (address, PUBLIC)


def test_the_subnet_is_remembered_and_changing_it_keeps_the_keys(run):
    first = identities(run(THREE, "--json"))
    run(THREE, "--subnet", "172.20.0.0/29")
    assert identities(run(THREE, "--json")) == {
        name: (f"172.20.0.{number}", public) for number, (name, (_, public)) in enumerate(first.items(), 1)
    }


def test_a_full_disk_loses_no_key_and_the_same_command_completes(run, out, monkeypatch):
    out.mkdir()

    def full(path, *_):
        raise OSError(errno.ENOSPC, "No space left on device", path)

    with monkeypatch.context() as patch:
        patch.setattr(mesh, "write_atomically", full)
        assert "No space left" in run(THREE, code=2)
    keys = contents(out)
    run(THREE)
    assert len(keys) == 3
    assert keys.items() < contents(out).items()


@pytest.mark.parametrize("version", ["mesh-v1", "mesh-v2"])
def test_a_stored_folder_keeps_its_keys_and_addresses(run, out, version):
    shutil.copytree(GOLDEN / version, out)
    result = run(TWO, "--json")
    assert not any(host["new_key"] for host in result["hosts"])
    assert {name: text for name, text in contents(out).items() if "_replaced" not in name} == contents(
        GOLDEN / "mesh-v2"
    )


def test_a_first_versions_folder_with_its_keys_gets_a_private_configuration(run, out):
    first = run(THREE, "--json")
    hosts = {
        name: {"address": address, "public_key": key} for name, (address, key) in identities(first).items()
    }
    (out / "_mesh.json").write_text(json.dumps({"version": 1, "subnet": first["subnet"], "hosts": hosts}))
    (conf := out / "alder/gradward.conf").unlink()
    shutil.copy(GOLDEN / "mesh-v1/alder/gradward.conf", conf)
    conf.chmod(0o644)
    assert identities(run(THREE, "--json")) == identities(first)
    assert (stat.S_IMODE(conf.stat().st_mode), "\nPrivateKey = " in conf.read_text()) == (0o600, True)


def test_a_huge_record_is_refused_unread(run, out):
    run(THREE)
    os.truncate(out / "_mesh.json", 3 << 30)
    assert "_mesh.json is over 1 MiB" in run(THREE, code=2)


def test_the_largest_record_is_within_that_limit(run, out):
    run(TWO + f"elm 192.0.2.4 {PUBLIC}")
    entry = json.loads((out / "_mesh.json").read_text())["hosts"]["elm"]
    assert len(json.dumps({"hosts": {f"{n:0200}": entry for n in range(1000)}}, indent=2)) < 1 << 20


@pytest.mark.parametrize(
    ("file", "text", "words"),
    [
        ("_mesh.json", "{", "is damaged"),
        ("_mesh.json", '{"version": 3}', "upgrade gradward"),
        ("alder/gradward.key", "", "is not a WireGuard key"),
        ("birch/gradward.key", None, "alder and birch have the same key"),
    ],
)
def test_a_damaged_folder_is_left_as_it_is(run, out, file, text, words):
    run(THREE)
    (out / file).write_text((out / "alder/gradward.key").read_text() if text is None else text)
    before = contents(out)
    assert words in run(THREE.replace("cedar", "elm"), code=2)
    assert contents(out) == before


@pytest.mark.parametrize(
    ("subnet", "words"),
    [
        ("10.0.0.0/30", "too small"),
        ("10.0.0.1/24", "private IPv4 network"),
        ("0.0.0.0/0", "private IPv4 network"),
        ("fd00::/64", "private IPv4 network"),
        ("192.168.0.0/16", "192.168.1.5 lies in the tunnel's own subnet"),
    ],
)
def test_a_subnet_that_cannot_work_is_refused(run, out, subnet, words):
    assert words in run(f"{THREE}elm 192.168.1.5", "--subnet", subnet, code=2)
    assert not out.exists()


@pytest.mark.parametrize(
    "data",
    [
        b"# rack 1, caf\xe9\n\n  A\t192.0.2.1  # first\nb 192.0.2.2:4000",
        b"\xef\xbb\xbfsep=;\r\nHost name;IP address;Port\r\na;192.0.2.1;\r\n;;\r\nb;192.0.2.2;4000\r\n",
        '"a","192.0.2.1"\r"b",\u00a0"192.0.2.2:4000"\r'.encode("utf-16"),
        b"192.0.2.1 a.example.org a\n192.0.2.2:4000 b slots=8\n",
    ],
)
def test_a_list_is_read_however_it_was_saved(tmp_path, data):
    (tmp_path / "hosts").write_bytes(data)
    found = [(host.name, host.endpoint) for host in read_hosts(tmp_path / "hosts")]
    assert found == [("a", "192.0.2.1:51820"), ("b", "192.0.2.2:4000")]


def test_an_address_alone_is_its_own_name(tmp_path):
    (tmp_path / "hosts").write_text("gpu-1 slots=8\nGPU-2.example.org.\n192.0.2.3\n2001:DB8::4\n")
    assert [(host.name, host.endpoint) for host in read_hosts(tmp_path / "hosts")] == [
        ("gpu-1", "gpu-1:51820"),
        ("gpu-2.example.org", "gpu-2.example.org:51820"),
        ("192.0.2.3", "192.0.2.3:51820"),
        ("2001-db8--4", "[2001:db8::4]:51820"),
    ]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("elm, fir", "not one host's name and address"),
        ("192.0.2.4 192.0.2.5", "not one host's name and address"),
        ("elm", "has no IP address"),
        ("Alder 192.0.2.4", "line 1 has the name alder"),
        ("elm 192.0.2.2", "line 2 has the address"),
        ("elm 192.0.2.256", "neither a host's name nor"),
        ("elm 192.0.2.04", "neither a host's name nor"),
        ("elm 192.0.2.4/24", "neither a host's name nor"),
        ("../elm 192.0.2.4", "neither a host's name nor"),
        ("elm\x1b[2J 192.0.2.4", r"elm\x1b"),
        ("elm fe80::1%$HOME", "neither a host's name nor"),
        ("gpu[01-04]", "is a range"),
        ("elm 127.0.0.1", "cannot reach"),
        ("elm.example.org:8", "If it is a count"),
        ("elm 192.0.2.4:65536", "not a port"),
        (f"elm 192.0.2.4 {PUBLIC[:-2]}", "44 characters"),
        (f"elm 192.0.2.4 {'A' * 43}=", "not a usable one"),
    ],
)
def test_a_line_that_could_be_misread_is_refused_by_its_number(tmp_path, line, words):
    (tmp_path / "hosts").write_text(THREE + line)
    with pytest.raises(ConfigError, match=f"line 4: .*{re.escape(words)}"):
        read_hosts(tmp_path / "hosts")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("# nothing\n", "has 0 hosts"),
        ("alder\n", "has 1 host,"),
        ("".join(f"gpu-{number}\n" for number in range(1001)), "limit of 1,000 hosts"),
        ("#" * (1 << 20) + "\n", "over 1 MiB"),
    ],
    ids=["none", "one", "many", "large"],
)
def test_the_limits(run, text, words):
    assert words in run(text, code=2)
