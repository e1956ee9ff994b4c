import json
import re
import shutil
import tomllib

import pytest

from gradward import _cli
from gradward._server.attestation.measurement import measure
from gradward._server.attestation.policy import Policy, attester_for
from tests.server.attestation.tpms import software_tpm
from tests.server.attestation.workers import attest, certificate, install, project, use_packages


@pytest.fixture
def code(tmp_path, monkeypatch):
    use_packages(monkeypatch, install(tmp_path / "site", "maths", "1.0", {"maths.py": ""}))
    monkeypatch.chdir(folder := project(tmp_path / 'my "new"\nproject'))
    return folder


@pytest.fixture
def run(capsys):
    def run(status, *arguments):
        with pytest.raises(SystemExit, match=f"^{status}$"):
            _cli.main(["attest", "measure", *arguments])
        return capsys.readouterr()[bool(status)]

    return run


def test_the_table_is_labelled_and_admits_a_worker_with_that_code(code, run):
    text = run(0)
    assert "# Self-reported" in text
    policy = Policy.from_table(tomllib.loads(text)["attestation"], code)
    assert attest(policy, attester_for(policy.kind, code=code), certificate("ann")).kind == "self-reported"


def test_with_a_tpm_the_table_can_pin_the_machine_and_its_boot(code, run):
    with software_tpm() as tpm:
        tpm.tools.run("pcrextend", *(f"{at}:sha256={at:064x}" for at in (7, 14)))
        text = re.sub(r'(?m)^# (?=\[|"|\d+ =)', "", run(0, "--tpm", tpm.tcti))
        shutil.copy(tpm.roots, "tpm-roots.pem")
        table = tomllib.loads(text)["attestation"]
        attester = attester_for("tpm", code=code, tpm=tpm.tcti)
        attested = attest(Policy.from_table(table, code), attester, certificate("worker-1"), "worker-1")
    assert table["machines"] == {"worker-1": [attested.machine]}
    assert list(table["pcrs"]) == ["7", "14"]


def test_json_lists_what_was_measured(code, run):
    document = json.loads(run(0, "--json"))
    assert (document["kind"], document["code"], document["machine"]) == (
        "self-reported",
        measure(code).code,
        None,
    )
    assert list(document["files"]) == ["nets/__init__.py", "train.py"]
    assert list(document["installed"]) == ["maths", "python"]


def test_it_says_where_a_worker_would_measure_something_else(code, run, monkeypatch):
    assert "whole folder" in run(0, "train.py")
    monkeypatch.setenv("HOME", str(code))
    assert "gradward attest measure train.py" in run(2)
    assert "whole folder" not in run(0, "train.py")
    assert "No such file" in run(2, "missing")
