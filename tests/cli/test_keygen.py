import json
import stat

import pytest

from gradward import _cli
from gradward._base.signing import Signer, load_public


def keygen(code, *arguments):
    with pytest.raises(SystemExit, match=f"^{code}$"):
        _cli.main(["keygen", *map(str, arguments)])


def test_the_halves_match_and_only_the_owner_can_read_the_private_one(tmp_path, capsys):
    keygen(0, key := tmp_path / "job.key")
    public = load_public(tmp_path / "job.key.pub")
    assert Signer.load(key).public == public
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    out = capsys.readouterr().out
    assert f"{key}.pub" in out
    assert public[:32] in out
    assert key.read_text().splitlines()[1] not in out


def test_json_names_the_files_and_the_fingerprint(tmp_path, capsys):
    keygen(0, key := tmp_path / "key", "--json")
    expected = {"private": str(key), "public": f"{key}.pub", "fingerprint": Signer.load(key).public[:32]}
    assert json.loads(capsys.readouterr().out) == expected


@pytest.mark.parametrize("name", ["key", "key.pub"])
@pytest.mark.parametrize("link", [False, True])
def test_nothing_is_overwritten_and_no_half_pair_is_left(tmp_path, capsys, name, link):
    taken = tmp_path / name
    taken.symlink_to("nowhere") if link else taken.write_text("mine")
    keygen(2, tmp_path / "key")
    assert f"{taken} exists" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [taken]
    assert link or taken.read_text() == "mine"


def test_a_folder_that_is_not_there_is_named(tmp_path, capsys):
    keygen(2, key := tmp_path / "absent" / "key")
    assert f"Cannot write {key}: No such file" in capsys.readouterr().err
