import json
import shutil
import subprocess
import sys

import pytest

from gradward import _cli
from gradward._base.signing import Signer, write_pair
from tests.evidence.audit.logs import Job, lines_of, put, write


@pytest.fixture
def verify(capsys):
    """Returns the exit code, and what was printed on the one stream that this code goes with."""

    def run(*arguments):
        with pytest.raises(SystemExit) as ending:
            _cli.main(["audit", "verify", *map(str, arguments)])
        out, error = capsys.readouterr()
        assert not (out if ending.value.code == 2 else error)
        return ending.value.code, out + error

    return run


@pytest.mark.parametrize(
    ("closed", "status"), [(True, "UNAUTHENTICATED"), (False, "UNAUTHENTICATED (crashed)")]
)
def test_a_sound_log_passes_and_what_was_not_checked_is_said(tmp_path, verify, closed, status):
    write(tmp_path, closed=closed)
    code, out = verify(tmp_path)
    assert (code, out.partition(".")[0]) == (0, status)
    assert "Without --key" in out
    assert "No head kept elsewhere" in out
    text = verify(tmp_path, "--json")[1]
    assert (json.loads(text)["authenticated"], "intact" in out + text) == (False, False)


def test_an_edit_exits_with_1_and_names_the_record_in_text_and_in_json(tmp_path, verify):
    rows = lines_of(log := write(tmp_path))
    put(log, [*rows[:3], rows[3].replace(b"0.25", b"0.26"), *rows[4:]])
    code, out = verify(tmp_path)
    assert (code, out.partition(".")[0]) == (1, "FAILED (tampered)")
    assert "audit.jsonl, line 4 (record 3): it does not match its hash" in out

    code, text = verify(tmp_path, "--json")
    document = json.loads(text)
    assert (code, document["ok"], document["status"]) == (1, False, "tampered")
    assert [*document] == [
        *("ok", "status", "signer_checked", "summary", "logs", "problems", "notes", "heads_checked"),
        *("authenticated", "whole"),
    ]
    assert [*document["logs"][0]] == ["name", "status", "records", "keys", "outvoted", "missing", "whole"]
    (problem,) = document["problems"]
    assert problem.pop("message") in out
    assert problem == {"log": "audit.jsonl", "record": 3, "line": 4, "kind": "edited"}


def test_the_signer_must_be_one_of_the_keys(tmp_path, verify):
    (ours, _), (other, _) = (write_pair(tmp_path / name) for name in ("ours", "other"))
    write(run := tmp_path / "run", signer=Signer.load(tmp_path / "ours"))
    code, out = verify(run, "--key", other, "--key", ours)
    assert (code, out.partition(".")[0]) == (0, "OK (intact)")
    assert "was checked against your key" in out
    assert "Without --key" not in out
    code, out = verify(run, "--key", other)
    assert code == 1
    assert "not among those you gave" in out


def test_kept_heads_expose_an_older_copy(tmp_path, verify):
    run, vault = tmp_path / "run", tmp_path / "vault"
    write(run, heads_dir=vault)
    old = shutil.copytree(run, tmp_path / "old")
    write(run, attempt="b", heads_dir=vault)
    code, out = verify(run, "--heads", vault)
    assert code == 0
    assert "Kept heads that agree" in out
    assert (verify(old)[0], verify(old, "--heads", vault)[0]) == (0, 1)


def test_another_hosts_log_is_missed_unless_that_is_allowed(tmp_path, verify):
    Job(run := tmp_path / "run").write_all(heads_dir=tmp_path / "vault").erase(2)
    code, out = verify(run)
    assert (code, out.partition(".")[0]) == (1, "FAILED (incomplete)")
    code, out = verify(run, "--allow-missing", "--heads", tmp_path / "vault")
    assert (code, out.partition(".")[0]) == (0, "OK (incomplete)")
    assert "Notes\n  audit-rank2.jsonl" in out


def test_a_long_list_is_cut_short(tmp_path, verify):
    for rank in range(25):
        (tmp_path / f"audit-rank{rank}.jsonl").write_text("[]\n")
    assert "and 5 more, which --json lists" in verify(tmp_path)[1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["."], "no audit log in ."),
        (["run/audit.jsonl"], "Give the job's run_dir"),
        (["run", "--key", "absent.pub"], "no key file absent.pub"),
        (["run", "--key", "key"], "is a private key"),
        (["run", "--heads", "key.pub"], "Cannot read heads from key.pub"),
    ],
)
def test_a_mistake_exits_with_2_and_accuses_nobody(tmp_path, monkeypatch, verify, arguments, words):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "run")
    write_pair(tmp_path / "key")
    code, error = verify(*arguments)
    assert code == 2
    assert words in error


def test_verifying_does_not_import_torch(tmp_path):
    write(tmp_path)
    arguments = [sys.executable, "-X", "importtime", "-m", "gradward", "audit", "verify", tmp_path]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=60, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert ("cryptography" in imported, "torch" in imported) == (True, False)
