import json
import os
import re
from pathlib import Path

import pytest

from gradward._cli import main
from gradward._deploy.checker.findings import KINDS
from tests.deploy.checker.projects import as_marked, protected, write

GOLDEN = Path(__file__).parent / "golden"


@pytest.fixture
def run(capsys, monkeypatch):
    def run(*arguments):
        with pytest.raises(SystemExit) as end:
            main(["check", "--offline", *map(str, arguments)])
        return end.value.code, *capsys.readouterr()

    for name in filter(
        re.compile("GLOO_|NCCL_|MASTER_|GRADWARD_|CURL_|HF_|.*WORLD_SIZE").match, list(os.environ)
    ):
        monkeypatch.delenv(name)
    return run


def test_the_exit_code_gates_by_severity(tmp_path, run):
    write(tmp_path, {"a.py": protected(), "requirements.txt": "torch==2.13.0"})
    code, out, _ = run(tmp_path)
    assert (code, out.splitlines()[-1][:3]) == (0, "OK.")
    assert run(tmp_path, "--fail-on", "low")[0] == 1
    write(tmp_path, {"requirements.txt": "torch"})
    code, out, _ = run(tmp_path)
    assert (code, out.splitlines()[0]) == (1, f"MEDIUM {tmp_path}/requirements.txt:1  [unpinned-requirement]")
    assert run(tmp_path, "--fail-on", "high")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["nowhere"], "There is no nowhere"),
        ([".", "--fail-on", "hihg"], "Did you mean 'high'"),
        ([".", "--json", "--sarif"], "not both"),
        ([".", "--manifest", "m.json"], "public key"),
    ],
)
def test_wrong_usage(run, arguments, words):
    code, out, error = run(*arguments)
    assert (code, out) == (2, "")
    assert words in error


def test_a_suppression_needs_a_known_id_and_a_reason(tmp_path):
    files = {
        "a.py": """
            import pickle
            pickle.load(a)  # gradward: ignore[pickle] our own cache
            # gradward: ignore[torch-load, pickle] it is signed,
            # and checked first
            pickle.load(b)
            pickle.load(
                c,
            )  # noqa  # gradward: ignore[pickle]: on its last line
            pickle.load(d)  # <- pickle high <- bad-suppression low # gradward: ignore[pickle]
            pickle.load(e)  # <- pickle high <- bad-suppression low # gradward: ignore[pickel] a reason
            pickle.load(f)  # <- pickle high # gradward: ignore[torch-load] another kind
            pickle.load("# gradward: ignore[pickle] in a string")  # <- pickle high
        """,
        "Dockerfile": "# gradward: ignore[root-user] it only builds\nFROM scratch",
        "third party/b.py": "print 'old'",
        "tests/c.py": "import pickle\npickle.load(a)  # <- pickle low",
        ".gradward-ignore": '# Why we accept these\n* "third party" never imported\nguard-off * a trial run',
    }
    report = as_marked(tmp_path, files, environment={"GRADWARD_MODE": "watch"})
    reasons = {"our own cache", "it is signed,", "on its last line", "it only builds", "never imported"}
    assert {each["reason"] for each in report["suppressed"]} == reasons | {"a trial run"}


@pytest.mark.parametrize(("flag", "golden"), [("--json", "check-v1.json"), ("--sarif", "check-v1.sarif")])
def test_the_documents_keep_their_form(tmp_path, run, monkeypatch, flag, golden):
    files = {
        "train.py": protected("nccl") + "torch.load(path)  # gradward: ignore[torch-load] ours",
        "run it.sh": "torchrun --nnodes 3 --nproc-per-node 3 --rdzv-endpoint [fd00::1]:29400 train.py",
        ".gradward-ignore": "plaintext-channel * a private rack",
    }
    write(tmp_path / "job", files)
    monkeypatch.chdir(tmp_path)
    code, out, _ = run("job", flag)
    assert code == 1
    expected = json.loads((GOLDEN / golden).read_text())
    for each in expected.get("runs", ()):  # GitHub would show these as open.
        each["results"] = [result for result in each["results"] if "suppressions" not in result]
    assert shape(json.loads(out)) == shape(expected)


def test_sarif_has_no_suppressed_finding_and_every_place_of_a_repeated_one(tmp_path, run):
    script = "import pickle, torch\npickle.load(a)  # gradward: ignore[pickle] ours\n"
    write(tmp_path, {"a.py": script + "torch.distributed.rpc.init_rpc(name)\n" * 3})
    (document,) = json.loads(run(tmp_path, "--sarif")[1])["runs"]
    (result,) = document["results"]
    assert document["tool"]["driver"]["rules"][result["ruleIndex"]]["id"] == "object-collective"
    places = result["locations"] + result["relatedLocations"]
    assert [each["physicalLocation"]["region"]["startLine"] for each in places] == [3, 4, 5]


def test_a_file_that_was_not_examined_fails_at_any_severity(tmp_path, run):
    write(tmp_path, {"a.py": "x = 1", "tests/old.py": "print 'old'"})
    assert run(tmp_path)[0] == 0
    write(tmp_path, {"train.py": "import pickle\npickle.load(file)\nprint 'old'"})
    code, out, _ = run(tmp_path, "--fail-on", "high")
    assert (code, out.splitlines()[-1].endswith("for what it could not check.")) == (1, True)


def shape(value, key=None):
    """Without the wording, and what depends on the installation."""
    if isinstance(value, dict):
        varying = ("rules", "ruleIndex", "gloo_tls")
        return {key: shape(each, key) for key, each in value.items() if key not in varying}
    if isinstance(value, list):
        return [shape(each) for each in value]
    return "words" if isinstance(value, str) and (" " in value or re.match(r"0\.\d", value)) else value


def test_the_page_lists_every_kind_of_finding():
    page = (Path(__file__).parents[3] / "docs/deployment.md").read_text()
    assert set(re.findall(r"^\| `([a-z-]+)` \| (?:high|medium|low)", page, re.MULTILINE)) == KINDS.keys()
